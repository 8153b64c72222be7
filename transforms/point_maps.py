"""The inputs of DUSt3R, VGGT and MapAnything: a crop about the principal point, and a 3D point for each pixel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core import memory
from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.raster import Raster
from viewgrain.core.native import FLOATS, rasters
from viewgrain.core.rowwise import each
from viewgrain.core.undrawn import Drawing, Undrawn, drawn
from viewgrain.core.view import View, missing_field
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_integer, as_names, as_view, batch_field, settle, typed_field
from viewgrain.transforms.draws import integer_up_to
from viewgrain.transforms.geometry import Sized
from viewgrain.transforms.steps import BatchMap, Finisher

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
        view = as_view(view, self)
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
        view = as_view(view, self)
        if "depth" in view:
            return view
        return view.amended(depth=Depth(np.broadcast_to(np.float32(0), view.size)))


@dataclass(frozen=True, kw_only=True)
class PointMaps(Finisher, BatchMap):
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

    Attributes:
        lengths: More fields in the world's unit, such as a second depth map, to multiply by `scale`.
    """

    lengths: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        settle(self, lengths=as_names(self.lengths))

    def map_batch(self, batch: Batch) -> Batch:
        samples = batch.samples(draw=False)
        sets = each(self._stacked, samples)
        depths = drawn([fields["depth"] for fields in sets])
        return Batch(each(functools.partial(_with_points, self.lengths), samples, sets, depths))

    def incomplete(self, batch: Mapping[str, Any]) -> Array | bool:
        return batch["is_repeat"].any(axis=1) if np.ndim(batch.get("is_repeat", 0)) == 2 else False

    def _stacked(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        listed = [*sample["context"], *sample["target"]]
        own = [_masked(view) for view in listed if view is not None]
        if any("distortion" in view for view in own):
            raise ValueError("Point maps are for pinhole cameras. Put Undistort() before Render.")
        count, views = len(own), Batch(list(itertools.islice(itertools.cycle(own), len(listed))))
        if any(name not in view for view in own for name in own[0]):
            raise next(missing_field(name, view) for view in own for name in own[0] if name not in view)
        names = dict.fromkeys((*own[0], "depth", "K", "world_from_camera", *self.lengths))
        fields = {name: self._column(views, name, own[0].get(name)) for name in names}
        if "index" in fields:
            fields["view_index"] = fields.pop("index")
        return fields | {"is_repeat": np.arange(views.rows) >= count}

    def _column(self, views: Batch, name: str, first: Any) -> Any:
        if type(first) is dict:
            return {key: self._column(views.held(name), key, value) for key, value in first.items()}
        return np.array(views.held(name)) if isinstance(first, str) else batch_field(views, name, self)


def _with_points(lengths: Sequence[str], sample: Mapping[str, Any], fields: dict[str, Any], depth: Array) -> Any:
    K, poses = np.asarray(fields["K"]), np.asarray(fields["world_from_camera"])
    maps = np.ascontiguousarray(depth, np.float32)
    to_world = poses[:, :3, :3].astype(float) @ np.linalg.inv(K.astype(float))
    matrices = np.concatenate([to_world, poses[:, :3, 3:]], axis=2, dtype=np.float32)
    if (mean := _mean_without_strays(maps, matrices)) is None:
        distances = np.linalg.norm(poses[~fields["is_repeat"]][1:, :3, 3], axis=1)
        mean = distances.mean() if distances.max(initial=0) > _MIN_BASELINE else 1
    scale = np.float32(1 / (mean or 1))
    poses[:, :3, 3] *= scale
    fields = fields | {name: np.asarray(fields[name]) * scale for name in lengths}
    for name in [name for name in fields if name.endswith("_world_from_camera")]:  # A view's other cameras.
        fields[name] = np.array(fields[name])
        fields[name][..., :3, 3] *= scale
    cloud = functools.partial(rasters.unproject, maps, matrices, float(scale))
    others = {name: value for name, value in sample.items() if name not in ("context", "target")}
    return (
        others
        | fields
        | {
            "depth": _Unprojected(cloud, "scaled", depth.shape, FLOATS),
            "world_from_camera": poses,
            "points": _Unprojected(cloud, "points", (*depth.shape, 3), FLOATS),
            "point_mask": _Unprojected(cloud, "mask", depth.shape, np.dtype(bool)),
            "scale": scale,
        }
    )


def _masked(view: Mapping[str, Any]) -> Mapping[str, Any]:
    if "point_mask" not in view or "depth" not in view:
        return view
    fields = dict(view)
    mask = np.atleast_3d(np.asarray(fields.pop("point_mask")))
    is_kept = mask[..., 0] != 0 if mask.shape[2] < 3 else mask[..., :3].any(axis=2)
    return fields | {"depth": np.asarray(view["depth"]) * is_kept}


def _mean_without_strays(depth: Array, matrices: Array) -> float | None:
    """Returns the points' mean distance from the origin, or None if there are none.

    A far background thins out gradually, and counts. Strays lie beyond a wide gap among the farthest tenth, or far
    beyond all but a hundredth.
    """
    some, count, total, farthest = rasters.distances(depth, matrices, _SURVEY_STEP)
    if not count:
        return None
    if count <= _SURVEYED_POINTS * _SURVEY_STEP:
        some = rasters.distances(depth, matrices)[0]
    some, mean = np.sort(some, axis=None), total / count
    if not len(some := some[some.searchsorted(0, "right") :]):
        return mean
    if farthest <= _STRAY * (far := float(some[(len(some) - 1) * 9 // 10])):
        return mean
    distances = rasters.distances(depth, matrices)[0]
    tail = np.sort(distances[distances >= far])
    gaps = tail[:-1][tail[1:] > _STRAY * tail[:-1]]
    strays = tail[tail > gaps.min(initial=_STRAY * tail[max(len(tail) - 1 - count // 100, 0)])]
    return (
        float(distances.sum(where=distances < strays[0], dtype=float) / (count - len(strays))) if len(strays) else mean
    )


class _Unprojected(Undrawn):
    """One output of `write(points, scaled, mask)`. Those that are drawn together take one pass over the depth."""

    __slots__ = ("_name", "_write")

    def __init__(self, write: Callable[..., None], name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._write, self._name, self.shape, self.dtype, self.colour_axis = write, name, shape, dtype, None

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        outputs = drawing.files.setdefault(self._write, _Outputs(self._write))
        if target.flags.c_contiguous and self._name not in outputs.targets:
            outputs.targets[self._name] = target
        else:
            drawing.first.append(lambda: memory.copy(np.asarray(self), target))


class _Outputs:
    def __init__(self, write: Callable[..., None]) -> None:
        self._write, self.targets = write, dict[str, Array]()

    def source(self) -> None:
        return None

    def draw(self) -> None:
        self._write(*map(self.targets.get, ("points", "scaled", "mask")))
