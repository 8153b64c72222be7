"""`Store`, the interface through which layouts read files, and the stores for plain folders and files."""

from __future__ import annotations

import abc
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.core.text import decode_text, parse_json
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File, Listing, too_large
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.names import Names, encode, pack_names
from viewgrain.grain_sources.files.session import current_session
from viewgrain.grain_sources.files.window import Window


class Store(abc.ABC):
    """A read-only tree of files in a folder, an archive or an LMDB. It is picklable, and safe to read from threads.

    A file is identified by its name, or by its position, which is its index in `names`.

    Attributes:
        path: The store's location, for messages.
        names: The file names as a sorted sequence, with `/` between folders. Hidden and system files are left out, and
            an empty folder is listed as `folder/`.
        kind: "directory", "zip", "tar" or "lmdb".
        encoding: The encoding of its text files, if `vg.open` was given one.
    """

    path: str
    names: Names
    kind = "directory"
    origin: File
    encoding: str | None = None
    handle: Handle[Any] | None = None
    """The handle of the store's file, if reading needs that whole file on a local disk."""

    def in_encoding(self, encoding: str | None) -> Store:
        """Sets the encoding that `vg.open` was given, and returns the store to read."""
        self.encoding = encoding
        return self

    def read(self, name: str) -> bytes:
        """Returns the content of a file. Only names in `names` can be read, so none can lead outside the store."""
        return self.read_at(self.position(name))

    def text(self, name: str) -> str:
        """Returns the content of a text file."""
        return decode_text(self.read(name), self.where(name), self.encoding)

    def json(self, name: str) -> Any:
        """Parses a JSON file, which may be gzipped."""
        return parse_json(self.read(name), self.where(name), self.encoding)

    def position(self, name: str) -> int:
        """Returns the index of `name` in `names`, and raises `DataError` if it is absent."""
        position = self.names.find(name)
        if position is None:
            raise DataError(self.where(name), "no such file in the dataset", "Restore it.")
        return position

    @abc.abstractmethod
    def read_at(self, position: int) -> bytes:
        """Returns the content of `names[position]`. Unlike `read`, it needs no search."""

    def head(self, position: int, count: int) -> bytes:
        """Returns the start of `names[position]`: `count` bytes if that is cheap, and otherwise more, fewer or none."""
        window = self.window(position)
        return b"" if window is None else window.read(0, min(count, window.size))

    def window(self, position: int) -> Window | None:
        """Returns a reader of byte ranges of `names[position]`, or None if the file can only be read whole.

        The reader has `size` and `read(offset, count)`.
        """
        return None

    def storage_order(self, position: int) -> tuple[int, ...]:
        """Returns a key that sorts files as they are stored. In that order, one remote request fetches many files."""
        return (position,)

    def where(self, name: str) -> str:
        """Returns the full location of a file, for error messages."""
        return f"{self.path}/{name}"

    def read_rows(self, positions: Array, rows: Array) -> bool:
        """Reads files into the rows of a uint8 array. Returns False if any has another size."""
        for position, row in zip(positions.tolist(), rows, strict=True):
            if len(file := self.read_at(position)) != len(row):
                return False
            row.data[:] = file
        return True

    def under(self, folder: str) -> Store:
        """Returns a store of the files inside `folder`, with names relative to it."""
        return _Folder(self, folder)

    @property
    def top(self) -> Store:
        """The outermost store, if this one came from `under`. Otherwise it is this store."""
        return self

    def holding(self, name: str) -> Store | None:
        """Returns this store if it has the file `name`, or else `top` if that has it, or else None."""
        return next((store for store in (self, self.top) if name in store.names), None)

    def in_top(self, positions: Array | Sequence[int]) -> Array:
        """Converts positions in `names` to positions in `top.names`, which a catalog's `files` uses."""
        if isinstance(positions, range):
            positions = np.arange(positions.start, positions.stop, positions.step)
        return np.asarray(positions, np.int64) + self.names.members.start

    def every_file(self) -> dict[str, Array]:
        """Marks every file as read. Pass this method as a catalog's `files` if the layout reads them all."""
        return {"": self.in_top(range(len(self.names)))}

    def beside(self, name: str) -> File:
        """Returns the path `name` in the folder that contains this folder or archive. `read_file` reads it."""
        return self.origin.at(posixpath.dirname(self.path if self.kind == "directory" else self.origin)).child(name)

    def cached(self, key: str, build: Callable[[], Mapping[str, Array]], stamp: str = "") -> Index:
        """Returns the one-dimensional arrays from `build()`, cached on disk under `key` and this store's path.

        Index the result by an array's name. It is rebuilt when the store's names or `stamp` change.
        """
        return index_cache.cached(f"{key} {self.path}", f"{self.names.digest} {stamp} {self.encoding}", build)

    def cached_from_files(self, key: str, build: Callable[[], Mapping[str, Array]], stamp: str = "") -> Index:
        """Caches arrays like `cached`, but also rebuilds them when a file that they were built from changes.

        `build` must return those files' positions as the array `files`.
        """

        def stamp_of(files: Array) -> Array:
            return index_cache.pack_text([self.names.digest, stamp, self.encoding, self.stamp(files.astype(np.int64))])

        def is_current(index: Index) -> bool:
            same_names = index_cache.unpack_text(index["stamps"])[0] == self.names.digest
            return same_names and np.array_equal(index["stamps"], stamp_of(index["files"]))

        def stamped() -> Mapping[str, Array]:
            arrays = build()
            return {**arrays, "stamps": stamp_of(arrays["files"])}

        return index_cache.cached(f"{key} {self.path}", is_current, stamped)

    def stamp(self, positions: Array) -> str:
        """Returns a string that changes when any of these files does.

        It is empty for an archive, whose `names.digest` already changes with any of its content.
        """
        return ""

    def damage(self) -> Iterable[DataError]:
        """Yields errors for damage that reading the files would not report, or would crash on."""
        return ()


class FolderStore(Store):
    def __init__(self, folder: File) -> None:
        self.path, self.origin, self._listing = str(folder), folder, folder.listing()
        self.names = self._listing.names
        if session := current_session():
            session.found[Listing, folder] = self._listing

    def read_at(self, position: int) -> bytes:
        return self._listing.read_at(position)

    def head(self, position: int, count: int) -> bytes:
        return self._listing.head(position, count)

    def stamp(self, positions: Array) -> str:
        return self._listing.stamp(positions)

    def window(self, position: int) -> Window:
        file = self.origin.child(self.names[position])
        return Window(file, 0, file.size, file)


def shared_folder(files: Iterable[File]) -> str:
    """Returns the deepest folder that holds all the files, with a final slash.

    `commonpath` would break a URL's `//`.
    """
    start = posixpath.commonprefix([posixpath.dirname(file) + "/" for file in files])
    return start[: start.rfind("/") + 1]


class FilesStore(Store):
    """Files that were given one by one, named relative to their common folder."""

    def __init__(self, files: Sequence[File]) -> None:
        self.path = shared_folder(files)[:-1]
        by_name = dict(sorted({encode(file[len(self.path) + 1 :]): file for file in files}.items()))
        self.origin, self._files = files[0], list(by_name.values())
        stamps = index_cache.pack_text(list(self.origin.overlapped(lambda file: file.stamp, self._files)))
        self.names = Names(Index(pack_names(list(by_name)) | {"stamps": stamps}))

    def read_at(self, position: int) -> bytes:
        if (file := self._files[position]).size > MAX_MEMBER_BYTES:
            raise too_large(file, file.size)
        return file.read(0, file.size)

    def window(self, position: int) -> Window:
        return Window(file := self._files[position], 0, file.size, file)


class _Folder(Store):
    """One folder of another store."""

    def __init__(self, parent: Store, folder: str) -> None:
        self._parent, self._folder = parent, folder
        self.kind, self.origin, self.handle = parent.kind, parent.origin, parent.handle
        self.path, self.names, self.encoding = parent.where(folder), parent.names.under(folder), parent.encoding
        self._start = self.names.members.start - parent.names.members.start

    @property
    def top(self) -> Store:
        return self._parent.top

    def read_at(self, position: int) -> bytes:
        return self._parent.read_at(self._start + position)

    def head(self, position: int, count: int) -> bytes:
        return self._parent.head(self._start + position, count)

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
