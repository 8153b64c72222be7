"""The two ways in which pixels move: antialiased for colour, by nearest centre for all else."""

from __future__ import annotations

import functools
import math
import threading
from typing import NamedTuple

import cv2
import cykooz_resizer as fir
import numpy as np

from viewgrain.core.arrays import Array, Box, Size
from viewgrain.core.warp import EPSILON, Warp


class _Resizer(threading.local):
    """One a thread: a resizer keeps scratch buffers."""

    def __init__(self) -> None:
        self.resizer = fir.Resizer()
        self.options = fir.ResizeOptions(fir.ResizeAlg.convolution(fir.FilterType.bilinear), use_alpha=False)


_local = _Resizer()
_PIXEL_TYPES = {(): fir.PixelType.U8, (3,): fir.PixelType.U8x3, (4,): fir.PixelType.U8x4}


def filter_reach(extent: float, count: int) -> int:
    """How many source pixels beyond a box of `extent` the filter reads to make `count` pixels."""
    return math.ceil(max(extent / count, 1.0) / 2) + 1


def antialiased(pixels: Array, box: Box, size: Size, copies: dict[object, fir.ImageData]) -> Array:
    """Resamples a fractional `box` of uint8 `pixels` with 1, 3 or 4 channels, as Pillow's bilinear filter does.

    The result may be read-only, or share memory with `pixels`. The resizer needs its own copy of a region:
    calls on the same `pixels` share those through `copies`.
    """
    x0, y0, x1, y1 = (round(edge) if abs(edge - round(edge)) < EPSILON else edge for edge in box)
    height, width = pixels.shape[:2]
    overhang = math.ceil(max(-x0, -y0, x1 - width, y1 - height))
    if overhang > 0:  # An output pixel can straddle the picture's edge.
        pixels = cv2.copyMakeBorder(pixels, overhang, overhang, overhang, overhang, cv2.BORDER_REPLICATE)
        x0, y0, x1, y1 = x0 + overhang, y0 + overhang, x1 + overhang, y1 + overhang
    if (y1 - y0, x1 - x0) == size and x0 == int(x0) and y0 == int(y0):
        return pixels[int(y0) : int(y1), int(x0) : int(x1)]

    reach_x, reach_y = filter_reach(x1 - x0, size[1]), filter_reach(y1 - y0, size[0])
    left, top = max(int(x0) - reach_x, 0), max(int(y0) - reach_y, 0)
    region = pixels[top : math.ceil(y1) + reach_y, left : math.ceil(x1) + reach_x]
    kind = _PIXEL_TYPES[pixels.shape[2:]]
    source = copies.get(key := (max(overhang, 0), left, top, *region.shape))
    if source is None:
        # A memoryview of rows copies each with one memcpy, where older NumPy goes byte by byte.
        data = region.reshape(len(region), -1).data.tobytes()
        source = copies[key] = fir.ImageData(region.shape[1], region.shape[0], kind, data)
    target = fir.ImageData(size[1], size[0], kind)
    x0, y0 = x0 - left, y0 - top
    _local.options.crop_box = fir.CropBox(
        x0, y0, _extent(x0, x1 - left, region.shape[1]), _extent(y0, y1 - top, region.shape[0])
    )
    _local.resizer.resize(source, target, _local.options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, *pixels.shape[2:])


def _extent(start: float, end: float, limit: int) -> float:
    """`end - start`, less a hair if adding it back to `start` would round past `limit`."""
    extent = end - start
    return extent if start + extent <= limit else extent - EPSILON


class Centres(NamedTuple):
    """The stored rows and columns under the centres of a warp's output pixels, from (`left`, `top`) on."""

    rows: Array
    columns: Array
    left: int
    top: int
    size: Size

    def placed(self, rows: Array) -> Array:
        """The output, given the values of `self.rows`. It is 0 outside the picture."""
        sampled: Array = rows.take(self.columns, axis=1, mode="clip")
        if sampled.shape[:2] == self.size:
            return sampled
        output = np.zeros((*self.size, *rows.shape[2:]), rows.dtype)
        output[self.top :, self.left :][: len(sampled), : len(self.columns)] = sampled
        return output


@functools.lru_cache(maxsize=32)
def centres(stored: Size, warp: Warp) -> Centres:
    warp = Warp.resize(stored, warp.source).then(warp)
    x0, y0, x1, y1 = warp.covered(*warp.borders)
    rows = np.floor((np.arange(y0, y1) + 0.5 - warp.ty) / warp.sy + EPSILON).astype(np.intp)
    columns = np.floor((np.arange(x0, x1) + 0.5 - warp.tx) / warp.sx + EPSILON).astype(np.intp)
    return Centres(np.minimum(np.maximum(rows, 0), stored[0] - 1), columns, x0, y0, warp.size)


def nearest(values: Array, warp: Warp) -> Array:
    """Gives each output pixel the value under its centre, or 0 outside the picture."""
    under = centres((values.shape[0], values.shape[1]), warp)
    return under.placed(values.take(under.rows, axis=0))
