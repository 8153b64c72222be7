"""What the augmentations of one picture share: where its pixels come from, and how numbers are drawn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from grain.transforms import RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.image import Image
from viewgrain.core.view import View
from viewgrain.transforms.arguments import array_field, require_probability, updated


@dataclass(frozen=True, kw_only=True)
class Augmentation(RandomMap):
    """Changes the pixels of `field`, before `Render` or after it. In a view it draws them, so crop first."""

    field: str = "image"

    def __post_init__(self) -> None:
        require_probability(self._chance)

    @property
    def _chance(self) -> float:
        return float(vars(self).get("probability", 1))

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        raise NotImplementedError

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        if rng.random() >= self._chance:
            return sample
        if isinstance(sample, View) and isinstance(image := sample[self.field], Image):
            return sample.amended(**{self.field: image.holding(self.augmented(image.pixels(sample.size), rng))})
        if isinstance(sample.get(self.field), Clip):
            raise TypeError(f"{type(self).__name__} takes one picture, and {self.field!r} is a clip.")
        return updated(sample, {self.field: self.augmented(self._rendered(sample), rng)})

    def _rendered(self, sample: Mapping[str, Any]) -> Array:
        pixels = array_field(sample, self.field, self)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise TypeError(
                f"{type(self).__name__} needs {self.field!r} as uint8 (H, W, 3), not {pixels.dtype} {pixels.shape}. "
                "Put it before Grayscale, Normalize and ChannelsFirst."
            )
        return pixels
