"""torchvision's colour augmentations."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.transforms import colours
from viewgrain.transforms.arguments import as_range, settle
from viewgrain.transforms.augment.base import Augmentation
from viewgrain.transforms.draws import uniform

# Each with the value that changes nothing, and the least and the most.
_JITTERS = {
    "brightness": (colours.brightness, 1, 0, math.inf),
    "contrast": (colours.contrast, 1, 0, math.inf),
    "saturation": (colours.saturation, 1, 0, math.inf),
    "hue": (colours.hue, 0, -0.5, 0.5),
}


@dataclass(frozen=True)
class ColorJitter(Augmentation):
    """With `probability`, scales brightness, contrast and saturation and turns the hue, in a random order.

    A number x gives factors from 1 - x to 1 + x, or for the hue -x to x turns. A pair gives the range itself.
    """

    brightness: float | tuple[float, float] = 0
    contrast: float | tuple[float, float] = 0
    saturation: float | tuple[float, float] = 0
    hue: float | tuple[float, float] = 0
    _: KW_ONLY
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (_, neutral, least, most) in _JITTERS.items():
            given: Any = getattr(self, name)
            bounds = given if np.ndim(given) else (max(neutral - given, least), neutral + given)
            if np.shape(bounds) != (2,) or not least <= bounds[0] <= bounds[1] <= most:
                raise ValueError(
                    f"{name} must be a number from 0, or a range, within {least} to {most}; got {given!r}."
                )
            settle(self, **{name: (float(bounds[0]), float(bounds[1]))})

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        for name in sorted(_JITTERS, key=lambda _: rng.random()):
            (change, neutral, _, _), amount = _JITTERS[name], uniform(getattr(self, name), rng)
            pixels = pixels if amount == neutral else change(pixels, amount)
        return pixels


@dataclass(frozen=True)
class RandomGrayscale(Augmentation):
    """With `probability`, makes the picture grey. It keeps three channels."""

    probability: float = 0.1

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        return colours.grey(pixels)


@dataclass(frozen=True)
class GaussianBlur(Augmentation):
    """With `probability`, blurs by `sigma` pixels: one number, or a range to draw from. Edges are reflected."""

    sigma: float | tuple[float, float] = (0.1, 2.0)
    _: KW_ONLY
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, sigma=as_range("sigma", self.sigma if np.ndim(self.sigma) else (self.sigma, self.sigma)))

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        assert isinstance(self.sigma, tuple)
        sigma = uniform(self.sigma, rng)
        return colours.blur(pixels, sigma, 2 * round(3 * sigma) + 1)


@dataclass(frozen=True)
class Solarize(Augmentation):
    """With `probability`, inverts the levels from `threshold` up, on the scale of 0 to 255."""

    threshold: int = 128
    _: KW_ONLY
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold not in range(257):
            raise ValueError(f"threshold must be a whole level from 0 to 256; got {self.threshold!r}.")

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        return colours.solarize(pixels, self.threshold)
