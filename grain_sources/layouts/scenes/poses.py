"""Checks poses and intrinsics, and converts their stored forms."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array

NO_POSE = np.full((4, 4), np.nan)
"""A view with this pose is left out, and counted in the warning about bad poses."""
LARGEST = float(np.finfo(np.float32).max)
"""Any larger number would be infinite in a batch."""


def is_pose(pose: Array) -> bool:
    """Returns whether a 3x4 or 4x4 matrix is finite, with an invertible 3x3 part."""
    (a, b, c, x), (d, e, f, y), (g, h, i, z) = pose[:3].tolist()  # On so few numbers NumPy takes five times as long.
    determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    is_finite = math.isfinite(determinant + sum(pose[3:].ravel().tolist())) and abs(x) + abs(y) + abs(z) < LARGEST
    return is_finite and abs(determinant) > 1e-9


def is_orthonormal(matrices: Array, tolerance: float) -> bool:
    """Returns whether a 3x3 matrix, or every one in a stack of them, is a rotation or a reflection."""
    return bool((abs(matrices @ matrices.swapaxes(-1, -2) - np.eye(3)) < tolerance).all())


def focal_of(angle: float, side: float) -> float:
    """Returns the focal length for a field of view, or NaN if no lens has it."""
    return side / (2 * math.tan(angle / 2)) if 0 < angle < math.pi else math.nan


def rounded(side: float) -> int:
    """Rounds a picture's side. One that is not finite becomes 0, for which the view is left out."""
    return round(side) if math.isfinite(side) else 0


def completed(rows: npt.ArrayLike) -> Array:
    """Returns the 4x4 pose that has these top three rows."""
    pose = np.eye(4)
    pose[:3] = np.reshape(rows, (3, 4))
    return pose


def inverted(camera_from_world: Array) -> Array:
    """Returns the inverse, or `NO_POSE` if there is none."""
    if not is_pose(camera_from_world):
        return NO_POSE
    try:
        return np.linalg.inv(camera_from_world)
    except np.linalg.LinAlgError:  # Its last row is zeros.
        return NO_POSE


def from_quaternion(wxyz: npt.ArrayLike, translation: npt.ArrayLike) -> Array:
    matrix, quaternion = np.eye(4), np.asarray(wxyz, np.float64)
    with np.errstate(all="ignore"):
        w, x, y, z = quaternion / np.linalg.norm(quaternion)
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        matrix[:3, :3], matrix[:3, 3] = np.eye(3) + 2 * w * cross + 2 * cross @ cross, translation
    return matrix
