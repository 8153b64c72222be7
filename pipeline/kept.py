"""The fields that `vg.precompute` keeps from the source's records, because the batch lacks them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from viewgrain.core import grain_internals
from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.following import is_tied, shape_of
from viewgrain.core.names import role
from viewgrain.core.nesting import typed_in
from viewgrain.core.records import view_of
from viewgrain.core.serialising import deserialise, escaped, serialise
from viewgrain.core.view import View
from viewgrain.grain_sources import tracing
from viewgrain.pipeline.order import graph
from viewgrain.pipeline.order.stream import Stream
from viewgrain.transforms.keys import Select
from viewgrain.transforms.render import Render
from viewgrain.transforms.steps import BatchMap, Step
from viewgrain.transforms.values import ChannelsFirst, Normalize, normalize, to_levels


def as_pixels(images: Array, steps: Sequence[Step]) -> Array | None:
    """Undoes `ChannelsFirst` and `Normalize`. Returns None if a step changed the images after `Normalize`."""
    for step in reversed(steps):
        if isinstance(step, ChannelsFirst) and "image" in (*step.fields, *step.optional):
            images = np.moveaxis(images, -3, -1)
        elif isinstance(step, Normalize) and "image" in step.fields:
            pixels = to_levels(images.astype(np.float32), step.statistics)
            return pixels if np.array_equal(normalize(pixels, step.statistics, dtype=step.dtype), images) else None
    return images


@dataclasses.dataclass(frozen=True)
class WithoutText(BatchMap):
    """Drops kept text that is still as the source has it. No batch holds text, so it is stored from there."""

    source: Any
    names: Sequence[str]

    def map_batch(self, batch: Batch) -> Batch:
        texts = [name for name in self.names if name in batch and type(batch.held(name)) is list]
        records = [self.source[index] for index in batch["index"].tolist()] if texts and "index" in batch else []
        same = [name for name in texts if all(map(_is_same_text, batch.held(name), (r.get(name) for r in records)))]
        return batch.without(*same) if same and records else batch


def _is_same_text(one: Any, other: Any) -> bool:
    return isinstance(one, str | bytes) and isinstance(other, str | bytes) and one == other


class Follower:
    """Takes fields that lie on a record's canvas through the crops and flips that its image went through in `ds`."""

    def __init__(self, ds: Any, stream: Stream, names: Sequence[str]) -> None:
        self._ds, self._stream, self._names, self._steps = ds, stream, names, graph.steps_of(ds)
        self._geometry = list(itertools.takewhile(lambda step: not isinstance(step, Render), stream.steps))

    @functools.cached_property
    def _replay(self) -> Stream:
        """The steps before `Render`, with the fields let through. They draw as the stream's own do."""
        steps = [
            dataclasses.replace(step, optional=(*step.optional, *self._names)) if type(step) is Select else step
            for step in self._geometry
        ]
        return Stream(self._stream.records, steps, train=False, seed=self._stream.random_seed, order=None)

    @functools.cached_property
    def _slices(self) -> tuple[range, bool]:
        """Each element's position in the stream, and whether only slices lie between the two."""
        only_slices, dataset = True, self._ds
        while dataset is not self._stream:
            only_slices, dataset = (
                only_slices and type(dataset) not in grain_internals.kinds().elementwise,
                dataset.parents[0],
            )
        return tracing.behind_slices(self._ds)[1], only_slices

    def fields(self, record: View, names: Sequence[str], place: tuple[int, int], image: Array | None) -> dict[str, Any]:
        """Returns these fields of `record`. `place` is its position in `ds` and its number; `image` is the batch's."""
        fields, typed = {name: record[name] for name in names}, view_of(record)
        if spatial := [name for name in names if _lies_on(typed, name, image is not None)]:
            view = self._replay.element(self._slices[0][place[0]], place[1])
            if not (isinstance(view, View) and all(name in view for name in spatial) and self._shows(view, image)):
                raise ValueError(
                    f"keep={spatial[0]!r} is not in the batch, and the source's would not fit what the function sees. "
                    "Keep one of the batch's keys instead, or put it in the batch with the recipe's keep= or "
                    "steps of your own."
                )
            # Storing applies the pending geometry. Doing so here makes a damaged file a bad record.
            moved = deserialise(serialise(escaped({name: view[name] for name in spatial})))
            View.of(moved, view.known_size).verify()
            fields |= moved
        return fields

    def _shows(self, view: View, image: Array | None) -> bool:
        """Returns whether the batch shows the canvas of `view`. A step after `Render` could have moved its pixels."""
        if image is None or "image" not in view:
            later = self._stream.steps[len(self._geometry) :]
            are_still = all(isinstance(step, Render | Normalize | ChannelsFirst) for step in later)
            return are_still and self._slices[1]
        pixels = Render("image").map(view)["image"]
        for step in self._steps:  # Redone, not undone, since 16-bit floats lose levels.
            if isinstance(step, Normalize | ChannelsFirst):
                with contextlib.suppress(KeyError, ValueError):  # It is for other fields, or for another shape.
                    pixels = step.map({"image": pixels})["image"]
        return np.array_equal(pixels, image)


def _lies_on(record: View, name: str, has_picture: bool) -> bool:
    if isinstance(value := record.fields[name], str):  # Text is told apart first: the size may read a file.
        return False
    if record.main_raster is not None:
        return is_tied(name, value, record.size)
    # If a step makes the picture, as `AsView` does, there is no size to go by.
    axes = len(shape_of(value) or ())
    is_file = isinstance(value, bytes) and is_encoded_picture(value)
    return bool(typed_in([value])) or (has_picture and (is_file or axes > 1 or (axes == 1 and bool(role(name)))))
