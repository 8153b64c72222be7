"""GDR-Net's sampling grid for a crop, and the window of the frame that the crop reads.

The grid puts pixel centres at whole numbers, so its position x is x + 0.5 everywhere else in this package.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from viewgrain.core import nearest
from viewgrain.core.arrays import Array, Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.native import Filter
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import views_of

# Pixels around a crop that filters may read before it is taken. It is enough for four 5 x 5 blurs.
_MARGIN = 8
_FRAME_CHANGED = "The frame changed size after the zoom was chosen. Resize or crop before DynamicZoom."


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

    def onto(self, frame: Size) -> Warp:
        """Returns the warp that puts this window in its place in the frame."""
        return Warp.window(self.size, (-self.left, -self.top, frame[1] - self.left, frame[0] - self.top), frame)

    def as_image(self, pixels: Array, frame: Size, like: Image) -> Image:
        """Returns an image of the whole frame that is `pixels` in this window, and black elsewhere."""
        return like.holding(pixels, self.onto(frame)).replace(exif=False)


class Grid(NamedTuple):
    """The square that a crop samples: its centre (x, y) and its side, in the frame's pixels."""

    x: float
    y: float
    side: float

    def warp(self, frame: Size, size: int) -> Warp:
        """Returns the crop as a warp. As in GDR-Net, it samples colour without antialiasing."""
        k = size / self.side
        x, y = ((size + 1) / 2 - k * (centre + 0.5) for centre in (self.x, self.y))
        return Warp(frame, (size, size), k, k, x, y, filter=Filter.POINT)

    def window(self, frame: Size, margin: int = 0) -> Window:
        def span(centre: float, length: int) -> tuple[int, int]:
            start = min(max(math.floor(centre - self.side / 2) - margin, 0), length - 1)
            return start, max(min(math.ceil(centre + self.side / 2) + 1 + margin, length), start + 1)

        (left, right), (top, bottom) = span(self.x, frame[1]), span(self.y, frame[0])
        return Window(left, top, right, bottom)

    def sampled(self, values: Array, window: Window, frame: Size, size: int) -> Array:
        """Samples a window's `values` at each output pixel by nearest neighbour, with 0 outside the frame."""
        return nearest.sampled(values, window.onto(frame).then(self.warp(frame, size)))


class Grids:
    """The crops of a batch's rows."""

    def __init__(self, batch: Batch, transform: object) -> None:
        self.views = views_of(batch, transform)
        if "bbox_center" not in batch or "scale" not in batch:
            raise ValueError(f"{type(transform).__name__} needs bbox_center and scale. Put DynamicZoom before it.")
        self.frames = [view.size for view in self.views]
        if "im_H" in batch and list(zip(batch["im_H"].tolist(), batch["im_W"].tolist(), strict=True)) != self.frames:
            raise ValueError(_FRAME_CHANGED)
        self.centres, self.sides = batch["bbox_center"].astype(float), batch["scale"].astype(float)

    def __iter__(self) -> Iterator[Grid]:
        return map(Grid, *self.centres.T.tolist(), self.sides.tolist())

    def positions(self, size: int) -> tuple[Array, Array]:
        """Returns the frame's x for each output column, and its y for each output row, each (rows, size)."""
        steps = (np.arange(size) - size / 2) * (self.sides[:, None] / size)
        return self.centres[:, :1] + steps, self.centres[:, 1:] + steps

    def frame_intrinsics(self) -> Array:
        return np.array([view["camera"].K for view in self.views])

    def intrinsics(self, K: Array, size: int) -> Array:
        """Returns each crop's K from its frame's."""
        matrices = np.array([grid.warp(frame, size).matrix() for grid, frame in zip(self, self.frames, strict=True)])
        return np.asarray(matrices @ K, np.float32)


def working_window(view: View) -> Window:
    """Returns the window that the crop will read, plus a margin, or the whole frame before `DynamicZoom`."""
    (height, width), fields = view.size, view.fields
    if "bbox_center" not in fields:
        return Window(0, 0, width, height)
    if "im_H" in fields and (int(fields["im_H"]), int(fields["im_W"])) != view.size:
        raise ValueError(_FRAME_CHANGED)
    return Grid(*map(float, (*fields["bbox_center"], view["scale"]))).window(view.size, _MARGIN)


def is_set(mask: Array) -> Array:
    return np.asarray(mask.any(axis=2) if mask.ndim == 3 else mask != 0)
