"""Maps a canvas with lens distortion to that of a pinhole camera with the same `K` and size."""

from __future__ import annotations

import functools
from typing import NamedTuple

import cv2
import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array, Size


class Undistortion(NamedTuple):
    K: Array
    distortion: Array
    size: Size

    def points(self, xy: Array) -> Array:
        x, y, z = lens.directions(xy[..., 0], xy[..., 1], self.K, self.distortion)
        return np.asarray(np.stack([x / z, y / z], axis=-1) @ self.K[:2, :2].T + self.K[:2, 2])

    def pixels(self, pixels: Array, blend: bool) -> Array:
        """Undistorts (H, W, ...) values. Pixels that the distorted picture does not cover are 0."""
        x, y, unseen = _seen_at(tuple(self.K.ravel().tolist()), tuple(self.distortion.tolist()), self.size)
        if blend:  # OpenCV puts the first pixel's centre at 0.
            output = cv2.remap(pixels, x - 0.5, y - 0.5, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        else:
            output = pixels[y.astype(np.intp), x.astype(np.intp)]
        output[unseen] = 0
        return output.reshape(pixels.shape)


@functools.lru_cache(maxsize=8)
def _seen_at(intrinsics: tuple[float, ...], distortion: tuple[float, ...], size: Size) -> tuple[Array, Array, Array]:
    """Returns the distorted x and y of each pinhole pixel centre, and whether that position is off the canvas."""
    K, (height, width) = np.array(intrinsics, np.float32).reshape(3, 3), size
    columns, rows = np.arange(width, dtype=np.float32) + 0.5, np.arange(height, dtype=np.float32)[:, None] + 0.5
    x, y = lens.distort(*lens.directions(columns, rows, K)[:2], np.array(distortion, np.float32))
    x, y = K[0, 0] * x + K[0, 1] * y + K[0, 2], K[1, 1] * y + K[1, 2]
    unseen = ~((x >= 0) & (x < width) & (y >= 0) & (y < height))
    return np.where(unseen, 0, x), np.where(unseen, 0, y), unseen
