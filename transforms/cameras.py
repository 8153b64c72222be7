"""Cameras as arrays: packing, rays and points. The functions take any leading axes, in NumPy or inside `jax.jit`.

Axes are OpenCV's (x right, y down, z forward). K is in pixels, with the first pixel's centre at (0.5, 0.5).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.transforms.arguments import array_module, as_size, batch_field
from viewgrain.transforms.steps import BatchMap


def _intrinsics_scale(size: int | Size) -> Any:
    """Returns the (3, 1) factors that turn a normalised K into one in pixels."""
    height, width = (size, size) if type(size) is int and size > 0 else as_size(size)
    return np.array([[width], [height], [1]], np.float32)


def pack_camera(K: Any, world_from_camera: Any, size: int | Size) -> Any:
    """Packs a camera into the 25-vector of EG3D and LN3Diff, in NumPy or inside `jax.jit`.

    Args:
        K: Intrinsics (..., 3, 3), in pixels.
        world_from_camera: Poses (..., 4, 4).
        size: The (height, width) of the image that `K` is for, or one number for a square.

    Returns:
        (..., 25): the flattened pose, then the flattened `K` with its first row divided by the width and its second
        by the height.

    >>> import numpy as np
    >>> K = np.array([[128.0, 0, 64], [0, 128, 32], [0, 0, 1]])
    >>> vector = vg.transforms.pack_camera(K, np.eye(4), (64, 128))
    >>> vector.shape, vector[16:].tolist()
    ((25,), [1.0, 0.0, 0.5, 0.0, 2.0, 0.5, 0.0, 0.0, 1.0])
    """
    flat = (world_from_camera.reshape(*K.shape[:-2], 16), (K / _intrinsics_scale(size)).reshape(*K.shape[:-2], 9))
    return array_module(K, world_from_camera).concatenate(flat, axis=-1)


def unpack_camera(vector: Any, size: int | Size) -> tuple[Any, Any]:
    """Inverts `pack_camera`. Returns `K` (..., 3, 3), in the pixels of `size`, and `world_from_camera` (..., 4, 4)."""
    leading = vector.shape[:-1]
    return vector[..., 16:].reshape(*leading, 3, 3) * _intrinsics_scale(size), vector[..., :16].reshape(*leading, 4, 4)


def _world_directions(K: Any, world_from_camera: Any, size: int | Size, distortion: Any) -> tuple[Any, Any, Any]:
    """Returns each pixel's ray origin and direction in the world, and that direction's z in the camera's frame."""
    xp, (height, width) = array_module(K, world_from_camera, distortion), as_size(size)
    columns, rows = xp.arange(width, dtype=np.float32) + 0.5, xp.arange(height, dtype=np.float32)[:, None] + 0.5
    distortion = None if distortion is None else distortion[..., None, None, :]
    x, y, z = lens.directions(columns, rows, K[..., None, None, :, :], distortion, xp)
    pose = world_from_camera[..., None, None, :3, :]
    # Written out, because a TPU multiplies matrices in bfloat16 by default.
    directions = pose[..., 0] * x[..., None] + pose[..., 1] * y[..., None] + pose[..., 2] * z[..., None]
    return xp.broadcast_to(pose[..., 3], directions.shape), directions, z


def rays(K: Any, world_from_camera: Any, size: int | Size, distortion: Any = None) -> tuple[Any, Any]:
    """Returns the ray through each pixel's centre, in NumPy or inside `jax.jit`.

    Args:
        K: Intrinsics (..., 3, 3), in pixels.
        world_from_camera: Poses (..., 4, 4), with OpenCV axes.
        size: The (height, width) of the image that `K` is for, or one number for a square.
        distortion: Lens coefficients (..., 9) as `Render` gives them, or None for a pinhole camera.

    Returns:
        Origins and unit directions in the world, each (..., H, W, 3).
    """
    origins, directions, _ = _world_directions(K, world_from_camera, size, distortion)
    return origins, directions / (directions * directions).sum(axis=-1, keepdims=True) ** 0.5


def plucker(K: Any, world_from_camera: Any, size: int | Size, distortion: Any = None) -> Any:
    """Returns Plücker coordinates (..., H, W, 6): each ray's moment (origin x direction), then its unit direction.

    The arguments are those of `rays`.
    """
    origins, directions = rays(K, world_from_camera, size, distortion)
    xp = array_module(directions)
    return xp.concatenate([xp.cross(origins, directions), directions], axis=-1)


def depth_to_points(depth: Any, K: Any, world_from_camera: Any, distortion: Any = None) -> Any:
    """Unprojects z-depth (..., H, W) to world points (..., H, W, 3). A depth of 0 gives the camera's position.

    The other arguments are those of `rays`.
    """
    origins, directions, z = _world_directions(K, world_from_camera, depth.shape[-2:], distortion)
    return origins + directions * (depth / z)[..., None]


_CAMERA_KEYS = ("K", "world_from_camera")


@dataclass(frozen=True, kw_only=True)
class PackCamera(BatchMap):
    """Replaces the rendered `K` and `world_from_camera` with the 25-vector of `pack_camera`.

    The vector cannot hold lens distortion, so a distorted view needs `Undistort` before `Render`.

    Attributes:
        image: The channels-last field whose height and width normalise `K`.
        to: The key to store the vector under.
    """

    image: str = "image"
    to: str = "c"

    def map_batch(self, batch: Batch) -> Batch:
        if "distortion" in batch:
            raise ValueError("The 25-vector has no place for this lens's distortion. Put Undistort() before Render.")
        K, pose = (np.asarray(batch_field(batch, name, self)) for name in _CAMERA_KEYS)
        size: Any = batch_field(batch, self.image, self).shape[K.ndim - 2 :][:2]
        return batch.without(*_CAMERA_KEYS).replace({self.to: pack_camera(K, pose, size)})


@dataclass(frozen=True, kw_only=True)
class CameraMatrices(BatchMap):
    """Converts the rendered `K` and `world_from_camera` to another convention.

    Put it last: the other transforms and functions here expect the original convention.

    Attributes:
        axes: The camera axes of the pose. "opengl" has y up and looks along -z. It does not affect `K`.
        normalized: Whether to divide the first two rows of `K` by the width and height of `image`.
        inverse: Whether to output `camera_from_world` in place of `world_from_camera`.
        image: The channels-last field whose height and width normalise `K`.
    """

    axes: Literal["opencv", "opengl"] = "opencv"
    normalized: bool = False
    inverse: bool = False
    image: str = "image"

    def map_batch(self, batch: Batch) -> Batch:
        K, pose = (np.asarray(batch_field(batch, name, self)) for name in _CAMERA_KEYS)
        if self.normalized:
            K = K / _intrinsics_scale(batch_field(batch, self.image, self).shape[K.ndim - 2 :][:2])  # type: ignore[arg-type]
        if self.axes == "opengl":
            pose = pose * SWAP_AXES.astype(pose.dtype)
        named = {"camera_from_world": np.linalg.inv(pose)} if self.inverse else {"world_from_camera": pose}
        return batch.without("world_from_camera").replace(named, K=K)
