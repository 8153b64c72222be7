"""The inputs of DUSt3R, VGGT and MapAnything: a crop about the principal point, and a 3D point for each pixel."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import cv2
import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import array_field, as_integer, as_view, typed_field
from viewgrain.transforms.draws import integer_up_to
from viewgrain.transforms.geometry import Sized

# Cameras that are closer than this differ only by the noise in their poses.
_MIN_BASELINE = 0.999e-3
_STRAY = 10
_SURVEYED_POINTS, _SURVEY_STEP = 256, 61


@dataclass(frozen=True)
class PrincipalCrop(Sized, RandomMap):
    """Crops the largest window that is centred on the principal point and shaped like `size`, and resizes it to `size`.

    Attributes:
        size: The output's (height, width), or one number for a square.
        zoom: The most to zoom in, in output pixels. A number n is drawn uniformly from 0 to `zoom`, the view is
            scaled as if both sides of `size` were n pixels longer, and the excess is cropped.
    """

    _: KW_ONLY
    zoom: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer(self.zoom, 0, "a zoom in pixels, from 0")

    def random_map(self, view: View, rng: np.random.Generator) -> View:
        typed_field(view, "camera", Camera, self)
        (x, y), (height, width), extra = view["camera"].K[:2, 2].tolist(), view.size, integer_up_to(self.zoom, rng)
        (rows, columns), margins = self.sides, (min(x, width - x), min(y, height - y))
        if min(margins) < 1:
            raise typed_field(view, "image", Raster, self).error(
                f"its principal point, ({x:.0f}, {y:.0f}), is not inside it", "Correct its camera, or crop otherwise."
            )
        reach = min(margins[0] / (columns + extra), margins[1] / (rows + extra))
        box = (
            max(x - reach * columns, 0),
            max(y - reach * rows, 0),
            min(x + reach * columns, width),
            min(y + reach * rows, height),
        )
        return view.warped(Warp.window(view.size, box, self.sides))


@dataclass(frozen=True)
class EnsureDepth(Map):
    """Adds an all-zero `depth` to a view that has none, so that it can share a batch with views that have depth."""

    def map(self, view: View) -> View:
        if "depth" in as_view(view, self):
            return view
        return view.amended(depth=Depth(np.broadcast_to(np.float32(0), view.size)))


@dataclass(frozen=True)
class PointMaps(Map):
    """Stacks a set's V rendered views, unprojects their depth and normalises the scale. Put `RelativePoses` before it.

    Each field of the views gets a leading axis of V, context first. A set with padding repeats its own views to fill
    it. These keys are added:

    - `points`, float32 (V, H, W, 3): world points, and 0 where there is no depth.
    - `point_mask`, bool (V, H, W): where there is depth. A view may bring a mask of this name, and its depth is then
      dropped where that is 0.
    - `scale`: the factor applied to points, depth and camera positions. It makes the mean distance of the points
      from the origin 1, not counting a few strays that are over ten times as far as the rest. If there are no points
      it does so for the other cameras, unless they have not moved.
    - `is_repeat`, bool (V,): which views only fill up the set.
    - `view_index` (V,): the views' record numbers.
    """

    def map(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        listed = [*sample["context"], *sample["target"]]
        own = [_masked(view) for view in listed if view is not None]
        if any("distortion" in view for view in own):
            raise ValueError("Point maps are for pinhole cameras. Put Undistort() before Render.")
        views = list(itertools.islice(itertools.cycle(own), len(listed)))
        names = dict.fromkeys([*own[0], "depth", "K", "world_from_camera"])
        stacked = {name: np.stack([array_field(view, name, self) for view in views]) for name in names}
        depth, K, poses = stacked["depth"], stacked["K"], stacked["world_from_camera"]

        points, is_point = np.empty((*depth.shape, 3), np.float32), depth > 0
        reaches = list(map(_unproject, depth, is_point, K, poses, points))
        distances = np.linalg.norm(poses[1 : len(own), :3, 3], axis=1)
        if count := np.count_nonzero(is_point):
            scale = np.float32(1 / (_mean_without_strays(reaches, int(count)) or 1))
        else:
            scale = np.float32(1 / distances.mean() if distances.max(initial=0) > _MIN_BASELINE else 1)
        for lengths in (points, depth, poses[:, :3, 3]):
            lengths *= scale
        if "index" in stacked:
            stacked["view_index"] = stacked.pop("index")
        added = {
            "points": points,
            "point_mask": is_point,
            "scale": scale,
            "is_repeat": np.arange(len(views)) >= len(own),
        }
        return {name: value for name, value in sample.items() if name not in ("context", "target")} | stacked | added


def _masked(view: Mapping[str, Any]) -> Mapping[str, Any]:
    if "point_mask" not in view or "depth" not in view:
        return view
    fields = dict(view)
    mask = np.atleast_3d(fields.pop("point_mask"))
    is_kept = mask[..., 0] != 0 if mask.shape[2] < 3 else mask[..., :3].any(axis=2)
    return fields | {"depth": view["depth"] * is_kept}


def _mean_without_strays(distances: list[Array], count: int) -> float:
    """Returns the mean of the `count` distances that are not 0.

    A far background thins out gradually, and counts. Strays lie beyond a wide gap among the farthest tenth, or far
    beyond all but a hundredth.
    """
    total = sum(float(each.sum(axis=1).sum(dtype=float)) for each in distances)
    step = _SURVEY_STEP if count > _SURVEYED_POINTS * _SURVEY_STEP else 1
    some = np.sort(np.concatenate([each.ravel()[::step] for each in distances]))
    if not len(some := some[some.searchsorted(0, "right") :]):
        return total / count
    far = float(some[(len(some) - 1) * 9 // 10])
    if max(each.max() for each in distances) <= _STRAY * far:
        return total / count
    tail = np.sort(np.concatenate([each[each >= far] for each in distances]))
    gaps = tail[:-1][tail[1:] > _STRAY * tail[:-1]]
    strays = tail[tail > gaps.min(initial=_STRAY * tail[max(len(tail) - 1 - count // 100, 0)])]
    if not len(strays):
        return total / count
    return sum(float(each.sum(where=each < strays[0], dtype=float)) for each in distances) / (count - len(strays))


def _unproject(depth: Array, is_point: Array, K: Array, pose: Array, points: Array) -> Array:
    """Fills `points`, with 0 where there is no depth, and returns their distances from the origin.

    Computing one coordinate plane at a time is several times faster than working on an axis of three, and rounds the
    same on every processor.
    """
    height, width = depth.shape
    matrix = (pose[:3, :3].astype(float) @ np.linalg.inv(K.astype(float))).astype(np.float32)
    columns, rows = np.arange(width, dtype=np.float32) + 0.5, np.arange(height, dtype=np.float32)[:, None] + 0.5
    planes, squares, present = [], np.zeros_like(depth), is_point.astype(np.float32)
    for (across, down, ahead), position in zip(matrix, pose[:3, 3], strict=True):
        plane = (across * columns + ahead) + down * rows
        plane *= depth
        plane += position * present
        squares += plane * plane
        planes.append(plane)
    cv2.merge(planes, points)
    return np.sqrt(squares, out=squares)
