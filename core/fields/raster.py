"""Fields made of pixels. They stay encoded, or unread, until they are rendered."""

from __future__ import annotations

import errno
import functools
import os
import stat
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import PIL.Image

from viewgrain.core import codecs
from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.pillow import pillow_data
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.field import Canvas, Field, Requests
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.undrawn import Undrawn, drawn
from viewgrain.core.warp import Warp

RasterData: TypeAlias = bytes | Array | Callable[[], bytes | Array]
RasterInput: TypeAlias = RasterData | str | os.PathLike[str] | PIL.Image.Image
_Result = TypeVar("_Result")

_BUFFERS = bytearray, memoryview
_WRONG_PATH = errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ENAMETOOLONG, errno.ELOOP
_LONGEST_SHOWN = 300
_MOST_SKEW = 0.01  # ScanNet has 1296x968 colour with 640x480 depth.


def shows_one_frame(size: Size, canvas: Size) -> bool:
    """Returns whether a raster of `size` can be a scaled copy of the canvas."""
    # Rounding each side of a scaled copy moves the cross product by less than the longest side.
    skew = abs(size[0] * canvas[1] - size[1] * canvas[0])
    return not skew or skew <= max(*size, *canvas, _MOST_SKEW * size[0] * canvas[1])


def read_path(path: str) -> bytes:
    try:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_MEMBER_BYTES:
            with open(path, "rb") as file:
                return file.read()
        cause = "it is not a picture file"
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno not in _WRONG_PATH:  # A retry may mend it.
            raise
        cause = f"it cannot be read ({getattr(error, 'strerror', error)})"
    remedy = "Check the path. It must be local, and a relative one starts at the working folder."
    raise DataError(path if len(path) < _LONGEST_SHOWN else f"{path[:_LONGEST_SHOWN]}...", cause, remedy)


class Stored:
    """The data that all warped copies of a raster share, so that the file is read and parsed once."""

    parsed: codecs.Picture | None = None
    source: Stored | None = None
    """Set by `decoded_once`: the data whose decoded pixels this one caches."""
    trusted = False
    """Whether the bytes were fully decoded when they were stored, and a checksum shows that they are unchanged."""

    def __init__(self, data: RasterData) -> None:
        self.given = data

    def data(self) -> bytes | Array:
        data = self.given
        if callable(data):
            read: Any = data()
            self.given = data = bytes(read) if isinstance(read, _BUFFERS) else read
        return data

    def picture(self) -> codecs.Picture:
        if self.parsed is None and self.source is not None:
            self.parsed = codecs.Cached(self.source.picture())
        if self.parsed is None:
            data = self.data()
            if isinstance(data, np.ndarray) and 0 in data.shape[:2]:
                raise Undecodable(f"its shape is {data.shape}, so it has no pixels")
            self.parsed = codecs.Pixels(data) if isinstance(data, np.ndarray) else codecs.parse(data, self.trusted)
        return self.parsed

    def keeps_exif(self) -> bool:
        """Returns False if `picture` overrules the file's EXIF orientation, as a layout may."""
        return self.source is None or self.source.keeps_exif()


class Raster(Field):
    """Stored pixels, and the warp that is still to be applied to them.

    A raster spans its view's whole canvas. It may be stored at another resolution than the picture, but the aspect
    ratios must agree to within 1% or the rounding of a side.
    """

    origin: str
    pending: Warp | None = None
    blend = False
    """Whether neighbouring values may be mixed, as colours are."""
    is_unpacked = False
    """Whether a layout decoded its array from a smaller file, in which case conversion compresses it again."""

    def __init__(self, data: RasterInput, *, origin: str = "") -> None:
        self.origin = origin
        self.stored = Stored(data if isinstance(data, bytes) or callable(data) else self._as_data(data))

    def _as_data(self, data: Any) -> RasterData:
        if isinstance(data, _BUFFERS):
            return bytes(data)
        if isinstance(data, str | os.PathLike):
            self.origin = self.origin or os.fspath(data)
            return functools.partial(read_path, os.path.abspath(data))
        if isinstance(data, PIL.Image.Image):
            self.origin = self.origin or getattr(data, "filename", "")
            return self.decoding(pillow_data, data)
        if getattr(data, "ndim", 0) < 2:
            raise TypeError(
                f"{type(self).__name__} takes a file's bytes or path, an array of at least (H, W), a Pillow image, or "
                f"a function that returns bytes or an array; got {type(data).__name__}."
            )
        return np.asarray(data)

    @property
    def data(self) -> bytes | Array:
        """The stored file or array, without the pending geometry."""
        return self.stored.data()

    @property
    def size(self) -> Size:
        """(height, width) after the pending geometry. An encoded picture is parsed for this, but not decoded."""
        return self.pending.size if self.pending else self.upright_size()

    def upright_size(self) -> Size:
        """Returns (height, width) after any EXIF orientation, but before the pending geometry."""
        return self.picture().size

    def picture(self) -> codecs.Picture:
        return self.stored.parsed or self.decoding(self.stored.picture)

    def decoding(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs `action`, and turns an `Undecodable` into a `DataError` that names this field's file."""
        try:
            return action(*arguments)
        except Undecodable as error:
            raise self.error(str(error), error.remedy) from None

    def samples(self) -> Array:
        """Returns all the stored values, decoded, without the pending geometry."""
        return self.decoding(self.picture().decode)

    def error(self, cause: str, remedy: str) -> DataError:
        return DataError(f"{self.origin or 'data in memory'} ({self.KIND})", cause, remedy)

    @property
    def is_only_mirrored(self) -> bool:
        """Whether a horizontal flip, as from `xflip`, is all that is pending."""
        return self.pending is not None and self.pending == Warp.mirror(self.pending.size)

    def holding(self, data: RasterData, pending: Warp | None = None) -> Self:
        """Returns a copy with `data` as its pixels and `pending` as its pending warp."""
        return self.replace(stored=Stored(data), pending=pending)

    def unpacked(self) -> Self:
        return self.replace(is_unpacked=True)

    def keep_in_memory(self, decoded: bool) -> None:
        self.stored.data()
        if decoded and not isinstance(self.picture(), codecs.Cached):
            self.stored.parsed = codecs.Cached(self.picture())

    def decoded_once(self) -> Self:
        """Returns a copy that caches its decoded pixels, so that a field derived from it does not decode them again."""
        stored = Stored(self.stored.data)
        stored.source = self.stored
        return self.replace(stored=stored)

    def warped(self, warp: Warp) -> Self:
        return self.replace(pending=self.then(warp))

    def then(self, warp: Warp) -> Warp:
        """Returns the pending warp followed by `warp`."""
        if self.pending is None:
            return warp
        if self.pending.size != warp.source:
            warp = Warp.resize(self.pending.size, warp.source).then(warp)
        return self.pending.then(warp)

    def render(self, canvas: Size, sizes: Sequence[Size]) -> list[Array]:
        """Returns the field at each of `sizes`, from one decode. `canvas` is the size of its view."""
        arrays: list[Array] = drawn(self.undrawn(self.warps(canvas, sizes)))
        return arrays

    def warps(self, canvas: Size, sizes: Sequence[Size]) -> list[Warp]:
        """Returns the warp that renders this field at each of `sizes`, in a view of size `canvas`."""
        pending, warps = self.pending, []
        for size in sizes:
            warps.append(
                pending if pending and pending.size == canvas == size else self.then(Warp.resize(canvas, size))
            )
        (height, width), (canvas_height, canvas_width) = stored, source = self.upright_size(), warps[0].source
        if stored != source and not shows_one_frame(stored, source):
            raise self.error(
                f"it is {width}x{height}, but its view is {canvas_width}x{canvas_height}",
                "All rasters of a view must show the same frame.",
            )
        return warps

    def undrawn(self, warps: Sequence[Warp]) -> list[Undrawn]:
        """Plans one output for each of `warps`, which start from the upright picture and ignore `pending`."""
        raise NotImplementedError

    def rendered(self, requests: Requests, canvas: Canvas) -> list[tuple[str, Any]]:
        own = canvas.size
        plans = self.undrawn(self.warps(own, [size or own for _, size in requests]))
        return [(request[0], plans[number]) for number, request in enumerate(requests)]

    def on_canvas(self, canvas: Size) -> Array:
        """Returns the field rendered at the size of its view's canvas."""
        return self.render(canvas, [canvas])[0]

    def whole(self) -> Array:
        """Returns the field rendered at its own size."""
        return self.on_canvas(self.size)

    def unscaled(self) -> Self:
        """Returns a copy that renders in the stored unit. Only depth has a scale."""
        return self

    def undistorted(self, undistortion: Undistortion) -> Self:
        return self.holding(functools.partial(self.remapped, undistortion)).unscaled()

    def remapped(self, undistortion: Undistortion) -> Array:
        """Returns the undistorted pixels."""
        return undistortion.pixels(self.on_canvas(undistortion.size), self.blend)

    def verify(self, canvas: Canvas) -> None:
        self.render(canvas.size, [(1, 1)])  # A 1x1 output is the cheapest way to read a whole picture.

    def to_stored(self) -> dict[str, Any]:
        if self.is_only_mirrored:
            return self.replace(pending=None).to_stored() | {"mirrored": self.size}
        # No other warp has a stored form, so it is applied to the pixels.
        return self.stored_with_geometry() if self.pending else {"data": self.data} | self.settings()

    def stored_with_geometry(self) -> dict[str, Any]:
        return {"data": self.whole()}

    def settings(self) -> dict[str, Any]:
        """Returns the constructor's arguments other than `data` and `origin`."""
        return {}

    @classmethod
    def from_stored(cls, mirrored: Sequence[int] | None = None, **arguments: Any) -> Self:
        field = cls(**arguments)
        return field.warped(Warp.mirror((mirrored[0], mirrored[1]))) if mirrored else field

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.origin!r})"
