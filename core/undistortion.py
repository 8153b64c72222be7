"""Maps a canvas with lens distortion to that of a pinhole camera that sees nothing but what the lens saw."""

from __future__ import annotations

import functools
from typing import NamedTuple

import cv2
import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array, Size
from viewgrain.core.warp import Warp

_POINTS_PER_EDGE, _WIDTHS_TRIED, _ROUNDS = 17, 24, 3
_Numbers = tuple[float, ...]


class Undistortion(NamedTuple):
    K: Array
    distortion: Array
    size: Size

    @property
    def _key(self) -> tuple[_Numbers, _Numbers, Size]:
        return tuple(self.K.ravel().tolist()), tuple(self.distortion.tolist()), self.size

    @property
    def zoom(self) -> Warp:
        """The warp from the pinhole camera with the lens's own `K` to the one that is used."""
        return _zoom(*self._key)

    def points(self, xy: Array) -> Array:
        x, y, z = lens.directions(xy[..., 0], xy[..., 1], self.K, self.distortion)
        return self.zoom.points(np.stack([x / z, y / z], axis=-1) @ self.K[:2, :2].T + self.K[:2, 2])

    def pixels(self, pixels: Array, blend: bool) -> Array:
        """Undistorts (H, W, ...) values."""
        x, y = _maps(*self._key)
        if blend:
            return cv2.remap(pixels, x, y, cv2.INTER_LINEAR).reshape(pixels.shape)
        return np.asarray(pixels[(y + 0.5).astype(np.intp), (x + 0.5).astype(np.intp)])


def _seen_at(columns: Array, rows: Array, pinhole: Array, K: Array, distortion: Array) -> tuple[Array, Array]:
    """Returns where the lens shows what the camera `pinhole` has at these positions."""
    x, y = lens.distort(*lens.directions(columns, rows, pinhole)[:2], distortion)
    return K[0, 0] * x + K[0, 1] * y + K[0, 2], K[1, 1] * y + K[1, 2]


@functools.lru_cache(maxsize=8)
def _maps(intrinsics: _Numbers, distortion: _Numbers, size: Size) -> tuple[Array, Array]:
    """Returns the distorted x and y of each output pixel, with the first pixel's centre at 0 as in OpenCV."""
    K, (height, width) = np.reshape(intrinsics, (3, 3)), size
    cameras = np.array([_zoom(intrinsics, distortion, size).matrix() @ K, K], np.float32)
    columns, rows = np.arange(width, dtype=np.float32) + 0.5, np.arange(height, dtype=np.float32)[:, None] + 0.5
    x, y = _seen_at(columns, rows, cameras[0], cameras[1], np.array(distortion, np.float32))
    return (x - 0.5).clip(0, width - 1), (y - 0.5).clip(0, height - 1)


@functools.lru_cache(maxsize=1024)
def _zoom(intrinsics: _Numbers, distortion: _Numbers, size: Size) -> Warp:
    """Returns the least zoom after which the lens saw the centre of every pixel.

    It is about the principal point, which therefore stays. If a crop has left that point near an edge or outside, it is
    about the canvas's centre instead.
    """
    K, coefficients, sides = np.reshape(intrinsics, (3, 3)), np.array(distortion), np.array(size[::-1])
    along, fixed = np.linspace(0, 1, _POINTS_PER_EDGE), np.zeros(_POINTS_PER_EDGE)
    shares = np.array([np.r_[along, along, fixed, fixed + 1], np.r_[fixed, fixed + 1, along, along]])
    outline = 0.5 + shares * (sides[:, None] - 1)

    def is_inside(x: Array, y: Array) -> Array:
        return np.asarray((x >= 0) & (x <= size[1]) & (y >= 0) & (y <= size[0]))

    pivot = start = K[:2, 2]
    if (abs(pivot - sides / 2) > sides / 4).any():
        if is_inside(*_seen_at(outline[0], outline[1], K, K, coefficients)).all():
            return Warp(size, size)
        pivot = sides / 2
        x, y, z = lens.directions(pivot[0], pivot[1], K, coefficients)
        start = K[:2] @ [x / z, y / z, 1]

    # The outline grows from the pivot until it leaves the canvas, or the lens's polynomial folds it back.
    low, high, spokes = 0.0, 1.0, outline - pivot[:, None]
    for _ in range(_ROUNDS):
        widths = np.linspace(low, high, _WIDTHS_TRIED + 1)
        columns, rows = start[:, None, None] + widths[:, None] * spokes[:, None]
        x, y = _seen_at(columns, rows, K, K, coefficients)
        outward = np.diff((x - pivot[0]) * spokes[0] + (y - pivot[1]) * spokes[1], axis=0) >= 0
        fits = (is_inside(x, y)[1:] & outward).all(axis=1)
        good = len(fits) if fits.all() else int(fits.argmin())
        if good == len(fits):
            break
        low, high = widths[max(good - 1, 0)], widths[good + 1]
    if not widths[good]:
        raise ValueError(f"No pinhole camera fits the lens {distortion} on this canvas. Undistort before cropping.")
    zoom = 1 / widths.item(good)
    return Warp(size, size, zoom, zoom, *(pivot - zoom * start).tolist())
