"""The targets that are not per pixel: the pose, and the object's extent, points and symmetries."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.errors import DataError
from viewgrain.core.undrawn import stacked
from viewgrain.meshes.mesh import Mesh
from viewgrain.transforms.arguments import array_module, as_integers, settle, views_of
from viewgrain.transforms.pose import rotations
from viewgrain.transforms.pose.coordinates import meshes_of
from viewgrain.transforms.steps import BatchMap


def encode_translation(translation: Any, sample: Mapping[str, Any]) -> Any:
    """Encodes a translation as GDR-Net's `trans_ratio`, in NumPy or inside `jax.jit`.

    Args:
        translation: The object's position (..., 3) in the camera's frame, in metres.
        sample: A sample or a batch with `cam`, `bbox_center`, `roi_wh` and `resize_ratio`.

    Returns:
        (..., 3): the projected position's offset from `bbox_center` divided by `roi_wh`, then z / `resize_ratio`.
    """
    xp = array_module(translation, sample["cam"])
    translation = xp.asarray(translation)
    centroid = (sample["cam"][..., :2, :] * translation[..., None, :]).sum(axis=-1) / translation[..., 2:]
    depth = translation[..., 2:] / xp.asarray(sample["resize_ratio"])[..., None]
    return xp.concatenate([(centroid - sample["bbox_center"]) / sample["roi_wh"], depth], axis=-1)


def decode_translation(ratio: Any, sample: Mapping[str, Any]) -> Any:
    """Inverts `encode_translation`, returning positions (..., 3) in the camera's frame, in metres."""
    xp, K = array_module(ratio, sample["cam"]), sample["cam"]
    ratio = xp.asarray(ratio)
    centroid, z = ratio[..., :2] * sample["roi_wh"] + sample["bbox_center"], ratio[..., 2] * sample["resize_ratio"]
    y = (centroid[..., 1] - K[..., 1, 2]) / K[..., 1, 1]
    x = (centroid[..., 0] - K[..., 0, 2] - K[..., 0, 1] * y) / K[..., 0, 0]
    return xp.stack([x * z, y * z, z], axis=-1)


@dataclass(frozen=True)
class PoseTargets(BatchMap):
    """Adds the object's pose as float32 targets. Put `CoordinateMap` before it.

    They are `ego_rot` (3, 3), `trans` (3,) in metres, `trans_ratio` (3,) from `encode_translation`, and the encoded
    rotation.

    Attributes:
        kind: The rotation's encoding, as for `encode_rotation`. It is also the key that it is stored under.
    """

    kind: str = "allo_rot6d"

    def __post_init__(self) -> None:
        rotations.parse_kind(self.kind)

    def map_batch(self, batch: Batch) -> Batch:
        views, (rotation, translation) = views_of(batch, self), batch.arrays("rotation", "translation")
        for row in np.flatnonzero(~(translation[:, 2] > 0)):
            raise DataError(views[row]["image"].origin, "its object is behind the camera", "Correct the translation.")
        if "resize_ratio" not in batch:
            raise ValueError("PoseTargets needs resize_ratio. Put CoordinateMap before it.")
        crops = {name: batch[name] for name in ("bbox_center", "roi_wh", "resize_ratio")}
        targets = {
            "ego_rot": rotation,
            "trans": translation,
            "trans_ratio": encode_translation(translation, crops | {"cam": np.array([v["camera"].K for v in views])}),
            self.kind: rotations.encode_rotation(rotation, self.kind, translation),
        }
        return batch.replace({name: values.astype(np.float32) for name, values in targets.items()})


@dataclass(frozen=True, kw_only=True)
class ModelData(BatchMap):
    """Adds `roi_extent` (3,), the size of the mesh's bounding box in metres, and optionally points and symmetries.

    Attributes:
        points: If not 0, adds this many vertices as `roi_points` (points, 3), the same ones each time.
        symmetries: If not 0, adds `sym_info` (symmetries, 3, 3) and `sym_trans` (symmetries, 3), padded with the
            identity, and their unpadded number `sym_count`. The pose (R, t) is equivalent to each
            (`R @ sym_info[i]`, `R @ sym_trans[i] + t`). A mesh with more symmetries is an error.
    """

    points: int = 0
    symmetries: int = 0

    def __post_init__(self) -> None:
        points, symmetries = as_integers(
            (self.points, self.symmetries), 2, 0, "counts of points and symmetries, from 0"
        )
        settle(self, points=points, symmetries=symmetries)

    def map_batch(self, batch: Batch) -> Batch:
        meshes = meshes_of(batch, self)
        arrays = {"roi_extent": stacked([mesh.extent for mesh in meshes])}
        if self.points:
            arrays["roi_points"] = stacked([mesh.points(self.points) for mesh in meshes])
        if self.symmetries:
            padded = [
                m.once(("padded symmetries", self.symmetries), functools.partial(self._padded, m)) for m in meshes
            ]
            arrays["sym_info"], arrays["sym_trans"] = map(stacked, zip(*padded, strict=True))
            arrays["sym_count"] = np.array([len(mesh.symmetries) for mesh in meshes], np.int32)
        return batch.replace(arrays)

    def _padded(self, mesh: Mesh) -> tuple[Array, Array]:
        if len(mesh.symmetries) > self.symmetries:
            raise ValueError(f"{mesh} has {len(mesh.symmetries)} symmetries, more than symmetries={self.symmetries}.")
        padded = np.tile(np.eye(4, dtype=np.float32), (self.symmetries, 1, 1))
        padded[: len(mesh.symmetries)] = mesh.symmetries
        return padded[:, :3, :3].copy(), padded[:, :3, 3].copy()
