"""Stores a converted dataset's `group_arrays`: one file per kind, from which a single group can be read.

The file holds a packed record for each group that has an array. Then come the offset of each group's record and the end
of the last one, and finally the count of those offsets. All these numbers are little-endian int64.

A large square matrix, there or in a `.npy` file, is read in parts.
"""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.serialising import serialise
from viewgrain.core.view import View
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.scattered import Pieces, pieces_of
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.records import encoding, npy_rows

PREFIX = "by_group_"
"""A table's name is this prefix followed by the kind of array."""

_MOST_READ_WHOLE, _HEAD = 2**18, 2**12
# How MessagePack begins a square array of floats: the dtype, the same 16-bit side twice, and the length of the data.
_DESCRIPTION = re.compile(rb"\xa5dtype\xa3(<f[248])\xa5shape\x92\xcd(..)\xcd\2\xa4data\xc6....", re.DOTALL)


@dataclass(frozen=True)
class Matrix:
    """A square matrix in a file. Only `matrix[row, columns]` and `matrix[rows, column]` index it, reading no more."""

    values: Window
    dtype: np.dtype[Any]
    shape: tuple[int, int]
    whole: Callable[[], Array]
    ndim = 2

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.whole(), dtype)

    @functools.cached_property
    def _pieces(self) -> Pieces:
        return pieces_of(self.values)

    def __getitem__(self, index: tuple[Any, Any]) -> Any:
        (rows, columns), size, side = index, self.dtype.itemsize, self.shape[1]
        if np.ndim(rows) == 0:
            return np.frombuffer(self._pieces([int(rows) * side * size], side * size), self.dtype)[columns]
        offsets = (rows.astype(np.int64) * side + columns) * size
        return np.frombuffer(self._pieces(offsets.tolist(), size), self.dtype)


def of_npy(file: Window) -> Array | Matrix:
    """Returns the array in a `.npy` file."""

    def whole() -> Array:
        return npy_rows.npy(file.read(0, file.size), file.where)

    if file.size <= _MOST_READ_WHOLE:
        return whole()
    header = npy_rows.header(io.BytesIO(file.read(0, _HEAD)), file.size, file.where)
    if header.is_fortran or header.dtype.kind not in "biuf" or header.shape != header.shape[:1] * 2:
        return whole()
    values = Window(file.holder, file.start + header.start, header.size, file.where)
    return Matrix(values, header.dtype, (header.shape[0], header.shape[1]), whole)


def write(file: IO[bytes], arrays: Iterable[Array | None]) -> None:
    edges = [0]
    for group, array in enumerate(arrays):
        edges.append(edges[-1] + (0 if array is None else file.write(encoding.pack(View(array=array), str(group)))))
    file.write(np.array([*edges, len(edges)], "<i8").tobytes())


def read(file: File, group: int) -> Array | Matrix | None:
    end, count = np.frombuffer(file.read(file.size - 16, 16), "<i8").tolist()
    if count < 1 or end != file.size - 8 * (1 + count):  # The last offset is where the offsets begin.
        raise truncated(file)
    if group + 1 >= count:
        return None
    start, stop = np.frombuffer(file.read(file.size - 8 * (1 + count - group), 16), "<i8").tolist()
    if start == stop:
        return None

    def whole() -> Array:
        view, name = encoding.unpack(file.read(start, max(stop - start, 0)), file)
        if name != str(group):
            raise truncated(file)
        return np.asarray(view["array"])

    # A matrix's values end its record, whose checksum only `whole` can test. What precedes them must be as expected.
    if stop - start > _MOST_READ_WHOLE and (found := _DESCRIPTION.search(head := file.read(start, _HEAD))):
        dtype, side = np.dtype(found[1].decode()), int.from_bytes(found[2])
        size = side * side * dtype.itemsize
        if found.end() + size == stop - start and head.startswith(serialise(str(group)), 9):
            return Matrix(Window(file, stop - size, size, file), dtype, (side, side), whole)
    return whole()
