"""The base class of the augmentations that change pixels: those of an image, a clip or a set of views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.image import Image
from viewgrain.core.records import is_file, view_of
from viewgrain.core.undrawn import Undrawn, rows_of, stacked
from viewgrain.core.view import View, missing_field
from viewgrain.transforms.arguments import array_field, require_probability, updated
from viewgrain.transforms.steps import Generators, RandomBatchMap

Change = Callable[[Array, np.random.Generator], Array]
Turns = Iterator[np.random.Generator | None]
"""Gives each picture of a sample its generator, or None if it is to stay as it is."""


@dataclass(frozen=True, kw_only=True)
class Augmentation(RandomBatchMap):
    """Changes the pixels of `field`, before or after `Render`, in a sample or in each view of a set.

    On a view it decodes the image at the current canvas size, so crop and resize first.

    Attributes:
        field: The name of an `Image` or a `Clip` of them, or of a uint8 array (..., H, W, 3).
        shared: Whether all frames of a clip and all views of a set get the same draws. Otherwise each has its own.
    """

    field: str = "image"
    shared: bool = True

    def __post_init__(self) -> None:
        require_probability(self._chance)

    @property
    def _chance(self) -> float:
        return float(vars(self).get("probability", 1))

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        """Returns the augmented image, without writing to `pixels`."""
        raise NotImplementedError

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        return batch.each(self._row, rngs)

    def _row(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Any:
        own = sample.get(self.field)
        if not isinstance(sample, View) and (isinstance(own, Image | Clip) or is_file(own)):
            own = (sample := view_of(sample))[self.field]
        turns = self._turns(rng, self.shared and not (isinstance(own, Image) or getattr(own, "ndim", 0) == 3))

        def changed(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(changed, value))
            if not (isinstance(value, Mapping) and self._is_in(value)):
                return value
            return self._sample(value, turns) if self.field in value else {k: changed(v) for k, v in value.items()}

        if not self._is_in(sample):
            raise missing_field(self.field, sample)
        return changed(sample)

    def _is_in(self, value: Any) -> bool:
        if isinstance(value, Mapping):
            return self.field in value or (not isinstance(value, View) and any(map(self._is_in, value.values())))
        return isinstance(value, list) and any(map(self._is_in, value))

    def _turns(self, rng: np.random.Generator, repeats: bool) -> Turns:
        start = rng.bit_generator.state if repeats else None
        while True:
            yield rng if rng.random() < self._chance else None
            if start is not None:
                rng.bit_generator.state = start

    def _sample(self, sample: Mapping[str, Any], turns: Turns, change: Change | None = None) -> Mapping[str, Any]:
        value, change = sample[self.field], change or self.augmented
        if isinstance(sample, View) and isinstance(value, Image):
            return sample.amended(**{self.field: _image(value, sample.size, next(turns), change)})
        if isinstance(sample, View) and isinstance(value, Clip) and issubclass(value.kind, Image):
            frames = [_image(frame, sample.size, next(turns), change) for frame in value]
            return sample.amended(**{self.field: Clip(frames, origin=value.origin)})
        pictures = value if isinstance(value, Undrawn) else array_field(sample, self.field, self)
        self._require_pictures(pictures)
        changed = _pictures(pictures, turns, change)
        return updated(sample, {self.field: np.asarray(changed) if isinstance(sample, View) else changed})

    def _require_pictures(self, pixels: Array | Undrawn) -> None:
        if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[-1] != 3:
            raise TypeError(
                f"{type(self).__name__} needs {self.field!r} as uint8 (..., H, W, 3), not {pixels.dtype} "
                f"{pixels.shape}. Put it before Grayscale, Normalize and ChannelsFirst."
            )


def _image(image: Image, canvas: Size, rng: np.random.Generator | None, change: Change) -> Image:
    return image if rng is None else image.holding(change(image.pixels(canvas), rng))


def _pictures(pictures: Array | Undrawn, turns: Turns, change: Change) -> Array | Undrawn:
    if pictures.ndim > 3:
        return (
            stacked([_pictures(each, turns, change) for each in rows_of(pictures)]) if pictures.shape[0] else pictures
        )
    return pictures if (rng := next(turns)) is None else change(np.asarray(pictures), rng)
