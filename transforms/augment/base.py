"""The base class of the augmentations that change the pixels of one image."""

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
    """Changes the pixels of one image, before or after `Render`.

    On a view it decodes the image at the current canvas size, so crop and resize first.

    Attributes:
        field: The name of the image: an `Image` in a view, or a uint8 array (H, W, 3).
    """

    field: str = "image"

    def __post_init__(self) -> None:
        require_probability(self._chance)

    @property
    def _chance(self) -> float:
        return float(vars(self).get("probability", 1))

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        """Returns the augmented image, without writing to `pixels`."""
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
