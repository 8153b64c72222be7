"""MOVi's fields under the keys that SAVi and SAVi++ take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.boxes import has_area
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.flow import flow_to_rgb
from viewgrain.core.undrawn import Computed, Levelled, Undrawn, colour_axis, derived, draw
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_names, as_views, settle, typed_field
from viewgrain.transforms.render import Render
from viewgrain.transforms.steps import BatchMap, Rendering

_SHARES = np.tile(np.arange(256, dtype=np.float32) / np.float32(255), (3, 1))


@dataclass(frozen=True)
class RenderSavi(Rendering, BatchMap):
    """Renders a MOVi clip of T frames in SAVi's format. It takes the place of `Render`.

    - `video`, float32 (T, H, W, 3), from 0 to 1.
    - `segmentations`, int32 (T, H, W).
    - `boxes` (T, objects, 4): (ymin, xmin, ymax, xmax) from 0 to 1, and zeros where an object is not visible.
    - `flow`, float32 (T, H, W, 3): the backward flow as colours from 0 to 1.
    - `depth` (T, H, W, 1): the distance along the ray.
    - `padding_mask`, uint8 (T, H, W): all ones.

    Attributes:
        keys: Which of those to output. Any other name is taken as a field of the view, and rendered as usual.
        log_depth: Whether `depth` is log(1 + distance), as SAVi++ takes it.
        as_bytes: Gives `video` as uint8, for `Normalize`.
    """

    FIELDS: ClassVar[Mapping[str, str]] = {
        "video": "image",
        "segmentations": "mask",
        "boxes": "boxes",
        "flow": "backward_flow",
        "depth": "distance",
        "padding_mask": "image",
    }
    """The field that each of SAVi's keys is made from."""

    keys: str | Sequence[str] = tuple(FIELDS)
    _: KW_ONLY
    log_depth: bool = False
    as_bytes: bool = False

    def __post_init__(self) -> None:
        settle(self, keys=as_names(self.keys))

    def map_batch(self, batch: Batch) -> Batch:
        batch = as_views(batch, self)
        others = Render([key for key in self.keys if key not in self.FIELDS]).map_batch(batch).samples(draw=False)
        own = [key for key in self.keys if key in self.FIELDS]
        return batch.each(lambda view, sample: sample | {key: self._value(key, view) for key in own}, others)

    def _value(self, key: str, view: View) -> Array | Undrawn:
        clip = typed_field(view, self.FIELDS[key], Clip, self)
        if key == "padding_mask":
            return Computed((len(clip), *view.size), np.uint8, lambda target: target.fill(1))
        values = clip.rendered([(key, None)], view)[0][1]
        if key == "video" and self.as_bytes:
            return values  # type: ignore[no-any-return]
        if key == "video":
            return Levelled(values, _SHARES) if colour_axis(values) == -1 else np.asarray(values) / np.float32(255)
        if key == "flow":
            return derived(values, 0, (*values.shape[:-1], 3), np.float32, _colour)
        if key == "depth":
            return derived(values, 0, (*values.shape, 1), values.dtype, _logarithms if self.log_depth else _copy)
        return (
            derived(values, 0, values.shape, np.int32, _copy)
            if key == "segmentations"
            else _boxes(np.asarray(values), view.size)
        )


def _colour(flow: Array, target: Array) -> None:
    draw(flow_to_rgb(flow), target, _SHARES)


def _logarithms(distances: Array, target: Array) -> None:
    np.log(np.add(distances[..., None], 1, out=target), out=target)


def _copy(values: Array, target: Array) -> None:
    target[...] = values.reshape(target.shape)


def _boxes(xyxy: Array, size: Size) -> Array:
    """Returns boxes as (ymin, xmin, ymax, xmax) from 0 to 1, without the background's. Empty boxes become zeros."""
    boxes = xyxy[:, 1:, [1, 0, 3, 2]] / np.array(size * 2, np.float32)
    return np.asarray(boxes * has_area(boxes)[..., None])
