"""Fields made of pixels. They stay encoded, or unread, until they are rendered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from viewgrain.core import codecs, nearest
from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields import Spatial
from viewgrain.core.warp import Warp

RasterData: TypeAlias = bytes | Array | Callable[[], bytes | Array]
_Result = TypeVar("_Result")

_BUFFERS = bytearray, memoryview
_FAR, _LARGEST_HALF = 1e9, 65504


class _Stored:
    """What the warped copies of a raster share, so that the file is read and parsed once."""

    parsed: codecs.Picture | None = None
    source: _Stored | None = None
    trusted = False
    """Whether the bytes were decoded whole when they were stored, and a checksum says that they are unchanged."""

    def __init__(self, data: RasterData) -> None:
        self._data = data

    def data(self) -> bytes | Array:
        data = self._data
        if callable(data):
            read: Any = data()
            self._data = data = bytes(read) if isinstance(read, _BUFFERS) else read
        return data

    def picture(self) -> codecs.Picture:
        if self.parsed is None and self.source is not None:
            self.parsed = codecs.Remembered(self.source.picture())
        if self.parsed is None:
            data = self.data()
            self.parsed = codecs.Pixels(data) if isinstance(data, np.ndarray) else codecs.parse(data, self.trusted)
        return self.parsed


class Raster(Spatial):
    """Stored pixels and the geometry still to be applied to them.

    A raster spans its view's whole canvas, so it may be stored at another resolution than the picture,
    but not in another shape.
    """

    KIND: ClassVar[str]
    _pending: Warp | None = None

    def __init__(self, data: RasterData, *, origin: str = "") -> None:
        if isinstance(data, _BUFFERS):
            data = bytes(data)
        is_file = isinstance(data, bytes) or callable(data)
        if not (is_file or getattr(data, "ndim", 0) >= 2):
            raise TypeError(
                f"{type(self).__name__} takes a file's bytes, an array of at least (H, W), or a function "
                f"that returns either; got {type(data).__name__}."
            )
        self._stored = _Stored(data if is_file else np.asarray(data))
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
        return self._stored.parsed or self._decoding(self._stored.picture)

    def _decoding(self, action: Callable[[], _Result]) -> _Result:
        try:
            return action()
        except Undecodable as error:
            raise self._error(str(error), error.remedy) from None

    def _samples(self) -> Array:
        """The stored values, decoded whole."""
        return self._decoding(self._picture().decode)

    def _error(self, cause: str, remedy: str) -> DataError:
        return DataError(f"{self._origin or 'data in memory'} ({self.KIND})", cause, remedy)

    @property
    def _is_only_mirrored(self) -> bool:
        """Whether a horizontal flip, as from `xflip`, is all that is pending."""
        return self._pending is not None and self._pending == Warp.mirror(self._pending.size)

    def _holding(self, data: RasterData, pending: Warp | None = None) -> Self:
        """This field with other pixels, to which only `pending` is still to be applied."""
        return self._with(_stored=_Stored(data), _pending=pending)

    def _keep_in_memory(self, decoded: bool) -> None:
        self._stored.data()
        if decoded and not isinstance(self._picture(), codecs.Remembered):
            self._stored.parsed = codecs.Remembered(self._picture())

    def _decoded_once(self) -> Self:
        """A copy that keeps its decoded pixels, so that a field derived from it need not decode them again."""
        stored = _Stored(self._stored.data)
        stored.source = self._stored
        return self._with(_stored=stored)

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
        distinct = list(dict.fromkeys(sizes))
        warps = self._warps(canvas, distinct)
        arrays = self._decoding(lambda: self._render(self._picture(), warps))
        return [
            arrays[distinct.index(size)].copy() if size in sizes[:i] else arrays[distinct.index(size)]
            for i, size in enumerate(sizes)
        ]

    def _warps(self, canvas: Size, sizes: Sequence[Size]) -> list[Warp]:
        """The geometry that gives this field, of a view of size `canvas`, at each of `sizes`."""
        pending = self._pending
        warps = [
            pending if pending and pending.size == canvas == size else self._then(Warp.resize(canvas, size))
            for size in sizes
        ]
        (height, width), (canvas_height, canvas_width) = self._upright_size(), warps[0].source
        # Rounding each side of a scaled copy moves the cross product by less than this.
        skew = abs(height * canvas_width - width * canvas_height)
        if skew and skew > max(height, width, canvas_height, canvas_width):
            raise self._error(
                f"it is {width}x{height}, but its view is {canvas_width}x{canvas_height}",
                "All rasters of a view must show the same frame.",
            )
        return warps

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
        return [nearest.sampled(labels, warp) for warp in warps]


class Depth(Raster):
    """Distance along the camera's z axis, rendered as float32 (H, W) with 0 for none.

    Args:
        data: An array, an encoded picture (EXR, 16-bit PNG, ...), or a function that returns either. No
            depth is what is not positive or not finite, and the floats 65504 and 1e9 or more, which
            renderers write for the background.
        scale: The length of one stored unit, such as 0.001 for millimetres to metres.
        channel: The EXR channel. By default the only one, or Z, V or Y, or R if R, G and B are equal.
        origin: Where the data comes from, for error messages.
    """

    KIND = "depth"

    def __init__(self, data: RasterData, *, scale: float = 1.0, channel: str | None = None, origin: str = "") -> None:
        super().__init__(data, origin=origin)
        self._scale, self._channel = float(scale), channel

    @property
    def scale(self) -> float:
        return self._scale

    def _samples(self) -> Array:
        return self._decoding(lambda: self._picture().decode_channel(self._channel))

    def _lengths(self, stored: Array) -> Array:
        depth = (
            _half_lengths().take(stored.view(np.uint16), mode="wrap")
            if stored.dtype == np.float16
            else _present(stored)
        )
        return depth if self._scale == 1 else depth * np.float32(self._scale)

    def _whole(self) -> Array:
        """The lengths at the stored size, before any pending geometry."""
        return self._lengths(self._samples())

    def _render(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        grids = [nearest.centres(picture.size, warp) for warp in warps]
        stored, outputs = picture.decode_rows(self._channel, np.concatenate([grid.rows for grid in grids])), []
        for grid in grids:
            outputs.append(self._lengths(grid.placed(stored[: len(grid.rows)])))
            stored = stored[len(grid.rows) :]
        return outputs


def _present(stored: Array) -> Array:
    depth = stored.astype(np.float32)
    present = (depth > 0) & (depth < _FAR)
    if stored.dtype.kind == "f":
        present &= depth != _LARGEST_HALF
    depth[~present] = 0
    return depth


@functools.cache
def _half_lengths() -> Array:
    """By bit pattern: looking a half float up is faster than converting it."""
    return _present(np.arange(2**16, dtype=np.uint16).view(np.float16))
