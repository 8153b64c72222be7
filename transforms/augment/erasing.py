"""timm's random erasing."""

from __future__ import annotations

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.undrawn import Undrawn
from viewgrain.transforms.arguments import as_range, settle
from viewgrain.transforms.augment.base import Augmentation
from viewgrain.transforms.draws import integer_up_to, log_uniform, normal_quantile, uniform
from viewgrain.transforms.values import Statistics, mean_and_std, to_levels

_QUANTILES = 4096


@functools.cache
def _noise() -> Array:
    """Returns a table of normal quantiles to index with random bits, since NumPy may change its own normal draws."""
    return np.array([normal_quantile((number + 0.5) / _QUANTILES) for number in range(_QUANTILES)], np.float32)


@dataclass(frozen=True)
class RandomErasing(Augmentation):
    """With `probability`, overwrites a random box of the image `field`, (H, W, 3) or (H, W, 1).

    After `Normalize` it matches timm. On uint8 pixels the noise is clipped to 0..255.

    Attributes:
        scale: The range of the box's area as a fraction of the image's, drawn uniformly.
        ratio: The range of the box's height over its width, drawn log-uniformly.
        mode: The fill, in normalised units. "pixel" is standard normal noise, "rand" is one colour drawn from that
            noise, and "const" is zeros.
        statistics: How a uint8 image will be normalised later, as for `Normalize`. The fill is converted with these.
    """

    probability: float = 0.25
    _: KW_ONLY
    scale: tuple[float, float] = (0.02, 1 / 3)
    ratio: tuple[float, float] = (0.3, 1 / 0.3)
    mode: Literal["pixel", "rand", "const"] = "pixel"
    statistics: Statistics = "imagenet"

    def __post_init__(self) -> None:
        super().__post_init__()
        scale, ratio = as_range("scale", self.scale), as_range("ratio", self.ratio)
        settle(self, scale=scale, ratio=ratio, statistics=mean_and_std(self.statistics))

    def _require_pictures(self, pixels: Array | Undrawn) -> None:
        if pixels.ndim < 3 or pixels.shape[-1] not in (1, 3):
            raise TypeError(f"RandomErasing needs (H, W, 3) or (H, W, 1), not {pixels.shape}. Put ChannelsFirst last.")

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        height, width, channels = pixels.shape
        for _ in range(10):
            area, ratio = uniform(self.scale, rng) * height * width, log_uniform(self.ratio, rng)
            h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if h < height and w < width:
                top, left = integer_up_to(height - h, rng), integer_up_to(width - w, rng)
                erased = pixels.copy()
                fill = self._fill((h, w, channels) if self.mode == "pixel" else (channels,), rng)
                erased[top : top + h, left : left + w] = (
                    to_levels(fill, self.statistics) if pixels.dtype == np.uint8 else fill
                )
                return erased
        return pixels

    def _fill(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        if self.mode == "const":
            return np.zeros(shape, np.float32)
        count = math.prod(shape)
        draws = np.asarray(rng.bit_generator.random_raw(-(-count // 4)), "<u8").view("<u2")[:count]
        return np.reshape(_noise().take(draws % _QUANTILES), shape)
