"""An image's entry in `scene_camera.json`: `cam_K`, or HOT3D's `cam_model`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.blame import blaming

# The coefficients that follow the focal lengths and the centre. Any further ones must be 0.
_FISHEYE = ("k1", "k2", "k3", "k4")
_MODELS = {
    **dict.fromkeys(("PINHOLE", "PINHOLEPLANE", "LINEAR"), ()),
    "OPENCV": ("k1", "k2", "p1", "p2", "k3"),
    **dict.fromkeys(("KANNALA_BRANDT_K3", "FISHEYE62", "FISHEYE624", "OCULUSVISIONFISHEYE"), _FISHEYE),
}


def camera(entry: Any, where: str, number: int) -> tuple[Array, Array, float] | None:
    """Returns an image's K, `Camera`'s nine distortion numbers and its depth scale, or None if they are impossible."""
    with blaming(where, f"image {number} needs a cam_K of 9 numbers, or a cam_model"):
        (K, distortion), scale = _intrinsics(entry, where, number), float(entry.get("depth_scale", 1))
    is_possible = np.isfinite(K).all() and K[0, 0] * K[1, 1] and K[2].tolist() == [0, 0, 1] and 0 < scale < np.inf
    return (K, distortion, scale) if is_possible and np.isfinite(distortion).all() else None


def _intrinsics(entry: Mapping[str, Any], where: str, number: int) -> tuple[Array, Array]:
    if "cam_K" in entry or "cam_model" not in entry:
        return np.array(entry["cam_K"], np.float64).reshape(3, 3), np.zeros(9)
    name, numbers = str(entry["cam_model"]["projection_model_type"]), entry["cam_model"]["projection_params"]
    model, numbers = name.rpartition(".")[2].upper(), list(map(float, numbers))
    has_one_focal_length = model.startswith("FISHEYE62") and len(numbers) % 2
    numbers = [numbers[0], *numbers] if has_one_focal_length else numbers
    if model not in _MODELS or any(numbers[4 + len(_MODELS[model]) :]):
        cause = f"the cam_model of image {number} is {name}, which is not supported"
        raise DataError(where, cause, "Undistort the pictures, and give their cam_K.")
    fx, fy, cx, cy, *coefficients = numbers
    named = dict(zip(_MODELS[model], coefficients, strict=False)) | {"fisheye": _MODELS[model] == _FISHEYE}
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), lens.from_names(named)
