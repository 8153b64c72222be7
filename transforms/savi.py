"""MOVi's fields under the keys that SAVi and SAVi++ take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from grain.transforms import Map

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.boxes import has_area
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.flow import flow_to_rgb
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_names, settle, typed_field
from viewgrain.transforms.render import Render


@dataclass(frozen=True)
class RenderSavi(Map):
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
    holds_the_gil = True

    keys: str | Sequence[str] = tuple(FIELDS)
    _: KW_ONLY
    log_depth: bool = False

    def __post_init__(self) -> None:
        settle(self, keys=as_names(self.keys))

    def map(self, view: View) -> dict[str, Any]:
        sample = Render([key for key in self.keys if key not in self.FIELDS]).map(view)
        return sample | {key: self._value(key, view) for key in self.keys if key in self.FIELDS}

    def _value(self, key: str, view: View) -> Array:
        clip = typed_field(view, self.FIELDS[key], Clip, self)
        if key == "padding_mask":
            return np.ones((len(clip), *view.size), np.uint8)
        values: Array = clip.rendered([(key, None)], view)[0][1]
        if key in ("video", "flow"):
            return np.divide(values if key == "video" else flow_to_rgb(values), np.float32(255), dtype=np.float32)
        if key == "depth":
            return np.asarray(np.log(1 + values) if self.log_depth else values)[..., None]
        return values.astype(np.int32) if key == "segmentations" else _boxes(values, view.size)


def _boxes(xyxy: Array, size: Size) -> Array:
    """Returns boxes as (ymin, xmin, ymax, xmax) from 0 to 1, without the background's. Empty boxes become zeros."""
    boxes = xyxy[:, 1:, [1, 0, 3, 2]] / np.array(size * 2, np.float32)
    return np.asarray(boxes * has_area(boxes)[..., None])
