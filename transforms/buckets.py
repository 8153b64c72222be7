"""Crops to the nearest of several shapes, for training in aspect buckets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array, Size
from viewgrain.core.batch import Batch
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import Interpolation, as_size, as_views, settle
from viewgrain.transforms.draws import integer_up_to
from viewgrain.transforms.geometry import Filtered, covering
from viewgrain.transforms.per_batch import current_batch
from viewgrain.transforms.steps import Generators, RandomBatchMap

CONDITIONS = "original_size", "crop_top_left"


@dataclass(frozen=True)
class BucketCrop(Filtered, RandomBatchMap):
    """Resizes a view to cover the nearest of `sizes`, and crops the excess.

    It adds what SDXL conditions on, each int32 (2,): `original_size` as (height, width), and `crop_top_left` in pixels
    of the resized picture. For batches of one shape, give `vg.stream` the result of `nearest` as `buckets=`.

    >>> source = vg.open(vg.sample_data("photos"))
    >>> crop = vg.transforms.BucketCrop([(48, 64), (56, 56), (64, 48)])
    >>> crop.nearest([(1080, 1920), (500, 490)]).tolist()
    [[48, 64], [56, 56]]
    >>> ds = vg.stream(source, [crop, vg.transforms.Render()], buckets=crop.nearest(source.sizes))

    Attributes:
        sizes: The shapes, each (height, width).
        random: Whether the crop's position is drawn uniformly. Otherwise it is central.
        interpolation: As for `Resize`.
    """

    sizes: Sequence[Size]
    _: KW_ONLY
    random: bool = True
    interpolation: Interpolation | None = None

    def __post_init__(self) -> None:
        if not (hasattr(self.sizes, "__len__") and len(self.sizes) and all(np.ndim(size) for size in self.sizes)):
            raise ValueError(f"Expected a list of (height, width); got {self.sizes!r}.")
        settle(self, sizes=tuple(sorted(set(map(as_size, self.sizes)))))

    def nearest(self, sizes: npt.ArrayLike) -> Array:
        """Returns the shape for each (height, width): the nearest in aspect ratio, and among equals, in area.

        A size of (0, 0), as `Source.sizes` gives for a bad record, gets (-1, -1).
        """
        given = np.asarray(sizes, np.int64).reshape(-1, 2)
        distinct, places = np.unique(given[:, 0] << 32 | given[:, 1], return_inverse=True)
        height, width = np.maximum([distinct >> 32, distinct & 0xFFFFFFFF], 1)[..., None]
        heights, widths = (shapes := np.array(self.sizes, np.int32)).T
        skews, scales = _factor(height * widths, width * heights), _factor(height * width, heights * widths)
        chosen = np.where(skews == skews.min(axis=1, keepdims=True), scales, np.inf).argmin(axis=1)[places]
        return np.where(given.all(axis=1, keepdims=True), shapes[chosen], np.int32(-1))

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        batch = as_views(batch, self)
        # The batch's own shape comes first, so that any picture can stand in for a bad one.
        is_planned = (bucket := current_batch.get().bucket) in self.sizes
        shapes = [bucket] * batch.rows if is_planned else map(tuple, self.nearest(batch.sizes()).tolist())
        return batch.each(self._cropped, shapes, rngs)

    def _cropped(self, view: View, shape: Size, rng: np.random.Generator) -> View:
        resized = covering(size := view.size, shape)
        slacks = resized[0] - shape[0], resized[1] - shape[1]
        top, left = (integer_up_to(slack, rng) if self.random else slack // 2 for slack in slacks)
        crop = Warp.window(resized, (left, top, left + shape[1], top + shape[0]), shape)
        view = view.warped(self.filtered(Warp.resize(size, resized)).then(crop))
        return view.amended(**dict(zip(CONDITIONS, np.array([size, (top, left)], np.int32), strict=True)))


def _factor(one: Array, other: Array) -> Array:
    """Returns how many times the larger is the smaller. Unlike a logarithm, it is the same on every processor."""
    return np.asarray(np.maximum(one, other) / np.minimum(one, other))
