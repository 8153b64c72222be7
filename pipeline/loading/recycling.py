"""Reuses the memory of batches that are gone. New pages take longer to map than to fill."""

from __future__ import annotations

import math
import weakref

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.pipeline.loading.collate import Form, Path

ALIGNMENT = 64  # What JAX needs to take an array without a copy.
_LEAST_BYTES, _SPARE_BATCHES = 2**17, 2


class Recycler:
    def __init__(self) -> None:
        self._spare: dict[int, Array] = {}  # By id, the oldest first. Any thread may add one at any time.

    def allocate(self, form: Form, rows: int) -> dict[Path, Array]:
        arrays, large = {}, 0
        for path, shape, dtype in form:
            if (size := rows * math.prod(shape) * dtype.itemsize) < _LEAST_BYTES:
                arrays[path] = np.empty((rows, *shape), dtype)
            else:
                arrays[path], large = np.ndarray((rows, *shape), dtype, self._lent(size)), large + 1
        for key in list(self._spare)[::-1][_SPARE_BATCHES * large :]:
            self._spare.pop(key, None)
        return arrays

    def _lent(self, size: int) -> Array:
        """Returns bytes that come back once no array uses them."""
        fitting = [(len(block), key) for key, block in self._spare.copy().items() if size <= len(block) <= 2 * size]
        if (block := self._spare.pop(min(fitting)[1], None) if fitting else None) is None:
            block = np.empty(size + ALIGNMENT, np.uint8)
            block = block[-block.ctypes.data % ALIGNMENT :][:size]
        lent = np.frombuffer(block.data, np.uint8)  # Views of it refer to it, and not to the block.
        weakref.finalize(lent, _give_back, weakref.ref(self), block).atexit = False
        return lent


def _give_back(recycler: weakref.ref[Recycler], block: Array) -> None:
    if (alive := recycler()) is not None:
        alive._spare[id(block)] = block
