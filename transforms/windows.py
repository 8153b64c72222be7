"""Windows that cover a picture, for evaluating a model on pictures larger than its input."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from grain.transforms import MapWithIndex

from viewgrain.core.arrays import Array, Colour, Size
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_colour, as_integers, as_size, as_view, settle
from viewgrain.transforms.framing import ResizeToFit
from viewgrain.transforms.geometry import Sized

KEYS = "window", "window_count", "resized_size", "original_size"


@dataclass(frozen=True)
class SlidingWindow(Sized, MapWithIndex):
    """Crops one of the windows that cover a view. The stream must repeat each record as often as `counts` says.

    The last window along each side is flush with the edge, and a smaller picture is padded at the bottom and right.
    It adds what `vg.stitch` needs, as int32: `window` (top, left, height, width) on the picture of `resized_size`,
    the picture's `window_count`, and its `original_size`.

    >>> import numpy as np
    >>> source = vg.open(vg.sample_data("class_masks"), split="val")
    >>> window = vg.transforms.SlidingWindow(64)
    >>> order = np.repeat(range(len(source)), window.counts(source.sizes))
    >>> ds = vg.stream(source, [window, vg.transforms.Render()], train=False, order=order)
    >>> ds[1]["window"].tolist(), ds[1]["mask"].shape
    ([0, 42, 64, 64], (64, 64))

    Attributes:
        size: The window's (height, width), or one number for a square.
        stride: The distance between windows, in the same form. The default is two thirds of `size`.
        fit: If given, the picture is first resized as by `ResizeToFit(fit, either_way=True)`.
        fill: The padding's grey level or (r, g, b). A mask is padded with its own `fill`.
    """

    _: KW_ONLY
    stride: int | Size | None = None
    fit: int | Size | None = None
    fill: int | Colour = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [max(1, 2 * side // 3) for side in self.sides] if self.stride is None else self.stride
        stride = as_integers(given, 2, 1, "a stride: one positive integer, or (rows, columns)")
        if stride[0] > self.sides[0] or stride[1] > self.sides[1]:
            raise ValueError(f"stride={self.stride} would leave gaps between windows of {self.sides}. Make it smaller.")
        settle(self, stride=stride, fit=None if self.fit is None else as_size(self.fit), fill=as_colour(self.fill))

    def counts(self, sizes: npt.ArrayLike) -> Array:
        """Returns the number of windows for each (height, width). A bad record's (0, 0) gets one."""
        distinct, places = np.unique(np.reshape(sizes, (-1, 2)), axis=0, return_inverse=True)
        corners = (self._corners(self._resize(size).size) for size in map(tuple, distinct.tolist()) if all(size))
        counts = np.ones(len(distinct), int)
        counts[distinct.all(axis=1)] = [len(tops) * len(lefts) for tops, lefts in corners]
        return counts[places.ravel()]

    def _resize(self, size: Size) -> Warp:
        return Warp(size, size) if self.fit is None else ResizeToFit(self.fit, either_way=True).fitted(size)

    def _corners(self, size: Size) -> list[list[int]]:
        slacks = (max(0, length - side) for length, side in zip(size, self.sides, strict=True))
        return [[*range(0, slack, step), slack] for slack, step in zip(slacks, vars(self)["stride"], strict=True)]

    def map_with_index(self, index: int, element: Any) -> View:
        view = as_view(element, self)
        resize, (height, width) = self._resize(view.size), self.sides
        tops, lefts = self._corners(resize.size)
        # A record's positions are consecutive, so they leave each remainder once.
        row, column = divmod(index % (count := len(tops) * len(lefts)), len(lefts))
        top, left = tops[row], lefts[column]
        crop = Warp.window(resize.size, (left, top, left + width, top + height), self.sides, vars(self)["fill"])
        values = (top, left, height, width), count, resize.size, view.size
        added = {key: np.array(value, np.int32) for key, value in zip(KEYS, values, strict=True)}
        return view.warped(resize.then(crop)).amended(**added)
