"""An image's entry in `scene_camera.json`: `cam_K`, or HOT3D's `cam_model`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array

# The coefficients that follow the focal lengths and the centre. Any further ones must be 0.
_FISHEYE = ("k1", "k2", "k3", "k4")
_MODELS = {
    **dict.fromkeys(("PINHOLE", "PINHOLEPLANE", "LINEAR"), ()),
    "OPENCV": ("k1", "k2", "p1", "p2", "k3"),
    **dict.fromkeys(("KANNALA_BRANDT_K3", "FISHEYE62", "FISHEYE624", "OCULUSVISIONFISHEYE"), _FISHEYE),
}


class UnsupportedLens(Exception):
    """A lens model that `Camera` cannot represent."""


def intrinsics(entry: Mapping[str, Any]) -> tuple[Array, Array]:
    """Returns K and `Camera`'s nine distortion numbers."""
    if "cam_K" in entry or "cam_model" not in entry:
        return np.array(entry["cam_K"], np.float64).reshape(3, 3), np.zeros(9)
    name, numbers = str(entry["cam_model"]["projection_model_type"]), entry["cam_model"]["projection_params"]
    model, numbers = name.rpartition(".")[2].upper(), list(map(float, numbers))
    if model not in _MODELS:
        raise UnsupportedLens(name)
    has_one_focal_length = model.startswith("FISHEYE62") and len(numbers) % 2
    fx, fy, cx, cy, *coefficients = [numbers[0], *numbers] if has_one_focal_length else numbers
    if any(coefficients[len(_MODELS[model]) :]):
        raise UnsupportedLens(name)
    named = dict(zip(_MODELS[model], coefficients, strict=False)) | {"fisheye": _MODELS[model] == _FISHEYE}
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), lens.from_names(named)
