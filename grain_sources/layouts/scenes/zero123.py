"""Zero123's renders: `<object>/000.png`, and its `camera_from_world`, with OpenGL's axes, in `000.npy`."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterator

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.core.view import View
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.scenes.downloads import own_name
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.poses import NO_POSE, completed, inverted, is_orthonormal
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, posed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_POSE = re.compile(r"(.*/)?(\d{3})\.npy")
_POSES = CameraFiles(_POSE.pattern, "000.npy", "001.npy")
_LISTED = "valid_paths.json"
_LENS = Lens(560, 560, 256, 256, (512, 512))


def detect(store: Store) -> bool:
    names = [match[0] for match in _POSES.some(store) if f"{match[0][:-4]}.png" in store.names]
    matrices = (matrix for name in names[:2] + names[2:][-2:] if (matrix := _matrix(store.read(name))) is not None)
    return any(is_orthonormal(matrix[:, :3], 1e-3) for matrix in matrices)


def open(store: Store) -> Source:
    return _Renders(store, _frames, poses_as=("camera_from_world", "opengl"))


class _Renders(Scenes):
    def read(self, index: int) -> View:
        """Adds the stored matrix as `npy`, the key that the layout `webdataset` gives it."""
        return super().read(index).amended(npy=_matrix(self._store.read(f"{self.name(index)[:-4]}.npy")))


def _matrix(data: bytes) -> Array | None:
    try:
        matrix = values.npy(data, "")
    except DataError:
        return None
    return matrix if matrix.shape == (3, 4) and matrix.dtype.kind == "f" else None


def _splits(reader: Reader) -> dict[str, str]:
    """Returns each object's split. The last 1% of `valid_paths.json` is for validation."""
    if _LISTED not in reader.store.names:
        return {}
    with reader.blaming(_LISTED):
        listed = reader.json(_LISTED)
        first_held = math.floor(len(listed) / 100 * 99)
        return {posixpath.basename(name): "train" if place < first_held else "val" for place, name in enumerate(listed)}


def _frames(reader: Reader) -> Iterator[Frame]:
    splits = _splits(reader)
    for match in filter(None, map(_POSE.fullmatch, reader.store.names)):
        folder, stored = match[1] or "", _matrix(reader.bytes(match[0]))
        pose = NO_POSE if stored is None else inverted(completed(stored)) * SWAP_AXES
        split = splits.get(own_name(reader.store, folder))
        yield Frame(folder[:-1], f"{match[0][:-4]}.png", pose, _LENS, split=split, number=int(match[2]))


LAYOUT = posed("zero123", detect, open, "its numbered pictures each have a 3x4 matrix in a .npy")
