"""Rays through a view's pixels, with their colours and near and far bounds, for radiance fields."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from grain.transforms import RandomMap

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.errors import warn
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.fields.stack import Stack
from viewgrain.core.fields.valid_mask import ValidMask
from viewgrain.core.following import unwarped
from viewgrain.core.groups import Groups
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_integer, as_names, as_view, settle, typed_field
from viewgrain.transforms.render import Render
from viewgrain.transforms.sampling import FromSource
from viewgrain.transforms.set_flow import flows_of
from viewgrain.transforms.steps import Rendering

_MARGINS = np.array([0.9, 1.1])
_MOST_POINTS, _FEWEST_POINTS, _CACHED_SCENES = 20_000, 10, 16
# NeRF's synthetic scenes are seen from a distance of 4, with near 2 and far 6.
_AROUND_THE_CENTRE = np.array([0.5, 1.5])
_KEYS = "origins", "directions", "colours", "near", "far", "pixels"


@dataclass(frozen=True)
class SampleRays(Rendering, FromSource, RandomMap):
    """Turns a view into `count` random rays. It takes the place of `Render`.

    The result has float32 `origins`, unit `directions` and `colours` from 0 to 1, each (count, 3); `near` and `far`
    (count,), as distances along each ray; `pixels`, int32 (count, 2), as (column, row); and the record's `index`.
    After `RandomComposite` it also has that step's `background`, which `colours` are composited over.
    Pixels that a mask such as nerfstudio's says to ignore are never drawn. With `count=None` they are False in `mask`.

    Unless they are given, `near` and `far` come from the dataset's depth range, the scene's points or the view's depth,
    in that order. Failing those, they are guessed from where the scene's cameras look, with a warning.

    Attributes:
        source: The source that the stream reads.
        count: How many pixels to draw, uniformly with replacement. None takes them all, with leading axes (H, W).
        near: A fixed near bound for every ray, in world units.
        far: A fixed far bound for every ray.
        keep: More fields to give. A raster gives its value at each ray's pixel, and anything else is rendered as usual.
            A `Depth` stays along the camera's axis, and `<name>_along_ray` is added, in the unit of `near` and `far`.
        as_bytes: Gives `colours` as uint8, for `Normalize`.
    """

    count: int | None
    _: KW_ONLY
    near: float | None = None
    far: float | None = None
    keep: str | Sequence[str] = ()
    as_bytes: bool = False

    def __post_init__(self) -> None:
        settle(self, keep=as_names(self.keep))
        if taken := [name for name in self.keep if name in _KEYS]:
            raise ValueError(f"The rays have their own {taken[0]!r}. To keep a field of that name, rename it first.")
        if self.count is not None:
            as_integer(self.count, 1, "a positive number of rays")
        if not 0 <= (self.near or 0) < (np.inf if self.far is None else self.far):
            raise ValueError(f"near and far must have 0 <= near < far; got {self.near!r} and {self.far!r}.")

    @functools.cached_property
    def _groups(self) -> Groups:
        has_groups = getattr(self.source, "groups", None) is not None
        return Groups.shared(self.source) if has_groups else Groups(self.source, np.zeros(len(self.source), np.int32))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_groups", "_points", "_centre")}

    def random_map(self, view: View, rng: np.random.Generator) -> dict[str, Any]:
        view = as_view(view, self)
        image, (height, width) = typed_field(view, "image", Image, self), view.size
        typed_field(view, "camera", Camera, self)
        camera = view["camera"]
        mask = next((field for field in view.fields.values() if type(field) is ValidMask), None)
        usable = None if mask is None else np.atleast_3d(mask.on_canvas(view.size))[..., :3].any(axis=2)
        if self.count is None:
            rows, columns = np.mgrid[:height, :width]
        elif mask is not None and usable is not None:
            if not len(places := np.flatnonzero(usable)):
                raise mask.error("it marks every pixel as one to ignore", "Remove the view.")
            rows, columns = np.divmod(places[(rng.random(self.count) * len(places)).astype(np.int64)], width)
        else:
            rows, columns = np.divmod((rng.random(self.count) * (height * width)).astype(np.int64), width)
        if self.count is None or image.pending:
            colours = image.pixels(view.size)[rows, columns]
        else:  # Composite only the drawn pixels over the background.
            colours = image.holding(image.samples()[rows, columns][None]).whole()[0]
        local = np.stack(lens.directions(columns + 0.5, rows + 0.5, camera.K, camera.distortion), axis=-1)
        directions = (local[..., None, :] * camera.world_from_camera[:3, :3]).sum(axis=-1)
        lengths = np.linalg.norm(directions, axis=-1)
        depths = self._depth_range(view) if None in (self.near, self.far) else (0, 0)
        near, far = (
            depth * lengths / np.maximum(local[..., 2], 0.1) if given is None else np.full_like(lengths, given)
            for given, depth in zip((self.near, self.far), depths, strict=True)
        )
        if (near >= far).all():
            cause = f"Record {self._record(view)} gets near {near.min():.3g} and far {far.max():.3g}"
            raise ValueError(f"{cause}, one of which comes from the dataset. Give both.")
        rays = {
            "origins": np.broadcast_to(camera.world_from_camera[:3, 3], directions.shape).astype(np.float32),
            "directions": (directions / lengths[..., None]).astype(np.float32),
            "colours": colours if self.as_bytes else (colours / 255).astype(np.float32),
            "near": near.astype(np.float32),
            "far": np.maximum(near, far).astype(np.float32),
        }
        more = {"pixels": np.stack([columns, rows], axis=-1).astype(np.int32), "index": self._record(view)}
        more |= {"background": view["background"]} if "background" in view else {}
        more |= {"mask": usable} if self.count is None and usable is not None else {}
        if not self.keep:
            return rays | more
        if "mask" in more and "mask" in self.keep and type(view["mask"]) is not ValidMask:
            raise ValueError("'mask' says which pixels to ignore. To keep another mask of that name, rename it first.")
        kept = _at_pixels(view, self.keep, rows, columns)
        stretch = np.divide(lengths, local[..., 2], out=np.zeros_like(lengths), where=local[..., 2] > 0)
        for name in [name for name in self.keep if isinstance(view.fields[name], Depth)]:
            kept[f"{name}_along_ray"] = (kept[name] * stretch).astype(np.float32)
        return rays | more | kept

    def _depth_range(self, view: View) -> Any:
        """Returns the view's near and far bounds as z-depths."""
        record, camera = self._record(view), view["camera"]
        group, (height, width) = self._groups.of.item(record), view.size
        listed = self._groups.column("depth_range", np.array([record]))
        if listed is not None and listed[0, 1] > listed[0, 0] >= 0:
            return listed[0]
        if (points := self._points(group)) is not None:
            z = (points - camera.world_from_camera[:3, 3]) @ camera.world_from_camera[:3, 2]
            pixels = camera.replace(distortion=None).project(points[z > 0])
            if len(z := z[z > 0][((pixels >= 0) & (pixels <= (width, height))).all(axis=1)]) >= _FEWEST_POINTS:
                return np.percentile(z, (0.5, 99.5)) * _MARGINS
        if isinstance(depth := view.fields.get("depth"), Depth) and (lengths := depth.lengths()).any():
            return (lengths.min(where=lengths > 0, initial=np.inf), lengths.max()) * _MARGINS
        offset = self._centre(group) - camera.world_from_camera[:3, 3]
        if (ahead := offset @ camera.world_from_camera[:3, 2]) <= 0.5 * np.linalg.norm(offset):
            raise ValueError(
                f"Record {record} has no depth range, points or depth, and the cameras do not look at one place. "
                "Pass near= and far=."
            )
        return ahead * _AROUND_THE_CENTRE

    @functools.cached_property
    def _points(self) -> Callable[[int], Array | None]:
        return functools.lru_cache(_CACHED_SCENES)(functools.partial(_subsampled_points, self._groups))

    @functools.cached_property
    def _centre(self) -> Callable[[int], Array]:
        return functools.lru_cache(_CACHED_SCENES)(functools.partial(_look_at_point, self._groups))


def _at_pixels(view: View, names: Sequence[str], rows: Array, columns: Array) -> dict[str, Any]:
    """Renders these fields, with rasters reduced to the given pixels. A plain array that covers them is refused."""

    def sampled(raster: Raster) -> Array:
        values = raster.on_canvas(view.size)
        return np.asarray(values[..., rows, columns, :] if isinstance(raster, Stack) else values[rows, columns])

    part = View.of(unwarped({name: view[name] for name in names}, view.size), view.size)
    if flows_of(part):
        Render().map_batch(Batch([part]))  # It refuses flow that is blank, without decoding any.
    return dict(Render().map(part.mapped(Raster, sampled)))


def _subsampled_points(groups: Groups, group: int) -> Array | None:
    points = groups.array("points", group)
    return None if points is None else points[:: 1 + len(points) // _MOST_POINTS, :3].copy()


def _look_at_point(groups: Groups, group: int) -> Array:
    """Returns the point nearest to all the cameras' optical axes. Ties go to the point nearest the origin."""
    _warn_of_guess_once()
    poses = groups.poses(groups.members(group))
    poses = poses[np.isfinite(poses).all(axis=(1, 2))]
    axes = poses[:, :, 2] / np.linalg.norm(poses[:, :, 2], axis=1, keepdims=True)
    across = np.eye(3) - axes[:, :, None] * axes[:, None]
    return np.asarray(np.linalg.lstsq(across.mean(axis=0), (across @ poses[:, :, 3:]).mean(axis=0), 1e-3)[0][:, 0])


@functools.cache
def _warn_of_guess_once() -> None:
    warn(
        "near and far",
        "the dataset has none, so they are a half and one and a half times the depth of the place that its cameras "
        "look at. That suits an object; for anything else pass near= and far=.",
    )
