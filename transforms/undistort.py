"""Removing lens distortion from a whole view."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from grain.transforms import Map

from viewgrain.core import codecs
from viewgrain.core.arrays import BLACK, WHITE, Array, Colour
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import each_frame, first_of, frames_of
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Stored
from viewgrain.core.following import unwarped
from viewgrain.core.native import Job
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_view


@dataclass(frozen=True)
class Undistort(Map):
    """Resamples a view as a pinhole camera would see it, on a canvas of the same size.

    It zooms in just far enough that the lens saw every pixel, and `K` follows. The principal point stays, unless a crop
    has left it outside the middle half of the canvas. A view without lens distortion is unchanged.

    The resampling is at the current canvas size, so it is cheapest after downscaling.
    """

    def map(self, view: View) -> View:
        view = as_view(view, self)
        for camera in frames_of(view.fields.get("camera")):
            if isinstance(camera, Camera) and camera.distortion is not None:
                return self._undistorted(view)
        return view

    def _undistorted(self, view: View) -> View:
        first, *others = (camera.fitted(view) for camera in frames_of(view["camera"]))
        if not all(np.array_equal(c.K, first.K) and np.array_equal(c.distortion, first.distortion) for c in others):
            raise ValueError("Undistort needs one K and one distortion for all the frames of a clip.")
        undistortion = Undistortion(first.K, first.distortion, view.size)
        size, zoom = view.size, undistortion.zoom
        view = View.of(unwarped(view, size), size).mapped(Field, functools.partial(_undistorted, undistortion))
        return view.mapped(Camera, lambda camera: camera.warped(zoom))


def _undistorted(undistortion: Undistortion, field: Field) -> Field:
    if type(first_of(field)) is not Image:
        return field.undistorted(undistortion)

    def undistorted(image: Image) -> Image:
        picture = _Remapped(image, undistortion)
        stored = Stored(picture.decode)
        stored.parsed = picture
        return image.replace(stored=stored, pending=None)

    return each_frame(field, undistorted)  # type: ignore[no-any-return]


class _Remapped(codecs.Picture):
    """An undistorted image. It is composited only when it is drawn, so a later step can still set the background."""

    def __init__(self, image: Image, undistortion: Undistortion) -> None:
        self._image, self._undistortion, self.size = image, undistortion, undistortion.size
        self._drawn: dict[Colour | None, Array] = {}

    def _over(self, background: Colour | None) -> Array:
        if background not in self._drawn:
            self._drawn[background] = self._image.replace(background=background).remapped(self._undistortion)
        return self._drawn[background]

    def draw(self, job: Job, factor: int, background: Colour | None) -> None:
        codecs.Pixels(self._over(background)).draw(job, factor, background)

    def decode(self) -> Array:
        """Returns RGB, or RGBA if any of the background shows."""
        if self._image.background is None or self._image.samples().shape[2:] not in ((2,), (4,)):
            return self._over(self._image.background)
        black = self._over(BLACK)
        alpha = 255 - (self._over(WHITE)[..., 1:2] - black[..., 1:2].astype(np.float32))
        return np.dstack([black * (255 / alpha.clip(1)), alpha]).round().clip(0, 255).astype(np.uint8)
