"""Steps on a view's `Instances`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from viewgrain.core.batch import Batch
from viewgrain.core.fields.clip import first_of
from viewgrain.core.fields.instances import Instances
from viewgrain.core.nesting import typed_in
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_integer, as_views, settle, typed_field
from viewgrain.transforms.draws import integer_up_to, permutation
from viewgrain.transforms.steps import BatchMap, Generators, RandomBatchMap


def _changed(view: View, change: Callable[[Instances], Instances], step: object) -> View:
    if not any(isinstance(first_of(field), Instances) for field in typed_in(view.fields.values())):
        typed_field(view, "instances", Instances, step)
    return view.mapped(Instances, change)


@dataclass(frozen=True)
class DropCrowds(BatchMap):
    """Drops the objects that are marked `is_crowd`."""

    def map_batch(self, batch: Batch) -> Batch:
        def dropped(objects: Instances) -> Instances:
            return objects.taken(~objects.is_crowd) if objects.is_crowd.any() else objects

        return as_views(batch, self).each(lambda view: _changed(view, dropped, self))


@dataclass(frozen=True)
class TightenBoxes(BatchMap):
    """Makes each object's box the one around its mask's pixels, and drops objects that have none on the canvas.

    A crop or a rotation leaves a box larger than what still shows of its object.
    """

    def map_batch(self, batch: Batch) -> Batch:
        return as_views(batch, self).each(lambda view: _changed(view, lambda own: own.tightened(view.size), self))


@dataclass(frozen=True)
class PadInstances(RandomBatchMap):
    """Makes `Render` give `max_instances` objects, and `is_instance`. Padding has the label -1, and zeros elsewhere.

    Attributes:
        max_instances: The number of rows.
        drop_excess: Whether a picture with more objects keeps a random choice of them. Otherwise it is an error.
        masks: True requires masks, and False leaves them out. By default they are given if there are any.
        keypoints: The same for keypoints.
        mask_stride: Masks are drawn this many times smaller along each side, rounded up.
    """

    max_instances: int
    _: KW_ONLY
    drop_excess: bool = False
    masks: bool | None = None
    keypoints: bool | None = None
    mask_stride: int = 1

    def __post_init__(self) -> None:
        for name in ("max_instances", "mask_stride"):
            settle(self, **{name: as_integer(getattr(self, name), 1, f"{name} as a positive integer")})

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        return as_views(batch, self).each(self._row, rngs)

    def _row(self, view: View, rng: np.random.Generator) -> View:
        # A clip changes a frame on every access, so the choice must not use up draws.
        return _changed(view, functools.partial(self._padded, integer_up_to(2**32, rng)), self)

    def _padded(self, seed: int, objects: Instances) -> Instances:
        if len(objects) > self.max_instances:
            if not self.drop_excess:  # This is no `DataError`, which `on_error` would turn into a skipped picture.
                raise ValueError(
                    f"{objects.origin or 'A picture'} has {len(objects)} objects, and max_instances is "
                    f"{self.max_instances}. Raise it to the most that any picture has."
                )
            chosen = permutation(len(objects), np.random.Generator(np.random.PCG64(seed)))[: self.max_instances]
            objects = objects.taken(np.sort(chosen))
        return objects.padded(self.max_instances, self.masks, self.keypoints, self.mask_stride)
