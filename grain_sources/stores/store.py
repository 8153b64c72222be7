"""The contract between where bytes are kept and what they mean."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.names import Names


class Store(abc.ABC):
    """Bytes by name. A store is picklable, and its reads are safe in threads.

    Attributes:
        path: Where the store is, for messages.
        names: Its files as a sorted sequence, with `/` between folders. Hidden files and system litter
            are left out, and an empty folder is listed as `folder/`.
    """

    path: str
    names: Names
    _kind = "directory"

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

    def where(self, name: str) -> str:
        """How to call a file in a message."""
        return f"{self.path}/{name}"

    def _read_rows(self, positions: Array, row_bytes: int) -> Array | None:
        """Files of one size as the rows of a uint8 array, or None if one has another size."""
        files = [self.read_at(position) for position in positions.tolist()]
        if any(len(file) != row_bytes for file in files):
            return None
        return np.frombuffer(bytearray().join(files), np.uint8).reshape(len(files), row_bytes)

    def _under(self, folder: str) -> Store:
        return _Folder(self, folder)

    def _cached(self, key: str, build: Callable[[], Mapping[str, Array]], stamp: str = "") -> Index:
        """An index that depends only on this store's names and on `stamp`."""
        return index_cache.cached(f"{key} {self.path}", f"{self.names.digest} {stamp}", build)

    def _cached_from_files(self, key: str, build: Callable[[], Mapping[str, Array]]) -> Index:
        """An index that also depends on the content of the files at the positions in its array `files`."""

        def stamp(files: Array) -> Array:
            return index_cache.pack_text([self.names.digest, self._stamp(files.tolist())])

        def is_current(index: Index) -> bool:
            same_names = index_cache.unpack_text(index["contents"])[0] == self.names.digest
            return same_names and np.array_equal(index["contents"], stamp(index["files"]))

        def stamped() -> Mapping[str, Array]:
            arrays = build()
            return {**arrays, "contents": stamp(arrays["files"])}

        return index_cache.cached(f"{key} {self.path}", is_current, stamped)

    def _stamp(self, positions: Iterable[int]) -> str:
        """Changes when one of these files does. An archive's names already change with any of its content."""
        return ""

    def _check_size(self, position: int, size: int) -> None:
        if size > MAX_MEMBER_BYTES:
            raise DataError(
                self.where(self.names[position]),
                f"it holds {size:,} bytes, and the limit for one file is {MAX_MEMBER_BYTES:,}",
                "Remove it from the dataset.",
            )


class _Folder(Store):
    def __init__(self, parent: Store, folder: str) -> None:
        self._parent, self._folder, self._kind = parent, folder, parent._kind
        self.path, self.names = parent.where(folder), parent.names.under(folder)
        self._start = self.names.members.start - parent.names.members.start

    def read_at(self, position: int) -> bytes:
        return self._parent.read_at(self._start + position)

    def _stamp(self, positions: Iterable[int]) -> str:
        return self._parent._stamp(self._start + position for position in positions)

    def where(self, name: str) -> str:
        return self._parent.where(f"{self._folder}/{name}")
