"""A sample: named fields on one canvas."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from viewgrain.core.arrays import Size
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import Clip, each_frame, first_of
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.following import CannotFollow, LeftBehind, followed
from viewgrain.core.names import coordinates_in
from viewgrain.core.nesting import SCALARS, each_typed, typed_in
from viewgrain.core.warp import Warp

_FOLLOWERS = Raster, Camera
_OBJECT_POSE = {"rotation", "translation"}
_UNTURNED = frozenset((Camera, Depth, Mask))


class View(Mapping[str, Any]):
    """A sample: an immutable mapping of fields that share one canvas, the pixel grid of its image.

    Build one as you would a dict. `Image`, `Depth`, `Mask`, `Flow`, `Boxes`, `Instances`, `Points` and `Camera` fields,
    and a `Clip` of them, follow every geometric transform, also inside dicts and lists. Other values pass through,
    but a geometric transform refuses those that it would leave behind, such as a plain array of the canvas's size.
    Pixels are not decoded or resampled until they are needed, normally by `Render`.

    >>> import numpy as np
    >>> image = vg.Image(np.zeros((48, 64, 3), np.uint8))
    >>> view = vg.View(image=image, box=vg.Boxes([8, 8, 40, 24]), label=3)
    >>> view.size
    (48, 64)
    >>> small = vg.transforms.Resize((24, 32)).map(view)
    >>> small.size, small["box"].xyxy.tolist(), small["label"]
    ((24, 32), [4.0, 4.0, 20.0, 12.0], 3)
    """

    __slots__ = ("_fields", "_size")
    _fields: dict[str, Any]

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        if isinstance(fields, View):
            self._fields = fields._fields | _placed(more, fields._fields)
        else:
            self._fields = _placed({**fields, **more} if fields else more, {})
        self._size: Size | None = None

    @classmethod
    def of(cls, fields: dict[str, Any], size: Size | None = None) -> View:
        """Wraps `fields` without copying the dict or turning any picture. `size` is the canvas, if it is known."""
        if type(image := fields.get("image")) is Image:
            image.is_placed = True
        return _wrapped(fields, size)

    @property
    def fields(self) -> MappingProxyType[str, Any]:
        """The fields as they are held. Unlike `view[name]`, this does not scale a camera's `K`, so it reads no file."""
        return MappingProxyType(self._fields)

    def __getitem__(self, name: str) -> Any:
        try:
            field = self._fields[name]
        except KeyError:
            raise missing_field(name, self) from None
        is_unfitted = isinstance(field, Camera) and field.size and field.size != self._size
        return self._fitted(field) if is_unfitted else field

    def _fitted(self, camera: Camera) -> Camera:
        """Scales K to this canvas, which may read the picture's header.

        Unlike `Camera.fitted`, it refuses a portrait camera with a landscape picture, and the reverse.
        """
        (height, width), (given_height, given_width) = self.size, camera.size or self.size
        if (height - width) * (given_height - given_width) < 0 and self.main_raster is not None:
            raise self.main_raster.error(
                f"it is {width}x{height}, but its camera is for {given_width}x{given_height}",
                "Store the picture the way up that it was calibrated.",
            )
        return camera.at(self.size)

    @property
    def main_raster(self) -> Raster | None:
        """The raster that sets the canvas: the first `Image`, else any raster, else None. `image` is tried first."""
        if isinstance(image := self._fields.get("image"), Image):
            return image
        candidates = image, *typed_in(self._fields.values())
        return next((f for kind in (Image, Raster) for f in map(first_of, candidates) if isinstance(f, kind)), None)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        """Refuses, since Grain's `batch` would otherwise stack the fields' names."""
        raise TypeError(f"A vg.View of {list(self)} is not arrays yet. Put Render() before the batching.")

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"View({self._fields!r})"

    @property
    def size(self) -> Size:
        """The canvas as (height, width): the size of `main_raster`, or else of the first camera that has one."""
        if self._size is None:
            image = self._fields.get("image")
            self._size = image.size if type(image) is Image else self._find_size()
        return self._size

    @property
    def known_size(self) -> Size | None:
        """`size` if it has been computed or set by a transform, or else None. This reads no file."""
        return self._size

    def _find_size(self) -> Size:
        if raster := self.main_raster:
            return raster.size
        for field in typed_in(self._fields.values()):
            if isinstance(field, Camera) and field.size:
                return field.size
        raise ValueError(f"A view of {list(self)} has no canvas. Wrap its pixels in vg.Image, or name them in AsView.")

    def replace(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> View:
        """Returns a view with these fields added or replaced.

        New spatial fields must lie on the current canvas, and no picture that the view has changes its orientation.
        """
        added = {**(fields or {}), **more}
        if typed_in(added.values()):
            return _wrapped(self._fields | _placed(added, self._fields), None)
        return _wrapped(self._fields | added, self._size)

    def amended(self, /, **fields: Any) -> View:
        """Like `replace`, but faster: the canvas is kept, and the fields are taken as they are."""
        return _wrapped(self._fields | fields, self._size)

    def mapped(self, kind: Any, function: Callable[[Any], Any]) -> View:
        """Returns a view with `function` applied to each field, and each clip's frame, that is an instance of `kind`.

        It reaches typed fields inside dicts and lists too. As with `amended`, the canvas is kept.
        """

        def changed(field: Any) -> Any:
            if isinstance(field, kind):
                return function(field)
            if isinstance(field, Field):
                return each_frame(field, function) if isinstance(field, Clip) and isinstance(field[0], kind) else field
            return each_typed(field, changed)

        fields = self._fields.copy()
        for name, field in fields.items():
            if type(field) not in SCALARS:
                fields[name] = changed(field)
        return _wrapped(fields, self._size)

    def warped(self, warp: Warp) -> View:
        """Returns the view on the output canvas of `warp`. Raises if a field describes the pixels and cannot follow."""
        fields, coordinates = self._fields.copy(), coordinates_in(tuple(self._fields))
        if warp.turns and "camera" in fields and fields.keys() >= _OBJECT_POSE:
            raise CannotFollow(
                "A rotation or shear rolls the camera, and would leave 'rotation' and 'translation' in its old frame. "
                "Leave it out, or drop those fields with Select."
            )
        for name, value in fields.items():
            if isinstance(value, _FOLLOWERS):
                fields[name] = value.warped(warp)
            elif type(value) not in SCALARS or name in coordinates:
                fields[name] = followed(name, value, warp.source, warp, name in coordinates)
        return _wrapped(fields, warp.size)

    def verify(self) -> None:
        """Raises a `DataError` unless every field decodes and fits the canvas."""
        for field in typed_in(self.values()):
            field.verify(self)


def mirror_image(view: View) -> View:
    """Flips a source's record. A field that cannot follow is refused later, and only by a step that keeps it."""
    warp = Warp.mirror(view.size)
    try:
        return view.warped(warp)
    except CannotFollow:
        fields, coordinates = dict(view.fields), coordinates_in(tuple(view))
    for name, value in fields.items():
        try:
            fields[name] = followed(name, value, warp.source, warp, name in coordinates)
        except CannotFollow as refusal:
            fields[name] = LeftBehind(f"{refusal} xflip=True mirrors a record before any step, unlike RandomFlip.")
    return _wrapped(fields, warp.size)


def _wrapped(fields: dict[str, Any], size: Size | None) -> View:
    view = object.__new__(View)
    view._fields, view._size = fields, size
    return view


def _placed(added: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Settles the orientation of each picture in `added` that is in a view for the first time.

    It is shown as stored if annotations go with it, unless those lie on a picture that is upright already.
    """
    typed = typed_in(added.values())
    image = added.get("image")
    if not present and type(image) is Image and _UNTURNED.issuperset([type(f) for f in typed if f is not image]):
        if image.exif and not image.is_placed:  # The usual record, in which nothing else can have a say.
            added["image"] = image.replace(is_placed=True) if len(typed) == 1 else image.as_stored()
        return added
    if not any(type(field) is Clip or _is_new(field) for field in typed):
        return added
    new = _first_frames(typed)
    are_pictures = all(isinstance(frame, Image) for frame in new)
    # A picture that replaces another takes its orientation, unless it brings annotations of its own.
    old = _first_frames(typed_in(field for name, field in present.items() if are_pictures or name not in added))
    settled = (frame for frame in (*new, *old) if isinstance(frame, Image) and (frame.is_placed or frame in old))
    is_upright = (are_pictures and all(isinstance(f, Image) for f in old)) or any(image.exif for image in settled)
    place = _upright if is_upright else _as_stored

    def placed(field: Field) -> Any:
        return each_frame(field, place) if _is_new(first_of(field)) else field

    return {name: value if type(value) in SCALARS else each_typed(value, placed) for name, value in added.items()}


def _first_frames(typed: list[Field]) -> list[Field]:
    return [frame for frame in map(first_of, typed) if isinstance(frame, Field)]


def _is_new(field: Any) -> bool:
    return isinstance(field, Image) and field.exif and not field.is_placed


def _upright(frame: Any) -> Any:
    return frame.replace(is_placed=True) if _is_new(frame) else frame


def _as_stored(frame: Any) -> Any:
    return frame.as_stored() if isinstance(frame, Image) else frame


def missing_field(name: str, sample: Mapping[str, Any]) -> KeyError:
    advice = " transforms.AsView(image=...) says which of those is the picture." if name == "image" else ""
    return KeyError(f"The sample has no field {name!r}. It has {list(sample)}.{advice}")
