"""Rows of one HDF5 dataset, read and decompressed outside h5py's lock where the storage allows it."""

from __future__ import annotations

import array
import contextlib
import importlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, met_in
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.core.native.rasters import inflate_rows
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import Cursor, File
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.retries import is_storage_failure
from viewgrain.grain_sources.files.session import current_session

_DEFLATE, _SHUFFLE, _FLETCHER32, _LZF = 1, 2, 3, 32000
_UNWRITTEN = -1
_FEW_CHUNKS = 2**22


class _Dataset:
    """An h5py dataset, opened through a file object so that HDF5 takes no file lock."""

    def __init__(self, file: File, name: str, needs_plugin: bool) -> None:
        self._cursor, self._where, self._remedy = Cursor(file), f"{file}: {name}", "Copy the file again."
        if needs_plugin:
            try:
                importlib.import_module("hdf5plugin")  # The import registers its filters, in this process only.
                self._remedy = "If its filter is not among hdf5plugin's, rewrite the file with h5repack."
            except ImportError:
                self._remedy = "Its filter may need the package hdf5plugin. Install that."
        with self._reporting():
            self._dataset = importlib.import_module("h5py").File(self._cursor, "r")[name]

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            if is_storage_failure(error):
                raise
            raise DataError(self._where, f"it cannot be read ({error})", self._remedy) from None
        finally:
            self._cursor.raise_failure()

    def read(self, index: Any) -> Any:
        with self._reporting():
            return self._dataset[index]


class Rows:
    """An HDF5 dataset indexed along its first axis. Rows are returned in native byte order.

    Attributes:
        advice: Why reading is slow, or "" if it is not.
    """

    def __init__(self, file: File, dataset: Any) -> None:
        import h5py

        self._file, self.name, self.shape, self.dtype = file, dataset.name.lstrip("/"), dataset.shape, dataset.dtype
        self._where = f"{file}: {self.name}"
        storage = dataset.id.get_create_plist()
        storage.fill_value_defined()  # It raises if that value's size is damaged, where reading it would crash.
        if dataset.is_virtual or storage.get_external_count():
            raise DataError(self._where, "its values lie in other files", "Copy them into one with h5repack.")
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._chunk = dataset.chunks
        if max(self._row_bytes, math.prod(self._chunk or ()) * self.dtype.itemsize) > MAX_MEMBER_BYTES:
            raise DataError(
                self._where, f"a row or chunk is over the limit of {MAX_MEMBER_BYTES:,} bytes", "Check the file."
            )
        self._filters = [storage.get_filter(i)[0] for i in range(storage.get_nfilters())]
        needs_plugin = not set(self._filters) <= {_DEFLATE, _SHUFFLE, _FLETCHER32, _LZF}
        self._in_place = self._on_disk = Handle(_Dataset, file, self.name, needs_plugin)
        if file.fits_on_disk():  # Use a local copy, since h5py's lock would serialise remote requests.
            self._on_disk = file.handle(_Dataset, self.name, needs_plugin)
        self._offset = self._chunks = None
        self._last: tuple[int, Array] | None = None
        self.advice = ""
        if self.dtype.kind in "biuf" and h5py.h5t.py_create(self.dtype, logical=True) == dataset.id.get_type():
            if self._chunk is None:
                # After a user block, HDF5 gives an offset even to a column that was never written.
                self._offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
            elif not needs_plugin and self._are_chunks_listable(dataset):
                self._fill = dataset.fillvalue
                self._chunks = index_cache.cached(f"hdf5 {self._where}", file.stamp, lambda: self._list_chunks(dataset))
        if self._row_bytes >= 1024 and self._chunk and self._chunk[0] > 1:
            self.advice = f"{self.name} has chunks of {self._chunk}, so each record read decodes {self._chunk[0]}."
        elif self._offset is None and self._chunks is None and (self._row_bytes >= 1024 or self.dtype.hasobject):
            self.advice = f"{self.name} is read under h5py's lock, one thread at a time."

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def _grid(self) -> list[int]:
        return [-(-side // chunk) for side, chunk in zip(self.shape, self._chunk, strict=True)]

    def _are_chunks_listable(self, dataset: Any) -> bool:
        # With one unlimited axis that is not the first, HDF5 may list chunks at the wrong places.
        if dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None:
            return False
        # A header may claim any number of chunks, but each that was written takes room in the file.
        return math.prod(self._grid()) <= max(_FEW_CHUNKS, self._file.size // 8)

    def _list_chunks(self, dataset: Any) -> dict[str, Array]:
        table = np.full((3, *self._grid()), _UNWRITTEN, np.int64)
        listed = array.array("q")
        dataset.id.chunk_iter(lambda c: listed.extend((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset)))
        chunks = np.asarray(listed).reshape(-1, 3 + len(self.shape))
        table[(slice(None), *(chunks[:, 3:] // self._chunk).T)] = chunks[:, :3].T
        offsets, sizes, skipped = table.reshape(3, -1)
        return {"offsets": offsets, "sizes": sizes.astype(np.uint32), "skipped": skipped.astype(np.uint8)}

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: int) -> Any:
        try:
            return self._row(index)
        except DataError as error:
            met_in(index, error)
            raise

    def _row(self, index: int) -> Any:
        if self._offset is not None:
            data = self._file.read(self._offset + index * self._row_bytes, self._row_bytes)
            row = np.frombuffer(data, self.dtype).reshape(self.shape[1:])[()]
        elif self._chunks is not None:
            number, inner = divmod(index, self._chunk[0])
            last = self._last  # Sequential reads reuse the last slab.
            if last is None or last[0] != number:
                last = number, self._slab(number, index)
                self._last = last if self._chunk[0] > 1 else None
            row = last[1][inner].copy() if self._chunk[0] > 1 else last[1][0]
        else:
            row = self._through_h5py(index)
        return row.astype(row.dtype.newbyteorder("="), copy=False) if isinstance(row, np.ndarray) else row

    @property
    def written(self) -> int:
        """The number of rows before the first whose storage was never written."""
        if self._chunks is None or not len(gaps := np.flatnonzero(self._chunks["offsets"] == _UNWRITTEN)):
            return len(self)
        return int(gaps[0] // math.prod(self._grid()[1:]) * self._chunk[0])

    def take(self, indices: Array) -> Array:
        """Returns these numeric rows, stacked. Rows that are one deflate chunk each take one call of the kernel."""
        is_direct = self._filters == [_DEFLATE] and self._chunk == (1, *self.shape[1:]) and self.dtype.isnative
        if is_direct and self._chunks is not None and not self._chunks["skipped"][indices].any():
            offsets, sizes = (self._chunks[column][indices].tolist() for column in ("offsets", "sizes"))
            with contextlib.suppress(ValueError, DataError):  # The loop below names the bad row.
                if (rows := inflate_rows(list(self._file.read_each(offsets, sizes)), self._row_bytes)) is not None:
                    return np.ndarray((len(indices), *self.shape[1:]), self.dtype, rows)
        output = np.empty((len(indices), *self.shape[1:]), self.dtype.newbyteorder("="))
        for row, index in enumerate(indices.tolist()):
            output[row] = self[index]
        return output

    def across(self, index: int) -> Any:
        """Returns `dataset[..., index]`, read through h5py."""
        return self._through_h5py((..., index))

    def _through_h5py(self, index: Any) -> Any:
        """Reads in place while the dataset is being opened, so that opening never downloads a whole file."""
        return (self._in_place if current_session() else self._on_disk).use(_Dataset.read, index)

    def whole(self) -> Array:
        if (size := len(self) * self._row_bytes) > MAX_MEMBER_BYTES:
            cause = f"it has {size:,} bytes, and the limit for a column that is read whole is {MAX_MEMBER_BYTES:,}"
            raise DataError(self._where, cause, "Check the file.")
        return np.asarray(self._in_place.use(_Dataset.read, slice(None)))

    def _slab(self, number: int, index: int) -> Array:
        """Returns the rows in the `number`-th layer of chunks along the first axis. `index` is for error messages."""
        grid = self._grid()[1:]
        if math.prod(grid) == 1 and self._chunk[1:] == self.shape[1:]:
            return self._decoded(number, index)
        slab = np.empty((self._chunk[0], *self.shape[1:]), self.dtype)
        for k, cell in enumerate(itertools.product(*map(range, grid)), number * math.prod(grid)):
            target = slab[
                (slice(None), *(slice(c * s, (c + 1) * s) for c, s in zip(cell, self._chunk[1:], strict=True)))
            ]
            target[...] = self._decoded(k, index)[tuple(map(slice, target.shape))]  # Edge chunks are stored whole.
        return slab

    def _decoded(self, chunk: int, index: int) -> Array:
        assert self._chunks is not None
        offset, size, skipped = (self._chunks[column].item(chunk) for column in ("offsets", "sizes", "skipped"))
        if offset == _UNWRITTEN:
            return np.full(self._chunk, self._fill, self.dtype)
        data: Any = self._file.read(offset, size)
        most = math.prod(self._chunk) * self.dtype.itemsize + 4
        try:
            for position, kind in reversed(list(enumerate(self._filters))):
                if not skipped >> position & 1:
                    data = self._undo(kind, data, most)
            return np.frombuffer(data, self.dtype).reshape(self._chunk)
        except (RuntimeError, ValueError) as error:
            raise DataError(
                f"{self._where}, row {index}", f"the chunk is corrupt ({error})", "Copy the file again."
            ) from None

    def _undo(self, kind: int, data: bytes, most: int) -> bytes | bytearray:
        if kind == _DEFLATE:
            return imagecodecs.deflate_decode(data, out=most)
        if kind == _LZF:
            return imagecodecs.lzf_decode(data, out=most)
        if kind == _SHUFFLE:
            whole = len(data) - len(data) % self.dtype.itemsize
            return (
                np.frombuffer(data, np.uint8, whole).reshape(self.dtype.itemsize, -1).T.copy().tobytes() + data[whole:]
            )
        if imagecodecs.h5checksum_fletcher32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("wrong checksum")
        return data[:-4]
