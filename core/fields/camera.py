"""A camera in the one convention used inside the package."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from viewgrain.core import lens
from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.field import Canvas, Field, frozen_floats
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.warp import Warp

NORMALISED: Size = (1, 1)
SWAP_AXES = np.array([1.0, -1.0, -1.0, 1.0])
"""Multiplying a `world_from_camera` by this, column by column, turns OpenGL's axes into OpenCV's, and back."""


@dataclass(frozen=True, eq=False, init=False)
class Camera(Field):
    """Intrinsics, pose and lens distortion, with OpenCV's axes: x right, y down, z forward.

    In a `View`, `K` follows every crop, resize and flip. A rotation or shear also rolls the pose about its axis.

    >>> camera = vg.Camera([[100, 0, 32], [0, 100, 24], [0, 0, 1]], size=(48, 64))
    >>> camera.project([0.5, 0.25, 2]).tolist()
    [57.0, 36.5]
    >>> camera.unproject([57, 36.5], depth=2).tolist()
    [0.5, 0.25, 2.0]
    >>> vg.transforms.Resize((24, 32)).map(vg.View(camera=camera))["camera"].K.tolist()
    [[50.0, 0.0, 16.0], [0.0, 50.0, 12.0], [0.0, 0.0, 1.0]]

    Attributes:
        K: (3, 3) intrinsics in pixels, with the first pixel's centre at (0.5, 0.5).
        world_from_camera: (4, 4) pose. The default is the identity.
        size: The (height, width) of the image that `K` was calibrated for; a view scales `K` from that to its
            canvas. Use (1, 1) for normalised intrinsics, and None if `K` fits the view's image already.
        distortion: None for a pinhole. Otherwise nine numbers: OpenCV's k1, k2, p1, p2, k3, k4, k5, k6, then 1 for
            its fisheye model or 0. Give the first few, or a dict such as `{"k1": 0.1, "fisheye": 1}`.
    """

    KIND = "camera"
    K: Array
    world_from_camera: Array
    size: Size | None
    distortion: Array | None

    def __init__(
        self,
        K: npt.ArrayLike,
        world_from_camera: npt.ArrayLike | None = None,
        size: Size | None = None,
        distortion: npt.ArrayLike | Mapping[str, float] | None = None,
    ) -> None:
        own = vars(self)
        pose = np.eye(4) if world_from_camera is None else world_from_camera
        for name, value, side in (("K", K, 3), ("world_from_camera", pose, 4)):
            own[name] = matrix = frozen_floats(value, name, side, side)
            if matrix.ndim != 2 or not all(map(math.isfinite, matrix.ravel().tolist())):
                raise ValueError(f"{name} must be one finite {side}x{side} matrix.")
        own["size"] = size and (int(size[0]), int(size[1]))
        if distortion is not None:
            numbers = lens.from_names(distortion) if isinstance(distortion, Mapping) else np.ravel(distortion)
            numbers = frozen_floats([*numbers, *[0] * (9 - len(numbers))], "distortion", 9)
            distortion = numbers if numbers.any() else None
        own["distortion"] = distortion

    def replace(self, **attributes: Any) -> Self:
        """Returns a copy with these attributes replaced. Arrays are made read-only, but are not validated."""
        for value in attributes.values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
        return super().replace(**attributes)

    @property
    def camera_from_world(self) -> Array:
        """The (4, 4) inverse of `world_from_camera`."""
        return np.linalg.inv(self.world_from_camera)

    def project(self, points: npt.ArrayLike) -> Array:
        """Projects world points (..., 3) to pixel positions (..., 2) as (x, y), with any lens distortion."""
        pose = self.camera_from_world
        local = np.asarray(points) @ pose[:3, :3].T + pose[:3, 3]
        x, y = local[..., 0] / local[..., 2], local[..., 1] / local[..., 2]
        if self.distortion is not None:
            x, y = lens.distort(x, y, self.distortion)
        return np.asarray(np.stack([x, y], axis=-1) @ self.K[:2, :2].T + self.K[:2, 2])

    def unproject(self, pixels: npt.ArrayLike, depth: npt.ArrayLike) -> Array:
        """Returns the world points (..., 3) at pixel positions (..., 2) with z-depth (...). It inverts `project`."""
        xy = np.asarray(pixels, np.float64)
        rays = np.stack(lens.directions(xy[..., 0], xy[..., 1], self.K, self.distortion), axis=-1)
        pose = self.world_from_camera
        return np.asarray((rays / rays[..., 2:] * np.asarray(depth)[..., None]) @ pose[:3, :3].T + pose[:3, 3])

    def at(self, size: Size) -> Self:
        """Returns the camera with `K` scaled to a picture of `size`. A camera without a size is returned as it is."""
        if self.size is None or self.size == size:
            return self
        return self._moved(size[1] / self.size[1], 0, 0, 0, size[0] / self.size[0], 0, size)

    def _moved(self, sx: float, kx: float, tx: float, ky: float, sy: float, ty: float, size: Size) -> Self:
        """Multiplies `K` by an affine matrix. Plain floats are several times faster than NumPy at this size."""
        (a, b, c), (d, e, f), (g, h, i) = self.K.tolist()
        first = sx * a + kx * d + tx * g, sx * b + kx * e + tx * h, sx * c + kx * f + tx * i
        second = ky * a + sy * d + ty * g, ky * b + sy * e + ty * h, ky * c + sy * f + ty * i
        (K := np.array((first, second, (g, h, i)))).setflags(write=False)
        return Field.replace(self, K=K, size=size)

    def fitted(self, canvas: Canvas) -> Self:
        return self.at(canvas.size) if self.size else self

    def warped(self, warp: Warp) -> Self:
        source, size, sx, sy, tx, ty, _, _, kx, ky = warp
        moved = self.at(source)._moved(sx, kx, tx, ky, sy, ty, size)
        return moved._rolled() if kx or ky else moved

    def _rolled(self) -> Self:
        """Returns the same projection with `K` upper triangular again, by rolling the camera about its axis."""
        sine, cosine = self.K[1, :2] / np.hypot(*self.K[1, :2])
        roll = np.eye(4)
        roll[:2, :2] = [[cosine, sine], [-sine, cosine]]
        K, distortion = np.triu(self.K @ roll[:3, :3]), self.distortion
        if distortion is not None:  # (p2, p1) is a direction in the image plane.
            distortion = distortion.copy()
            distortion[[3, 2]] = distortion[[3, 2]] @ roll[:2, :2]
        return self.replace(K=K, world_from_camera=self.world_from_camera @ roll, distortion=distortion)

    def undistorted(self, undistortion: Undistortion) -> Self:
        return self.replace(distortion=None)

    def _matrices(self) -> dict[str, Any]:
        return {"K": self.K, "world_from_camera": self.world_from_camera}

    def _lens(self) -> dict[str, Array]:
        return {} if self.distortion is None else {"distortion": self.distortion}

    def arrays(self, key: str) -> dict[str, Array]:
        prefix = "" if key == "camera" else key.removesuffix("_camera") + "_"
        arrays = {f"{prefix}K": self.K, f"{prefix}world_from_camera": self.world_from_camera}
        return arrays if self.distortion is None else arrays | {f"{prefix}distortion": self.distortion}

    def tensors(self, key: str) -> dict[str, Array]:
        arrays = self._matrices() | {"distortion": np.zeros(9)} | self._lens()
        return {f"{key}_{name}": array for name, array in arrays.items()}

    def to_stored(self) -> dict[str, Any]:
        return self._matrices() | {"size": self.size} | self._lens()
