"""Steps for scenes with a mask for each object, and for clips of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.fields.clip import Clip, each_frame
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.stack import Stack
from viewgrain.core.long_flow import chained, direction
from viewgrain.core.names import words
from viewgrain.core.nesting import NESTS, each_typed, items_of, typed_in
from viewgrain.core.view import View
from viewgrain.transforms.arguments import (
    as_integer,
    as_integers,
    as_names,
    as_view,
    batch_field,
    settle,
    updated,
)
from viewgrain.transforms.draws import integer_up_to
from viewgrain.transforms.steps import BatchMap


@dataclass(frozen=True)
class NearestImage(Map):
    """Makes `image` resample by nearest neighbour, like its masks, so that no pixel mixes two objects.

    Padding is then always black.
    """

    def map(self, view: View) -> View:
        view = as_view(view, self)
        return view.amended(image=each_frame(view["image"], _unblended))


def _unblended(image: Image | Stack) -> Stack:
    if isinstance(image, Image):
        stored = image.replace(pending=None)
        image = Stack(stored.whole, (*stored.size, 3), origin=image.origin).replace(pending=image.pending)
    return image.replace(blend=False)


@dataclass(frozen=True)
class SampleClip(RandomMap):
    """Keeps the same frames of every `Clip` and of `fields`, and adds the frame numbers as `frame`, int32 (frames,).

    With a `step` above 1, flow is chained so that it joins the kept frames. It is taken to point to the next frame,
    or to the previous one if its name has a word such as `backward`.

    Attributes:
        frames: How many frames to keep.
        step: The stride between kept frames.
        start: The index of the first frame. By default it is drawn uniformly.
        fields: Other fields whose first axis is time. A sample need not have them all.
        aligned: Whether to draw only among non-overlapping clips, as SAVi does: 6 frames of 24 start at 0, 6, 12
            or 18.
    """

    frames: int
    _: KW_ONLY
    step: int = 1
    start: int | None = None
    fields: str | Sequence[str] = ("image", "mask", "camera_matrix", "object_positions")
    aligned: bool = False

    def __post_init__(self) -> None:
        frames, step = as_integers((self.frames, self.step), 2, 1, "frames and step as positive integers")
        start = None if self.start is None else as_integer(self.start, 0, "a start from 0")
        settle(self, frames=frames, step=step, start=start, fields=as_names(self.fields))

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        held = dict(sample.fields if isinstance(sample, View) else sample)
        clips = {name: field for name, field in held.items() if isinstance(field, Clip) or name in self.fields}
        nested = {name: found for name in held.keys() - clips.keys() if (found := _clips_in(name, held[name]))}
        clips |= {name: clip for found in nested.values() for name, clip in found.items()}
        lengths = {name: _length(name, clip) for name, clip in clips.items()}
        if len(set(lengths.values())) != 1 or not (length := min(lengths.values())):
            raise ValueError(
                f"SampleClip needs clips of one length, and the sample's frames are {lengths}. "
                "Slice or pad those that differ, and leave any field with no time axis out of fields=."
            )
        slack = length - 1 - (self.frames - 1) * self.step
        if slack < (self.start or 0):
            raise ValueError(f"{self} does not fit a clip of {length} frames.")
        spacing = self.frames * self.step if self.aligned else 1
        start = spacing * integer_up_to(slack // spacing, rng) if self.start is None else self.start
        numbers = start + self.step * np.arange(self.frames)
        taken = {name: self._taken(name, clips, numbers) for name in clips}
        for name, found in nested.items():
            by_clip = {id(clip): taken.pop(path) for path, clip in found.items()}
            taken[name] = each_typed(held[name], lambda field: by_clip.get(id(field), field))  # noqa: B023
        stored_numbers = sample["frame"][numbers] if np.shape(sample.get("frame", ())) == (length,) else numbers
        return updated(sample, taken | {"frame": stored_numbers.astype(np.int32)})

    def _taken(self, name: str, clips: Mapping[str, Any], numbers: Array) -> Any:
        field = clips[name]
        if self.step > 1 and _is_flow(field):
            sign, flows = direction(name), [other for other, clip in clips.items() if _is_flow(clip)]
            opposite = [clips[other] for other in flows if direction(other) != sign and len(flows) == 2]
            return chained(field, sign, next(iter(opposite), None), numbers.tolist(), self.step)
        if self.step > 1 and "flow" in words(name):
            raise ValueError(
                f"{name!r} describes adjacent frames, and with step={self.step} only a Clip of vg.Flow can be made to "
                "join the kept ones. Make it one, or drop it with Select."
            )
        if isinstance(field, Clip):
            return field.taken(numbers).held()  # Cached, so a frame read for its size is not read twice.
        return field.taken(numbers) if isinstance(field, Stack) else field[numbers]


def _is_flow(field: Any) -> bool:
    return isinstance(field, Clip) and issubclass(field.kind, Flow)


def _clips_in(name: str, value: Any) -> dict[str, Clip]:
    """Returns the clips inside a dict or list, by their paths."""
    if not (isinstance(value, NESTS) and typed_in([value])):
        return {name: value} if isinstance(value, Clip) else {}
    return {path: clip for key, item in items_of(value) for path, clip in _clips_in(f"{name}/{key}", item).items()}


def _length(name: str, field: Any) -> int:
    """Returns a field's number of frames, or 0 if it has no time axis."""
    if isinstance(field, Clip):
        return len(field)
    shape: tuple[int, ...] = getattr(field, "shape", ())
    return shape[0] if len(shape) >= {"image": 4, "mask": 5}.get(name, 1) else 0


@dataclass(frozen=True)
class LabelMap(BatchMap):
    """Turns the rendered per-object masks in `field`, (..., M, H, W, 1), into a uint8 label map (..., H, W).

    A pixel's label is the argmax over the M masks, so the first wins a tie. M may be at most 255.
    """

    field: str = "mask"

    def map_batch(self, batch: Batch) -> Batch:
        planes = np.asarray(batch_field(batch, self.field, self))
        if planes.ndim < 5 or planes.shape[-1] != 1 or planes.shape[-4] > 255:
            raise ValueError(
                f"LabelMap needs (..., M, H, W, 1) with M up to 255; {self.field!r} is {planes.shape[1:]}."
            )
        # The same as argmax, which is many times slower along an outer axis.
        planes, last = planes[..., 0], planes.shape[-4] - 1
        countdown = np.arange(last, -1, -1, dtype=np.uint8).reshape(-1, 1, 1)
        labels = last - ((planes == planes.max(axis=-3, keepdims=True)) * countdown).max(axis=-3)
        return batch.replace({self.field: labels})
