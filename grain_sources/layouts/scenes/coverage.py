"""Depth from a renderer that averages it over each pixel, with 0 for the background.

Along outlines the stored value is then the object's depth times the pixel's alpha, and floats toward the camera.
"""

from __future__ import annotations

import functools

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs.base import Patch
from viewgrain.core.codecs.png import Png
from viewgrain.core.fields.raster import Raster, Stored

_HALF_OPAQUE, _OPAQUE = 128, 255


def unblended(image: Raster, depth: Raster, channel: str | None, near: float) -> dict[str, Raster]:
    """Returns both fields, with the object's own depth where it covers half of a pixel, and none elsewhere.

    If the image has no alpha to tell that from, depth nearer than `near` is dropped.
    """
    image = image.replace(stored=_StoredRender(image.stored.data))
    return {"image": image, "depth": depth.replace(stored=_StoredDepth(image, depth, channel, near)).unpacked()}


class _Render(Png):
    """Keeps the pixels that were decoded for their alpha until the image is drawn."""

    def peek(self) -> Patch:
        vars(self)["_patch"] = patch = self.decode_region((0, 0, *self.size[::-1]))
        return patch

    def decode_region(self, region: Region) -> Patch:
        return vars(self).pop("_patch", None) or super().decode_region(region)


class _StoredRender(Stored):
    def picture(self) -> codecs.Picture:
        if self.parsed is None and isinstance(data := self.data(), bytes) and data.startswith(Png.SIGNATURE):
            self.parsed = _Render(data)
        return super().picture()


class _Unblended(codecs.Picture):
    """Corrects only the rows that are sampled."""

    def __init__(self, image: Raster, depth: Raster, channel: str | None, near: float) -> None:
        self._image, self._render, self._stored = image, image.picture(), depth.picture()
        self._channel, self._near, self.size = channel, near, self._stored.size

    def decode(self) -> Array:
        return self.decode_rows(None, np.arange(self.size[0]))

    def decode_rows(self, name: str | None, rows: Array) -> Array:
        depth = self._stored.decode_rows(self._channel, rows)
        render, whole = self._render, (0, 0, *self.size[::-1])
        pixels, left, top = self._image.decoding(
            render.peek if isinstance(render, _Render) else lambda: render.decode_region(whole)
        )
        if render.size != self.size or pixels.shape[2:] != (4,) or pixels.dtype != np.uint8 or depth.dtype.kind != "f":
            return np.where(depth >= self._near, depth, 0)
        inside = np.flatnonzero((rows >= top) & (rows < top + len(pixels)))
        alpha = pixels[rows[inside] - top, :, 3]
        y, x = np.divmod(np.flatnonzero((alpha > 0) & (alpha < _OPAQUE)), alpha.shape[1])
        depth, covers = depth.copy(), alpha[y, x]
        depth[inside[y], left + x] *= np.where(covers < _HALF_OPAQUE, 0, _OPAQUE / covers)
        return depth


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
