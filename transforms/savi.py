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
    """Takes the place of `Render`, and gives a MOVi clip in SAVi's form. docs/video.md describes each key.

    Attributes:
        keys: Which to give. One that is not among `FIELDS` names a field, which is rendered as usual.
        log_depth: Gives `depth` as log(1 + distance), as SAVi++ takes it.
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
    """(ymin, xmin, ymax, xmax) from 0 to 1, without the background's slot. One with no area is zeros."""
    boxes = xyxy[:, 1:, [1, 0, 3, 2]] / np.array(size * 2, np.float32)
    return np.asarray(boxes * has_area(boxes)[..., None])
