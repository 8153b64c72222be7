"""Depth from a renderer that averages it over each pixel, with 0 for the background.

Along outlines the stored value is then the object's depth times the pixel's alpha, and floats toward the camera.
"""

from __future__ import annotations

import functools

import cv2
import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs.base import Patch
from viewgrain.core.codecs.png import Png
from viewgrain.core.fields.raster import Raster, Stored

_PARTLY = np.array(1), np.array(254)
# What depth is multiplied by, for each alpha.
_FACTORS = np.r_[np.zeros(128), 255 / np.arange(128, 256)]


def unblended(image: Raster, depth: Raster, channel: str | None, near: float) -> dict[str, Raster]:
    """Returns both fields, with the object's own depth where it covers half of a pixel, and none elsewhere.

    If the image has no alpha to tell that from, depth nearer than `near` is dropped.
    """
    image = image.replace(stored=_StoredRender(image.stored.data))
    return {"image": image, "depth": depth.replace(stored=_StoredDepth(image, depth, channel, near)).unpacked()}


class _Render(Png):
    """Keeps the pixels that were decoded for their alpha until the image is drawn."""

    def peek(self) -> Patch:
        patch = self.decode_region((0, 0, *self.size[::-1]))
        vars(self)["_patch"] = patch = patch._replace(samples=patch.samples.copy())  # Without the empty margins.
        return patch

    def decode_region(self, region: Region) -> Patch:
        return vars(self).pop("_patch", None) or super().decode_region(region)


class _StoredRender(Stored):
    def picture(self) -> codecs.Picture:
        if self.parsed is None and isinstance(data := self.data(), bytes) and data.startswith(Png.SIGNATURE):
            self.parsed = _Render(data)
        return super().picture()


class _Unblended(codecs.Picture):
    """Corrects the depth as it is decoded."""

    def __init__(self, image: Raster, depth: Raster, channel: str | None, near: float) -> None:
        self._image, self._render, self._stored = image, image.picture(), depth.picture()
        self._channel, self._near, self.size = channel, near, self._stored.size

    def decode(self) -> Array:
        return self.decode_plane(None, (0, 0, *self.size[::-1])).whole(self.size)

    def decode_plane(self, name: str | None, region: Region) -> Patch:
        depth = self._stored.decode_plane(self._channel, region)
        render, whole, values = self._render, (0, 0, *self.size[::-1]), depth.samples
        pixels = self._image.decoding(
            render.peek if isinstance(render, _Render) else lambda: render.decode_region(whole)
        )
        is_rgba = pixels.samples.shape[2:] == (4,) and pixels.samples.dtype == np.uint8
        if render.size != self.size or not is_rgba or values.dtype.kind != "f":
            return depth._replace(samples=np.where(values >= self._near, values, 0))
        rgba, left, top = pixels.within((*depth[1:], depth.left + values.shape[1], depth.top + len(values)))
        if not rgba.size:
            return depth
        alpha, values = cv2.extractChannel(rgba, 3), values.copy()
        y, x = np.divmod(np.flatnonzero(cv2.inRange(alpha, *_PARTLY).view(bool)), alpha.shape[1])
        values[top - depth.top :, left - depth.left :][y, x] *= _FACTORS[alpha[y, x]]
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
