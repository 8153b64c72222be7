"""Masks cast from meshes, for datasets that ship none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.mask import Mask
from viewgrain.meshes.mesh import Mesh, Seen


class Placed(NamedTuple):
    """A mesh with its pose in the camera's frame."""

    mesh: Mesh
    rotation: Array
    translation: Array

    def box(self, K: Array) -> Array:
        """Returns (x0, y0, x1, y1) around its silhouette."""
        return np.asarray(_seen([self], K[None]).boxes[0])

    def depth(self, K: Array, x: Array, y: Array) -> Array:
        return self.mesh.cast(K, self.rotation, self.translation, x, y)[0]


def _seen(objects: Sequence[Placed], K: Array) -> Seen:
    meshes, rotations, translations = zip(*objects, strict=True)
    return Seen.of(meshes, K, np.array(rotations, float), np.array(translations, float))


def unhidden(depth: Array, others: Sequence[Sequence[Placed]], K: Array, x: Array, y: Array) -> Array:
    """Returns where N objects with `depth` on their grids (x, y) are not occluded by any of their `others`."""
    visible, rows = depth > 0, [row for row, own in enumerate(others) for _ in own]
    if not rows or not depth.size:
        return visible
    seen = _seen([each for own in others for each in own], K[rows])
    (across, down), may_hide = seen.steps(x[rows], y[rows]), seen.nearest < depth.max(axis=(1, 2))[rows]
    for number, (row, window) in enumerate(zip(rows, seen.windows(x[rows], y[rows]), strict=True)):
        if window and may_hide[number] and len((tried := visible[row, *window].nonzero())[0]):
            lines, columns = tried[0] + window[0].start, tried[1] + window[1].start
            rays = across[number].take(columns, axis=1) + down[number].take(lines, axis=1)
            found = seen.meshes[number].depths(seen.origins[number], rays)
            visible[row, lines, columns] = (found == 0) | (found >= depth[row, lines, columns])
    return visible


def silhouette(target: Placed, others: Sequence[Placed], K: Array, size: Size) -> Array:
    """Returns a uint8 (H, W) mask that is 255 where `target` is visible, as in BOP's mask files."""
    seen, mask = _seen([target], K[None]), np.zeros(size, np.uint8)
    y, x = (np.arange(side)[None] + 0.5 for side in size)
    if window := seen.windows(x, y)[0]:
        x, y = x[:, window[1]], y[:, window[0]]
        mask[window][unhidden(seen.cast(x, y)[0], [others], K[None], x, y)[0]] = 255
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
