"""Computes an instance's boxes, area and visibility where `scene_gt_info.json` is absent."""

from __future__ import annotations

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.grain_sources.layouts.bop.tables import Dataset
from viewgrain.meshes.silhouettes import Placed, silhouette

UNKNOWN_AREA = 2**31 - 1


def fill_in(
    dataset: Dataset, instances: Array, place: int, K: Array, size: Size, whole: Array | None, visible: Array | None
) -> None:
    """Sets the boxes, area and visibility of one of a frame's `instances`, from its masks or else its mesh."""
    instance = instances[place]
    number, (height, width), corner = int(instance["object"]), size, (0, 0)
    target = Placed(dataset.mesh(number), instance["rotation"], instance["translation"])
    if not dataset.has_mesh(number):
        if visible is None:  # The missing mesh is reported only if this instance is selected.
            instance["area"] = UNKNOWN_AREA
            return
        whole = visible if whole is None else whole
    if visible is None:
        visible = silhouette(target, dataset.occluders(instances, place), K, size)
    if dataset.has_mesh(number) and (whole is None or _touches_the_edge(whole)):
        instance["is_derived"] = True
        # As BOP does, look one frame further in every direction for the part that is out of the picture.
        x0, y0, x1, y1 = target.box(K)
        left, right = np.clip((x0 - 1, x1 + 1), -width, 2 * width).astype(int)
        top, bottom = np.clip((y0 - 1, y1 + 1), -height, 2 * height).astype(int)
        whole, corner = target.depth(K, np.arange(left, right) + 0.5, np.arange(top, bottom) + 0.5), (left, top)
    assert whole is not None
    instance["area"] = area = int(_plane(visible).sum())
    if area:
        instance["visibility"] = min(1, area / max(1, int(_plane(whole).sum())))
        instance["box"], instance["box_visib"] = _bounds(whole) + corner * 2, _bounds(visible)


def _plane(mask: Array) -> Array:
    return np.asarray(mask.any(axis=2) if mask.ndim == 3 else mask != 0)


def _touches_the_edge(mask: Array) -> bool:
    return bool(mask[[0, -1]].any() or mask[:, [0, -1]].any())


def _bounds(mask: Array) -> Array:
    rows, columns = np.nonzero(_plane(mask))
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0, 0, 0, 0])
