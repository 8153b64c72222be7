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
    """A sample: an immutable mapping of fields that share one canvas, the pixel grid of its image.

    Build one as you would a dict. `Image`, `Depth`, `Mask`, `Flow`, `Boxes`, `Points` and `Camera` fields, and a `Clip`
    of any of them, follow every geometric transform. Other values pass through unchanged. Pixels are not decoded or
    resampled until they are needed, normally by `Render`.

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

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._fields = {**(fields or {}), **more}
        self._size: Size | None = None
        firsts = {name: first_of(field) for name, field in self._fields.items() if isinstance(field, Field)}
        if any(isinstance(field, Field) and not isinstance(field, Image) for field in firsts.values()):
            for name in (name for name, field in firsts.items() if isinstance(field, Image)):
                self._fields[name] = each_frame(self._fields[name], _as_stored)

    @classmethod
    def of(cls, fields: dict[str, Any], size: Size | None = None) -> View:
        """Wraps `fields` without copying the dict or adjusting any field. `size` is the canvas, if it is known."""
        view = object.__new__(cls)
        view._fields, view._size = fields, size
        return view

    @property
    def fields(self) -> MappingProxyType[str, Any]:
        """The fields as they are held. Unlike `view[name]`, this does not scale a camera's `K`, so it reads no file."""
        return MappingProxyType(self._fields)

    def __getitem__(self, name: str) -> Any:
        try:
            field = self._fields[name]
        except KeyError:
            raise missing_field(name, self) from None
        return self._fitted(field) if isinstance(field, Camera) and field.size else field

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
        """The canvas as (height, width): the size of `main_raster`, or else of the first camera that has one."""
        if self._size is None:
            self._size = self._find_size()
        return self._size

    @property
    def known_size(self) -> Size | None:
        """`size` if it has been computed or set by a transform, or else None. This reads no file."""
        return self._size

    def _find_size(self) -> Size:
        if raster := self.main_raster:
            return raster.size
        for field in self._fields.values():
            if isinstance(field, Camera) and field.size:
                return field.size
        raise ValueError(f"A view of {list(self)} has no canvas. Wrap its pixels in vg.Image, vg.Depth or vg.Mask.")

    def replace(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> View:
        """Returns a view with these fields added or replaced. New spatial fields must lie on the current canvas."""
        added = {**(fields or {}), **more}
        if any(isinstance(field, Field) for field in added.values()):
            return View(self._fields, **added)
        return View.of(self._fields | added, self._size)

    def amended(self, /, **fields: Any) -> View:
        """Like `replace`, but faster: the canvas is kept, and no picture has its EXIF orientation switched off."""
        return View.of(self._fields | fields, self._size)

    def mapped(self, kind: Any, function: Callable[[Any], Any]) -> View:
        """Returns a view with `function` applied to each field, and each clip's frame, that is an instance of `kind`.

        As with `amended`, the canvas is kept.
        """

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
