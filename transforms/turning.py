"""Rotation and shear, as warps that every typed field follows."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from viewgrain.core.arrays import Colour, Size
from viewgrain.core.warp import EPSILON, Warp
from viewgrain.transforms.arguments import Interpolation, as_colour, as_range, settle
from viewgrain.transforms.draws import uniform
from viewgrain.transforms.geometry import Filtered, FixedGeometric, RandomGeometric

_STEEPEST_SHEAR = 80


@dataclass(frozen=True)
class Rotate(Filtered, FixedGeometric):
    """Rotates a view anticlockwise about its centre. For a random angle, use `RandomAffine`.

    Attributes:
        degrees: The angle.
        expand: Whether the canvas becomes the box around the rotated one. Otherwise it keeps its size.
        interpolation: As for `Resize`.
        fill: As for `RandomAffine`.
        mask_fill: As for `RandomAffine`.
    """

    degrees: float
    _: KW_ONLY
    expand: bool = False
    interpolation: Interpolation | None = None
    fill: int | Colour = 0
    mask_fill: float | None = None

    def __post_init__(self) -> None:
        if np.ndim(self.degrees) or not math.isfinite(self.degrees):
            raise ValueError(f"degrees must be one number; got {self.degrees!r}. RandomAffine draws from a range.")
        settle(self, degrees=float(self.degrees), fill=as_colour(self.fill))

    def _warp(self, size: Size) -> Warp:
        # Rounding makes quarter turns exact.
        cosine, sine = (round(function(math.radians(self.degrees)), 14) for function in (math.cos, math.sin))
        linear, sides = np.array([[cosine, sine], [-sine, cosine]]), np.array(size[::-1])
        width, height = shown = np.ceil(abs(linear) @ sides - EPSILON) if self.expand else sides
        matrix = np.column_stack([linear, (shown - linear @ sides) / 2])
        return self.filtered(
            Warp.of(size, (int(height), int(width)), matrix).padded(vars(self)["fill"], self.mask_fill)
        )


@dataclass(frozen=True)
class RandomAffine(Filtered, RandomGeometric):
    """Shears, rotates and scales a view about its centre, and then shifts it. The canvas keeps its size.

    Depth, masks, flow and points follow. A box becomes the box around its corners. A camera rolls about its axis, so
    that `K` stays upper triangular and depth stays true; a shear, or unequal focal lengths, gives `K` a skew.

    Each amount is drawn uniformly from (low, high). A number x stands for (-x, x).

    Attributes:
        degrees: The anticlockwise rotation.
        translate: The shift along each axis, as a share of that side.
        scale: The factor, as (low, high).
        shear: The angle in degrees by which upright lines lean to the right.
        interpolation: As for `Resize`.
        fill: A grey level or (r, g, b) for what comes from beyond the canvas. Depth and flow get 0.
        mask_fill: The same for every `Mask`, in place of its own `fill`.

    >>> import numpy as np
    >>> view = vg.View(image=vg.Image(np.zeros((40, 40, 3), np.uint8)), corner=vg.Points([40, 0]))
    >>> turned = vg.transforms.RandomAffine((90, 90)).random_map(view, np.random.default_rng(0))
    >>> abs(turned["corner"].xy).round().tolist()
    [0.0, 0.0]
    """

    degrees: float | tuple[float, float] = 0
    _: KW_ONLY
    translate: float | tuple[float, float] = 0
    scale: tuple[float, float] = (1.0, 1.0)
    shear: float | tuple[float, float] = 0
    interpolation: Interpolation | None = None
    fill: int | Colour = 0
    mask_fill: float | None = None

    def __post_init__(self) -> None:
        for name, most in (("degrees", 360), ("translate", 1), ("shear", _STEEPEST_SHEAR)):
            given: Any = getattr(self, name)
            bounds = given if np.ndim(given) else (-given, given)
            if np.shape(bounds) != (2,) or not -most <= bounds[0] <= bounds[1] <= most:
                raise ValueError(
                    f"{name} must be a number from 0, or a range, within {-most} to {most}; got {given!r}."
                )
            settle(self, **{name: (float(bounds[0]), float(bounds[1]))})
        settle(self, scale=as_range("scale", self.scale), fill=as_colour(self.fill))

    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        settings = vars(self)
        angle, shear, scale, *shift = (
            uniform(settings[name], rng) for name in ("degrees", "shear", "scale", "translate", "translate")
        )
        cosine, sine, sides = math.cos(math.radians(angle)), math.sin(math.radians(angle)), np.array(size[::-1])
        linear = scale * np.array([[cosine, sine], [-sine, cosine]]) @ [[1, -math.tan(math.radians(shear))], [0, 1]]
        matrix = np.column_stack([linear, sides * (0.5 + np.array(shift)) - linear @ sides / 2])
        return self.filtered(Warp.of(size, size, matrix).padded(settings["fill"], self.mask_fill))
