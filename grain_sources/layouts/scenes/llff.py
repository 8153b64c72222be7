"""LLFF: `poses_bounds.npy`, with a row for each picture of `images/` in the order of their names."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.pictures_folder import largest_folder
from viewgrain.grain_sources.layouts.scenes.poses import rounded
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.layouts.splits import HOLDOUT
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

DEFAULT_HOLDOUT = {HOLDOUT: 8}
_POSES = Marker(r"(.*/)?poses_bounds\.npy", "_bounds.npy")


def detect(store: Store) -> bool:
    return bool(_POSES.first(store))


def open(store: Store, *, images: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        images: The name of the folder of pictures, such as `images_4`. By default the largest that is there.
    """
    return Scenes(store, _frames, poses_as=("world_from_camera", "DRB"), images=images).amended(about=DEFAULT_HOLDOUT)


def _rows(reader: Reader, name: str) -> Array:
    rows = values.npy(reader.bytes(name), reader.store.where(name))
    if rows.shape[1:] != (17,) or rows.dtype.kind != "f":
        raise reader.error(name, f"it is {rows.dtype} {rows.shape}, not 17 floats for each picture")
    return rows


def depth_ranges(reader: Reader, scene: str, pictures: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Returns each picture's bounds for a COLMAP scene, if it has a `poses_bounds.npy` with as many rows."""
    try:
        rows = _rows(reader, posixpath.join(scene, "poses_bounds.npy"))
    except DataError:
        return {}
    ranges = [(near, far) for near, far in rows[:, 15:].tolist()]
    return dict(zip(sorted(pictures), ranges, strict=True)) if len(ranges) == len(pictures) else {}


def _frames(reader: Reader, images: str | None) -> Iterator[Frame]:
    for match in reader.matching(_POSES):
        scene, rows = match[1] or "", _rows(reader, match[0])
        pictures = reader.pictures(folder := largest_folder(reader.store, scene, images))
        if len(pictures) != len(rows):
            cause = f"it has {len(rows):,} poses, and {folder} has {len(pictures):,} pictures, so none can be paired"
            raise reader.error(match[0], cause, "Restore the pictures, or choose another folder with images=.")
        for picture, row in zip(pictures, rows, strict=True):
            down, right, back, position, (height, width, focal) = row[:15].reshape(3, 5).T
            pose = np.stack([right, down, -back, position], axis=1)
            lens = Lens(focal, focal, rounded(width) / 2, rounded(height) / 2, (rounded(height), rounded(width)))
            yield Frame(scene[:-1], picture, pose, lens, depth_range=tuple(row[15:]))


LAYOUT = posed("llff", detect, open, "it has a poses_bounds.npy", refines=("idr",))
