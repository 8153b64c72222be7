"""The dense targets: object coordinates, masks and surface regions for each pixel of the RoI."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import cv2
import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.mask import Mask
from viewgrain.core.native import rasters
from viewgrain.core.rowwise import each
from viewgrain.core.view import View
from viewgrain.meshes.mesh import Mesh, Seen
from viewgrain.meshes.silhouettes import CastMask, unhidden
from viewgrain.transforms.arguments import as_integer, batch_field, settle, typed_field, views_of
from viewgrain.transforms.pose.grid import Grid, Grids, Window, is_set
from viewgrain.transforms.pose.roi import OnGrid
from viewgrain.transforms.steps import BatchMap

_FIELDS = {"mesh": "mesh", "files": "xyz", "depth": "depth"}


@dataclass(frozen=True)
class ObjectCoordinates(OnGrid, BatchMap):
    """Adds the point of the object that each pixel of the RoI shows. Put `DynamicZoom` before it.

    - `roi_xyz`, float32 (size, size, 3): the point in the object's frame, in metres.
    - `roi_depth` (size, size): its z in the camera's frame. Both are 0 where no point is known.
    - `roi_mask_obj`, float32 (size, size): 1 on the whole silhouette, including occluded parts.
    - `roi_cam_out` (3, 3): the K of these maps.

    Attributes:
        size: The side of the maps, in pixels.
        kind: "mesh" casts a ray at the mesh through each pixel. "files" takes the nearest pixel of GDR-Net's
            `xyz_crop`. "depth" unprojects the nearest pixel of the depth image, where the object is visible.
        smooth: Whether to replace each point on the outline with the median of the known points in its 3 x 3
            neighbourhood.
    """

    _: KW_ONLY
    kind: Literal["mesh", "files", "depth"] = "mesh"
    smooth: bool = False

    def map_batch(self, batch: Batch) -> Batch:
        grids = Grids(batch, self)
        for view in grids.views:
            if view["camera"].distortion is not None and self.kind != "files":
                raise ValueError("Object coordinates need a pinhole camera. Put Undistort() before DynamicZoom.")
            if _FIELDS[self.kind] not in view:
                lacking = {"mesh": "a mesh", "files": "an xyz_crop file", "depth": "a depth picture"}[self.kind]
                raise DataError(view["image"].origin, f"it lacks {lacking}", "Add that, or cast rays at the mesh.")
        K, (x, y) = grids.frame_intrinsics(), grids.positions(self.size)
        if self.kind == "mesh":
            poses = (np.asarray(batch[name], float) for name in ("rotation", "translation"))
            depth, xyz = Seen.of(meshes_of(batch, self), K, *poses).cast(x + 0.5, y + 0.5)
            whole = depth > 0
            xyz = np.stack(list(map(smoothed, xyz, whole))) if self.smooth else xyz
        else:
            depth, xyz, whole = map(
                np.stack,
                zip(*each(self._from_pixels, grids.views, grids, batch["rotation"], batch["translation"]), strict=True),
            )
        # Beyond the outermost pixel centres `roi_coord_2d` fades, and would pair a point with the wrong place.
        frames = np.array(grids.frames)
        rows, columns = ((own < 0) | (own > frames[:, axis, None] - 1) for axis, own in enumerate((y, x)))
        for row in np.flatnonzero(rows.any(axis=1) | columns.any(axis=1)):
            for values in (xyz[row], depth[row], whole[row]):
                values[rows[row]] = values[:, columns[row]] = 0
        return batch.replace(
            roi_xyz=xyz,
            roi_depth=depth,
            roi_mask_obj=whole.astype(np.float32),
            roi_cam_out=grids.intrinsics(K, self.size),
        )

    def _from_pixels(self, view: View, grid: Grid, rotation: Array, translation: Array) -> tuple[Array, Array, Array]:
        view = view.amended(rotation=rotation, translation=translation)
        window = grid.window(view.size, margin=1)
        xyz, known, whole = self._stored(view, window)
        xyz = smoothed(xyz, known) if self.smooth else xyz
        xyz, known, whole = (grid.sampled(values, window, view.size, self.size) for values in (xyz, known, whole))
        return ((xyz @ rotation[2] + translation[2]) * known).astype(np.float32), xyz, whole

    def _stored(self, view: View, window: Window) -> tuple[Array, Array, Array]:
        """Returns, within `window`, the coordinates from files or depth, where they are known, and the silhouette."""
        if self.kind == "files":
            xyz = window.cut(typed_field(view, "xyz", Mask, self), view.size).astype(np.float32, copy=False)
            return xyz, is_set(xyz), is_set(xyz)
        depth = window.cut(typed_field(view, "depth", Depth, self), view.size)
        known = is_set(window.cut(typed_field(view, "mask_visib", Mask, self), view.size)) & (depth > 0)
        whole = is_set(window.cut(typed_field(view, "mask", Mask, self), view.size))
        rows, columns = np.nonzero(known := known & whole)
        rays = np.stack(lens.directions(columns + window.left + 0.5, rows + window.top + 0.5, view["camera"].K), axis=1)
        xyz = np.zeros((*window.size, 3), np.float32)
        xyz[known] = (rays * depth[known][:, None] - view["translation"]) @ np.linalg.inv(view["rotation"]).T
        return xyz, known, whole


def meshes_of(batch: Batch, transform: object) -> list[Mesh]:
    return [typed_field(view, "mesh", Mesh, transform) for view in views_of(batch, transform)]


def smoothed(xyz: Array, known: Array) -> Array:
    """Replaces each point on the outline of `known` with the median of its known 3 x 3 neighbourhood."""
    inner = cv2.erode(known.astype(np.uint8), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    rows, columns = np.nonzero(known & (inner == 0))
    around = np.pad(np.where(known[..., None], xyz, np.nan), ((1, 1), (1, 1), (0, 0)), constant_values=np.nan)
    ranked = np.sort([around[rows + i, columns + j] for i in range(3) for j in range(3)], axis=0)  # NaN comes last.
    counts, places, output = np.isfinite(ranked[..., 0]).sum(axis=0), np.arange(len(rows)), xyz.copy()
    output[rows, columns] = (ranked[(counts - 1) // 2, places] + ranked[counts // 2, places]) / 2
    return output


@dataclass(frozen=True)
class RoiMasks(BatchMap):
    """Adds `roi_mask_visib` and `roi_mask_trunc`, float32 (size, size). Put `ObjectCoordinates` before it.

    The first is the visible part of `roi_mask_obj`, and the second is what truncation by `ReplaceBackground` leaves of
    that. Both exclude pixels whose coordinates are unknown, such as holes in a depth image.
    """

    def map_batch(self, batch: Batch) -> Batch:
        depth, grids = np.asarray(batch_field(batch, "roi_depth", self)), Grids(batch, self)
        masks = [typed_field(view, "mask_visib", Mask, self) for view in grids.views]
        others, (x, y) = (
            [mask.others() if isinstance(mask, CastMask) else () for mask in masks],
            grids.positions(depth.shape[1]),
        )
        visible = unhidden(depth, others, grids.frame_intrinsics(), x + 0.5, y + 0.5) if any(others) else depth > 0
        kept = np.empty(depth.shape, np.float32)
        each(_apply_masks, grids.views, grids, visible, kept)
        return batch.replace(roi_mask_visib=visible.astype(np.float32), roi_mask_trunc=kept)


def _apply_masks(view: View, grid: Grid, visible: Array, kept: Array) -> None:
    """Narrows `visible` by the view's stored mask, and writes what truncation leaves of that to `kept`."""
    frame, size, mask = view.size, len(visible), view["mask_visib"]
    if not isinstance(mask, CastMask):
        visible &= is_set(grid.sampled((window := grid.window(frame)).cut(mask, frame), window, frame, size))
    kept[...] = visible
    if "mask_trunc" in view:
        # Subtract only what truncation removed, so that the two masks do not differ along the outline.
        window = grid.window(frame)
        before, after = (is_set(window.cut(field, frame)) for field in (mask, view["mask_trunc"]))
        kept[grid.sampled(_cut_away(before, after), window, frame, size)] = 0


def _cut_away(before: Array, after: Array) -> Array:
    """Returns the pixels that truncation removed, grown by one pixel except into what it kept."""
    rim = cv2.dilate((before & ~after).astype(np.uint8), np.ones((3, 3), np.uint8))
    return np.asarray((rim > 0) & ~after)


@dataclass(frozen=True)
class Regions(BatchMap):
    """Adds `roi_region`, int32 (size, size): the surface region that each pixel shows, from 1, or 0 off the object.

    A point belongs to the nearest of `count` vertices that farthest point sampling chooses. It needs `roi_xyz` in
    metres, so put it between `ObjectCoordinates` and `NormalizeXyz`.
    """

    count: int = 64

    def __post_init__(self) -> None:
        settle(self, count=as_integer(self.count, 1, "a positive number of regions"))

    def map_batch(self, batch: Batch) -> Batch:
        xyz, centres = _in_metres(batch, self), [mesh.farthest_points(self.count) for mesh in meshes_of(batch, self)]
        arrays = np.moveaxis(xyz, -1, 1), batch["roi_depth"], centres
        return batch.replace(roi_region=rasters.regions(*(np.ascontiguousarray(each, np.float32) for each in arrays)))


def _in_metres(batch: Batch, transform: object) -> Array:
    """Returns `roi_xyz`, or raises if its background is 0.5, which shows that it is already normalised."""
    xyz, depth = (np.asarray(batch_field(batch, name, transform)) for name in ("roi_xyz", "roi_depth"))
    places = np.arange(batch.rows), *np.divmod(depth.reshape(batch.rows, -1).argmin(axis=1), depth.shape[2])
    if ((depth[places] == 0) & (xyz[places] == 0.5).all(axis=1)).any():
        raise ValueError(f"{type(transform).__name__} needs roi_xyz in metres, and NormalizeXyz has already run.")
    return xyz


@dataclass(frozen=True, kw_only=True)
class NormalizeXyz(BatchMap):
    """Normalises `roi_xyz` from metres to `xyz / mesh.extent + 0.5`, which is 0.5 off the object.

    Attributes:
        bins: If given, also adds `roi_xyz_bin` (size, size, 3): each coordinate quantised to 0 .. `bins - 1`, and
            `bins` outside the mask. It is uint8 if that fits, and otherwise int32.
        mask: Which `roi_mask_*` that is: "trunc", "visib" or "obj".
    """

    bins: int | None = None
    mask: Literal["trunc", "visib", "obj"] = "visib"

    def __post_init__(self) -> None:
        if self.bins is not None:
            settle(self, bins=as_integer(self.bins, 1, "a positive number of bins"))

    def map_batch(self, batch: Batch) -> Batch:
        planes, extents = (
            np.moveaxis(_in_metres(batch, self), -1, 1),
            np.array([m.extent for m in meshes_of(batch, self)]),
        )
        planes = planes / np.where(extents > 0, extents, 1)[..., None, None]  # A flat object has an extent of 0.
        planes += 0.5
        xyz = np.moveaxis(planes, 1, -1)
        if self.bins is None:
            return batch.replace(roi_xyz=xyz)
        bins = np.minimum(xyz.clip(0, 1) * self.bins, self.bins - 1).astype(np.uint8 if self.bins < 256 else np.int32)
        bins[(np.asarray(batch_field(batch, f"roi_mask_{self.mask}", self)) == 0) | (batch["roi_depth"] == 0)] = (
            self.bins
        )
        return batch.replace(roi_xyz=xyz, roi_xyz_bin=bins)
