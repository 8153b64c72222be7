"""Steps for scenes with a mask for each object, and for clips of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core.fields.image import Image
from viewgrain.core.fields.stack import Stack
from viewgrain.core.view import View
from viewgrain.transforms.arguments import array_field, as_names, as_view, integers, settle, updated
from viewgrain.transforms.geometry import up_to
from viewgrain.transforms.steps import rows_have_axes


@dataclass(frozen=True)
class NearestImage(Map):
    """Has `image` sampled by nearest centre, like its masks, so that no pixel mixes two objects. Padding is black."""

    def map(self, view: View) -> View:
        image = as_view(view, self)["image"]
        if isinstance(image, Image):
            stored = image.replace(pending=None)
            pixels = Stack(stored.whole, (*stored.size, 3), origin=image.origin)
            image = pixels.replace(pending=image.pending)
        return view.amended(image=image.replace(blend=False))


@dataclass(frozen=True)
class SampleClip(RandomMap):
    """Keeps the same `frames` frames of each field, and adds their numbers as `frame`.

    Attributes:
        frames: How many.
        step: From one to the next.
        start: The first. By default it is drawn uniformly.
        fields: Those whose first axis is time. A sample need not have them all.
    """

    frames: int
    _: KW_ONLY
    step: int = 1
    start: int | None = None
    fields: str | Sequence[str] = ("image", "mask", "camera_matrix", "object_positions")

    def __post_init__(self) -> None:
        frames, step = integers((self.frames, self.step), 2, 1, "frames and step as positive integers")
        start = None if self.start is None else integers(self.start, 1, 0, "a start from 0")[0]
        settle(self, frames=frames, step=step, start=start, fields=as_names(self.fields))

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        clips = {name: sample[name] for name in self.fields if name in sample}
        shapes: dict[str, tuple[int, ...]] = {name: getattr(clip, "shape", ()) for name, clip in clips.items()}
        is_still = any(len(shapes[name]) < axes for name, axes in (("image", 4), ("mask", 5)) if name in shapes)
        if is_still or len(lengths := {shape[:1] for shape in shapes.values()}) != 1 or () in lengths:
            raise ValueError(f"SampleClip needs clips of one length, and the sample has {shapes}.")
        length = next(iter(shapes.values()))[0]
        slack = length - 1 - (self.frames - 1) * self.step
        if slack < (self.start or 0):
            raise ValueError(f"{self} does not fit a clip of {length} frames.")
        numbers = (up_to(slack, rng) if self.start is None else self.start) + self.step * np.arange(self.frames)
        taken = {
            name: clip.taken(numbers) if isinstance(clip, Stack) else clip[numbers] for name, clip in clips.items()
        }
        stored_numbers = sample["frame"][numbers] if np.shape(sample.get("frame", ())) == (length,) else numbers
        return updated(sample, taken | {"frame": stored_numbers.astype(np.int32)})


@dataclass(frozen=True)
class LabelMap(Map):
    """Turns rendered planes (..., M, H, W, 1) into uint8 (..., H, W): the first slot with the largest value."""

    field: str = "mask"

    def map(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        planes = array_field(sample, self.field, self)
        if planes.ndim < 4 or planes.shape[-1] != 1 or planes.shape[-4] > 255:
            raise ValueError(f"LabelMap needs (..., M, H, W, 1) with M up to 255; {self.field!r} is {planes.shape}.")
        # The same as argmax, which is many times slower along an outer axis.
        planes, last = planes[..., 0], planes.shape[-4] - 1
        countdown = np.arange(last, -1, -1, dtype=np.uint8).reshape(-1, 1, 1)
        labels = last - ((planes == planes.max(axis=-3, keepdims=True)) * countdown).max(axis=-3)
        return updated(sample, {self.field: labels})

    def takes_columns(self, columns: Mapping[str, Any]) -> bool:
        return rows_have_axes(columns, [self.field], 4)
