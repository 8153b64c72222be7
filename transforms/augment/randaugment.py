"""RandAugment, in timm's form and in big_vision's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Colour
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.field import Field
from viewgrain.core.following import beside, unwarped
from viewgrain.core.names import coordinates_in
from viewgrain.core.nesting import NESTS, SCALARS, items_of
from viewgrain.core.view import View
from viewgrain.transforms import colours
from viewgrain.transforms.arguments import as_colour, as_integer, as_names, require_probability, settle
from viewgrain.transforms.augment import affine
from viewgrain.transforms.augment.base import Augmentation, Change, Turns
from viewgrain.transforms.draws import integer_up_to, normal_quantile

# A colour operation takes the pixels and a level, which is the magnitude divided by 10.
_Change = Callable[[Array, float, np.random.Generator], Array]
# A geometric operation takes a level with a random sign, and the image's height and width.
_Move = Callable[[float, int, int], affine.Matrix]


def _signed(level: float, rng: np.random.Generator) -> float:
    return level if rng.random() < 0.5 else -level


def _timm_enhancement(enhance: Callable[[Array, float], Array]) -> _Change:
    return lambda pixels, level, rng: enhance(pixels, max(0.1, 1 + 0.9 * _signed(level, rng)))


def _big_vision_enhancement(enhance: Callable[[Array, float], Array]) -> _Change:
    return lambda pixels, level, _: enhance(pixels, 0.1 + 1.8 * level)


def _big_vision_contrast(pixels: Array, factor: float) -> Array:
    """Scales contrast about the pixel count over 256, not the mean: a quirk behind big_vision's published results."""
    return colours.contrast_about(pixels, factor, min(pixels.shape[0] * pixels.shape[1] // 256, 255))


_SHARED: dict[str, _Change] = {
    "AutoContrast": lambda pixels, *_: colours.autocontrast(pixels),
    "Equalize": lambda pixels, *_: colours.equalize(pixels),
    "Invert": lambda pixels, *_: colours.invert(pixels),
    "SolarizeAdd": lambda pixels, level, _: colours.solarize_add(pixels, int(110 * level)),
}
_ROTATE: dict[str, _Move] = {"Rotate": lambda level, h, w: affine.rotation(30 * level, (w - 1) / 2, (h - 1) / 2)}


class _Form(NamedTuple):
    changes: Mapping[str, _Change]
    moves: Mapping[str, _Move]
    max_magnitude: float
    defaults: Mapping[str, Any]


_FORMS = {
    "timm": _Form(
        {
            **_SHARED,
            "Posterize": lambda pixels, level, _: colours.posterize(pixels, 4 - int(4 * level)),
            "Solarize": lambda pixels, level, _: colours.solarize(pixels, 256 - int(256 * level)),
            "Color": _timm_enhancement(colours.saturation),
            "Contrast": _timm_enhancement(colours.contrast),
            "Brightness": _timm_enhancement(colours.brightness),
            "Sharpness": _timm_enhancement(colours.sharpness),
        },
        {
            **_ROTATE,
            # Pillow shears about the picture's corner, half a pixel from the first centre.
            "ShearX": lambda level, *_: (1, 0.3 * level, 0.15 * level, 0, 1, 0),
            "ShearY": lambda level, *_: (1, 0, 0, 0.3 * level, 1, 0.15 * level),
            "TranslateX": lambda level, _, width: (1, 0, 0.45 * level * width, 0, 1, 0),
            "TranslateY": lambda level, height, _: (1, 0, 0, 0, 1, 0.45 * level * height),
        },
        10,
        {"magnitude": 9, "magnitude_std": 0.5, "op_probability": 0.5, "interpolation": "bicubic"},
    ),
    "big_vision": _Form(
        {
            **_SHARED,
            "Posterize": lambda pixels, level, _: colours.posterize(pixels, int(4 * level)),
            # The threshold wraps in a byte, so at magnitude 10 it inverts every level.
            "Solarize": lambda pixels, level, _: colours.solarize(pixels, int(256 * level) % 256),
            "Color": _big_vision_enhancement(colours.saturation),
            "Contrast": _big_vision_enhancement(_big_vision_contrast),
            "Brightness": _big_vision_enhancement(colours.brightness),
            "Sharpness": _big_vision_enhancement(
                lambda pixels, factor: colours.sharpness(pixels, factor, colours.ROUND_DOWN)
            ),
        },
        {
            **_ROTATE,
            "ShearX": lambda level, *_: (1, 0.3 * level, 0, 0, 1, 0),
            "ShearY": lambda level, *_: (1, 0, 0, 0.3 * level, 1, 0),
            "TranslateX": lambda level, *_: (1, 0, 100 * level, 0, 1, 0),
            "TranslateY": lambda level, *_: (1, 0, 0, 0, 1, 100 * level),
        },
        30,
        {"magnitude": 10, "magnitude_std": 0, "op_probability": 1, "interpolation": "nearest"},
    ),
}
_CUTOUT = "Cutout"


@dataclass(frozen=True)
class RandAugment(Augmentation):
    """Applies `layers` operations to the image `field`, each drawn uniformly from `ops`.

    The colour operations are AutoContrast, Equalize, Invert, Posterize, Solarize, SolarizeAdd, Color, Contrast,
    Brightness and Sharpness. The geometric ones are Rotate, ShearX, ShearY, TranslateX and TranslateY. big_vision's
    form adds Cutout. Settings left as None follow timm's `rand-m9-mstd0.5-inc1`, or big_vision's `randaug(2,10)`.

    Attributes:
        layers: How many operations to draw.
        magnitude: Their strength: up to 10 in timm's form, and up to 30 in big_vision's.
        form: Whose implementation to match: "timm" or "big_vision".
        magnitude_std: The standard deviation of the noise added to each operation's magnitude.
        op_probability: The chance that a drawn operation is applied.
        geometric: Whether to include the geometric operations. Before `Render`, typed fields follow them as they do
            `RandomAffine`. After it, a sample with other arrays needs False.
        ops: The names of the operations to draw from, by default all.
        interpolation: "nearest", "bilinear" or "bicubic", for the geometric operations.
        fill: A grey level or (r, g, b), for pixels that come from outside the image and for Cutout.
        mask_fill: What every `Mask` gets there, in place of its own `fill`.
    """

    layers: int = 2
    magnitude: float | None = None
    _: KW_ONLY
    form: Literal["timm", "big_vision"] = "timm"
    magnitude_std: float | None = None
    op_probability: float | None = None
    geometric: bool = True
    ops: str | Sequence[str] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] | None = None
    fill: int | Colour = 128
    mask_fill: float | None = None

    def __post_init__(self) -> None:
        form = _FORMS[self.form]
        given = {**form.defaults} | {k: v for k, v in vars(self).items() if k in form.defaults and v is not None}
        numbers = {name: float(value) for name, value in given.items() if name != "interpolation"}
        require_probability(numbers["op_probability"])
        if not (0 <= numbers["magnitude"] <= form.max_magnitude and 0 <= numbers["magnitude_std"] < math.inf):
            raise ValueError(
                f"magnitude must be from 0 to {form.max_magnitude} in this form, and magnitude_std from 0."
            )
        known = [*form.changes, *(form.moves if self.geometric else ()), *[_CUTOUT] * (self.form == "big_vision")]
        ops = as_names(known if self.ops is None else self.ops)
        if not ops or not set(ops) <= set(known):
            raise ValueError(f"ops must be some of {known}; got {self.ops!r}.")
        layers = as_integer(self.layers, 0, "a number of layers")
        settle(self, **(given | numbers), ops=ops, layers=layers, fill=as_colour(self.fill))

    def _sample(self, sample: Mapping[str, Any], turns: Turns, change: Change | None = None) -> Mapping[str, Any]:
        if _FORMS[self.form].moves.keys().isdisjoint(self.ops or ()):
            return super()._sample(sample, turns)
        # The other fields are checked whatever is drawn, so that a mistake shows on the first sample.
        fields = sample.fields if isinstance(sample, View) else sample
        coordinates = coordinates_in(tuple(fields))
        others = [
            k for k, value in fields.items() if k != self.field and (type(value) not in SCALARS or k in coordinates)
        ]
        if not (isinstance(sample, View) and isinstance(fields[self.field], Field)):
            if name := next((name for name in others if _has_array(fields[name])), None):
                raise ValueError(self._refusal(name, ", or put RandAugment before Render"))
            return super()._sample(sample, turns)
        if isinstance(fields[self.field], Clip) and not self.shared:
            return super()._sample(View.of(beside(self.field, fields, sample.size, self._refusal), sample.size), turns)
        moves: list[affine.Matrix] = []
        if others:
            sample = View.of(unwarped(fields, sample.size), sample.size)
        pictures = super()._sample(sample, turns, functools.partial(self.augmented, moves=moves))[self.field]
        for matrix in moves if others else ():
            sample = sample.warped(affine.as_warp(matrix, sample.size).padded(vars(self)["fill"], self.mask_fill))
        return sample.amended(**{self.field: pictures})

    def _refusal(self, name: str, remedy: str = "") -> str:
        return (
            f"RandAugment would move the pixels of {self.field!r} and leave {name!r} where it is. Pass "
            f"geometric=False, or drop that field{remedy}."
        )

    def augmented(self, pixels: Array, rng: np.random.Generator, moves: list[affine.Matrix] | None = None) -> Array:
        """Leaves the geometric operations that it applied in `moves`."""
        moves = [] if moves is None else moves
        moves.clear()
        form, settings = _FORMS[self.form], vars(self)
        for _ in range(self.layers):
            name = settings["ops"][integer_up_to(len(settings["ops"]) - 1, rng)]
            if rng.random() >= settings["op_probability"]:
                continue
            magnitude = settings["magnitude"] + settings["magnitude_std"] * normal_quantile(rng.random() or 0.5)
            level = min(max(magnitude, 0), form.max_magnitude) / 10
            if name in form.moves:
                moves.append(matrix := form.moves[name](_signed(level, rng), *pixels.shape[:2]))
                pixels = affine.warp(pixels, matrix, settings["interpolation"], settings["fill"])
            elif name == _CUTOUT:
                pixels = _cut_out(pixels, int(40 * level), settings["fill"], rng)
            else:
                pixels = form.changes[name](pixels, level, rng)
        return pixels


def _has_array(value: Any) -> bool:
    if isinstance(value, NESTS):
        return any(_has_array(item) for _, item in items_of(value))
    return isinstance(value, Field) or getattr(value, "shape", ()) != ()


def _cut_out(pixels: Array, half_side: int, fill: Colour, rng: np.random.Generator) -> Array:
    y, x = (integer_up_to(side - 1, rng) for side in pixels.shape[:2])
    output = pixels.copy()
    output[max(y - half_side, 0) : y + half_side, max(x - half_side, 0) : x + half_side] = fill
    return output
