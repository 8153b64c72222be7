"""A pinhole camera in the one convention used inside the package."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields import Spatial, frozen_floats
from viewgrain.core.warp import Warp


@dataclass(frozen=True, eq=False, init=False)
class Camera(Spatial):
    """A pinhole camera with OpenCV's axes: x right, y down, z forward.

    Attributes:
        K: (3, 3) intrinsics in pixels, with the first pixel's centre at (0.5, 0.5).
        world_from_camera: (4, 4) pose. The default is the identity.
        size: The (height, width) that `K` is given for. If the view's picture has another size, `K` is
            scaled to it. None means the picture's own.
    """

    K: Array
    world_from_camera: Array
    size: Size | None

    def __init__(
        self, K: npt.ArrayLike, world_from_camera: npt.ArrayLike | None = None, size: Size | None = None
    ) -> None:
        pose = np.eye(4) if world_from_camera is None else world_from_camera
        for name, value, side in (("K", K, 3), ("world_from_camera", pose, 4)):
            matrix = frozen_floats(value, name, side, side)
            if matrix.ndim != 2 or not np.isfinite(matrix).all():
                raise ValueError(f"{name} must be one finite {side}x{side} matrix.")
            object.__setattr__(self, name, matrix)
        object.__setattr__(self, "size", size and (int(size[0]), int(size[1])))

    @property
    def camera_from_world(self) -> Array:
        return np.linalg.inv(self.world_from_camera)

    def project(self, points: npt.ArrayLike) -> Array:
        """World points (..., 3) to pixel positions (..., 2) as (x, y)."""
        pose = self.camera_from_world
        on_plane = (np.asarray(points) @ pose[:3, :3].T + pose[:3, 3]) @ self.K.T
        return np.asarray(on_plane[..., :2] / on_plane[..., 2:])

    def unproject(self, pixels: npt.ArrayLike, depth: npt.ArrayLike) -> Array:
        """Pixel positions (..., 2) with their z-depth (...) to world points (..., 3)."""
        xy = np.asarray(pixels, np.float64)
        rays = np.concatenate([xy, np.ones_like(xy[..., :1])], axis=-1) @ np.linalg.inv(self.K).T
        pose = self.world_from_camera
        return np.asarray((rays * np.asarray(depth)[..., None]) @ pose[:3, :3].T + pose[:3, 3])

    def warped(self, warp: Warp) -> Self:
        if self.size is not None:
            warp = Warp.resize(self.size, warp.source).then(warp)
        return type(self)(warp.matrix() @ self.K, self.world_from_camera, warp.size)
