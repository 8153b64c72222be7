"""Corrections for a dataset that breaks its layout's conventions. `viewgrain check` says which one it needs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import each_frame, first_of
from viewgrain.core.fields.depth import Depth
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.selection import fingerprint_after
from viewgrain.grain_sources.source import Source, probed
from viewgrain.grain_sources.wrappers import Rewritten

POSES = ("world_from_camera", "camera_from_world")
DIRECTIONS = {"R": "right", "D": "down", "F": "forward", "L": "left", "U": "up", "B": "back"}
_VECTORS = dict(zip(DIRECTIONS, [*np.eye(3), *-np.eye(3)], strict=True))
_NAMED = {"RDF": "opencv", "RUB": "opengl"}


def _axes() -> Iterator[tuple[str, Array]]:
    letter_of = {tuple(vector): letter for letter, vector in _VECTORS.items()}
    for x, y in itertools.permutations(DIRECTIONS, 2):
        if z := letter_of.get(tuple(np.cross(_VECTORS[x], _VECTORS[y]))):
            matrix = np.eye(4)
            matrix[:3, :3] = np.transpose([_VECTORS[x], _VECTORS[y], _VECTORS[z]])
            yield _NAMED.get(x + y + z, x + y + z), matrix


AXES = dict(_axes())
"""A 4 x 4 matrix for each right-handed camera convention. Its columns are that x, y and z in OpenCV's axes."""


def from_stored(matrices: Array, poses: str, axes: str) -> Array:
    """Converts (..., 4, 4) poses from the convention given by `poses` and `axes` to OpenCV `world_from_camera`."""
    matrices = matrices if poses == POSES[0] else np.linalg.inv(matrices)
    return matrices if axes == "opencv" else matrices @ AXES[axes].T


def to_stored(matrices: Array, poses: str, axes: str) -> Array:
    """Inverts `from_stored`."""
    matrices = matrices if axes == "opencv" else matrices @ AXES[axes]
    return matrices if poses == POSES[0] else np.linalg.inv(matrices)


def ray_to_z(camera: Camera, height: int, width: int) -> Array:
    """Returns the (height, width) factors that convert each pixel's distance along its ray to z-depth."""
    columns, rows = np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5
    x, y, z = lens.directions(columns, rows, camera.at((height, width)).K, camera.distortion)
    return np.asarray(z / np.sqrt(x * x + y * y + z * z), np.float32)


@dataclass(frozen=True)
class Corrections:
    """The conventions that the files really use. For `poses` and `axes`, None means the layout's own convention."""

    poses: str | None = None
    axes: str | None = None
    depth_kind: str = "z"
    depth_scale: float = 1.0
    min_depth: float = 0.0
    max_depth: float = math.inf

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", _NAMED.get(str(self.axes), self.axes))
        if self.axes not in (None, *AXES):
            raise ValueError(
                "axes must be 'opencv', 'opengl', or three of R, L, D, U, F and B for where x, y and z point, such as "
                f"'FRD'; got {self.axes!r}. They must be right-handed."
            )
        if not (self.depth_scale > 0 and 0 <= self.min_depth < self.max_depth):
            raise ValueError("depth_scale must be positive, and 0 <= min_depth < max_depth.")

    @property
    def clips_depth(self) -> bool:
        return (self.min_depth, self.max_depth) != (0, math.inf)

    @property
    def changes_depth(self) -> bool:
        return (self.depth_kind, self.depth_scale) != ("z", 1) or self.clips_depth

    def applied_to(self, source: Source) -> Source:
        if self == Corrections():
            return source

        def has(name: str, kind: type) -> bool:
            return any(isinstance(first_of(view.fields.get(name)), kind) for _, view in probed(source))

        if (self.poses or self.axes or self.depth_kind == "ray") and not has("camera", Camera):
            raise ValueError("poses, axes and depth_kind need a dataset with cameras.")
        if self.changes_depth and not has("depth", Depth):
            raise ValueError("depth_kind, depth_scale, min_depth and max_depth need a dataset with depth.")
        if self.depth_kind == "ray" and source.catalog.about.get("converts_ray_depth"):
            raise ValueError("This layout already turns depth along the ray into z. Leave depth_kind out.")
        return _Reread(source, self)


class _Reread(Rewritten):
    """A source whose cameras and depth are corrected as each record is read."""

    def __init__(self, inner: Source, corrections: Corrections) -> None:
        super().__init__(inner)
        self._corrections, self._poses_were = corrections, inner.catalog.poses_as
        self._poses_as = corrections.poses or self._poses_were[0], corrections.axes or self._poses_were[1]

    def describe(self) -> Catalog:
        catalog, usual = self.inner.catalog, vars(Corrections())

        def poses(rows: Array) -> Array | None:
            if (listed := catalog.column("poses", rows)) is None:
                return None
            matrices = np.concatenate([listed, np.tile([0.0, 0, 0, 1], (len(rows), 1))], axis=1).reshape(-1, 4, 4)
            return self._corrected(matrices)[:, :3].reshape(-1, 12)

        given = {k: v if isinstance(v, str) else float(v) for k, v in vars(self._corrections).items() if v != usual[k]}
        return catalog.amended(
            poses_as=self._poses_as, corrections=(*catalog.corrections, given), columns={"poses": poses}
        )

    def _corrected(self, poses: Array) -> Array:
        if self._poses_as == self._poses_were:
            return poses
        return from_stored(to_stored(poses, *self._poses_were), *self._poses_as)

    def read(self, index: int) -> View:
        view = self.inner.read(index)
        fields = dict(view.fields)
        if isinstance(first_of(fields.get("camera")), Camera):
            fields["camera"] = each_frame(fields["camera"], self._camera)
        if isinstance(first_of(fields.get("depth")), Depth) and self._corrections.changes_depth:
            fields["depth"] = each_frame(fields["depth"], functools.partial(self._depth, view))
        return View.of(fields)

    def _camera(self, camera: Camera) -> Camera:
        return camera.replace(world_from_camera=self._corrected(camera.world_from_camera))

    def _depth(self, view: View, depth: Depth) -> Depth:
        depth = depth.replace(scale=depth.scale * self._corrections.depth_scale)
        if self._corrections.depth_kind == "ray" or self._corrections.clips_depth:
            return Depth(functools.partial(self._lengths, depth, view), origin=depth.origin)
        return depth

    def _lengths(self, stored: Depth, view: View) -> Array:
        depth = stored.lengths()
        if self._corrections.depth_kind == "ray":
            depth *= ray_to_z(first_of(view["camera"]).fitted(view).replace(size=view.size), *depth.shape)
        return np.asarray(depth * ((self._corrections.min_depth <= depth) & (depth <= self._corrections.max_depth)))

    @functools.cached_property
    def fingerprint(self) -> str:
        corrections = self._corrections
        numbers = float(corrections.depth_scale), float(corrections.min_depth), float(corrections.max_depth)
        return fingerprint_after(self.inner, repr((self._poses_as, corrections.depth_kind, numbers)).encode())
