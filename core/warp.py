"""The pending geometry of a field: an axis-aligned affine map between two canvases."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import BLACK, Array, Box, Colour, Size
from viewgrain.core.native import Filter

# Rounding can put a position that should be an integer just below or above it.
EPSILON = 1e-7


class Border(NamedTuple):
    """Padding: output pixels outside `box` get `fill`, because some step's window reached beyond its canvas."""

    box: Box
    fill: Colour
    mask_fill: float = 0


class Warp(NamedTuple):
    """Maps (x, y) on the `source` canvas to (x sx + tx, y sy + ty) on a canvas of `size`.

    A canvas spans [0, width] x [0, height], so its first pixel's centre is (0.5, 0.5).
    A negative scale mirrors. Pictures are resampled once, with the last `filter` that a step chose, or else
    bilinearly.
    """

    source: Size
    size: Size
    sx: float = 1.0
    sy: float = 1.0
    tx: float = 0.0
    ty: float = 0.0
    borders: tuple[Border, ...] = ()
    filter: Filter | None = None

    @classmethod
    def window(cls, source: Size, box: Box, size: Size, fill: Colour = BLACK, mask_fill: float = 0) -> Warp:
        """Returns the warp that maps `box` onto a canvas of `size`.

        The box may be fractional, reversed (which mirrors), or reach outside the source (which pads).
        """
        (x0, y0, x1, y1), (height, width) = box, source
        sx, sy = size[1] / (x1 - x0), size[0] / (y1 - y0)
        warp = cls(source, size, sx, sy, -x0 * sx, -y0 * sy)
        if not (0 <= x0 <= width and 0 <= x1 <= width and 0 <= y0 <= height and 0 <= y1 <= height):
            return warp._replace(borders=(Border(warp.box((0, 0, width, height)), fill, mask_fill),))
        return warp

    @classmethod
    def resize(cls, source: Size, size: Size) -> Warp:
        return cls(source, size, size[1] / source[1], size[0] / source[0])

    @classmethod
    def mirror(cls, size: Size) -> Warp:
        return cls(size, size, sx=-1.0, tx=size[1])

    def then(self, step: Warp) -> Warp:
        """Returns the composition that applies this warp first and `step` second."""
        borders = step.borders
        if self.borders:
            borders = (*(border._replace(box=step.box(border.box)) for border in self.borders), *borders)
        return Warp(
            self.source,
            step.size,
            self.sx * step.sx,
            self.sy * step.sy,
            self.tx * step.sx + step.tx,
            self.ty * step.sy + step.ty,
            borders,
            self.filter if step.filter is None else step.filter,
        )

    @property
    def only_resizes(self) -> bool:
        """Whether the output shows the whole source and nothing else, unmirrored."""
        (height, width), (source_height, source_width) = self.size, self.source
        errors = self.tx, self.ty, self.sx * source_width - width, self.sy * source_height - height
        return max(map(abs, errors)) < EPSILON

    def points(self, xy: Array) -> Array:
        return np.asarray(xy * (self.sx, self.sy) + (self.tx, self.ty))

    def box(self, box: Box) -> Box:
        xa, xb = box[0] * self.sx + self.tx, box[2] * self.sx + self.tx
        ya, yb = box[1] * self.sy + self.ty, box[3] * self.sy + self.ty
        return min(xa, xb), min(ya, yb), max(xa, xb), max(ya, yb)

    def matrix(self) -> Array:
        return np.array([[self.sx, 0, self.tx], [0, self.sy, self.ty], [0, 0, 1]])

    def covered(self, *borders: Border) -> tuple[int, int, int, int]:
        """Returns the range (x0, y0, x1, y1) of output pixels whose centres lie inside all of `borders`."""
        x0, y0, (y1, x1) = 0, 0, self.size
        for box, _, _ in borders:
            left, top, right, bottom = (math.ceil(edge - 0.5 - EPSILON) for edge in box)
            x0, y0, x1, y1 = max(x0, left), max(y0, top), min(x1, right), min(y1, bottom)
        return x0, y0, max(x0, x1), max(y0, y1)
