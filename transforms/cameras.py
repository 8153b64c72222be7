"""Cameras as arrays: packing, rays and points. The functions take any leading axes, in NumPy or inside `jax.jit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from grain.transforms import Map

from viewgrain.core import lens
from viewgrain.core.arrays import Size
from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.transforms.arguments import array_field, array_module, as_size


def _intrinsics_scale(size: int | Size) -> Any:
    height, width = (size, size) if type(size) is int and size > 0 else as_size(size)
    return np.array([[width], [height], [1]], np.float32)


def pack_camera(K: Any, world_from_camera: Any, size: int | Size) -> Any:
    """EG3D's and LN3Diff's 25 numbers: the pose, then `K` divided by the width and height of `size`."""
    flat = (world_from_camera.reshape(*K.shape[:-2], 16), (K / _intrinsics_scale(size)).reshape(*K.shape[:-2], 9))
    return array_module(K, world_from_camera).concatenate(flat, axis=-1)


def unpack_camera(vector: Any, size: int | Size) -> tuple[Any, Any]:
    """`(K, world_from_camera)` from 25 numbers, with `K` in the pixels of `size`."""
    leading = vector.shape[:-1]
    return vector[..., 16:].reshape(*leading, 3, 3) * _intrinsics_scale(size), vector[..., :16].reshape(*leading, 4, 4)


def _world_directions(K: Any, world_from_camera: Any, size: int | Size, distortion: Any) -> tuple[Any, Any, Any]:
    """Through each pixel's centre: the camera's position, a direction in the world, and that direction's z."""
    xp, (height, width) = array_module(K, world_from_camera, distortion), as_size(size)
    columns, rows = xp.arange(width, dtype=np.float32) + 0.5, xp.arange(height, dtype=np.float32)[:, None] + 0.5
    distortion = None if distortion is None else distortion[..., None, None, :]
    x, y, z = lens.directions(columns, rows, K[..., None, None, :, :], distortion, xp)
    pose = world_from_camera[..., None, None, :3, :]
    # Written out, because a TPU multiplies matrices in bfloat16 by default.
    directions = pose[..., 0] * x[..., None] + pose[..., 1] * y[..., None] + pose[..., 2] * z[..., None]
    return xp.broadcast_to(pose[..., 3], directions.shape), directions, z


def rays(K: Any, world_from_camera: Any, size: int | Size, distortion: Any = None) -> tuple[Any, Any]:
    """Origins and unit directions, each (..., H, W, 3), through the pixel centres of a picture of `size`."""
    origins, directions, _ = _world_directions(K, world_from_camera, size, distortion)
    return origins, directions / (directions * directions).sum(axis=-1, keepdims=True) ** 0.5


def plucker(K: Any, world_from_camera: Any, size: int | Size, distortion: Any = None) -> Any:
    """(..., H, W, 6): each ray's moment, origin x direction, then its unit direction."""
    origins, directions = rays(K, world_from_camera, size, distortion)
    xp = array_module(directions)
    return xp.concatenate([xp.cross(origins, directions), directions], axis=-1)


def depth_to_points(depth: Any, K: Any, world_from_camera: Any, distortion: Any = None) -> Any:
    """World points (..., H, W, 3) from z-depth (..., H, W). Where there is no depth, the camera's position."""
    origins, directions, z = _world_directions(K, world_from_camera, depth.shape[-2:], distortion)
    return origins + directions * (depth / z)[..., None]


_CAMERA_KEYS = ("K", "world_from_camera")


@dataclass(frozen=True, kw_only=True)
class PackCamera(Map):
    """Replaces the rendered `K` and `world_from_camera` with their 25-vector.

    Attributes:
        image: The field, with channels last, whose pixels `K` is in.
        to: The vector's key.
    """

    image: str = "image"
    to: str = "c"

    def map(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        if "distortion" in sample:
            raise ValueError("The 25-vector has no place for this lens's distortion. Put Undistort() before Render.")
        K, pose, image = (array_field(sample, name, self) for name in (*_CAMERA_KEYS, self.image))
        others = {name: value for name, value in sample.items() if name not in _CAMERA_KEYS}
        return others | {self.to: pack_camera(K, pose, image.shape[K.ndim - 2 :][:2])}


@dataclass(frozen=True, kw_only=True)
class CameraMatrices(Map):
    """Gives the rendered `K` and `world_from_camera` in another convention. Nothing of ours takes them after this.

    Attributes:
        axes: "opengl" has y up and looks along -z. It changes the pose only.
        normalized: Divides the rows of `K` by the width and height of `image`.
        inverse: Gives `camera_from_world` instead.
        image: The field, with channels last, whose pixels `K` is in.
    """

    axes: Literal["opencv", "opengl"] = "opencv"
    normalized: bool = False
    inverse: bool = False
    image: str = "image"

    def __post_init__(self) -> None:
        if self.axes not in ("opencv", "opengl"):
            raise ValueError(f"axes must be 'opencv' or 'opengl'; got {self.axes!r}.")

    def map(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        K, pose = (array_field(sample, name, self) for name in _CAMERA_KEYS)
        if self.normalized:
            K = K / _intrinsics_scale(array_field(sample, self.image, self).shape[K.ndim - 2 :][:2])
        if self.axes == "opengl":
            pose = pose * SWAP_AXES.astype(pose.dtype)
        others = {name: value for name, value in sample.items() if name not in _CAMERA_KEYS}
        return (
            others
            | {"K": K}
            | ({"camera_from_world": np.linalg.inv(pose)} if self.inverse else {"world_from_camera": pose})
        )
