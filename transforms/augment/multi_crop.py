"""Several differently augmented crops of one picture."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.fields.image import Image
from viewgrain.core.following import beside
from viewgrain.core.undrawn import drawn, stacked
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_views, settle, typed_field
from viewgrain.transforms.geometry import Geometric
from viewgrain.transforms.steps import Generators, Nesting, Step, takes_batches


@dataclasses.dataclass(frozen=True)
class MultiCrop(Nesting):
    """Replaces a view's `image` with stacks of differently augmented crops, all from one decode.

    The view may have no other field that describes the pixels, such as a mask, a camera or a latent.

    Attributes:
        crops: `{key: [steps, ...]}`, with one list of steps for each crop. Each list takes a view, as in `vg.stream`.
            The crops of a key must have one size, and are stacked under it as uint8 (crops, H, W, 3).
    """

    crops: Mapping[str, Sequence[Sequence[Step]]] = dataclasses.field(hash=False)

    def __post_init__(self) -> None:
        if not self.crops or not all(
            each and all(isinstance(s, Sequence) for s in each) for each in self.crops.values()
        ):
            raise ValueError("crops must give each name a list of crops, and each crop as a list of steps.")
        settle(self, crops={name: tuple(map(tuple, each)) for name, each in self.crops.items()})

    def _lists(self) -> Sequence[Sequence[Step]]:
        """Each crop's leading geometric steps, and then each crop's remaining steps."""
        crops = list(itertools.chain(*self.crops.values()))
        moving = [list(itertools.takewhile(lambda s: isinstance(s, Geometric) and takes_batches(s), c)) for c in crops]
        return [*moving, *(steps[len(first) :] for steps, first in zip(crops, moving, strict=True))]

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        batch = as_views(batch, self)
        count, others = len(self.chains) // 2, batch.each(self._without_image)
        images = [
            view["image"] if type(view["image"]) is Image else Image(view["image"].whole()) for view in batch.samples()
        ]
        whole = Batch(View.of({"image": image}, image.size) for image in images)
        moved = [chain.within(whole, rngs)["image"] for chain in self.chains[:count]]
        plans = [
            image.undrawn([crop.pending or Warp(image.size, image.size) for crop in crops])
            for image, *crops in zip(images, *moved, strict=True)
        ]
        done = []
        for chain, pixels in zip(self.chains[count:], zip(*drawn(plans), strict=True), strict=True):
            views = (
                View.of({"image": image.holding(own)}, own.shape[:2]) for image, own in zip(images, pixels, strict=True)
            )
            done.append([_pixels(sample["image"]) for sample in chain.within(Batch(views), rngs).samples()])
        crops, stacks = iter(done), {}
        for name, lists in self.crops.items():
            stacks[name] = stacked([stacked(row) for row in zip(*itertools.islice(crops, len(lists)), strict=True)])
        return others.replace(stacks)

    def _without_image(self, view: View) -> View:
        refusal = "MultiCrop would crop the picture and not {!r}. Drop that field with Select."
        size = typed_field(view, "image", Image, self).size
        others = beside("image", view.fields, size, refusal.format)
        del others["image"]
        return View.of(others)


def _pixels(picture: Image | Array) -> Array:
    return picture.pixels(picture.size) if isinstance(picture, Image) else picture
