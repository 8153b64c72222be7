"""Nearest-neighbour sampling, for values that must not be blended: masks, depth and flow."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.warp import EPSILON, Warp


class Centres(NamedTuple):
    """The stored rows and columns under a warp's output pixel centres, starting at output pixel (`left`, `top`)."""

    rows: Array
    columns: Array
    left: int
    top: int
    size: Size

    def placed(self, rows: Array) -> Array:
        """Returns the output, given the stored rows that `self.rows` names. It is 0 outside the picture."""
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


def sampled(values: Array, warp: Warp) -> Array:
    """Returns, for each output pixel, the value under its centre, or 0 outside the picture."""
    under = centres((values.shape[0], values.shape[1]), warp)
    return under.placed(values.take(under.rows, axis=0))
