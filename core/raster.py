"""Fields made of pixels. They stay encoded, or unread, until they are rendered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from viewgrain.core import codecs, resample
from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields import Spatial
from viewgrain.core.warp import Warp

RasterData: TypeAlias = bytes | Array | Callable[[], bytes | Array]
_Result = TypeVar("_Result")


class _Stored:
    """What the warped copies of a raster share, so that the file is read and parsed once."""

    def __init__(self, data: RasterData) -> None:
        self._data = data
        self.parsed: codecs.Picture | None = None

    def data(self) -> bytes | Array:
        data = self._data
        if callable(data):
            self._data = data = data()
        return data

    def picture(self) -> codecs.Picture:
        if self.parsed is None:
            data = self.data()
            self.parsed = codecs.Pixels(data) if isinstance(data, np.ndarray) else codecs.parse(data)
        return self.parsed


class Raster(Spatial):
    """Stored pixels and the geometry still to be applied to them.

    A raster spans its view's whole canvas, so it may be stored at another resolution than the picture,
    but not in another shape.
    """

    KIND: ClassVar[str]
    _pending: Warp | None = None

    def __init__(self, data: RasterData, *, origin: str = "") -> None:
        if isinstance(data, bytearray | memoryview):
            data = bytes(data)
        if not (isinstance(data, bytes) or callable(data) or getattr(data, "ndim", 0) >= 2):
            raise TypeError(
                f"{type(self).__name__} takes a file's bytes, an array of at least (H, W), or a function "
                f"that returns either; got {type(data).__name__}."
            )
        self._stored = _Stored(data if isinstance(data, bytes) or callable(data) else np.asarray(data))
        self._origin = origin

    @property
    def data(self) -> bytes | Array:
        """The stored file or array, without the pending geometry."""
        return self._stored.data()

    @property
    def size(self) -> Size:
        """(height, width) after the pending geometry. Reads at most the header."""
        return self._pending.size if self._pending else self._upright_size()

    def _upright_size(self) -> Size:
        return self._picture().size

    def _picture(self) -> codecs.Picture:
        return self._decoding(self._stored.picture)

    def _decoding(self, action: Callable[[], _Result]) -> _Result:
        try:
            return action()
        except Undecodable as error:
            raise self._error(str(error)) from None

    def _samples(self) -> Array:
        """The stored values, decoded whole."""
        return self._decoding(self._picture().decode)

    def _error(self, cause: str, remedy: str = "Replace or remove it.") -> DataError:
        return DataError(f"{self._origin or 'data in memory'} ({self.KIND})", cause, remedy)

    def _holding(self, data: RasterData) -> Self:
        """This field with other pixels, which already show any pending geometry."""
        return self._with(_stored=_Stored(data), _pending=None)

    def _keep_in_memory(self, decoded: bool) -> None:
        self._stored.data()
        if decoded:
            self._stored.parsed = codecs.Remembered(self._picture())

    def _with(self, **attributes: Any) -> Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__, **attributes)
        return clone

    def warped(self, warp: Warp) -> Self:
        return self._with(_pending=self._then(warp))

    def _then(self, warp: Warp) -> Warp:
        if self._pending is None:
            return warp
        if self._pending.size != warp.source:
            warp = Warp.resize(self._pending.size, warp.source).then(warp)
        return self._pending.then(warp)

    def render(self, canvas: Size, sizes: Sequence[Size]) -> list[Array]:
        """Decodes once, and gives the field at each of `sizes`."""
        warps = [self._then(Warp.resize(canvas, size)) for size in sizes]
        (height, width), (canvas_height, canvas_width) = self._upright_size(), warps[0].source
        # Rounding each side of a scaled copy moves the cross product by less than this.
        if abs(height * canvas_width - width * canvas_height) > max(height, width, *warps[0].source):
            raise self._error(
                f"it is {width}x{height}, but its view is {canvas_width}x{canvas_height}",
                "All rasters of a view must show the same frame.",
            )
        return self._decoding(lambda: self._render(self._picture(), warps))

    def _render(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._origin!r})"


class Mask(Raster):
    """Labels (H, W) or any values (H, W, C) that must not be blended. They keep their dtype.

    Args:
        data: An array, an encoded picture (a palette gives its indices), or a function that returns either.
        origin: Where the data comes from, for error messages.
    """

    KIND = "mask"

    def _samples(self) -> Array:
        return self._decoding(self._picture().decode_labels)

    def _render(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        labels = picture.decode_labels()
        return [resample.nearest(labels, warp) for warp in warps]


class Depth(Raster):
    """Distance along the camera's z axis, rendered as float32 (H, W) with 0 for none.

    Args:
        data: An array, a one-channel encoded picture, or a function that returns either. Values that
            are negative or not finite mean no depth.
        scale: The length of one stored unit, such as 0.001 for millimetres to metres.
        origin: Where the data comes from, for error messages.
    """

    KIND = "depth"

    def __init__(self, data: RasterData, *, scale: float = 1.0, origin: str = "") -> None:
        super().__init__(data, origin=origin)
        self._scale = float(scale)

    @property
    def scale(self) -> float:
        return self._scale

    def _render(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        stored = picture.decode()
        if stored.shape[2:] not in ((), (1,)):
            raise Undecodable(f"depth needs one channel, and this has shape {stored.shape}")
        stored = stored.reshape(stored.shape[:2])
        outputs = [resample.nearest(stored, warp).astype(np.float32, copy=False) for warp in warps]
        for depth in outputs:
            depth[~((depth > 0) & (depth < np.inf))] = 0
            depth *= self._scale
        return outputs
