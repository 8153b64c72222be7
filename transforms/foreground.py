"""Backgrounds, and masks, boxes and crops that follow the foreground."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core.arrays import WHITE, Array, Colour
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_colour, as_view, settle, typed_field
from viewgrain.transforms.draws import integer_up_to
from viewgrain.transforms.geometry import Sized


def _with_background(view: View, colour: Colour | None) -> View:
    return view.mapped(Image, lambda image: image if image.background == colour else image.replace(background=colour))


@dataclass(frozen=True)
class Composite(Map):
    """Sets the colour behind a view's transparent pixels. It is blended in before any resizing.

    Attributes:
        colour: A grey level or (r, g, b), from 0 to 255. None ignores alpha.
    """

    colour: int | Colour | None = WHITE

    def __post_init__(self) -> None:
        settle(self, colour=None if self.colour is None else as_colour(self.colour))

    def map(self, view: View) -> View:
        assert not isinstance(self.colour, int)
        return _with_background(as_view(view, self), self.colour)


@dataclass(frozen=True)
class RandomComposite(RandomMap):
    """Applies `Composite` with a uniformly drawn colour, and adds that colour as `background`, uint8 (3,)."""

    def random_map(self, view: View, rng: np.random.Generator) -> View:
        colour = (rng.random(3) * 256).astype(np.uint8)
        return _with_background(as_view(view, self), as_colour(colour.tolist())).replace(background=colour)


@dataclass(frozen=True)
class MaskFrom(Map):
    """Adds a foreground `Mask` to a view. The mask and the field that it comes from share one decode.

    Attributes:
        kind: "depth" is true where `depth` is above 0, and "alpha" where `image` is at least half opaque. "opacity"
            is that image's alpha channel itself, as uint8.
        to: The key to store the mask under.
    """

    kind: Literal["depth", "alpha", "opacity"]
    _: KW_ONLY
    to: str = "mask"

    def map(self, view: View) -> View:
        view = as_view(view, self)
        name, kind = ("depth", Depth) if self.kind == "depth" else ("image", Image)
        field = typed_field(view, name, kind, self).decoded_once()
        values = functools.partial(_opacity if self.kind == "opacity" else _foreground, field)
        mask = Mask(values, origin=field.origin).replace(pending=field.pending)
        return view.amended(**{name: field, self.to: mask})


def _opacity(image: Any) -> Array:
    return np.asarray(image.alpha(), np.uint8)


def _foreground(field: Any) -> Array:
    return np.asarray(field.lengths() > 0 if isinstance(field, Depth) else field.alpha() >= 128)


def _occupied(view: View, name: str, transform: object) -> Array:
    mask = typed_field(view, name, Mask, transform).on_canvas(view.size)
    return np.asarray(mask.reshape(*view.size, -1).any(axis=-1))


def _bounds(mask: Array) -> tuple[int, int, int, int] | None:
    """Returns the box (x0, y0, x1, y1) along the outer edges of the true pixels, or None if there are none."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1) if len(rows) else None


@dataclass(frozen=True, kw_only=True)
class BoxFromMask(Map):
    """Adds the xyxy box (4,) around a mask's nonzero pixels on the current canvas. An empty mask gives all zeros.

    Attributes:
        mask: The name of the `Mask` field.
        to: The key to store the `Boxes` field under.
    """

    mask: str = "mask"
    to: str = "box"

    def map(self, view: View) -> View:
        view = as_view(view, self)
        box = Boxes(_bounds(_occupied(view, self.mask, self)) or (0, 0, 0, 0))
        return view.amended(**{self.to: box})


@dataclass(frozen=True)
class ForegroundCrop(Sized, RandomMap):
    """Crops a patch centred on a uniformly drawn pixel of a mask, shifted if need be to stay inside the canvas.

    If the mask is empty, the patch's position is uniform.

    Attributes:
        size: The patch's (height, width), or one number for a square.
        mask: The name of the `Mask` field.
    """

    _: KW_ONLY
    mask: str = "mask"

    def random_map(self, view: View, rng: np.random.Generator) -> View:
        view = as_view(view, self)
        (rows, columns), (height, width) = self.slack(view.size), self.sides
        pixels = np.flatnonzero(_occupied(view, self.mask, self))
        if len(pixels):
            y, x = divmod(int(pixels[integer_up_to(len(pixels) - 1, rng)]), view.size[1])
            top, left = min(max(y - height // 2, 0), rows), min(max(x - width // 2, 0), columns)
        else:
            top, left = integer_up_to(rows, rng), integer_up_to(columns, rng)
        return view.warped(self.crop(view.size, top, left, height, width))
