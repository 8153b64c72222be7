"""Depth maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from viewgrain.core import nearest
from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs.base import Patch
from viewgrain.core.fields.field import Canvas
from viewgrain.core.fields.raster import Raster, RasterInput
from viewgrain.core.native import FLOATS, Source
from viewgrain.core.native.rasters import DEPTHS, Values
from viewgrain.core.undrawn import Undrawn
from viewgrain.core.warp import Warp

_LARGEST_HALF = 65504


class Depth(Raster):
    """Distance along the camera's z axis, rendered as float32 (H, W) with 0 where it is missing.

    Args:
        data: An array or a picture (EXR, 16-bit PNG, ...), in any form that `Image` takes. A value
            counts as missing if it is not positive or not finite, or is one that renderers write for the
            background: the float 65504, or 1e9 and above.
        scale: The length of one stored unit, such as 0.001 for millimetres to metres.
        channel: The EXR channel to read. By default it is the only one, else Z, V or Y, else one named as depth,
            else R if R, G and B are equal.
        origin: Where the data comes from, for error messages.
    """

    KIND = "depth"
    scale: float

    def __init__(self, data: RasterInput, *, scale: float = 1.0, channel: str | None = None, origin: str = "") -> None:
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

    def lengths(self) -> Array:
        """Returns the scaled depth at the stored size, without the pending geometry."""
        return self.replace(pending=None).whole()

    def undrawn(self, warps: Sequence[Warp]) -> list[Undrawn]:
        return nearest.Sampler(self.picture().size, self._plane, self._source, self._conversion).plans(
            warps, (), FLOATS
        )

    def _plane(self, region: Region) -> Patch:
        return self.decoding(self.picture().decode_plane, self.channel, region)

    def _source(self, region: Region) -> Source | None:
        source = self.picture().plane_source(self.channel, region)
        return source if source and source.dtype in DEPTHS else None

    def _conversion(self, dtype: np.dtype[Any], _: Warp) -> nearest.Conversion:
        background = _LARGEST_HALF if dtype.kind == "f" else 0
        return DEPTHS.get(dtype, Values.DEPTH_FLOAT), (self.scale, background, 0, 0)
