"""Rows of one HDF5 dataset, read and decompressed outside h5py's lock where the storage allows it."""

from __future__ import annotations

import array
import contextlib
import itertools
import math
import os
from typing import Any

import imagecodecs
import numpy as np

from viewgrain.core import memory
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources import paths
from viewgrain.grain_sources.files import copies, index_cache, urls
from viewgrain.grain_sources.files import reading as remote
from viewgrain.grain_sources.files.handles import Handle, OpenFile
from viewgrain.grain_sources.files.urls import Unreachable, Url

_DEFLATE, _SHUFFLE, _FLETCHER32, _LZF = 1, 2, 3, 32000
_UNWRITTEN = -1


def _open_with_h5py(path: str) -> Any:
    import h5py

    return h5py.File(remote.Stream(path) if isinstance(path, Url) else _Stream(path), "r")


class _Stream(OpenFile):
    """A file object for h5py, which then takes no file lock and closes nothing of ours."""

    _position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count


def _open_dataset(file: Handle[Any], name: str) -> Any:
    return file.get()[name]


def _open_copied_dataset(path: str, url: str, name: str) -> Any:
    return _open_with_h5py(path)[name]


class Hdf5Handles:
    """What the columns of one file share."""

    def __init__(self, path: str) -> None:
        self.path, self.raw, self.h5py = path, Handle(OpenFile, path), Handle(_open_with_h5py, path)


class Rows:
    """`rows[i]`, in native byte order.

    Attributes:
        advice: Why reading is slow, if it is.
    """

    def __init__(self, file: Hdf5Handles, dataset: Any) -> None:
        import h5py

        self._file, self.name, self.shape, self.dtype = file, dataset.name.lstrip("/"), dataset.shape, dataset.dtype
        self._where = f"{file.path}: {self.name}"
        storage = dataset.id.get_create_plist()
        if dataset.is_virtual or storage.get_external_count():
            raise DataError(self._where, "its values lie in other files", "Copy them into one with h5repack.")
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._chunk = dataset.chunks
        if max(self._row_bytes, math.prod(self._chunk or ()) * self.dtype.itemsize) > MAX_MEMBER_BYTES:
            raise DataError(
                self._where, f"a row or chunk is over the limit of {MAX_MEMBER_BYTES:,} bytes", "Check the file."
            )
        self._filters = [storage.get_filter(i)[0] for i in range(storage.get_nfilters())]
        self._dataset = Handle(_open_dataset, file.h5py, self.name)
        self._copy = None
        # Under h5py's lock requests cannot overlap, so its rows come from a local copy if that fits.
        if isinstance(file.path, Url) and file.path.facts.size <= copies.capacity():
            self._copy = copies.handle(_open_copied_dataset, file.path, self.name)
        self._offset = self._chunks = None
        self._last: tuple[int, Array] | None = None
        self.advice = ""
        if self.dtype.kind in "biuf" and h5py.h5t.py_create(self.dtype, logical=True) == dataset.id.get_type():
            if self._chunk is None:
                self._offset = dataset.id.get_offset()
            elif set(self._filters) <= {_DEFLATE, _SHUFFLE, _FLETCHER32, _LZF}:
                self._fill = dataset.fillvalue
                stamp = paths.stamp(file.path)
                self._chunks = index_cache.cached(f"hdf5 {self._where}", stamp, lambda: self._list_chunks(dataset))
        if self._row_bytes >= 1024 and self._chunk and self._chunk[0] > 1:
            self.advice = f"{self.name} has chunks of {self._chunk}, so each record read decodes {self._chunk[0]}."
        elif self._offset is None and self._chunks is None and (self._row_bytes >= 1024 or self.dtype.hasobject):
            self.advice = f"{self.name} is read under h5py's lock, one thread at a time."

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def _grid(self) -> list[int]:
        return [-(-side // chunk) for side, chunk in zip(self.shape, self._chunk, strict=True)]

    def _list_chunks(self, dataset: Any) -> dict[str, Array]:
        if math.prod(self._grid()) > 2**28:
            raise DataError(self._where, f"its shape {self.shape} is over the limit", "Check the file.")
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
        if self._offset is not None:
            data = self._file.raw.get().read(self._offset + index * self._row_bytes, self._row_bytes)
            row = np.frombuffer(data, self.dtype).reshape(self.shape[1:])[()]
        elif self._chunks is not None:
            number, inner = divmod(index, self._chunk[0])
            last = self._last  # In order, neighbours share a slab.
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
        """These rows of numbers, stacked. Where each is one deflated chunk, it inflates straight into place."""
        output = memory.empty((len(indices), *self.shape[1:]), self.dtype.newbyteorder("="))
        is_direct = self._filters == [_DEFLATE] and self._chunk == (1, *self.shape[1:]) and self.dtype.isnative
        if is_direct and self._chunks is not None and not self._chunks["skipped"][indices].any():
            read, inflate = self._file.raw.get().read, imagecodecs.deflate_decode
            offsets, sizes = (self._chunks[column][indices].tolist() for column in ("offsets", "sizes"))
            targets: Any = output.reshape(-1).view(np.uint8).reshape(-1, self._row_bytes)
            with contextlib.suppress(RuntimeError, ValueError):  # Row by row, the error names the row.
                chunks = zip(list(map(read, offsets, sizes)), targets, strict=True)
                if sum(len(inflate(data, out=target)) for data, target in chunks) == output.nbytes:
                    return output
        for row, index in enumerate(indices.tolist()):
            output[row] = self[index]
        return output

    def whole(self) -> Array:
        return np.asarray(self._through_h5py(slice(None)))

    def _through_h5py(self, index: int | slice) -> Any:
        copy = None if self._copy is None or isinstance(index, slice) or urls.current_session() else self._copy.get()
        try:
            return (self._dataset.get() if copy is None else copy)[index]
        except Unreachable:
            raise
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            unknown = set(self._filters) - {_DEFLATE, _SHUFFLE, _FLETCHER32, _LZF}
            remedy = "Its filter may need `import hdf5plugin`." if unknown else "Copy the file again."
            raise DataError(self._where, f"it cannot be read ({error})", remedy) from None

    def _slab(self, number: int, index: int) -> Array:
        """The rows that share their chunks with row `index`."""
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
        data: Any = self._file.raw.get().read(offset, size)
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
