"""Removing lens distortion from a whole view."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from grain.transforms import Map

from viewgrain.core import lens
from viewgrain.core.arrays import Array, Size
from viewgrain.core.camera import Camera
from viewgrain.core.fields import Boxes, Points
from viewgrain.core.image import Image
from viewgrain.core.raster import Raster
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_view

_POINTS_AN_EDGE = 9


@dataclass(frozen=True)
class Undistort(Map):
    """Redraws the view as a pinhole camera with the same `K` and size would see it. Other views pass unchanged.

    It resamples the canvas as it is then, so it is cheapest after a resize. Where the lens saw nothing,
    pictures are black, and depth and masks are 0. Alpha is blended in, so `Composite` and `MaskFrom` come first.
    """

    def map(self, view: View) -> View:
        stored = as_view(view, self)._fields.get("camera")
        if not isinstance(stored, Camera) or stored.distortion is None:
            return view
        camera = view["camera"]
        return View._of({name: _straightened(field, camera, view.size) for name, field in view.items()}, view.size)


def _straightened(field: Any, camera: Camera, size: Size) -> Any:
    pinhole = camera._with(distortion=None)
    if isinstance(field, Camera):
        return field._with(distortion=None)
    if isinstance(field, Raster):
        return type(field)(functools.partial(_remapped, field, camera, size), origin=field._origin)
    if isinstance(field, Points):
        return Points(pinhole.project(camera.unproject(field.xy, 1.0)))
    if isinstance(field, Boxes):  # Edges bend, so the new box is the one around points along them.
        steps = np.stack(np.meshgrid(*[np.linspace(0, 1, _POINTS_AN_EDGE)] * 2), axis=-1).reshape(-1, 2)
        low, high = field.xyxy[..., None, :2], field.xyxy[..., None, 2:]
        moved = pinhole.project(camera.unproject(low + (high - low) * steps, 1.0))
        return Boxes(np.concatenate([moved.min(axis=-2), moved.max(axis=-2)], axis=-1).clip(0, size[::-1] * 2))
    return field


def _remapped(field: Raster, camera: Camera, size: Size) -> Array:
    assert camera.distortion is not None
    x, y, unseen = _seen_at(tuple(camera.K.ravel().tolist()), tuple(camera.distortion.tolist()), size)
    pixels = field.render(size, [size])[0]
    if isinstance(field, Image):  # OpenCV puts the first pixel's centre at 0.
        output = cv2.remap(pixels, x - 0.5, y - 0.5, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    else:
        output = pixels[y.astype(np.intp), x.astype(np.intp)]
    output[unseen] = 0
    return output


@functools.lru_cache(maxsize=8)
def _seen_at(intrinsics: tuple[float, ...], distortion: tuple[float, ...], size: Size) -> tuple[Array, Array, Array]:
    """For each pixel centre of the pinhole view, its position through the lens, and whether that is off the canvas."""
    K, (height, width) = np.array(intrinsics, np.float32).reshape(3, 3), size
    columns, rows = np.arange(width, dtype=np.float32) + 0.5, np.arange(height, dtype=np.float32)[:, None] + 0.5
    x, y = lens.distort(*lens.directions(columns, rows, K)[:2], np.array(distortion, np.float32))
    x, y = K[0, 0] * x + K[0, 1] * y + K[0, 2], K[1, 1] * y + K[1, 2]
    unseen = ~((x >= 0) & (x < width) & (y >= 0) & (y < height))
    return np.where(unseen, 0, x), np.where(unseen, 0, y), unseen
