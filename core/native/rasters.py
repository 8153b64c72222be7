"""Calls to the kernels that work on plain arrays, such as depth, masks and point maps. `rasters.h` describes each."""

from __future__ import annotations

import ctypes
import enum
import struct
from collections.abc import Sequence

import numpy as np

from viewgrain.core import native
from viewgrain.core.arrays import Array, Region, Size
from viewgrain.core.native import BYTES, FLOATS, Source, is_done, library

_SAMPLING, _DEPTH_MAPS, _REGIONS = map(struct.Struct, ("Pqqq 6d 4i ii 4f q", "PP4i", "PPPP4i"))
_SPARE_BYTES, _CHANGE = 320, struct.Struct("if")
_OVERLAPS, _Totals = struct.Struct("PPP qq 5d"), ctypes.c_double * 3
_POLYGONS = struct.Struct("6P q 6i")
_POINTER, _BYTES, _LONG, _INT = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int32

library.vg_unblend.argtypes = _POINTER, _LONG, _INT, _POINTER, _LONG, _INT, _INT
library.vg_unproject.argtypes = _BYTES, ctypes.c_float, _POINTER, _POINTER, _POINTER
library.vg_regions.argtypes, library.vg_distances.argtypes = (_BYTES,), (_BYTES, _INT, *[_POINTER] * 3)
# It takes less time than handing the GIL to another thread and back.
_overlaps = ctypes.PYFUNCTYPE(None, _BYTES, _BYTES, _LONG, _POINTER)(("vg_overlaps", library))
library.vg_fill_polygons.argtypes = (_BYTES,)
library.vg_jitter.argtypes = _POINTER, _POINTER, _LONG, _BYTES, _INT, _INT
library.vg_inflate_rows.argtypes = _BYTES, _BYTES, _LONG, _POINTER, _LONG, _INT
library.vg_interleave.argtypes = _POINTER, _POINTER, _BYTES, _INT
library.vg_find_varints.argtypes = _POINTER, _LONG, _LONG, _LONG, _POINTER
library.vg_find_varints.restype = _LONG
library.vg_read_varints.argtypes = _POINTER, _LONG, _LONG, _POINTER


class Change(enum.IntEnum):
    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3
    ADDITION = 4
    HSV_SATURATION = 5
    HSV_HUE = 6


class Values(enum.IntEnum):
    AS_STORED = 0
    VECTORS = 1
    DEPTH_UINT16 = 2
    DEPTH_HALF = 3
    DEPTH_FLOAT = 4


DEPTHS = {np.dtype("u2"): Values.DEPTH_UINT16, np.dtype("f2"): Values.DEPTH_HALF, np.dtype("f4"): Values.DEPTH_FLOAT}


def _require(condition: object, kernel: str) -> None:
    if not condition:
        raise ValueError(f"The arrays do not fit the kernel for {kernel}.")


def sampling(
    source: Source, affine: Sequence[float], covered: Region, target: Array, values: Values, factors: Sequence[float]
) -> bytes:
    """Packs one output of a task: `target`, (H, W) or (H, W, C), gets the values under its pixels' centres."""
    height, width, channels = (*target.shape, 1)[:3]
    if values == Values.AS_STORED:
        fits = source.dtype == target.dtype
    elif values == Values.VECTORS:
        fits = source.dtype == target.dtype == FLOATS and channels == 2
    else:
        fits = DEPTHS.get(source.dtype) == values and target.dtype == FLOATS and channels == 1
    is_inside = min(covered) >= 0 and covered[2] <= width and covered[3] <= height
    _require(fits and is_inside and channels == source.channels and target.flags.writeable, "sampling")
    strides = (*target.strides, 0)[:3]
    return _SAMPLING.pack(target.ctypes.data, *strides, *affine, *covered, height, width, *factors, values)


def unblend(depth: Array, rgba: Array) -> None:
    """Corrects float16 or float32 `depth` in place, along the outlines in the alpha of `rgba`."""
    fits = depth.dtype in (np.float16, FLOATS) and depth.strides[1] == depth.itemsize and depth.flags.writeable
    _require(fits and rgba.shape == (*depth.shape, 4) and rgba.strides[1:] == (4, 1), "outlines")
    library.vg_unblend(
        depth.ctypes.data, depth.strides[0], depth.itemsize, rgba.ctypes.data, rgba.strides[0], *depth.shape
    )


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
        if is_done(library.vg_read_varints(packed.ctypes.data, packed.nbytes, values.size, values.ctypes.data))
        else None
    )


def _are_floats(*arrays: Array) -> bool:
    return all(each.dtype == FLOATS and each.flags.c_contiguous for each in arrays)


def jitter(pixels: Array, changes: Sequence[tuple[Change, float]]) -> Array:
    """Returns uint8 RGB `pixels` after each (change, amount) in turn."""
    _require(pixels.dtype == BYTES and pixels.shape[-1:] == (3,), "colours")
    pixels, output = np.ascontiguousarray(pixels), np.empty(pixels.shape, BYTES)
    packed = b"".join([_CHANGE.pack(change, min(max(0, amount), 2**16)) for change, amount in changes])
    library.vg_jitter(pixels.ctypes.data, output.ctypes.data, pixels.size // 3, packed, len(changes), native.PORTABLE)
    return output


def inflate_rows(streams: Sequence[bytes], length: int) -> Array | None:
    """Returns uint8 (streams, `length`) from zlib streams, or None if one is damaged or has another length."""
    count, rows = len(streams), np.empty(len(streams) * length + _SPARE_BYTES, BYTES)
    packed, sizes = b"".join([*streams, bytes(_SPARE_BYTES)]), struct.pack(f"{count}q", *map(len, streams))
    status = library.vg_inflate_rows(packed, sizes, count, rows.ctypes.data, length, native.PORTABLE)
    return rows[:-_SPARE_BYTES].reshape(count, length) if is_done(status) else None


def interleave(planes: Array, target: Array) -> None:
    """Copies (rows, channels, pixels) to (rows, pixels, channels). 8 must divide the channels and the pixels."""
    rows, channels, pixels = planes.shape
    fits = target.shape == (rows, pixels, channels) and target.flags.writeable and not (channels % 8 or pixels % 8)
    _require(fits and _are_floats(planes, target), "interleaving")
    library.vg_interleave(planes.ctypes.data, target.ctypes.data, struct.pack("3q", *planes.shape), native.PORTABLE)


def _depth_maps(depth: Array, matrices: Array) -> bytes:
    _require(_are_floats(depth, matrices) and depth.ndim == 3 and matrices.shape == (len(depth), 3, 4), "points")
    return _DEPTH_MAPS.pack(depth.ctypes.data, matrices.ctypes.data, *depth.shape, native.PORTABLE)


def unproject(
    depth: Array, matrices: Array, scale: float, points: Array | None, scaled: Array | None, mask: Array | None
) -> None:
    """Fills the outputs that are given, from `depth` (V, H, W) and a matrix (3, 4) for each view."""
    outputs = (points, (*depth.shape, 3), FLOATS), (scaled, depth.shape, FLOATS), (mask, depth.shape, bool)
    for output, shape, dtype in outputs:
        _require(output is None or (output.flags.carray and (output.shape, output.dtype) == (shape, dtype)), "points")
    addresses = (None if output is None else output.ctypes.data for output, _, _ in outputs)
    library.vg_unproject(_depth_maps(depth, matrices), scale, *addresses)


def distances(depth: Array, matrices: Array, step: int = 1) -> tuple[Array, int, float, float]:
    """Returns every `step`-th pixel's distance from the origin, and the number, sum and largest of all points'."""
    maps, (views, height, width), totals = _depth_maps(depth, matrices), depth.shape, _Totals()
    survey, line = np.empty((views, -(-height * width // step)), FLOATS), np.empty(width, FLOATS)
    library.vg_distances(maps, step, survey.ctypes.data, line.ctypes.data, totals)
    return survey, int(totals[0]), totals[1], totals[2]


def overlaps(
    points: Array,
    poses: Array,
    K: Array,
    lens: Array | None,
    side: int,
    depth: Array | None = None,
    tolerance: float = 0,
) -> list[tuple[float, float, float]]:
    """Returns an `Overlap` of float64 `points` (N, 3) for each of `poses` (M, 3, 4)."""
    are_doubles = all(
        each.dtype == np.float64 and each.flags.c_contiguous for each in (points, lens) if each is not None
    )
    fits = points.shape[1:] == (3,) and poses.shape[1:] == (3, 4) and (lens is None or lens.shape == (9,))
    _require(
        are_doubles and fits and (depth is None or (_are_floats(depth) and depth.shape == (side, side))), "overlaps"
    )
    (fx, _, cx), (_, fy, cy), _ = K.tolist()
    addresses = (0 if each is None else each.ctypes.data for each in (points, lens, depth))
    job = _OVERLAPS.pack(*addresses, len(points), side, fx, fy, cx, cy, tolerance)
    _overlaps(job, poses.astype(float).tobytes(), len(poses), found := ctypes.create_string_buffer(24 * len(poses)))
    return list(struct.iter_unpack("3d", found))


def regions(planes: Array, depth: Array, centres: Array) -> Array:
    """Returns 1 + the index of the nearest of `centres` (N, C, 3) to each point (N, 3, H, W), or 0 without depth."""
    rows, height, width = depth.shape
    fits = planes.shape == (rows, 3, height, width) and centres.shape == (rows, centres.shape[1], 3)
    _require(fits and _are_floats(planes, depth, centres), "regions")
    labels = np.empty(depth.shape, np.int32)
    addresses = (each.ctypes.data for each in (planes, depth, centres, labels))
    library.vg_regions(_REGIONS.pack(*addresses, rows, height * width, centres.shape[1], native.PORTABLE))
    return labels


def fill_polygons(
    points: Array, ends: Array, objects: Array, count: int, size: Size, covered: Region, masks: Array | None
) -> Array:
    """Sets each ring's pixels in its object's plane of `masks`, if given. Returns the `count` objects' extents."""
    points, (ends, objects) = np.ascontiguousarray(points, np.float64), np.array([ends, objects], np.int64, order="C")
    fits = points.shape[1:] == (2,) and ends.min(initial=0) >= 0 and ends.max(initial=0) <= len(points)
    is_inside = 0 <= covered[0] <= covered[2] <= size[1] and 0 <= covered[1] <= covered[3] <= size[0]
    is_writable = masks is None or (masks.flags.carray and masks.shape == (count, *size) and masks.dtype == bool)
    _require(fits and is_inside and is_writable and objects.max(initial=-1) < count, "polygons")
    extents, toggles = np.zeros((count, 4), np.int32), np.zeros(size[1] + 1, BYTES)
    addresses = (0 if each is None else each.ctypes.data for each in (points, ends, objects, masks, extents, toggles))
    library.vg_fill_polygons(_POLYGONS.pack(*addresses, len(ends), *size, *covered))
    return extents
