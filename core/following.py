"""Moves a view's values with its canvas, and refuses those that describe the pixels but cannot follow."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from typing import Any

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Size
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.png import Png
from viewgrain.core.errors import Undecodable
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.field import Canvas, Field, Requests
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.core.names import Role, role
from viewgrain.core.nesting import NESTS, SCALARS, items_of, rebuilt
from viewgrain.core.tied import Tied
from viewgrain.core.warp import Warp

_SELECT = "or drop it first with Select."
_PIXELS = f"has no type, so it would not follow the picture. Wrap it in vg.Mask, Depth, Flow or Image, {_SELECT}"
_BOXES = (
    "holds boxes of an unknown convention, so they would not follow the picture. Make vg.Boxes of them as "
    f"(x0, y0, x1, y1), put xyxy in their column's name if they are that already, {_SELECT}"
)
_LATENT = (
    "was computed from the whole picture, and would not fit a cropped or mirrored one. Crop before vg.precompute, and "
    f"flip with xflip=True on its source; {_SELECT}"
)
# A flat array as long as such a square has pixels is more often an embedding: 1024 numbers beside 32 x 32.
_SMALL_SIDE = 64
LEAST_MAP_SIDE = 5


class CannotFollow(ValueError):
    """A geometric step would leave a field behind."""


def followed(name: Any, value: Any, warp: Warp) -> Any:
    """Returns the value of a view's field on the output canvas of `warp`."""
    if type(value) is np.ndarray and value.size < warp.source[0] * warp.source[1] and role(name) is None:
        return value
    if isinstance(value, Clip) and not isinstance(first := value[0], Field):
        followed(name, first, warp)
        return value.mapped(functools.partial(followed, name, warp=warp))
    if isinstance(value, Field):
        return value.warped(warp)
    if type(value) is Tied and value.follow:
        return value.warped(warp)
    if _holds_others(value):
        return rebuilt(value, [followed(_path(name, key), item, warp) for key, item in items_of(value)])
    if (reason := _reason(name, value, warp.source)) and not (
        warp.only_resizes and (reason is _LATENT or warp.source == warp.size)
    ):
        raise CannotFollow(f"The field {name!r} {reason}")
    return value


def require_typed(name: Any, value: Any, canvas: Size) -> None:
    """Raises if `value` has a part that describes the pixels and is no typed field, for a step that is not a `Warp`."""
    value = value[0] if isinstance(value, Clip) else value
    if _holds_others(value):
        for key, item in items_of(value):
            require_typed(_path(name, key), item, canvas)
    elif not isinstance(value, Field) and (reason := _reason(name, value, canvas)):
        raise CannotFollow(f"The field {name!r} {reason}")


def is_tied(name: Any, value: Any, canvas: Size) -> bool:
    """Returns whether any part of `value` depends on the canvas, be it typed or not."""
    value = value[0] if isinstance(value, Clip) else value
    if _holds_others(value):
        return any(is_tied(_path(name, key), item, canvas) for key, item in items_of(value))
    return isinstance(value, Field) or bool(_reason(name, value, canvas))


class LeftBehind(Field):
    """Stands for a field that a source's own mirror could not move. Only a step that needs the field is refused."""

    KIND = "left_behind"

    def __init__(self, message: str) -> None:
        self._message = message

    def warped(self, warp: Warp) -> Any:
        raise CannotFollow(self._message)

    def rendered(self, requests: Requests, canvas: Canvas) -> Any:
        raise CannotFollow(self._message)

    def verify(self, canvas: Canvas) -> None:
        raise CannotFollow(self._message)

    def to_stored(self) -> dict[str, Any]:
        return {"message": self._message}  # For fingerprints. Conversion verifies a record first.

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise CannotFollow(self._message)


def followed_or_left(name: Any, value: Any, warp: Warp) -> Any:
    try:
        return followed(name, value, warp)
    except CannotFollow as refusal:
        return LeftBehind(str(refusal))


def _path(name: Any, key: Any) -> str:
    return name if type(key) is int else f"{name}/{key}"


def _holds_others(value: Any) -> bool:
    """Returns whether `value` is a container to look into, unlike an array that is written as lists."""
    if not isinstance(value, NESTS):
        return False
    if isinstance(value, dict):
        return True
    if SCALARS.issuperset(map(type, value)):
        return False
    return not all(type(item) is list and not _holds_others(item) for item in value)


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Returns the shape of an array of any library, or of lists of numbers by their first items. Otherwise None."""
    if isinstance(value, list | tuple):
        inner = shape_of(value[0]) if value else ()
        return None if inner is None else (len(value), *inner)
    if isinstance(value, int | float):
        return ()
    if hasattr(value, "getbands"):  # A Pillow picture.
        return value.height, value.width
    shape = getattr(value, "shape", None)
    return None if shape is None or isinstance(value, np.str_) else tuple(shape)


def _reason(name: Any, value: Any, canvas: Size) -> str | None:
    """Returns why an untyped value cannot stay as it is when the canvas moves, or None if it can."""
    said, (height, width) = role(name), canvas
    if type(value) is Tied:
        return _PIXELS if value.follow else _LATENT
    if isinstance(value, bytes):
        is_map = said in (Role.DEPTH, Role.MASK, Role.FLOW)
        return _PIXELS if (is_map and len(value) >= height * width) or _is_picture(value, canvas, is_map) else None
    if (shape := shape_of(value)) is None or 0 in shape:
        return None
    if said is Role.COORDINATE:
        return _BOXES
    if not shape:
        return None
    if said is Role.LATENT:
        return _LATENT
    if said is Role.BOXES and (shape[-1] in (4, 5) if len(shape) > 1 else _are_flat_boxes(name, shape[0])):
        return _BOXES
    if len(shape) == 1:
        return _PIXELS if shape[0] == height * width and (height != width or height > _SMALL_SIDE) else None
    planes = [plane for plane in itertools.pairwise(shape) if plane == canvas or min(plane) >= LEAST_MAP_SIDE]
    if canvas in planes or (planes and said in (Role.DEPTH, Role.FLOW)):
        return _PIXELS
    return _PIXELS if said is Role.MASK and any(shows_one_frame(plane, canvas) for plane in planes) else None


def _is_picture(data: bytes, canvas: Size, at_any_size: bool) -> bool:
    if data.startswith((Jpeg.SIGNATURE, Png.SIGNATURE)):
        with contextlib.suppress(Undecodable):
            return codecs.parse(data).size == canvas or at_any_size
    return False


def _are_flat_boxes(name: str, length: int) -> bool:
    """Tells `face_bbox` from `bbox_scores`."""
    return length % 4 == 0 and role(re.split(r"[/_.]", name)[-1]) is Role.BOXES
