"""The step that says which keys of a user's own record are what."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from viewgrain.core.batch import Batch
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.fields.clip import Clip, first_of, frames_of
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.points import Points
from viewgrain.core.fields.raster import Raster
from viewgrain.core.records import place_of, raster_of, view_of
from viewgrain.core.view import View, missing_field
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_names, settle
from viewgrain.transforms.steps import BatchMap

_KINDS: dict[str, Any] = {"image": Image, "mask": Mask, "depth": Depth, "flow": Flow, "boxes": Boxes, "points": Points}


@dataclass(frozen=True, kw_only=True)
class AsView(BatchMap):
    """Makes a `vg.View` of a dict, given which of its keys are what. The other keys pass through.

    One key is renamed as the argument, which is where recipes look for it. Keys in a list keep their names, and
    `outer/inner` is a key in a nested dict. A raster may be a file's bytes, a local path, an array or a Pillow image.

    A dict that already calls its picture `image` needs no such step, and nor do keys such as `mask` and `depth`.

    >>> import numpy as np
    >>> record = {"jpg": np.zeros((48, 64, 3), np.uint8), "parts": np.ones((48, 64), np.uint8), "cls": 3, "id": "a"}
    >>> view = vg.transforms.AsView(image="jpg", mask="parts", label="cls").map(record)
    >>> sorted(view), view.size
    (['id', 'image', 'label', 'mask'], (48, 64))

    Attributes:
        image: The key of the picture, if it is not `image`.
        mask: Of labels, or other values that must not be blended.
        depth: Of depth along the camera's axis.
        flow: Of optical flow.
        boxes: Of boxes (..., 4), as x0, y0, x1, y1 in pixels.
        points: Of points (..., 2), as x, y in pixels.
        label: Of the class number.
    """

    image: str | Sequence[str] = ()
    mask: str | Sequence[str] = ()
    depth: str | Sequence[str] = ()
    flow: str | Sequence[str] = ()
    boxes: str | Sequence[str] = ()
    points: str | Sequence[str] = ()
    label: str | None = None

    def __post_init__(self) -> None:
        settle(self, **{name: tuple(keys) for name in _KINDS if not isinstance(keys := getattr(self, name), str)})
        keys = [key for name in (*_KINDS, "label") for key in as_names(getattr(self, name) or ())]
        if len(set(keys)) < len(keys):
            raise ValueError(f"AsView is given the key {max(keys, key=keys.count)!r} twice.")

    def map_batch(self, batch: Batch) -> Batch:
        return Batch(map(self._view, batch.samples()))

    def _view(self, record: Any) -> View:
        if not isinstance(record, Mapping):
            raise TypeError(f"AsView takes a dict, not a {type(record).__name__}.")
        rest, named = dict(record.fields if isinstance(record, View) else record), dict[str, Any]()
        where, is_annotated = place_of(record), False
        for name in (*_KINDS, "label"):
            keys = getattr(self, name) or ()
            if name == "image" and isinstance(record, View) and keys not in rest and isinstance(keys, str):
                continue  # A source calls its only picture `image`.
            for key in as_names(keys):
                value = _popped(rest, key, record)
                typed = _typed(name, value, named.get("image", rest.get("image")), where)
                named[name if isinstance(keys, str) else key] = typed
                is_annotated |= name not in ("image", "label") and typed is not value
        if taken := named.keys() & rest.keys():
            raise ValueError(f"AsView would overwrite the record's own {min(taken)!r}. Drop or rename that first.")
        view = view_of(named | rest) if named else view_of(record)
        return View.of(dict(view.mapped(Image, _as_stored).fields)) if is_annotated else view


def _popped(fields: dict[str, Any], key: str, record: Mapping[str, Any]) -> Any:
    outer, _, inner = key.partition("/")
    if key in fields:
        return fields.pop(key)
    if not (inner and isinstance(fields.get(outer), Mapping)):
        raise missing_field(key, record)
    fields[outer] = dict(fields[outer])
    return _popped(fields[outer], inner, fields[outer])


def _typed(name: str, value: Any, image: Any, where: str) -> Any:
    if (kind := _KINDS.get(name)) is None or isinstance(first := first_of(value), kind):
        return value
    if isinstance(first, Raster) and issubclass(kind, Raster):  # A source took it for something else, by its name.
        frames = [kind(f.stored.given, origin=f.origin).replace(pending=f.pending) for f in frames_of(value)]
        return Clip(frames, kind, origin=where) if isinstance(value, Clip) else frames[0]
    if not issubclass(kind, Raster):
        if (numbers := np.asarray(value)).size and numbers.dtype.kind == "f" and 0 < numbers.max() <= 1:
            raise ValueError(f"AsView needs {name} in pixels, with x first, and {where} has fractions. Convert them.")
        return kind(value)
    if kind is not Image and hasattr(value, "ndim") and image is not None:  # Its axes are told by the picture's.
        value = view_of({"image": image, name: value}, where).fields[name]
    return raster_of(kind, value, where)


def _as_stored(image: Image) -> Image:
    """Annotations describe the stored pixels, though a source may have settled on the upright ones."""
    if not (image.exif and image.is_only_mirrored):
        return image.as_stored()
    stored = image.replace(pending=None).as_stored()
    return stored.warped(Warp.mirror(stored.size))
