"""Types the plain arrays of a stored record. Every container goes by this one rule.

An array is depth, a mask or flow if its name says so and its shape fits the record's picture. At another resolution
the name must leave no doubt. Boxes are typed only if their convention is stated: by the container, by `xyxy` in their
name, or by columns named as their corners.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.fields.clip import Clip, each_frame, first_of
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster, shows_one_frame
from viewgrain.core.fields.stack import Stack
from viewgrain.core.following import LEAST_MAP_SIDE
from viewgrain.core.names import Role, corner, is_map, role, words
from viewgrain.core.nesting import SCALARS
from viewgrain.core.tied import tied
from viewgrain.core.view import View

_KINDS: dict[Role | None, type[Raster]] = {Role.MASK: Mask, Role.LABELS: Mask, Role.DEPTH: Depth, Role.FLOW: Flow}
_STORED_KINDS = {kind.KIND for kind in (Boxes, Clip, Depth, Flow, Image, Mask, Stack)}
_CORNERS = "xmin", "ymin", "xmax", "ymax"
# No real box ends within two pixels of the picture's corner, so such numbers are fractions of its sides.
_MOST_FRACTION = 2
_LEAST_PATCHES = 16

_Maker = Callable[[], Field]


class StatedBoxes(NamedTuple):
    """Boxes (..., 4) whose container states their convention. If `are_fractions` is None, their values tell."""

    xyxy: Array
    are_fractions: bool | None = None
    stored: Any = None
    """What to give instead, in a record that has no picture."""


def raster_type(name: str) -> type[Raster]:
    """Returns `Mask`, `Depth` or `Image` for a picture file. Masks and depth must not be resampled like colour."""
    return _KINDS[said] if (said := role(name)) in (Role.MASK, Role.LABELS, Role.DEPTH) else Image


def _plane_type(name: str, dtype: np.dtype[Any]) -> type[Raster]:
    """Like `raster_type`, for an array. Flags and logarithms are no depth, which would zero the negative ones."""
    kind = raster_type(name)
    return Mask if kind is Depth and (dtype.kind == "b" or "log" in words(name)) else kind


def may_be_typed(name: str) -> bool:
    return role(name) in (*_KINDS, Role.BOXES, Role.COORDINATE)


def may_need_typing(kinds: Mapping[str, str]) -> bool:
    """Returns whether `typed_again` can change a converted dataset's records, given its manifest's `fields`."""
    plain = {name: kind for name, kind in kinds.items() if kind not in _STORED_KINDS}
    return "image" in (*kinds, *kinds.values()) and any(may_be_typed(n) or k == "dict" for n, k in plain.items())


def typed_view(
    fields: Mapping[str, Any], where: str, wanted: Collection[str] | None = None, canvas: Size | None = None
) -> View:
    """Returns the view of a stored record, with its depth, masks, flow and boxes typed.

    Its pictures are then shown as stored, since that is what those describe. To save work, an array that would be typed
    is left out unless it is `wanted`. `canvas` is for a record of maps that has no picture.
    """
    record = _Record(fields if canvas is None else {"": Mask(np.broadcast_to(False, canvas))}, where)
    typed = record.typed(fields, "", wanted)
    if record.has_found and _is_rgb(typed.get("image")):
        typed["image"] = Image(typed["image"], origin=where)
    if record.has_found or record.has_annotations:
        typed |= {k: each_frame(f, Image.as_stored) for k, f in typed.items() if isinstance(first_of(f), Image)}
    for field in typed.values():
        if type(field) is Image:
            field.is_placed = True
    return View.of(typed)


def typed_again(view: View, where: str) -> View:
    """Types a converted record that was written from plain arrays. A view that has none is returned as it is."""
    plain = (name for name, value in view.fields.items() if type(value) not in SCALARS and not isinstance(value, Field))
    if not any(may_be_typed(name) or type(view.fields[name]) is dict for name in plain):
        return view
    record = _Record(view.fields, where)
    record.typed(view.fields, "", ())
    return typed_view(view.fields, where) if record.has_found else view


def with_results(view: View, results: Collection[str], where: str) -> View:
    """Types a record in which a function computed `results` from the picture beside them.

    A map of the picture's size follows it, with its values unchanged. Anything else with spatial axes fits only the
    whole picture, and so does such an array that was kept, since it may be an earlier result.
    """
    typed = typed_again(view, where)
    fields = dict(typed.fields)
    for name, stored in view.fields.items():
        if not isinstance(stored, np.ndarray) or stored.ndim < 2 or not typed.main_raster:
            continue
        if name in results and isinstance(fields.get(name), Depth | Mask | Stack | Clip):
            fields[name] = Mask(stored, origin=where) if stored.shape[:2] == typed.size else tied(stored)
        elif isinstance(fields.get(name), np.ndarray) and _has_spatial_axes(stored.shape, typed.size):
            fields[name] = tied(stored)
    return View.of(fields)


def _has_spatial_axes(shape: tuple[int, ...], canvas: Size) -> bool:
    """Tells a feature map, or a token for each patch and perhaps one more, from a caption's tokens or a matrix."""
    if len(shape) > 2 or (min(shape) >= LEAST_MAP_SIDE and shows_one_frame((shape[0], shape[1]), canvas)):
        return True
    grids = (count for count in (shape[0], shape[0] - 1) if count >= _LEAST_PATCHES)
    return any(math.isqrt(math.prod(canvas) // count) ** 2 * count == math.prod(canvas) for count in grids)


def _is_rgb(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)


class _Record:
    has_found = has_annotations = False

    def __init__(self, fields: Mapping[str, Any], where: str) -> None:
        self._fields, self._where = fields, where

    @functools.cached_property
    def _main(self) -> Any:
        """The picture, or else the raster, that sets the canvas. It may be a clip or a plain array."""
        if _is_rgb(image := self._fields.get("image")):
            return image
        candidates = image, *self._fields.values()
        return next((f for kind in (Image, Raster) for f in candidates if isinstance(first_of(f), kind)), None)

    @functools.cached_property
    def _canvas(self) -> Size:
        main = first_of(self._main)
        if isinstance(main, np.ndarray):
            return main.shape[0], main.shape[1]
        size: Size = (main.as_stored() if isinstance(main, Image) else main).size
        return size

    def typed(self, fields: Mapping[str, Any], prefix: str, wanted: Collection[str] | None) -> dict[str, Any]:
        typed: dict[str, Any] = {}
        for name, value in fields.items():
            if role(name) is Role.COORDINATE and (joined := self._joined(fields, name)):
                name, value = joined
            if type(value) in SCALARS or type(value) is Image:
                typed[name] = value
            elif isinstance(value, Field):
                self.has_annotations |= isinstance(first := first_of(value), Field) and not isinstance(first, Image)
                typed[name] = value
            elif type(value) is dict:
                is_plain = SCALARS.issuperset(map(type, value.values()))
                inner = None if wanted is None or name in wanted else ()
                typed[name] = value if is_plain else self.typed(value, f"{prefix}{name}/", inner)
            elif (make := self._maker(f"{prefix}{name}" if prefix else name, value)) is None:
                typed[name] = value.stored if type(value) is StatedBoxes else value
            else:
                self.has_found = True
                if name not in typed and (wanted is None or name in wanted):
                    typed[name] = make()
        return typed

    def _joined(self, fields: Mapping[str, Any], name: str) -> tuple[str, StatedBoxes] | None:
        """Joins `bbox/xmin` and its three siblings into `bbox`, if they are all there."""
        box = (corner(name) or ("",))[0]
        if not box or box in fields or self._main is None:
            return None
        parts = {found[1]: value for key, value in fields.items() if (found := _corner(key)) and found[0] == box}
        columns = [_numbers(parts.get(each)) for each in _CORNERS]
        if any(column is None or column.shape != getattr(columns[0], "shape", None) for column in columns):
            return None
        return box, StatedBoxes(np.stack(columns, axis=-1).reshape(-1, 4))  # type: ignore[arg-type]

    def _maker(self, name: str, value: Any) -> _Maker | None:
        """Returns a function that types `value`, or None if it stays as it is."""
        said = role(name)
        if type(value) is StatedBoxes:
            return None if self._main is None else functools.partial(self._boxes, name, value)
        if said is None:
            return None
        origin = f"{self._where}, {name}"
        if said is Role.BOXES:
            boxes = _numbers(value) if "xyxy" in words(name) else None
            if boxes is None or (boxes.shape[-1:] != (4,) and (boxes.ndim != 1 or len(boxes) % 4)):
                return None
            return self._maker(name, StatedBoxes(boxes if boxes.shape[-1] == 4 else boxes.reshape(-1, 4)))
        if (kind := _KINDS.get(said)) is None:
            return None
        if _is_file(value, kind):
            return functools.partial(kind, value, origin=origin)
        if type(value) is list and value and _is_file(value[0], kind):
            return functools.partial(Clip, value, kind, origin=origin)
        array = _numbers(value)
        if array is None or array.size < LEAST_MAP_SIDE**2 or self._main is None:
            return None
        return next(self._readings(name, kind, array, origin), None)

    def _readings(self, name: str, kind: type[Raster], array: Array, origin: str) -> Iterator[_Maker]:
        """Yields the ways to read an array as one raster or a clip of them, those of the canvas's own size first."""
        canvas, frames = self._canvas, len(self._main) if isinstance(self._main, Clip) else 0
        if array.ndim == 1:  # A tf.Example stores no shapes.
            shape = (*[frames] * bool(frames), *canvas, *[2] * (kind is Flow))
            if array.size != np.prod(shape) or not is_map(name):
                return
            array = array.reshape(shape)
        if kind is Flow and (array.dtype.kind != "f" or 2 not in array.shape):
            return
        kind = Flow if kind is Flow else _plane_type(name, array.dtype)
        if kind is Mask and array.ndim > 3 + bool(frames) and array.shape[-3:-1] == canvas:
            yield functools.partial(Stack, array, array.shape, origin=origin)
        for is_exact in (True, False) if is_map(name) else (True,):
            for is_clip, layers in _arrangements(array, kind, bool(frames)):
                plane = layers.shape[is_clip], layers.shape[is_clip + 1]
                is_scaled = min(plane) >= LEAST_MAP_SIDE and shows_one_frame(plane, canvas)
                if plane == canvas or (is_scaled and not is_exact):
                    yield functools.partial(_raster, kind, is_clip, layers, origin)

    def _boxes(self, name: str, stated: StatedBoxes) -> Field:
        xyxy, are_fractions, _ = stated
        if are_fractions is None:
            are_fractions = xyxy.dtype.kind == "f" and not (xyxy >= _MOST_FRACTION).any()
        pixels = xyxy * np.array(self._canvas[::-1] * 2) if are_fractions else xyxy
        try:
            boxes = Boxes(pixels)
        except ValueError as error:
            raise DataError(f"{self._where} ({name})", str(error).partition(". ")[0], "Correct the record.") from None
        is_over_time = isinstance(self._main, Clip) and pixels.ndim == 3 and len(pixels) == len(self._main)
        return Clip(boxes.xyxy, Boxes, origin=self._where) if is_over_time else boxes


def _raster(kind: type[Raster], is_clip: bool, layers: Array, origin: str) -> Field:
    # One negative value marks missing depth. Several mean another scale, whose values `Depth` would zero.
    if kind is Depth and layers.dtype.kind != "u" and (below := layers[layers < 0]).size and below.min() < below.max():
        kind, layers = Mask, layers.reshape(layers.shape[: 2 + is_clip]).astype(np.float32)
    return Clip(layers, kind, origin=origin) if is_clip else kind(layers, origin=origin)


def _arrangements(array: Array, kind: type[Raster], is_video: bool) -> Iterator[tuple[bool, Array]]:
    """Yields whether an array is a clip and the array with its channels last, for each way that `kind` can hold it."""
    channels = {Depth: 1, Flow: 2}.get(kind)
    for is_clip in (is_video, not is_video):
        shape = array.shape[is_clip:]
        if len(shape) == 2 and kind is not Flow:
            yield is_clip, array
        if len(shape) == 3 and channels in (None, shape[2]):
            yield is_clip, array
        if len(shape) == 3 and channels == shape[0]:
            yield is_clip, np.moveaxis(array, -3, -1)


def _corner(name: Any) -> tuple[str, str] | None:
    return corner(name) if role(name) is Role.COORDINATE else None


def _is_file(value: Any, kind: type[Raster]) -> bool:
    return isinstance(value, bytes) and (value.startswith(b"PIEH") if kind is Flow else is_encoded_picture(value))


def _numbers(value: Any) -> Array | None:
    """Returns numbers, or rectangular lists of them, as an array. Otherwise None."""
    if not isinstance(value, np.ndarray | np.number | int | float | list | tuple):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None
