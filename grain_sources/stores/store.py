"""The contract between where bytes are kept and what they mean."""

from __future__ import annotations

import abc
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.names import Names, encode, pack_names
from viewgrain.grain_sources.files.window import Window


class Store(abc.ABC):
    """Bytes by name. A store is picklable, and its reads are safe in threads.

    Attributes:
        path: Where the store is, for messages.
        names: Its files as a sorted sequence, with `/` between folders. Hidden files and system litter
            are left out, and an empty folder is listed as `folder/`.
        kind: "directory", "zip", "tar" or "lmdb".
    """

    path: str
    names: Names
    kind = "directory"
    origin: File
    handle: Handle[Any] | None = None
    """Of its file, if reading needs the whole of that on a disk."""

    def read(self, name: str) -> bytes:
        """The content of a file. Only listed names are read, so none can lead outside the store."""
        return self.read_at(self.position(name))

    def position(self, name: str) -> int:
        """Where `name` is in `names`."""
        position = self.names.find(name)
        if position is None:
            raise DataError(self.where(name), "no such file in the dataset", "Restore it.")
        return position

    @abc.abstractmethod
    def read_at(self, position: int) -> bytes:
        """The content of `names[position]`, without the search."""

    def window(self, position: int) -> Window | None:
        """`names[position]` for positional reads. None if it can only be read whole."""
        return None

    def storage_order(self, position: int) -> tuple[int, ...]:
        """A key that sorts files as they are stored. In that order, a remote archive gives many with one request."""
        return (position,)

    def where(self, name: str) -> str:
        """How to call a file in a message."""
        return f"{self.path}/{name}"

    def read_rows(self, positions: Array, row_bytes: int) -> Array | None:
        """Files of one size as the rows of a uint8 array, or None if one has another size."""
        files = [self.read_at(position) for position in positions.tolist()]
        if any(len(file) != row_bytes for file in files):
            return None
        return np.frombuffer(bytearray().join(files), np.uint8).reshape(len(files), row_bytes)

    def under(self, folder: str) -> Store:
        return _Folder(self, folder)

    @property
    def top(self) -> Store:
        """The whole store, if this is a folder of one."""
        return self

    def holding(self, name: str) -> Store | None:
        """This store or else `top`, if either has such a file."""
        return next((store for store in (self, self.top) if name in store.names), None)

    def in_top(self, positions: Array | Sequence[int]) -> Array:
        """Where these files are in the names of `top`."""
        rows = np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions
        return np.asarray(rows, np.int64) + self.names.members.start

    def every_file(self) -> dict[str, Array]:
        """A catalog's `files`, for a layout that reads them all."""
        return {"": self.in_top(range(len(self.names)))}

    def beside(self, name: str) -> File:
        """A path in the folder that holds this folder or archive."""
        return self.origin.at(posixpath.dirname(self.path if self.kind == "directory" else self.origin)).child(name)

    def cached(self, key: str, build: Callable[[], Mapping[str, Array]], stamp: str = "") -> Index:
        """The one-dimensional arrays from `build`, kept on disk until this store's names or `stamp` change."""
        return index_cache.cached(f"{key} {self.path}", f"{self.names.digest} {stamp}", build)

    def cached_from_files(self, key: str, build: Callable[[], Mapping[str, Array]], stamp: str = "") -> Index:
        """As `cached`, or until a file changes whose position is in the array `files`."""

        def stamp_of(files: Array) -> Array:
            return index_cache.pack_text([self.names.digest, stamp, self.stamp(files.astype(np.int64))])

        def is_current(index: Index) -> bool:
            same_names = index_cache.unpack_text(index["stamps"])[0] == self.names.digest
            return same_names and np.array_equal(index["stamps"], stamp_of(index["files"]))

        def stamped() -> Mapping[str, Array]:
            arrays = build()
            return {**arrays, "stamps": stamp_of(arrays["files"])}

        return index_cache.cached(f"{key} {self.path}", is_current, stamped)

    def stamp(self, positions: Array) -> str:
        """Changes when one of these files does. An archive's names already change with any of its content."""
        return ""

    def damage(self) -> Iterable[DataError]:
        """Faults that reading the files would not report, or survive."""
        return ()


class FolderStore(Store):
    def __init__(self, folder: File) -> None:
        self.path, self.origin, self._listing = str(folder), folder, folder.listing()
        self.names = self._listing.names

    def read_at(self, position: int) -> bytes:
        return self._listing.read_at(position)

    def stamp(self, positions: Array) -> str:
        return self._listing.stamp(positions)

    def window(self, position: int) -> Window:
        file = self.origin.child(self.names[position])
        return Window(file, 0, file.size, file)


def shared_folder(files: Iterable[File]) -> str:
    """The deepest that holds them all, with its slash. `commonpath` would spoil the two slashes of a URL."""
    start = posixpath.commonprefix([posixpath.dirname(file) + "/" for file in files])
    return start[: start.rfind("/") + 1]


class FilesStore(Store):
    """Files that were given one by one, named from the folder that they share."""

    def __init__(self, files: Sequence[File]) -> None:
        self.path = shared_folder(files)[:-1]
        by_name = dict(sorted({encode(file[len(self.path) + 1 :]): file for file in files}.items()))
        self.origin, self._files = files[0], list(by_name.values())
        stamps = index_cache.pack_text(list(self.origin.overlapped(lambda file: file.stamp, self._files)))
        self.names = Names(Index(pack_names(list(by_name)) | {"stamps": stamps}))

    def read_at(self, position: int) -> bytes:
        return self._files[position].read(0, self._files[position].size)

    def window(self, position: int) -> Window:
        return Window(file := self._files[position], 0, file.size, file)


class _Folder(Store):
    def __init__(self, parent: Store, folder: str) -> None:
        self._parent, self._folder = parent, folder
        self.kind, self.origin, self.handle = parent.kind, parent.origin, parent.handle
        self.path, self.names = parent.where(folder), parent.names.under(folder)
        self._start = self.names.members.start - parent.names.members.start

    @property
    def top(self) -> Store:
        return self._parent.top

    def read_at(self, position: int) -> bytes:
        return self._parent.read_at(self._start + position)

    def stamp(self, positions: Array) -> str:
        return self._parent.stamp(self._start + positions)

    def window(self, position: int) -> Window | None:
        return self._parent.window(self._start + position)

    def storage_order(self, position: int) -> tuple[int, ...]:
        return self._parent.storage_order(self._start + position)

    def damage(self) -> Iterable[DataError]:
        return self._parent.damage()

    def where(self, name: str) -> str:
        return self._parent.where(f"{self._folder}/{name}")
