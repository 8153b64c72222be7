"""A folder in a bucket, or on a web server with index pages."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.clients import Facts
from viewgrain.grain_sources.files.file import Listing, too_large
from viewgrain.grain_sources.files.names import PICTURES, Names, encode, pack_names
from viewgrain.grain_sources.files.overlap import overlapped
from viewgrain.grain_sources.files.session import Session, current_session

if TYPE_CHECKING:
    from viewgrain.grain_sources.files.urls import Url

_UNKNOWN = -1
_METADATA_EXTENSIONS = (".txt", ".json", ".yml", ".yaml")
_FILES_AHEAD, _NAMES_AHEAD, _MOST_BYTES_AHEAD = 64, 1024, 2**22
_FEW_READS = 8
_MOST_WATCHED_FILES = 1000


def _digest(version: str) -> int:
    return xxhash.xxh3_64_intdigest(version.encode())


class RemoteTree(Listing):
    """The listing of a remote folder. Every open lists it again, since a bucket's folders have no time stamps.

    A bucket's listing has each file's version, so an index built from these names goes stale when any file changes.
    """

    def __init__(self, url: Url, found: Mapping[str, Facts | None]) -> None:
        self._url, listed = url, {encode(name): facts for name, facts in found.items()}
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

    def _stamps(self, positions: list[int]) -> Iterable[str]:
        if not positions or self._index["sizes"][positions[0]] != _UNKNOWN:
            return [""] * len(positions)
        return overlapped(lambda position: self._url.child(self.names[position]).stamp, positions, 32)

    def version(self) -> str:
        """On a web server each stamp takes a request, so only a folder's shards and the like are watched."""
        others = np.flatnonzero(~self.names.ending_with((*PICTURES, *_METADATA_EXTENSIONS, "/")))
        return f"{self.names.digest} {self.stamp(others[:: len(others) // _MOST_WATCHED_FILES + 1])}"

    def head(self, position: int, count: int) -> bytes:
        url, size = self._url.child(self.names[position]), self._index["sizes"].item(position)
        if size == _UNKNOWN:
            return url.read_head(count)
        digest, is_unchecked = self._index["versions"].item(position), "lists_other_versions" in url.access.learned
        return url.read_head(count, size, lambda version: is_unchecked or _digest(version) == digest)

    def read_at(self, position: int) -> bytes:
        session = current_session()
        if session is None or not self.names[position].endswith(_METADATA_EXTENSIONS):
            return self._fetch(position, session)
        # A layout is building its index, perhaps from one camera file per view, so prefetch the next such files.
        fetching: dict[int, Future[bytes]] = vars(session.per_thread).setdefault(f"ahead {id(self)}", {})
        extension = posixpath.splitext(self.names[position])[1]
        later = zip(itertools.count(position + 1), self.names[position + 1 : position + _NAMES_AHEAD])
        alike = (p for p, name in later if name.endswith(extension) and self._index["sizes"][p] < _MOST_BYTES_AHEAD)
        # The first few reads come from layout detection, which needs no prefetching.
        for ahead in (position, *itertools.islice(alike, _FILES_AHEAD if len(fetching) > _FEW_READS else 0)):
            if ahead not in fetching:
                fetching[ahead] = session.submit(self._fetch, ahead, session)
        wanted = fetching[position]
        while len(fetching) > 4 * _FILES_AHEAD:
            del fetching[next(iter(fetching))]
        return wanted.result()

    def _fetch(self, position: int, session: Session | None) -> bytes:
        url, size = self._url.child(self.names[position]), self._index["sizes"].item(position)
        if size > MAX_MEMBER_BYTES:
            raise too_large(url, size)
        if size != _UNKNOWN:
            return self._as_listed(url, size, self._index["versions"].item(position))
        data = url.read_whole()
        if session:
            self._note(session, position, url.stamp)
        return data

    def _as_listed(self, url: Url, size: int, digest: int) -> bytes:
        """Fetches an object, unless it has changed since it was listed.

        Some gateways list other ETags than they send. Once a new listing shows that, only sizes are compared.
        """
        if "lists_other_versions" not in url.access.learned:
            try:
                return url.read_whole(size, lambda version: _digest(version) == digest)
            except DataError:
                if not (now := url.as_listed()) or (now.size, _digest(now.version)) != (size, digest):
                    raise
        data = url.read_whole(size)
        url.access.learned["lists_other_versions"] = True
        return data
