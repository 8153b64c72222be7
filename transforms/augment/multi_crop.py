"""Several differently augmented crops of one picture."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.following import beside
from viewgrain.core.nesting import typed_in
from viewgrain.core.undrawn import drawn, stacked
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_names, as_views, settle, typed_field
from viewgrain.transforms.geometry import Geometric
from viewgrain.transforms.render import Render
from viewgrain.transforms.steps import Generators, Nesting, Step, takes_batches


@dataclasses.dataclass(frozen=True)
class MultiCrop(Nesting):
    """Replaces a view's `image` with stacks of differently augmented crops, all from one decode.

    The view may have no other field that describes the pixels, such as a mask or a latent, unless it is in `keep`.

    Attributes:
        crops: `{key: [steps, ...]}`, with one list of steps for each crop. Each list takes a view, as in `vg.stream`.
            The crops of a key must have one size, and are stacked under it as uint8 (crops, H, W, 3).
        keep: Typed fields that follow each crop. They are rendered and stacked as `<key>_<name>`.
    """

    crops: Mapping[str, Sequence[Sequence[Step]]] = dataclasses.field(hash=False)
    _: dataclasses.KW_ONLY
    keep: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.crops or not all(
            each and all(isinstance(s, Sequence) for s in each) for each in self.crops.values()
        ):
            raise ValueError("crops must give each name a list of crops, and each crop as a list of steps.")
        settle(self, crops={name: tuple(map(tuple, each)) for name, each in self.crops.items()})
        settle(self, keep=as_names(self.keep))
        if taken := [name for name in self.keep if name in ("image", *self.crops)]:
            raise ValueError(f"MultiCrop cannot keep {taken[0]!r}, whose place the crops take.")

    def _lists(self) -> Sequence[Sequence[Step]]:
        """Each crop's leading geometric steps, and then each crop's remaining steps."""
        crops = list(itertools.chain(*self.crops.values()))
        moving = [list(itertools.takewhile(lambda s: isinstance(s, Geometric) and takes_batches(s), c)) for c in crops]
        return [*moving, *(steps[len(first) :] for steps, first in zip(crops, moving, strict=True))]

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        batch = as_views(batch, self)
        count, others = len(self.chains) // 2, batch.each(self._without_image)
        followers = [self._followers(view) for view in batch.samples()]
        images = [
            view["image"] if type(view["image"]) is Image else Image(view["image"].whole()) for view in batch.samples()
        ]
        whole = Batch(
            View.of({"image": image, **more}, image.size) for image, more in zip(images, followers, strict=True)
        )
        moved = [chain.within(whole, rngs).samples() for chain in self.chains[:count]]
        plans = [
            image.undrawn([crop["image"].pending or Warp(image.size, image.size) for crop in crops])
            for image, *crops in zip(images, *moved, strict=True)
        ]
        done = []
        for chain, views, pixels in zip(self.chains[count:], moved, zip(*drawn(plans), strict=True), strict=True):
            views = [
                view.amended(image=image.holding(own)) for view, image, own in zip(views, images, pixels, strict=True)
            ]
            done.append(chain.within(Batch(views), rngs).samples())
        crops, stacks = iter(done), dict[str, Any]()
        for key, lists in self.crops.items():
            rows = list(zip(*itertools.islice(crops, len(lists)), strict=True))
            stacks[key] = stacked([stacked([_pixels(crop["image"]) for crop in row]) for row in rows])
            if names := list(dict.fromkeys(itertools.chain(*followers))):
                rendered = Render(names).map_batch(Batch(itertools.chain(*rows)))
                stack = rendered.taken(np.arange(rendered.rows).reshape(batch.rows, -1))
                stacks |= {f"{key}_{name}": stack.held(name) for name in stack}
        return others.replace(stacks)

    def _followers(self, view: View) -> dict[str, Any]:
        if not (typed := {name: view[name] for name in self.keep if typed_in([view[name]])}):
            return typed
        return dict(View.of(typed, view.size).mapped(Raster, Raster.decoded_once).fields)

    def _without_image(self, view: View) -> View:
        refusal = "MultiCrop would crop the picture and not {!r}. Drop that field with Select."
        size = typed_field(view, "image", Image, self).size
        fields = {name: value for name, value in view.fields.items() if not (name in self.keep and typed_in([value]))}
        others = beside("image", fields, size, refusal.format)
        del others["image"]
        return View.of(others)


def _pixels(picture: Image | Array) -> Array:
    return picture.pixels(picture.size) if isinstance(picture, Image) else picture
