"""A sample: named fields on one canvas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from viewgrain.core.arrays import Size
from viewgrain.core.camera import Camera
from viewgrain.core.fields import Spatial
from viewgrain.core.image import Image
from viewgrain.core.raster import Depth, Raster
from viewgrain.core.warp import Warp


class View(Mapping[str, Any]):
    """An immutable mapping of fields that share one canvas.

    `Image`, `Depth`, `Mask`, `Boxes`, `Points` and `Camera` fields follow every geometric transform.
    Anything else passes through. Build one as you would a dict: `View(image=Image(data), label=3)`.
    """

    __slots__ = ("_fields", "_size")

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._fields = {**(fields or {}), **more}
        self._size: Size | None = None
        if any(isinstance(f, Spatial) and not isinstance(f, Image) for f in self._fields.values()):
            self._fields = {k: f._as_stored() if isinstance(f, Image) else f for k, f in self._fields.items()}

    @classmethod
    def _of(cls, fields: dict[str, Any], size: Size | None) -> View:
        view = object.__new__(cls)
        view._fields, view._size = fields, size
        return view

    def __getitem__(self, name: str) -> Any:
        try:
            field = self._fields[name]
        except KeyError:
            raise missing_field(name, self) from None
        return self._fitted(field) if isinstance(field, Camera) and field.size else field

    def _fitted(self, camera: Camera) -> Camera:
        """The camera with K in the pixels of this canvas, which takes a look at the picture's header."""
        (height, width), (given_height, given_width) = self.size, camera.size or self.size
        if (height - width) * (given_height - given_width) < 0 and self._size_of is not None:
            raise self._size_of._error(
                f"it is {width}x{height}, but its camera is for {given_width}x{given_height}",
                "Store the picture the way up that it was calibrated.",
            )
        return camera._at(self.size)

    @property
    def _size_of(self) -> Raster | None:
        """The raster that sets the canvas."""
        candidates = self._fields.get("image"), *self._fields.values()
        return next((f for kind in (Image, Raster) for f in candidates if isinstance(f, kind)), None)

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

    def _find_size(self) -> Size:
        if raster := self._size_of:
            return raster.size
        for field in self._fields.values():
            if isinstance(field, Camera) and field.size:
                return field.size
        raise ValueError(f"A view of {list(self)} has no canvas. Wrap its pixels in vg.Image, vg.Depth or vg.Mask.")

    def replace(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> View:
        """A view with fields added or replaced. New spatial fields are taken to lie on the present canvas."""
        added = {**(fields or {}), **more}
        if any(isinstance(field, Spatial) for field in added.values()):
            return View(self._fields, **added)
        return View._of(self._fields | added, self._size)

    def _verify(self) -> None:
        """Raises a `DataError` unless every raster decodes and fits the canvas."""
        for field in self._fields.values():
            if isinstance(field, Raster):
                # One output pixel reads a whole picture at its cheapest, but only one row of depth.
                field.render(self.size, [(1, 1)])
                if isinstance(field, Depth):
                    field._samples()
            elif isinstance(field, Camera):
                self._fitted(field)

    def _warped(self, warp: Warp) -> View:
        return View._of(
            {k: f.warped(warp) if isinstance(f, Spatial) else f for k, f in self._fields.items()}, warp.size
        )


def missing_field(name: str, sample: Mapping[str, Any]) -> KeyError:
    return KeyError(f"The sample has no field {name!r}. It has {list(sample)}.")
