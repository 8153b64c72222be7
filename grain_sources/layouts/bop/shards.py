"""The WebDataset form: numbered TARs of imagewise files. Each stays one file of the dataset's tree."""

from __future__ import annotations

import contextlib
import io
import itertools
import posixpath
import re
import tarfile
from collections.abc import Iterator, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts.bop import keys
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.stores.archive import Entry
from viewgrain.grain_sources.stores.store import FilesStore, Store
from viewgrain.grain_sources.stores.tar import TarStore

_PATTERN = r"(?:[^/]+/)?[^/]*\d\.tar"
_SHARDS = Marker(_PATTERN, ".tar")
_COUNTER = re.compile(r"([-_]shard[-_]?|[-_])\d+(-of-\d+)?$")
_ANNOTATIONS = tuple(f".{kind}.json" for kind in keys.ANNOTATIONS)
_HEAD_BYTES, _DAMAGED_HEAD_BYTES, _MOST_SPLITS = 2**14, 2**24, 64


class Shard(TarStore):
    """Keeps the annotation files that it passes while listing, so that a remote shard is fetched only once."""

    def __init__(self, file: File) -> None:
        self._passed: dict[tuple[int, ...], bytes] = {}
        super().__init__(file)

    def entries(self) -> Iterator[Entry]:
        for entry in super().entries():
            if entry.numbers and entry.name.endswith(_ANNOTATIONS):
                self._passed[entry.numbers] = self.file.read(*entry.numbers)
            yield entry

    def extract(self, position: int, *numbers: int) -> bytes:
        return self._passed.pop(numbers, None) or super().extract(position, *numbers)


class _Unopened(FilesStore):
    """A store whose only file is the shard itself."""

    kind = "tar"

    def __init__(self, file: File) -> None:
        super().__init__([file])
        self.path = str(file)

    def where(self, name: str) -> str:
        return self.path


def is_numbered(archive: str) -> bool:
    return posixpath.basename(archive).partition(".")[0][-1:].isdigit()


def split_of(archive: str) -> str:
    """Returns an imagewise archive's split: `train_pbr` for `train_pbr/shard-07.tar` or `train_pbr-07.tar`."""
    folder, name = posixpath.split(archive)
    folder, stem = posixpath.basename(folder), name.partition(".")[0]
    if split_in(own := _COUNTER.sub("", stem)):
        return folder if own != stem and folder.startswith(f"{own}_") else own
    return folder if is_numbered(name) or split_in(folder) else stem


def lone_folder(archive: Store) -> str | None:
    """Returns the top folder that holds all the archive's files, if there is one."""
    top = list(itertools.islice(archive.names.children(), 2))
    return top[0][:-1] if len(top) == 1 and top[0].endswith("/") else None


def contents(archive: Store) -> Store:
    """Returns the archive without its wrapping folder, unless that folder is named as a split."""
    folder = lone_folder(archive)
    return archive if folder is None or split_in(f"{folder}/") else archive.under(folder)


def as_part(archive: Store) -> Store:
    """Prepares an archive for a `UnionStore`. A shard stays one file, since thousands of them hold too many names."""
    is_plain = isinstance(archive, TarStore) and archive.file is archive.origin
    is_shard = is_plain and re.fullmatch(_PATTERN, posixpath.basename(archive.origin))
    return _Unopened(archive.origin) if is_shard else contents(archive)


def files(store: Store, positions: Sequence[int]) -> dict[int, File]:
    """Returns the `File` at each position, leaving out those that lie inside an archive."""
    windows = zip(positions, store.origin.overlapped(store.window, positions), strict=True)
    return {at: each.holder for at, each in windows if each and not each.start and isinstance(each.holder, File)}


def by_split(store: Store) -> dict[str, list[int]]:
    """Returns the store positions of each split's shards, at the top or one folder down."""
    if not _SHARDS.first(store):
        return {}
    found: dict[str, list[int]] = unpack_text(store.cached_from_files("bop shards", lambda: _find(store))["splits"])
    return found


def _find(store: Store) -> dict[str, Array]:
    groups: dict[str, list[int]] = {}
    for name in dict.fromkeys(match[0] for match in _SHARDS.every(store)):
        # A list of shards may have one name twice, from two disks.
        same_name = (position for position in store.names.starting_with(name) if store.names[position] == name)
        groups.setdefault(split_of(name if "/" in name else store.where(name)), []).extend(same_name)
    found, examined = dict[str, list[int]](), []
    for split, positions in itertools.islice(groups.items(), _MOST_SPLITS):
        for end in sorted({positions[0], positions[-1]}):
            with contextlib.suppress(DataError):  # It may be a stray file that nothing will read.
                if split not in found and (file := files(store, [end]).get(end)):
                    examined.append(end)
                    if _is_bop(file):
                        found[split] = positions
    return {"splits": pack_text(found), "files": np.array(examined, np.int64)}


def _is_bop(file: File) -> bool:
    """Checks the names in the file's head before listing it, which for another dataset's archive may take hours."""
    names = []
    with contextlib.suppress(tarfile.TarError, ValueError, OverflowError, IndexError):  # The head ends anywhere.
        for member in tarfile.TarFile(fileobj=io.BytesIO(file.head(_HEAD_BYTES))):
            names.append(posixpath.basename(member.name))
    if not any(map(keys.NAME.fullmatch, names)):
        return False
    try:
        return keys.holds_images(contents(TarStore(file)))
    except DataError:  # A damaged shard still makes a split, so that opening the split reports the damage.
        return bool(keys.BOP_FIELD.search(file.head(_DAMAGED_HEAD_BYTES)))
