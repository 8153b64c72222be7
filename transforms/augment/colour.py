"""The colour augmentations of torchvision and mmsegmentation."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.native.rasters import Change, jitter
from viewgrain.transforms import colours
from viewgrain.transforms.arguments import as_range, settle
from viewgrain.transforms.augment.base import Augmentation
from viewgrain.transforms.draws import uniform

# Each operation's neutral value, minimum and maximum.
_JITTERS = {
    "brightness": (1, 0, math.inf),
    "contrast": (1, 0, math.inf),
    "saturation": (1, 0, math.inf),
    "hue": (0, -0.5, 0.5),
}


@dataclass(frozen=True)
class ColorJitter(Augmentation):
    """Randomly changes brightness, contrast, saturation and hue, in a random order, as torchvision does.

    It works before or after `Render`. On a view it decodes the image, so crop and resize first.

    Attributes:
        brightness: The range (low, high) of the factor. A number x stands for max(0, 1 - x) to 1 + x.
        contrast: The same, for contrast.
        saturation: The same, for saturation.
        hue: The range of the shift as a fraction of the colour circle, within -0.5 to 0.5. A number x stands for
            -x to x.
        field: The name of an `Image` or a `Clip` of them, or of a uint8 array (..., H, W, 3).
        shared: Whether all frames of a clip and all views of a set get the same draws.
        probability: The chance that the image is changed at all.
    """

    brightness: float | tuple[float, float] = 0
    contrast: float | tuple[float, float] = 0
    saturation: float | tuple[float, float] = 0
    hue: float | tuple[float, float] = 0
    _: KW_ONLY
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (neutral, least, most) in _JITTERS.items():
            given: Any = getattr(self, name)
            bounds = given if np.ndim(given) else (max(neutral - given, least), neutral + given)
            if np.shape(bounds) != (2,) or not least <= bounds[0] <= bounds[1] <= most:
                raise ValueError(
                    f"{name} must be a number from 0, or a range, within {least} to {most}; got {given!r}."
                )
            settle(self, **{name: (float(bounds[0]), float(bounds[1]))})

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        order = sorted(_JITTERS, key=lambda _: rng.random())
        amounts = {name: uniform(getattr(self, name), rng) for name in order}
        return colours.jittered(pixels, {name: x for name, x in amounts.items() if x != _JITTERS[name][0]})


@dataclass(frozen=True)
class PhotometricDistortion(Augmentation):
    """mmsegmentation's colour changes. Each of the four has a chance of a half, and contrast comes second or last.

    Unlike `ColorJitter`, it adds to the brightness, scales the contrast about black, and takes the saturation from
    HSV. It works before or after `Render`. On a view it decodes the image, so crop first, and pad afterwards.

    Attributes:
        brightness: The most levels, of 255, that are added or taken away.
        contrast: The range (low, high) of the factor.
        saturation: The same, for saturation.
        hue: The largest shift, as a fraction of the colour circle up to 0.5.
    """

    brightness: float = 32
    contrast: tuple[float, float] = (0.5, 1.5)
    saturation: tuple[float, float] = (0.5, 1.5)
    hue: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in (("brightness", 255), ("hue", 0.5)):
            if np.ndim(given := getattr(self, name)) or not 0 <= given <= most:
                raise ValueError(f"{name} must be a number from 0 to {most}; got {given!r}.")
        settle(self, contrast=as_range("contrast", self.contrast), saturation=as_range("saturation", self.saturation))

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        """The kernel does it all, since OpenCV's way back from HSV rounds differently on each processor."""
        ranges = (-self.brightness, self.brightness), self.contrast, self.saturation, (-self.hue, self.hue)
        added, contrast, saturation, hue = (uniform(each, rng) if rng.random() < 0.5 else None for each in ranges)
        changes = [
            (Change.ADDITION, None if added is None else 255 + math.floor(added)),
            (Change.HSV_SATURATION, saturation),
            (Change.HSV_HUE, None if hue is None else round(180 * hue) % 180),
        ]
        changes.insert(3 if rng.random() < 0.5 else 1, (Change.BRIGHTNESS, contrast))
        chosen = [(change, amount) for change, amount in changes if amount is not None]
        return jitter(pixels, chosen) if chosen else pixels


@dataclass(frozen=True)
class RandomGrayscale(Augmentation):
    """With `probability`, converts the image `field` to grey, keeping three channels."""

    probability: float = 0.1

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        return colours.grey(pixels)


@dataclass(frozen=True)
class GaussianBlur(Augmentation):
    """With `probability`, blurs the image `field` with a Gaussian. Edges are reflected.

    Attributes:
        sigma: The standard deviation in pixels: one number, or a range to draw from uniformly.
    """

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
    """With `probability`, inverts the values of the image `field` that are at least `threshold`, on a 0..255 scale."""

    threshold: int = 128
    _: KW_ONLY
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold not in range(257):
            raise ValueError(f"threshold must be a whole level from 0 to 256; got {self.threshold!r}.")

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        return colours.solarize(pixels, self.threshold)
