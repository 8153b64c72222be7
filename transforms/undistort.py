"""Removing lens distortion from a whole view."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from grain.transforms import Map

from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import frames_of
from viewgrain.core.fields.field import Field
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_view


@dataclass(frozen=True)
class Undistort(Map):
    """Resamples a view as a pinhole camera with the same `K` and size would see it.

    A view without lens distortion is unchanged. The resampling is at the current canvas size, so it is cheapest after
    downscaling. Outside the original field of view, images are black, and depth and masks are 0. It blends alpha into
    the image, so put `Composite` and `MaskFrom` before it.
    """

    def map(self, view: View) -> View:
        stored = frames_of(as_view(view, self).fields.get("camera"))
        if not any(isinstance(camera, Camera) and camera.distortion is not None for camera in stored):
            return view
        first, *others = (camera.fitted(view) for camera in frames_of(view["camera"]))
        if not all(np.array_equal(c.K, first.K) and np.array_equal(c.distortion, first.distortion) for c in others):
            raise ValueError("Undistort needs one K and one distortion for all the frames of a clip.")
        undistortion = Undistortion(first.K, first.distortion, view.size)
        return View.of(dict(view), view.size).mapped(Field, lambda field: field.undistorted(undistortion))
