"""Masks cast from meshes, for datasets that ship none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.mask import Mask
from viewgrain.meshes.mesh import Mesh, camera_in_object_frame


class Placed(NamedTuple):
    """A mesh with its pose in the camera's frame."""

    mesh: Mesh
    rotation: Array
    translation: Array

    def depth(self, K: Array, x: Array, y: Array) -> Array:
        return self.mesh.cast(K, self.rotation, self.translation, x, y)[0]


def unhidden(depth: Array, others: Sequence[Placed], K: Array, x: Array, y: Array) -> Array:
    """Returns where an object with `depth` on the grid (x, y) is not occluded by any of `others`."""
    visible = depth > 0
    if not others or not len(places := np.flatnonzero(visible)):
        return visible
    rows, columns = np.divmod(places, len(x))
    x, y, depth = x[columns], y[rows], depth.ravel()[places]
    farthest = depth.max()
    for mesh, rotation, translation in others:
        x0, y0, x1, y1, nearest = mesh.outline(K, rotation, translation)
        if nearest < farthest and len(tried := np.flatnonzero((x0 <= x) & (x <= x1) & (y0 <= y) & (y <= y1))):
            origin, back = camera_in_object_frame(K, rotation, translation)
            found = mesh.depths(
                origin, (back[:, :1] * x[tried] + back[:, 1:2] * y[tried] + back[:, 2:]).astype(np.float32)
            )
            visible.flat[places[tried[(found > 0) & (found < depth[tried])]]] = False
    return visible


def silhouette(target: Placed, others: Sequence[Placed], K: Array, size: Size) -> Array:
    """Returns a uint8 (H, W) mask that is 255 where `target` is visible, as in BOP's mask files."""
    x0, y0, x1, y1, _ = target.mesh.outline(K, target.rotation, target.translation)
    left, right = np.clip((x0, x1 + 1), 0, size[1]).astype(int)
    top, bottom = np.clip((y0, y1 + 1), 0, size[0]).astype(int)
    x, y, mask = np.arange(left, right) + 0.5, np.arange(top, bottom) + 0.5, np.zeros(size, np.uint8)
    mask[top:bottom, left:right][unhidden(target.depth(K, x, y), others, K, x, y)] = 255
    return mask


class CastMask(Mask):
    """A mask that is ray cast when it is rendered.

    A step that casts its own rays can skip that, and test them against the occluders that `others()` returns.
    """

    def __init__(self, target: Placed, others: Callable[[], Sequence[Placed]], frame: Callable[[], tuple[Array, Size]]):
        super().__init__(functools.partial(_cast, target, others, frame), origin=target.mesh.origin)
        self.others = others


def _cast(target: Placed, others: Callable[[], Sequence[Placed]], frame: Callable[[], tuple[Array, Size]]) -> Array:
    return silhouette(target, others(), *frame())
