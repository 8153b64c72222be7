"""GDR-Net's sampling grid for a crop, and the window of the frame that the crop reads.

The grid puts pixel centres at whole numbers, so its position x is x + 0.5 everywhere else in this package.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_view

# Pixels around a crop that filters may read before it is taken. It is enough for four 5 x 5 blurs.
_MARGIN = 8


class Window(NamedTuple):
    """A non-empty rectangle of whole pixels in a frame. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def cut(self, field: Raster, frame: Size) -> Array:
        """Renders only this window of `field`."""
        return field.warped(Warp.window(frame, self, self.size)).on_canvas(self.size)

    def as_image(self, pixels: Array, frame: Size, like: Image) -> Image:
        """Returns an image of the whole frame that is `pixels` in this window, and black elsewhere."""
        box = -self.left, -self.top, frame[1] - self.left, frame[0] - self.top
        return like.holding(pixels, Warp.window(self.size, box, frame)).replace(exif=False)


class Grid(NamedTuple):
    """The square that a crop samples: its centre (x, y) and its side, in the frame's pixels."""

    x: float
    y: float
    side: float

    @classmethod
    def of(cls, view: View, transform: object) -> Grid:
        sample = as_view(view, transform).fields
        if "bbox_center" not in sample or "scale" not in sample:
            raise ValueError(f"{type(transform).__name__} needs bbox_center and scale. Put DynamicZoom before it.")
        if "im_H" in sample and (int(sample["im_H"]), int(sample["im_W"])) != view.size:
            raise ValueError("The frame changed size after the zoom was chosen. Resize or crop before DynamicZoom.")
        x, y = sample["bbox_center"]
        return cls(float(x), float(y), float(sample["scale"]))

    def positions(self, size: int) -> tuple[Array, Array]:
        """Returns the frame's x for each output column, and its y for each output row."""
        steps = (np.arange(size) - size / 2) * (self.side / size)
        return self.x + steps, self.y + steps

    def matrix(self, size: int) -> Array:
        """Returns the affine matrix (3, 3) from frame positions to output positions."""
        k = size / self.side
        return np.array([[k, 0, size / 2 - k * self.x], [0, k, size / 2 - k * self.y], [0, 0, 1]])

    def intrinsics(self, K: Array, size: int) -> Array:
        """Returns the crop's K from the frame's. Both have the first pixel's centre at (0.5, 0.5)."""
        matrix = self.matrix(size)
        matrix[:2, 2] += (1 - matrix[0, 0]) / 2
        return np.asarray(matrix @ K, np.float32)

    def window(self, frame: Size, margin: int = 0) -> Window:
        def span(centre: float, length: int) -> tuple[int, int]:
            start = min(max(math.floor(centre - self.side / 2) - margin, 0), length - 1)
            return start, max(min(math.ceil(centre + self.side / 2) + 1 + margin, length), start + 1)

        (left, right), (top, bottom) = span(self.x, frame[1]), span(self.y, frame[0])
        return Window(left, top, right, bottom)

    def nearest(self, size: int) -> tuple[Array, Array]:
        x, y = self.positions(size)
        return np.floor(x + 0.5).astype(np.intp), np.floor(y + 0.5).astype(np.intp)

    def sampled(self, values: Array, window: Window, size: int) -> Array:
        """Samples a window's `values` at each output pixel by nearest neighbour, with 0 outside the frame."""
        x, y = self.nearest(size)
        output = values.take(y - window.top, axis=0, mode="clip").take(x - window.left, axis=1, mode="clip")
        output[(y < window.top) | (y >= window.bottom)] = output[:, (x < window.left) | (x >= window.right)] = 0
        return output


def working_window(view: View, transform: object) -> Window:
    """Returns the window that the crop will read, plus a margin, or the whole frame before `DynamicZoom`."""
    height, width = view.size
    return Grid.of(view, transform).window(view.size, _MARGIN) if "bbox_center" in view else Window(0, 0, width, height)


def is_set(mask: Array) -> Array:
    return np.asarray(mask.any(axis=2) if mask.ndim == 3 else mask != 0)
