"""Depth maps."""

from __future__ import annotations

import functools
from typing import Any, Self

import numpy as np

from viewgrain.core import codecs, nearest
from viewgrain.core.arrays import Array
from viewgrain.core.fields.field import Canvas
from viewgrain.core.fields.raster import Raster, RasterData
from viewgrain.core.warp import Warp

_FAR, _LARGEST_HALF = 1e9, 65504


class Depth(Raster):
    """Distance along the camera's z axis, rendered as float32 (H, W) with 0 where it is missing.

    Args:
        data: An array, an encoded image (EXR, 16-bit PNG, ...), or a function that returns either. A value
            counts as missing if it is not positive or not finite, or is one that renderers write for the
            background: the float 65504, or 1e9 and above.
        scale: The length of one stored unit, such as 0.001 for millimetres to metres.
        channel: The EXR channel to read. By default it is the only one, else Z, V or Y, else one named as depth,
            else R if R, G and B are equal.
        origin: Where the data comes from, for error messages.
    """

    KIND = "depth"
    scale: float

    def __init__(self, data: RasterData, *, scale: float = 1.0, channel: str | None = None, origin: str = "") -> None:
        super().__init__(data, origin=origin)
        self.scale, self.channel = float(scale), channel

    def unscaled(self) -> Self:
        return self.replace(scale=1.0)

    def settings(self) -> dict[str, Any]:
        return {"scale": self.scale} | ({"channel": self.channel} if self.channel else {})

    def verify(self, canvas: Canvas) -> None:
        super().verify(canvas)
        self.samples()  # The check above renders one pixel, which may decode only one row.

    def samples(self) -> Array:
        return self.decoding(lambda: self.picture().decode_channel(self.channel))

    def _lengths(self, stored: Array) -> Array:
        depth = (
            _half_lengths().take(stored.view(np.uint16), mode="wrap")
            if stored.dtype == np.float16
            else _present(stored)
        )
        return depth if self.scale == 1 else depth * np.float32(self.scale)

    def lengths(self) -> Array:
        """Returns the scaled depth at the stored size, without the pending geometry."""
        return self._lengths(self.samples())

    def sampled(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        grids = [nearest.centres(picture.size, warp) for warp in warps]
        stored, outputs = picture.decode_rows(self.channel, np.concatenate([grid.rows for grid in grids])), []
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
    """Returns the depth for each float16 bit pattern, since a look-up is faster than a conversion."""
    return _present(np.arange(2**16, dtype=np.uint16).view(np.float16))
