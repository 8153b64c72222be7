"""Several differently augmented crops of one picture."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from grain.transforms import RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.drawing import drawn
from viewgrain.core.fields.image import Image
from viewgrain.core.following import beside
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import settle, typed_field
from viewgrain.transforms.steps import Chain, Step, declared


@dataclasses.dataclass(frozen=True)
class MultiCrop(RandomMap):
    """Replaces a view's `image` with stacks of differently augmented crops, all from one decode.

    The view may have no other field that describes the pixels, such as a mask, a camera or a latent.

    Attributes:
        crops: `{key: [steps, ...]}`, with one list of steps for each crop. Each list takes a view, as in `vg.stream`.
            The crops of a key must have one size, and are stacked under it as uint8 (crops, H, W, 3).
    """

    crops: Mapping[str, Sequence[Sequence[Step]]] = dataclasses.field(hash=False)

    holds_the_gil = True

    def __post_init__(self) -> None:
        if not self.crops or not all(
            each and all(isinstance(s, Sequence) for s in each) for each in self.crops.values()
        ):
            raise ValueError("crops must give each name a list of crops, and each crop as a list of steps.")
        settle(self, crops={name: tuple(map(tuple, each)) for name, each in self.crops.items()})

    @functools.cached_property
    def _branches(self) -> list[tuple[Chain, Chain]]:
        """For each crop, its leading geometric steps and its remaining steps."""
        branches = []
        for steps in itertools.chain(*self.crops.values()):
            moving = list(itertools.takewhile(lambda step: declared(step, "canvas_warp"), steps))
            branches.append((Chain(moving), Chain(steps[len(moving) :])))
        return branches

    def random_map(self, view: View, rng: np.random.Generator) -> View:
        image = typed_field(view, "image", Image, self)
        refusal = "MultiCrop would crop the picture and not {!r}. Drop that field with Select."
        others = beside("image", view.fields, image.size, refusal.format)
        del others["image"]

        def run(chain: Chain, picture: Image) -> Any:
            return drawn(chain(View.of({"image": picture}, picture.size), 0, lambda *_: rng))["image"]

        image = image if type(image) is Image else Image(image.whole())
        warps = [run(moving, image).pending or Warp(image.size, image.size) for moving, _ in self._branches]
        cut = zip(self._branches, drawn(image.undrawn(warps)), strict=True)
        crops = (_pixels(run(rest, image.holding(pixels))) for (_, rest), pixels in cut)
        return View.of(others | {k: np.stack([next(crops) for _ in each]) for k, each in self.crops.items()})


def _pixels(picture: Image | Array) -> Array:
    return picture.pixels(picture.size) if isinstance(picture, Image) else picture
