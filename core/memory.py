"""Fast copies between orders of channels."""

from __future__ import annotations

import cv2
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.native import rasters

SMALL = 2**15  # Below this many elements or bytes, a fast path costs more to set up than it saves.
_FEW_CHANNELS = 8


def copy(array: Array, target: Array) -> None:
    """Copies into `target`. OpenCV interleaves or separates a few channels several times faster than NumPy."""
    if (
        array.strides != target.strides
        and array.ndim > 2
        and array.size >= SMALL
        and array.dtype in (np.uint8, np.float32)
    ):
        *_, height, width, channels = array.shape
        planes, wanted = (each.swapaxes(-1, -2).swapaxes(-2, -3) for each in (array, target))
        if planes.flags.c_contiguous and target.flags.c_contiguous:
            rows, pixels = planes.reshape(-1, channels, height * width), target.reshape(-1, height * width, channels)
            if array.dtype == target.dtype == np.float32 and not (channels % 8 or height * width % 8):
                rasters.interleave(rows, pixels)
                return
            if 1 < channels <= _FEW_CHANNELS:
                cv2.merge(list(rows.swapaxes(0, 1)), pixels)
                return
        if 1 < channels <= _FEW_CHANNELS and array.flags.c_contiguous and wanted.flags.c_contiguous:
            parts = wanted.reshape(-1, channels, height * width).swapaxes(0, 1)
            cv2.split(array.reshape(-1, height * width, channels), list(parts))
            return
    target[...] = array


def contiguous(array: Array) -> Array:
    """Returns `array` in C order."""
    if array.flags.c_contiguous:
        return array
    copy(array, output := np.empty(array.shape, array.dtype))
    return output
