"""Memory for whole batches, and fast copies into it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]

ALIGNMENT = 64  # What JAX needs to take an array without a copy.
SMALL = 2**15  # Below this many elements or bytes, a fast path costs more to set up than it saves.
_FEW_CHANNELS = 8

_allocator: contextvars.ContextVar[Allocator] = contextvars.ContextVar("allocator", default=np.empty)


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Like `np.empty`, but inside `taken_from` the memory comes from that allocator."""
    return _allocator.get()(shape, np.dtype(dtype))


@contextlib.contextmanager
def taken_from(allocator: Allocator) -> Iterator[None]:
    """Makes `empty` use `allocator`. A loader does this while a step produces a whole batch."""
    token = _allocator.set(allocator)
    try:
        yield
    finally:
        _allocator.reset(token)


def contiguous(array: Array) -> Array:
    """Returns `array` in C order. OpenCV interleaves or separates a few channels several times faster than NumPy."""
    if array.flags.c_contiguous or array.ndim < 3 or array.size < SMALL or array.dtype not in (np.uint8, np.float32):
        return np.ascontiguousarray(array)
    output, (first, middle, last) = empty(array.shape, array.dtype), array.shape[-3:]
    if last <= _FEW_CHANNELS and (planes := np.moveaxis(array, -1, -3)).flags.c_contiguous:
        cv2.merge(
            list(planes.reshape(-1, last, first * middle).swapaxes(0, 1)), output.reshape(-1, first * middle, last)
        )
    elif first <= _FEW_CHANNELS and (pixels := np.moveaxis(array, -3, -1)).flags.c_contiguous:
        cv2.split(
            pixels.reshape(-1, middle * last, first), list(output.reshape(-1, first, middle * last).swapaxes(0, 1))
        )
    else:
        output[...] = array
    return output
