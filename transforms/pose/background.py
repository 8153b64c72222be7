"""Replaces the background behind an object with a random image."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import cv2
import numpy as np
from grain.transforms import RandomMap

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.splits import catalog_of
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_view, require_probability, typed_field
from viewgrain.transforms.draws import integer_up_to
from viewgrain.transforms.pose.grid import is_set, working_window


@dataclass(frozen=True)
class ReplaceBackground(RandomMap):
    """Replaces the pixels of `image` outside `mask_visib` with a random background image.

    After `DynamicZoom` it computes only the region that the crop reads, and leaves the rest of the frame black.

    Attributes:
        source: The backgrounds: views with an `image`, such as `vg.open` gives for any folder of images.
        probability: The chance of replacing it. A view whose `img_type` is "syn" always has it replaced.
        truncate: Whether, in four of five replacements, to also hide up to half of the object from one side. The
            part that remains visible is added as `mask_trunc`.
        keep_aspect: True scales the background to cover the frame. False stretches a random part of it to the frame.
    """

    source: Any
    probability: float = 0.5
    _: KW_ONLY
    truncate: bool = False
    keep_aspect: bool = True

    def __post_init__(self) -> None:
        require_probability(self.probability)
        if isinstance(self.source, str) or not hasattr(self.source, "__len__") or not len(self.source):
            raise ValueError("The backgrounds must be a source with pictures in it, such as vg.open(folder).")

    @functools.cached_property
    def _pool(self) -> Any:
        """The backgrounds without their annotations, whose faults do not matter here."""
        return self.source.only(["image"]) if catalog_of(self.source) else self.source

    def random_map(self, view: View, rng: np.random.Generator) -> View:
        view = as_view(view, self)
        if rng.random() >= self.probability and view.get("img_type") != "syn":
            return view
        image, frame, window = typed_field(view, "image", Image, self), view.size, working_window(view)
        visible = typed_field(view, "mask_visib", Mask, self).decoded_once()
        behind = typed_field(self._pool[integer_up_to(len(self.source) - 1, rng)], "image", Image, self)
        pixels = np.require(
            window.cut(behind.warped(self._fit(behind.size, frame, rng)), frame), requirements=["C", "W"]
        )
        fields: dict[str, Any] = {"mask_visib": visible}
        if self.truncate:
            kept = _truncated(is_set(visible.on_canvas(frame)), rng)
            fields["mask_trunc"], kept = Mask(functools.partial(np.multiply, kept, np.uint8(255))), kept[window.slices]
        else:
            kept = is_set(window.cut(visible, frame))
        cv2.copyTo(window.cut(image, frame), kept.astype(np.uint8), pixels)
        return view.amended(image=window.as_image(pixels, frame, image), **fields)

    def _fit(self, size: Size, frame: Size, rng: np.random.Generator) -> Warp:
        height, width = size
        if self.keep_aspect:
            step = min(height / frame[0], width / frame[1])
            return Warp.window(size, (0, 0, min(width, step * frame[1]), min(height, step * frame[0])), frame)
        (x0, x1), (y0, y1) = (_random_span(length, rng) for length in (width, height))
        return Warp.window(size, (x0, y0, x1, y1), frame)


def _random_span(length: int, rng: np.random.Generator) -> tuple[int, int]:
    """Draws an interval that starts in the first third of `length` and ends in the last."""
    start, far = int(rng.random() * (length // 3)), 2 * length // 3
    return start, max(start + 1, far + int(rng.random() * (length - far)))


def _truncated(mask: Array, rng: np.random.Generator) -> Array:
    """Clears up to half of the mask's bounding box from a random side, in place. One draw in five clears nothing."""
    side, share = int(rng.random() * 5), rng.random()
    left, top, columns, rows = cv2.boundingRect(mask.view(np.uint8))
    if rows and side < 4:
        lines, first, half = (mask, top, (rows - 1) / 2) if side < 2 else (mask.T, left, (columns - 1) / 2)
        if side % 2:
            lines[int(first + half + share * half) :] = False
        else:
            lines[: int(first + share * half)] = False
    return mask
