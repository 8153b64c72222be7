"""Corrections for a dataset that breaks its layout's conventions. `viewgrain check` says which one it needs."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.fields.camera import SWAP_AXES, Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.view import View
from viewgrain.grain_sources.combine import Rewritten
from viewgrain.grain_sources.source import Source

POSES = ("world_from_camera", "camera_from_world")
AXES = ("opencv", "opengl")
DEPTH_KINDS = ("z", "ray")


def from_stored(matrices: Array, poses: str, axes: str) -> Array:
    """Stored (..., 4, 4) poses as `world_from_camera` with OpenCV's axes."""
    matrices = matrices if poses == POSES[0] else np.linalg.inv(matrices)
    return matrices if axes == AXES[0] else matrices * SWAP_AXES


def to_stored(matrices: Array, poses: str, axes: str) -> Array:
    matrices = matrices if axes == AXES[0] else matrices * SWAP_AXES
    return matrices if poses == POSES[0] else np.linalg.inv(matrices)


def ray_to_z(camera: Camera, height: int, width: int) -> Array:
    """For each pixel of a map of that size, its ray's length along z for each unit along the ray."""
    columns, rows = np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5
    x, y, z = lens.directions(columns, rows, camera.at((height, width)).K, camera.distortion)
    return np.asarray(z / np.sqrt(x * x + y * y + z * z), np.float32)


@dataclass(frozen=True)
class Reading:
    """What the files hold. None is whatever the layout prescribes."""

    poses: str | None = None
    axes: str | None = None
    depth_kind: str = "z"
    depth_scale: float = 1.0
    min_depth: float = 0.0
    max_depth: float = math.inf

    def __post_init__(self) -> None:
        for name, choices in (("poses", (None, *POSES)), ("axes", (None, *AXES)), ("depth_kind", DEPTH_KINDS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}; got {getattr(self, name)!r}.")
        if not (self.depth_scale > 0 and 0 <= self.min_depth < self.max_depth):
            raise ValueError("depth_scale must be positive, and 0 <= min_depth < max_depth.")

    @property
    def clips_depth(self) -> bool:
        return (self.min_depth, self.max_depth) != (0, math.inf)

    @property
    def changes_depth(self) -> bool:
        return (self.depth_kind, self.depth_scale) != ("z", 1) or self.clips_depth

    def applied_to(self, source: Source) -> Source:
        if self == Reading():
            return source
        fields = source.read(0).fields
        if (self.poses or self.axes or self.depth_kind == "ray") and not isinstance(fields.get("camera"), Camera):
            raise ValueError("poses, axes and depth_kind need a dataset with cameras.")
        if self.changes_depth and not isinstance(fields.get("depth"), Depth):
            raise ValueError("The depth options need a dataset with depth.")
        return _Reread(source, self)


class _Reread(Rewritten):
    def __init__(self, inner: Source, reading: Reading) -> None:
        super().__init__(inner)
        self._reading, self._depth_as = reading, (reading.depth_kind, reading.depth_scale)
        self._stored_as = reading.poses or inner._stored_as[0], reading.axes or inner._stored_as[1]

    def _corrected(self, poses: Array) -> Array:
        if self._stored_as == self._inner._stored_as:
            return poses
        return from_stored(to_stored(poses, *self._inner._stored_as), *self._stored_as)

    def _corrected_rows(self, rows: Array) -> Array:
        rows = rows.reshape(-1, 3, 4)
        return self._corrected(np.concatenate([rows, np.tile([0.0, 0, 0, 1], (len(rows), 1, 1))], axis=1))[:, :3]

    def read(self, index: int) -> View:
        view = self._inner.read(index)
        fields = dict(view.fields)
        if isinstance(camera := fields.get("camera"), Camera):
            fields["camera"] = camera.replace(world_from_camera=self._corrected(camera.world_from_camera))
        if isinstance(depth := fields.get("depth"), Depth) and self._reading.changes_depth:
            depth = fields["depth"] = depth.replace(scale=depth.scale * self._reading.depth_scale)
            if self._reading.depth_kind == "ray" or self._reading.clips_depth:
                fields["depth"] = Depth(functools.partial(self._depth, depth, view), origin=depth.origin)
        return View.of(fields)

    def _depth(self, stored: Depth, view: View) -> Array:
        depth = stored.lengths()
        if self._reading.depth_kind == "ray":
            depth *= ray_to_z(view["camera"].replace(size=view.size), *depth.shape)
        return np.asarray(depth * ((self._reading.min_depth <= depth) & (depth <= self._reading.max_depth)))

    def _column(self, name: str) -> Array | None:
        column = self._inner._column(name)
        return self._corrected_rows(column).reshape(-1, 12) if name == "poses" and column is not None else column

    def _poses(self, indices: Array) -> Array:
        return self._corrected_rows(self._inner._poses(indices))

    @functools.cached_property
    def fingerprint(self) -> str:
        reading = self._reading
        numbers = float(reading.depth_scale), float(reading.min_depth), float(reading.max_depth)
        return self._fingerprint_after(repr((self._stored_as, reading.depth_kind, numbers)).encode())
