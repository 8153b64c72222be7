"""A sample: named fields on one canvas."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from viewgrain.core.arrays import Size
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import each_frame, first_of
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.warp import Warp


class View(Mapping[str, Any]):
    """An immutable mapping of fields that share one canvas.

    `Image`, `Depth`, `Mask`, `Flow`, `Boxes`, `Points` and `Camera` fields, and a `Clip` of any of them, follow every
    geometric transform. Anything else passes through. Build one as you would a dict:
    `View(image=Image(data), label=3)`.
    """

    __slots__ = ("_fields", "_size")

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._fields = {**(fields or {}), **more}
        self._size: Size | None = None
        firsts = {name: first_of(field) for name, field in self._fields.items() if isinstance(field, Field)}
        if any(isinstance(field, Field) and not isinstance(field, Image) for field in firsts.values()):
            for name in (name for name, field in firsts.items() if isinstance(field, Image)):
                self._fields[name] = each_frame(self._fields[name], _as_stored)

    @classmethod
    def of(cls, fields: dict[str, Any], size: Size | None = None) -> View:
        """Takes the dict over, and changes no field. `size` is the canvas, if that is known."""
        view = object.__new__(cls)
        view._fields, view._size = fields, size
        return view

    @property
    def fields(self) -> MappingProxyType[str, Any]:
        """The fields as they are held. A camera's `K` is not fitted to the picture, so that is not read."""
        return MappingProxyType(self._fields)

    def __getitem__(self, name: str) -> Any:
        try:
            field = self._fields[name]
        except KeyError:
            raise missing_field(name, self) from None
        return self._fitted(field) if isinstance(field, Camera) and field.size else field

    def _fitted(self, camera: Camera) -> Camera:
        """The camera with K in the pixels of this canvas, which takes a look at the picture's header."""
        (height, width), (given_height, given_width) = self.size, camera.size or self.size
        if (height - width) * (given_height - given_width) < 0 and self.main_raster is not None:
            raise self.main_raster.error(
                f"it is {width}x{height}, but its camera is for {given_width}x{given_height}",
                "Store the picture the way up that it was calibrated.",
            )
        return camera.at(self.size)

    @property
    def main_raster(self) -> Raster | None:
        """The raster that sets the canvas."""
        candidates = self._fields.get("image"), *self._fields.values()
        return next((f for kind in (Image, Raster) for f in map(first_of, candidates) if isinstance(f, kind)), None)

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
        """The canvas as (height, width): that of `image`, else of the first picture, raster or camera."""
        if self._size is None:
            self._size = self._find_size()
        return self._size

    @property
    def known_size(self) -> Size | None:
        """The canvas, if it has been asked for or set by a step."""
        return self._size

    def _find_size(self) -> Size:
        if raster := self.main_raster:
            return raster.size
        for field in self._fields.values():
            if isinstance(field, Camera) and field.size:
                return field.size
        raise ValueError(f"A view of {list(self)} has no canvas. Wrap its pixels in vg.Image, vg.Depth or vg.Mask.")

    def replace(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> View:
        """A view with fields added or replaced. New spatial fields are taken to lie on the present canvas."""
        added = {**(fields or {}), **more}
        if any(isinstance(field, Field) for field in added.values()):
            return View(self._fields, **added)
        return View.of(self._fields | added, self._size)

    def amended(self, /, **fields: Any) -> View:
        """Like `replace`, but quicker: the canvas stays, and a picture keeps its EXIF orientation."""
        return View.of(self._fields | fields, self._size)

    def mapped(self, kind: Any, function: Callable[[Any], Any]) -> View:
        """`amended`, with `function` of each field, and each frame of a clip, that is an instance of `kind`."""

        def changed(field: Any) -> Any:
            if isinstance(field, kind):
                return function(field)
            return each_frame(field, function) if isinstance(first_of(field), kind) else field

        return View.of({name: changed(field) for name, field in self._fields.items()}, self._size)

    def warped(self, warp: Warp) -> View:
        return View.of({k: f.warped(warp) if isinstance(f, Field) else f for k, f in self._fields.items()}, warp.size)

    def verify(self) -> None:
        """Raises a `DataError` unless every field decodes and fits the canvas."""
        for name, field in self._fields.items():
            if isinstance(field, Field):
                self[name].verify(self)


def _as_stored(frame: Any) -> Any:
    return frame.as_stored() if isinstance(frame, Image) else frame


def missing_field(name: str, sample: Mapping[str, Any]) -> KeyError:
    return KeyError(f"The sample has no field {name!r}. It has {list(sample)}.")
