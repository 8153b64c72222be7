"""A folder in a bucket, or on a web server with index pages."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np
import xxhash

from viewgrain.grain_sources.files import index_cache, urls
from viewgrain.grain_sources.files.names import Names, encode, is_litter, pack_names
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.stores.store import Store

_UNKNOWN = -1
_DESCRIPTIONS = (".txt", ".json", ".yml", ".yaml")
_FILES_AHEAD, _NAMES_AHEAD, _MOST_BYTES_AHEAD = 64, 1024, 2**22


def _digest(version: str) -> int:
    return xxhash.xxh3_64_intdigest(version.encode())


class RemoteStore(Store):
    """Every open lists the tree, since a bucket's folders have no time stamps. A bucket's listing has each
    file's version, so the indexes that are made from these names follow any change.
    """

    def __init__(self, url: Url) -> None:
        self.path, self._url = url, url
        listed = {encode(name): facts for name, facts in url.tree(is_litter).items()}
        names = sorted(listed)
        names = [n for n, after in itertools.pairwise([*names, b""]) if not (n.endswith(b"/") and after.startswith(n))]
        facts = [listed[name] for name in names]
        arrays = pack_names(names) | {
            "sizes": np.array([each.size if each else _UNKNOWN for each in facts], np.int64),
            "versions": np.array([_digest(each.version) if each else 0 for each in facts], np.uint64),
        }
        stamp = " ".join(xxhash.xxh3_64_hexdigest(array.data) for array in arrays.values())
        self._index = index_cache.cached(f"remote {url}", stamp, lambda: arrays)
        self.names = Names(self._index)

    def _stamp(self, positions: Iterable[int]) -> str:
        files = (self._url.child(self.names[p]) for p in positions if self._index["sizes"][p] == _UNKNOWN)
        return xxhash.xxh3_64_hexdigest("".join(urls.overlapped(lambda url: url.stamp, files, 32)).encode())

    def read_at(self, position: int) -> bytes:
        session = urls.current_session()
        if session is None or not self.names[position].endswith(_DESCRIPTIONS):
            return self._fetch(position)
        # A layout is building its index, perhaps from a camera file for each view, so the next ones are fetched too.
        fetching: dict[int, Future[bytes]] = vars(session.per_thread).setdefault(f"ahead {id(self)}", {})
        extension = posixpath.splitext(self.names[position])[1]
        later = zip(itertools.count(position + 1), self.names[position + 1 : position + _NAMES_AHEAD])
        alike = (p for p, name in later if name.endswith(extension) and self._index["sizes"][p] < _MOST_BYTES_AHEAD)
        # The first few reads are detection's, which needs no more.
        for ahead in (position, *itertools.islice(alike, _FILES_AHEAD if len(fetching) > 2 else 0)):
            if ahead not in fetching:
                fetching[ahead] = session.pool.submit(self._fetch, ahead)
        wanted = fetching[position]
        while len(fetching) > 4 * _FILES_AHEAD:
            del fetching[next(iter(fetching))]
        return wanted.result()

    def _fetch(self, position: int) -> bytes:
        url, size = self._url.child(self.names[position]), self._index["sizes"].item(position)
        if size == _UNKNOWN:
            return url.read_all()
        self._check_size(position, size)
        return url.read_all(size, lambda version: _digest(version) == self._index["versions"].item(position))
