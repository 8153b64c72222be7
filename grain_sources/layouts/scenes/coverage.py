"""Depth from a renderer that averages it over each pixel, with 0 for the background.

Along outlines the stored value is then the object's depth times the pixel's alpha, and floats toward the camera.
"""

from __future__ import annotations

import functools

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs.base import Patch
from viewgrain.core.fields.raster import Raster, Stored
from viewgrain.core.native import BYTES, Source, rasters

_FLOATS = np.dtype(np.float16), np.dtype(np.float32)


def unblended(image: Raster, depth: Raster, channel: str | None, near: float) -> dict[str, Raster]:
    """Returns both fields, with the object's own depth where it covers half of a pixel, and none elsewhere.

    If the image has no alpha to tell that from, depth nearer than `near` is dropped.
    """
    return {"image": image, "depth": depth.replace(stored=_StoredDepth(image, depth, channel, near)).unpacked()}


class _Unblended(codecs.Picture):
    """Corrects the depth as it is decoded."""

    def __init__(self, image: Raster, depth: Raster, channel: str | None, near: float) -> None:
        self._image, self._render, self._stored = image, image.picture(), depth.picture()
        self._channel, self._near, self.size = channel, near, self._stored.size

    def decode(self) -> Array:
        return self.decode_plane(None, (0, 0, *self.size[::-1])).whole(self.size)

    def plane_source(self, name: str | None, region: Region) -> Source | None:
        depth, rgba = self._stored.plane_source(self._channel, region), self._render.source((0, 0, *self.size[::-1]))
        if not (
            depth
            and rgba
            and depth.dtype in _FLOATS
            and (rgba.size, rgba.channels, rgba.dtype) == (self.size, 4, BYTES)
        ):
            return None
        return depth._replace(coverage=rgba)

    def decode_plane(self, name: str | None, region: Region) -> Patch:
        depth = self._stored.decode_plane(self._channel, region)
        render, values = self._render, depth.samples
        pixels = self._image.decoding(render.decode_region, (0, 0, *self.size[::-1]))
        is_rgba = pixels.samples.shape[2:] == (4,) and pixels.samples.dtype == np.uint8
        if render.size != self.size or not is_rgba or values.dtype.kind != "f":
            return depth._replace(samples=np.where(values >= self._near, values, 0))
        rgba, left, top = pixels.within((*depth[1:], depth.left + values.shape[1], depth.top + len(values)))
        if not rgba.size:
            return depth
        values = values.astype(values.dtype if values.dtype == np.float16 else np.float32, order="C")
        corner = values[top - depth.top :, left - depth.left :]
        rasters.unblend(corner[: len(rgba), : rgba.shape[1]], np.ascontiguousarray(rgba))
        return depth._replace(samples=values)


def _whole(image: Raster, depth: Raster, channel: str | None, near: float) -> Array:
    return depth.decoding(_Unblended(image, depth, channel, near).decode)


class _StoredDepth(Stored):
    def __init__(self, image: Raster, depth: Raster, channel: str | None, near: float) -> None:
        self._arguments = image, depth, channel, near
        super().__init__(functools.partial(_whole, *self._arguments))

    def picture(self) -> codecs.Picture:
        if self.parsed is None and callable(self.given):
            self.parsed = _Unblended(*self._arguments)
        return super().picture()
