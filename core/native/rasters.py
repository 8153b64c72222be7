"""Calls to the kernels for PNG, EXR, nearest-neighbour sampling, point maps and varints. `rasters.h` describes each."""

from __future__ import annotations

import ctypes
import enum
import struct
from collections.abc import Sequence

import numpy as np

from viewgrain.core.arrays import Array, Region, Size
from viewgrain.core.native import DONE, NO_MEMORY, library

SPARE_BYTES, EXR_LINES = 32, 16
_EXR, _SAMPLING, _DEPTH_MAP = map(struct.Struct, ("PPP6i", "Pqqq Pqqq 6d 8i 4i 4i 4f", "Pii48sfi"))
_Region, _Totals = ctypes.c_int32 * 4, ctypes.c_double * 3
_POINTER, _BYTES = ctypes.c_void_p, ctypes.c_char_p

library.vg_unfilter.argtypes = _POINTER, *[ctypes.c_int32] * 4, _POINTER, ctypes.c_int
library.vg_exr_channel.argtypes, library.vg_sample.argtypes = (_BYTES, _POINTER), (_BYTES,)
library.vg_unproject.argtypes, library.vg_distances.argtypes = (_BYTES, _POINTER), (_BYTES, _POINTER, _POINTER)
library.vg_find_varints.argtypes = _POINTER, *[ctypes.c_int64] * 3, _POINTER
library.vg_find_varints.restype = ctypes.c_int64
library.vg_read_varints.argtypes = _POINTER, ctypes.c_int64, ctypes.c_int64, _POINTER


class Values(enum.IntEnum):
    AS_STORED = 0
    VECTORS = 1
    DEPTH_UINT16 = 2
    DEPTH_HALF = 3
    DEPTH_FLOAT = 4


DEPTHS = {np.dtype("u2"): Values.DEPTH_UINT16, np.dtype("f2"): Values.DEPTH_HALF, np.dtype("f4"): Values.DEPTH_FLOAT}
_FLOAT = np.dtype(np.float32)


def _is_done(status: int) -> bool:
    if status == NO_MEMORY:
        raise MemoryError
    return status == DONE


def _require(condition: object, kernel: str) -> None:
    if not condition:
        raise ValueError(f"The arrays do not fit the kernel for {kernel}.")


def unfilter(
    lines: Array, size: Size, pixel_bytes: int, sample_bytes: int, region: Region, *, portable: bool = False
) -> Region | None:
    """Unfilters a PNG's inflated bytes in place. Returns the box of nonzero pixels in `region`, or None if damaged."""
    (height, width), box = size, _Region(*region)
    fits = 0 <= region[0] < region[2] <= width and 0 <= region[1] < region[3] <= height and 0 < pixel_bytes <= 8
    _require(fits and lines.nbytes >= height * (1 + width * pixel_bytes) + SPARE_BYTES, "PNG")
    status = library.vg_unfilter(lines.ctypes.data, height, width, pixel_bytes, sample_bytes, box, portable)
    return (box[0], box[1], box[2], box[3]) if _is_done(status) else None


def exr_channel(
    inflated: Array, offsets: Sequence[int], line_bytes: int, start: int, plane: Array, *, portable: bool = False
) -> Region:
    """Fills `plane` with the channel at byte `start` of each line. Returns the box of its nonzero samples."""
    height, length, box = len(plane), plane.strides[0], _Region()
    last = offsets[-1] + ((height - 1) % EXR_LINES + 1) * line_bytes
    ends = last, max(offsets[:-1]) + EXR_LINES * line_bytes if offsets[1:] else 0
    fits = len(offsets) == -(-height // EXR_LINES) and min(offsets) >= 0 and max(ends) <= inflated.nbytes
    _require(fits and plane.flags.c_contiguous and 0 <= start <= line_bytes - length, "EXR")
    table = np.array(offsets, np.int64)
    addresses = inflated.ctypes.data, table.ctypes.data, plane.ctypes.data
    channel = _EXR.pack(*addresses, height, plane.itemsize, line_bytes, start, length, portable)
    _is_done(library.vg_exr_channel(channel, box))
    return box[0], box[1], box[2], box[3]


def sample(
    source: Array,
    corner: tuple[int, int],
    picture: Size,
    affine: Sequence[float],
    covered: Region,
    target: Array,
    values: Values = Values.AS_STORED,
    factors: Sequence[float] = (1, 0, 0, 1),
    *,
    portable: bool = False,
) -> None:
    """Samples `source`, (H, W) or (H, W, C), which lies at `corner` (left, top) of a picture of zeros."""
    if source.ndim == 2:
        source, target = source[..., None], target[..., None]
    (rows, columns, channels), (height, width, wanted), (left, top) = source.shape, target.shape, corner
    if channels > 1 and source.strides[2] != source.itemsize:
        source = np.ascontiguousarray(source)
    if values == Values.AS_STORED:
        fits = source.dtype == target.dtype and not source.dtype.hasobject
    elif values == Values.VECTORS:
        fits = source.dtype == target.dtype == _FLOAT and channels == 2
    else:
        fits = DEPTHS.get(source.dtype) == values and target.dtype == _FLOAT and channels == 1
    is_inside = min(covered) >= 0 and covered[2] <= width and covered[3] <= height
    _require(fits and is_inside and channels == wanted and target.flags.writeable, "sampling")
    memory = source.ctypes.data, *source.strides, target.ctypes.data, *target.strides
    places = left, top, left + columns, top + rows, *covered, picture[1], picture[0], width, height
    sampling = _SAMPLING.pack(*memory, *affine, *places, channels, source.itemsize, values, portable, *factors)
    _is_done(library.vg_sample(sampling))


def find_varints(packed: Array, each: int, rows: int) -> tuple[list[int], int]:
    """Returns where each of `rows` runs of `each` numbers starts in the bytes `packed`, and how many numbers it has."""
    _require(packed.flags.c_contiguous and 0 < each * rows < 2**62, "varints")
    starts = np.empty(rows, np.int64)
    count = library.vg_find_varints(packed.ctypes.data, packed.nbytes, each, rows, starts.ctypes.data)
    return starts.tolist(), count


def read_varints(packed: Array, shape: tuple[int, ...]) -> Array | None:
    """Returns the first numbers in the bytes `packed` as uint16, or None if one is missing or too large."""
    _require(packed.flags.c_contiguous, "varints")
    values = np.empty(shape, np.uint16)
    return (
        values
        if _is_done(library.vg_read_varints(packed.ctypes.data, packed.nbytes, values.size, values.ctypes.data))
        else None
    )


def _depth_map(depth: Array, matrix: Array, output: Array, channels: int, scale: float, portable: bool) -> bytes:
    are_floats = all(each.dtype == _FLOAT and each.flags.c_contiguous for each in (depth, matrix, output))
    _require(are_floats and matrix.shape == (3, 4) and output.size == channels * depth.size, "points")
    return _DEPTH_MAP.pack(depth.ctypes.data, *depth.shape, matrix.tobytes(), scale, portable)


def unproject(depth: Array, matrix: Array, scale: float, points: Array, *, portable: bool = False) -> None:
    library.vg_unproject(_depth_map(depth, matrix, points, 3, scale, portable), points.ctypes.data)


def distances(depth: Array, matrix: Array, output: Array, *, portable: bool = False) -> tuple[int, float, float]:
    """Fills `output` with the points' distances from the origin. Returns their number, their sum and the largest."""
    totals = _Totals()
    library.vg_distances(_depth_map(depth, matrix, output, 1, 1, portable), output.ctypes.data, totals)
    return int(totals[0]), totals[1], totals[2]
