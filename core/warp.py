"""The pending geometry of a field: an affine map between two canvases."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import BLACK, Array, Box, Colour, Region, Size
from viewgrain.core.native import Filter

# Rounding can put a position that should be an integer just below or above it.
EPSILON = 1e-7


class Border(NamedTuple):
    """Padding: output pixels outside `box` get `fill`, because some step's window reached beyond its canvas.

    Once it has been turned, `box` lies on an earlier canvas, and `onward` maps that to the output.
    """

    box: Box
    fill: Colour
    mask_fill: float | None = None
    """None gives each mask its own fill."""
    onward: Warp | None = None

    def moved(self, step: Warp) -> Border:
        if self.onward is None and not step.turns:
            return Border(step.box(self.box), self.fill, self.mask_fill)
        step = step._replace(borders=())
        return self._replace(onward=self.onward.then(step) if self.onward else step)


class Warp(NamedTuple):
    """Maps (x, y) on the `source` canvas to (sx x + kx y + tx, ky x + sy y + ty) on a canvas of `size`.

    A canvas spans [0, width] x [0, height], so its first pixel's centre is (0.5, 0.5).
    A negative scale mirrors. Pictures are resampled with the last `filter` that a step chose, or else bilinearly.
    """

    source: Size
    size: Size
    sx: float = 1.0
    sy: float = 1.0
    tx: float = 0.0
    ty: float = 0.0
    borders: tuple[Border, ...] = ()
    filter: Filter | None = None
    kx: float = 0.0
    ky: float = 0.0

    @classmethod
    def window(cls, source: Size, box: Box, size: Size, fill: Colour = BLACK, mask_fill: float | None = None) -> Warp:
        """Returns the warp that maps `box` onto a canvas of `size`.

        The box may be fractional, reversed (which mirrors), or reach outside the source (which pads).
        """
        (x0, y0, x1, y1), (height, width) = box, source
        sx, sy = size[1] / (x1 - x0), size[0] / (y1 - y0)
        warp = cls(source, size, sx, sy, -x0 * sx, -y0 * sy)
        if 0 <= x0 <= width and 0 <= x1 <= width and 0 <= y0 <= height and 0 <= y1 <= height:
            return warp
        return warp.padded(fill, mask_fill)

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def resize(source: Size, size: Size) -> Warp:
        return Warp(source, size, size[1] / source[1], size[0] / source[0])

    @classmethod
    def mirror(cls, size: Size) -> Warp:
        return cls(size, size, sx=-1.0, tx=size[1])

    @classmethod
    def of(cls, source: Size, size: Size, matrix: Array) -> Warp:
        """Returns the warp with the first two rows of `matrix`."""
        (sx, kx, tx), (ky, sy, ty) = matrix[:2].tolist()
        return cls(source, size, sx, sy, tx, ty, (), None, kx, ky)

    def padded(self, fill: Colour = BLACK, mask_fill: float | None = None) -> Warp:
        """Returns this warp, with a border wherever it shows what lies beyond its source."""
        return self._replace(borders=(Border((0, 0, self.source[1], self.source[0]), fill, mask_fill).moved(self),))

    def then(self, step: Warp) -> Warp:
        """Returns the composition that applies this warp first and `step` second."""
        source, _, sx, sy, tx, ty, borders, filter, kx, ky = self
        _, size, a, d, e, f, later, chosen, b, c = step
        return Warp(
            source,
            size,
            a * sx + b * ky,
            d * sy + c * kx,
            a * tx + b * ty + e,
            d * ty + c * tx + f,
            (*[border.moved(step) for border in borders], *later) if borders else later,
            filter if chosen is None else chosen,
            a * kx + b * sy,
            c * sx + d * ky,
        )

    def inverse(self) -> Warp:
        """It is written out, since LAPACK's last digits depend on the processor."""
        source, size, a, e, c, f, _, _, b, d = self
        area = a * e - b * d
        tx, ty = (b * f - c * e) / area, (c * d - a * f) / area
        return Warp(size, source, e / area, a / area, tx, ty, kx=-b / area, ky=-d / area)

    @property
    def mirrors(self) -> bool:
        return self.sx * self.sy < self.kx * self.ky

    @property
    def turns(self) -> bool:
        """Whether it rotates or shears."""
        return bool(self.kx or self.ky)

    @property
    def scales(self) -> tuple[float, float]:
        """The output's length of a unit step along the source's x, and along its y."""
        return math.hypot(self.sx, self.ky), math.hypot(self.kx, self.sy)

    @property
    def only_resizes(self) -> bool:
        """Whether the output shows the whole source and nothing else, unmirrored."""
        (height, width), (source_height, source_width) = self.size, self.source
        errors = self.tx, self.ty, self.kx, self.ky, self.sx * source_width - width, self.sy * source_height - height
        return max(map(abs, errors)) < EPSILON

    def points(self, xy: Array) -> Array:
        moved = xy * (self.sx, self.sy) + (self.tx, self.ty)
        return np.asarray(moved + xy[..., ::-1] * (self.kx, self.ky) if self.turns else moved)

    def box(self, box: Box) -> Box:
        """Returns the box around `box` in the output."""
        x0, y0, x1, y1 = box
        xa, xb, ya, yb = x0 * self.sx + self.tx, x1 * self.sx + self.tx, y0 * self.sy + self.ty, y1 * self.sy + self.ty
        (left, right), (top, bottom) = sorted((y0 * self.kx, y1 * self.kx)), sorted((x0 * self.ky, x1 * self.ky))
        return min(xa, xb) + left, min(ya, yb) + top, max(xa, xb) + right, max(ya, yb) + bottom

    def matrix(self) -> Array:
        return np.array([[self.sx, self.kx, self.tx], [self.ky, self.sy, self.ty], [0, 0, 1]])

    def covered(self, *borders: Border) -> Region:
        """Returns the range of output pixels whose centres lie inside those of `borders` that are not turned."""
        x0, y0, (y1, x1) = 0, 0, self.size
        for box, _, _, onward in borders:
            if onward is None:
                left, top, right, bottom = [math.ceil(edge - 0.5 - EPSILON) for edge in box]
                x0, y0, x1, y1 = max(x0, left), max(y0, top), min(x1, right), min(y1, bottom)
        x0, y0 = min(x0, self.size[1]), min(y0, self.size[0])
        return x0, y0, max(x0, x1), max(y0, y1)

    def paint(self, border: Border, target: Array, fill: Any) -> None:
        """Fills the pixels of `target`, an output of this warp, whose centres lie outside `border`."""
        if border.onward is None:
            left, top, right, bottom = self.covered(border)
            (line := np.empty_like(target[0]))[...] = fill  # NumPy repeats a line far faster than one colour.
            target[:top] = target[bottom:] = line
            target[top:bottom, :left], target[top:bottom, right:] = line[:left], line[right:]
            return
        back, (x0, y0, x1, y1) = border.onward.inverse(), border.box
        rows, columns = np.arange(self.size[0])[:, None] + 0.5, np.arange(self.size[1]) + 0.5
        x = (back.sx * columns + (back.tx + EPSILON)) + back.kx * rows
        y = (back.ky * columns + (back.ty + EPSILON)) + back.sy * rows
        target[(x < x0) | (x >= x1) | (y < y0) | (y >= y1)] = fill
