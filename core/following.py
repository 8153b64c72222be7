"""Moves a view's values with its canvas, and refuses those that describe the pixels but cannot follow."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Size
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.png import Png
from viewgrain.core.errors import Undecodable
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.core.names import Role, coordinates_in, is_map, role
from viewgrain.core.nesting import NESTS, SCALARS, items_of, rebuilt
from viewgrain.core.tied import Tied, stranded
from viewgrain.core.warp import Warp

_DROP = "drop it: with Select, or from a recipe's keep= or features=."
_TYPE = "has no type, so it would not follow the picture. Make it a {} in the first step of a vg.stream, or " + _DROP
_PIXELS = _TYPE.format("vg.Mask, Depth, Flow or Image")
_BOXES = _TYPE.format("vg.Boxes of (x0, y0, x1, y1), or vg.Points,")
_INTRINSICS = _TYPE.format("vg.Camera")
_STRANDED = f"was stored without the rule that moves it with the picture. Convert the source itself, or {_DROP}"
_LATENT = (
    "was computed from the whole picture, and would not fit a cropped or mirrored one. Crop before vg.precompute, and "
    f"flip with xflip=True on its source; or {_DROP}"
)
_LONGEST_VECTOR, _LONGEST_SQUARE_VECTOR, _ROUND = 2048, 4096, 128
LEAST_MAP_SIDE, _LEAST_UNNAMED_SIDE = 5, 12
_STRIDES = 2, 4, 8, 16


class CannotFollow(ValueError):
    """A geometric step would leave a field behind."""


class LeftBehind:
    """Stands for a value that could not follow, and may not be needed. Any use of it is refused."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __repr__(self) -> str:
        return f"LeftBehind({self._message!r})"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotFollow(self._message)

    __array__ = __getitem__ = __len__ = __bool__ = __float__ = __int__ = __eq__ = __lt__ = __gt__ = tolist = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


def followed(name: Any, value: Any, canvas: Size, warp: Warp | None, is_coordinate: bool = False) -> Any:
    """Returns the value of a view's field on the output canvas of `warp`.

    Without a warp, the step moves the typed fields in a way of its own. `is_coordinate` comes from
    `coordinates_in`. Coordinates inside a record's metadata are often unused, so they become `LeftBehind`.
    """
    is_small = type(value) is np.ndarray and value.size < canvas[0] * canvas[1]
    if is_small and (value.ndim < 2 or value.size < _LEAST_UNNAMED_SIDE**2) and not (is_coordinate or role(name)):
        return value
    if isinstance(value, Clip) and not isinstance(first := value[0], Field):
        followed(name, first, canvas, warp, is_coordinate)
        return value.mapped(functools.partial(followed, name, canvas=canvas, warp=warp))
    if isinstance(value, Field):
        return value.warped(warp) if warp else value
    if warp and type(value) is Tied and value.can_follow:
        if warp.turns:
            raise CannotFollow(
                f"The field {name!r} follows a crop, resize or flip, but no rotation or shear, so {_DROP}"
            )
        return value.warped(warp)
    if _holds_others(value):
        return rebuilt(value, _each_part(functools.partial(_followed_part, canvas, warp), name, value))
    reason = _reason(name, value, canvas, is_coordinate)
    if reason and not (warp and warp.only_resizes and (reason is _LATENT or canvas == warp.size)):
        raise CannotFollow(f"The field {name!r} {reason}")
    return value


def _followed_part(canvas: Size, warp: Warp | None, name: str, value: Any, is_coordinate: bool) -> Any:
    try:
        return followed(name, value, canvas, warp, is_coordinate)
    except CannotFollow as refusal:
        if not str(refusal).endswith((_BOXES, _INTRINSICS)):
            raise
        return LeftBehind(str(refusal))


def _each_part(function: Callable[[str, Any, bool], Any], name: Any, nest: Any) -> list[Any]:
    box = coordinates_in(tuple(nest)) if isinstance(nest, Mapping) else ()
    return [function(_path(name, key), item, key in box) for key, item in items_of(nest)]


def unwarped(fields: Mapping[str, Any], canvas: Size) -> dict[str, Any]:
    """Like `followed` for all of a view's fields, in a step that is no `Warp`. Typed fields are left to that step."""
    coordinates = coordinates_in(tuple(fields))
    return {name: followed(name, value, canvas, None, name in coordinates) for name, value in fields.items()}


def beside(moved: str, fields: Mapping[str, Any], canvas: Size, refusal: Callable[[str], str]) -> dict[str, Any]:
    """Returns a view's fields for a step that moves only one. If another is tied, it raises `refusal` of its name."""
    kept, coordinates = dict(fields), coordinates_in(tuple(fields))
    for name, value in fields.items():
        if name != moved and (type(value) not in SCALARS or name in coordinates):
            with contextlib.suppress(CannotFollow):
                kept[name] = followed(name, value, canvas, None, name in coordinates)
            if is_tied(name, kept[name], canvas, name in coordinates):
                raise CannotFollow(refusal(name))
    return kept


def is_tied(name: Any, value: Any, canvas: Size, is_coordinate: bool = False) -> bool:
    """Returns whether any part of `value` depends on the canvas, be it typed or not."""
    value = value[0] if isinstance(value, Clip) else value
    if _holds_others(value):
        return any(_each_part(lambda path, item, flag: is_tied(path, item, canvas, flag), name, value))
    return isinstance(value, Field) or bool(_reason(name, value, canvas, is_coordinate))


def _path(name: Any, key: Any) -> str:
    return name if type(key) is int else f"{name}/{key}"


def _holds_others(value: Any) -> bool:
    """Returns whether `value` is a container to look into, unlike an array that is written as lists."""
    if type(value) is np.ndarray or type(value) in SCALARS or not isinstance(value, NESTS):
        return False
    if not isinstance(value, list | tuple):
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


def _reason(name: Any, value: Any, canvas: Size, is_coordinate: bool) -> str | None:
    """Returns why an untyped value cannot stay as it is when the canvas moves, or None if it can."""
    said, (height, width) = Role.COORDINATE if is_coordinate else role(name), canvas
    if type(value) is Tied:
        return _STRANDED if value.follow is stranded else _PIXELS if value.follow else _LATENT
    is_named = said in (Role.DEPTH, Role.MASK, Role.FLOW)
    if isinstance(value, bytes):
        return _PIXELS if (is_named and len(value) >= height * width) or _is_picture(value, canvas, is_named) else None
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
    if said is Role.POINTS and (shape[-1] % 2 == 0 or shape[-1] % 3 == 0):
        return _BOXES
    if said is Role.INTRINSICS and (shape[-2:] in ((3, 3), (4, 4)) or shape[-1] in (4, 9)):
        return _INTRINSICS
    if len(shape) == 1:
        # A short, round length is more often an embedding's: 768 numbers beside 24 x 32, or 1024 beside 32 x 32.
        longest = _LONGEST_SQUARE_VECTOR if height == width else _LONGEST_VECTOR * (shape[0] % _ROUND == 0)
        return _PIXELS if shape[0] == height * width and (shape[0] > longest or is_map(name)) else None
    return _PIXELS if any(_covers(name, is_named, plane, canvas) for plane in itertools.pairwise(shape)) else None


def _covers(name: Any, is_named: bool, plane: Size, canvas: Size) -> bool:
    """Returns whether two axes of an array seem to span the canvas. The less its name says, the more they must."""
    if plane == canvas:
        return True
    if min(plane) < (LEAST_MAP_SIDE if is_named else _LEAST_UNNAMED_SIDE):
        return False
    # Any square matrix has a square's aspect ratio, and 512 tokens of 768 numbers have many a photo's.
    if plane[0] == plane[1]:
        return is_map(name) or canvas in [(plane[0] * n, plane[1] * n) for n in _STRIDES]
    is_strided = any(abs(canvas[0] / n - plane[0]) < 1 and abs(canvas[1] / n - plane[1]) < 1 for n in _STRIDES)
    return is_strided or is_map(name) or (is_named and shows_one_frame(plane, canvas))


def _is_picture(data: bytes, canvas: Size, at_any_size: bool) -> bool:
    if data.startswith((Jpeg.SIGNATURE, Png.SIGNATURE)):
        with contextlib.suppress(Undecodable):
            return codecs.parse(data).size == canvas or at_any_size
    return False


def _are_flat_boxes(name: str, length: int) -> bool:
    """Tells `face_bbox` from `bbox_scores`."""
    return length % 4 == 0 and role(re.split(r"[/_.]", name)[-1]) is Role.BOXES
