"""A random crop that avoids windows of a single class."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.mask import Mask
from viewgrain.core.nearest import from_stored
from viewgrain.core.view import View
from viewgrain.core.warp import EPSILON, Warp
from viewgrain.transforms.arguments import as_integer, as_views, settle, typed_field
from viewgrain.transforms.framing import random_window
from viewgrain.transforms.geometry import Sized
from viewgrain.transforms.steps import Generators, RandomBatchMap


@dataclass(frozen=True)
class BalancedCrop(Sized, RandomBatchMap):
    """A `RandomCropAtMost` that is drawn again while one class fills too much of it, as in mmsegmentation.

    Attributes:
        size: (height, width), or one number for a square.
        max_share: Each class must have less than this share of the pixels that are not ignored: those of the mask's
            `fill`, or of 255 if it has none.
        redraws: The last of these is taken whatever it shows.
        field: The name of a `Mask` of classes.
    """

    _: KW_ONLY
    max_share: float = 0.75
    redraws: int = 10
    field: str = "mask"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.max_share <= 1:
            raise ValueError(f"max_share must be above 0 and at most 1; got {self.max_share!r}.")
        settle(self, redraws=as_integer(self.redraws, 0, "a number of redraws from 0"))

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        return as_views(batch, self).each(self._cropped, rngs)

    def _cropped(self, view: View, rng: np.random.Generator) -> View:
        mask, size = typed_field(view, self.field, Mask, self), view.size
        if (crop := random_window(size, self.sides, rng)).size == size:
            return view
        classes = mask.samples()
        if classes.ndim != 2:
            raise mask.error(f"it has the shape {classes.shape}", "BalancedCrop needs one class for each pixel.")
        mask = mask.holding(classes, mask.pending)  # So that it is decoded once.
        runs = _Runs(mask, classes, size)
        for _ in range(self.redraws):
            if runs.largest_share(crop) < self.max_share:
                break
            crop = random_window(size, self.sides, rng)
        return view.amended(**{self.field: mask}).warped(crop)


class _Runs:
    """A mask's stored rows as runs of one class. Counting these is exact, and far faster than drawing each crop."""

    def __init__(self, mask: Mask, classes: Array, canvas: Size) -> None:
        warp = from_stored(mask.upright_size(), mask.warps(canvas, [canvas])[0])
        if warp.turns or warp.borders:
            classes, warp = mask.on_canvas(canvas), Warp(canvas, canvas)
        self._height, self._width = classes.shape
        self._rows = _shown(canvas[0], warp.sy, warp.ty, self._height)
        self._columns = _shown(canvas[1], warp.sx, warp.tx, self._width)
        flat, is_edge = classes.ravel(), np.empty(classes.size + 1, bool)
        np.not_equal(flat[1:], flat[:-1], out=is_edge[1:-1])
        is_edge[:: self._width] = True
        edges = np.flatnonzero(is_edge)
        counts = (values := flat[edges[:-1]]) != (mask.fill or 255)
        starts, stops, values = edges[:-1][counts], edges[1:][counts], values[counts]
        self._lines = starts // self._width
        self._starts, self._stops = starts - self._lines * self._width, stops - self._lines * self._width
        self._classes = values if values.dtype == np.uint8 else np.unique(values, return_inverse=True)[1]

    def largest_share(self, crop: Warp) -> float:
        """Returns 1 for a window that is all ignored."""
        top, left, (height, width) = int(-crop.ty), int(-crop.tx), crop.size
        repeats = np.bincount(self._rows[top : top + height], minlength=self._height)
        before = np.bincount(self._columns[left : left + width] + 1, minlength=self._width + 1).cumsum()
        areas = np.bincount(self._classes, repeats[self._lines] * (before[self._stops] - before[self._starts]))
        return float(areas.max() / total) if (total := areas.sum()) else 1


def _shown(count: int, scale: float, shift: float, length: int) -> Array:
    """Returns the stored row or column under the centre of each of the canvas's."""
    return ((np.arange(0.5, count) - shift) / scale + EPSILON).astype(np.intp).clip(0, length - 1)
