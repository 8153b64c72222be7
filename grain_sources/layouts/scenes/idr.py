"""IDR and NeuS: `image/`, `mask/`, and a projection matrix for each picture in `cameras*.npz`."""

from __future__ import annotations

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.frames import NO_LENS, Frame, Lens, Scenes, lens_from_opencv
from viewgrain.grain_sources.layouts.scenes.poses import NO_POSE, completed, inverted, is_pose
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.records import npy_rows
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_CAMERAS = Marker(r"(.*/)?(cameras\w*\.npz)", ".npz")


def detect(store: Store) -> bool:
    names = _CAMERAS.first(store)
    names = [name for name in names if store.names.starting_with(f"{name.rpartition('cameras')[0]}image/")][:3]
    return any(b"world_mat_" in data or not zipfile.is_zipfile(io.BytesIO(data)) for data in map(store.read, names))


def open(store: Store, *, cameras: str | None = None, unit_sphere: bool = True) -> Source:
    """Takes these options of `vg.open`.

    Args:
        cameras: The name of each scene's camera file. By default `cameras.npz`, or else `cameras_sphere.npz`.
        unit_sphere: Puts the object in the unit sphere, as both models do. False keeps the stored world.
    """
    options: dict[str, Any] = {"cameras": cameras, "unit_sphere": unit_sphere}
    return Scenes(store, _frames, poses_as=("camera_from_world", "opencv"), decoders={"mask": _binary_mask}, **options)


def _binary_mask(data: bytes) -> Array:
    return (np.atleast_3d(codecs.parse(data).decode())[..., 0] > 127) * np.uint8(255)


def _numbered(reader: Reader, folder: str, count: int) -> dict[int, str]:
    """Maps camera numbers to a folder's pictures: by sorted order if none is absent, or else by their names."""
    names = reader.pictures(folder)
    if len(names) == count:
        return dict(enumerate(names))
    stems = [posixpath.splitext(posixpath.basename(name))[0] for name in names]
    numbered = {int(stem): name for stem, name in zip(stems, names, strict=True) if stem.isdecimal()}
    if len(numbered) < len(names) or max(numbered, default=-1) >= count:
        cause = f"it has {len(names):,} pictures for {count:,} cameras, and their names do not say which is whose"
        raise reader.error(folder, cause, "Restore the others, or name each by its camera's number, from 0.")
    return numbered


def _frames(reader: Reader, cameras: str | None, unit_sphere: bool) -> Iterator[Frame]:
    for scene, matches in reader.by_folder(_CAMERAS).items():
        usual = (each for each in ("cameras.npz", "cameras_sphere.npz") if scene + each in reader.store.names)
        name = scene + (cameras or next(usual, matches[0][2]))
        arrays = npy_rows.npz(reader.bytes(name), reader.store.where(name))
        matrices = {key: array.astype(float) for key, array in arrays.items() if array.dtype.kind in "iuf"}
        count = sum(bool(re.fullmatch(r"world_mat_\d+", key)) for key in matrices)
        images, masks = (_numbered(reader, f"{scene}{kind}/", count) for kind in ("image", "mask"))
        for number in range(count):
            with reader.blaming(name):
                from_sphere = matrices.get(f"scale_mat_{number}")
                to_world = from_sphere if unit_sphere and from_sphere is not None else np.eye(4)
                pose, lens = _decomposed(matrices[f"world_mat_{number}"][:3] @ to_world)
                bounds = None if from_sphere is None else _depth_range(pose, np.linalg.solve(to_world, from_sphere))
            image = images.get(number, f"{scene}image/{number:06d}.png")
            mask = masks.get(number) or reader.optional(f"{scene}mask/{number}", image)
            yield Frame(scene[:-1], image, pose, lens, mask=mask, depth_range=bounds)


def _decomposed(projection: Array) -> tuple[Array, Lens]:
    """Splits a projection matrix into pose and intrinsics. It is known only up to a factor, which may be negative."""
    if not is_pose(projection):
        return NO_POSE, NO_LENS
    projection = projection * np.sign(np.linalg.det(projection[:, :3]))
    upper = np.linalg.qr(projection[::-1, :3].T).R.T[::-1, ::-1]
    K = upper * np.sign(np.diag(upper))
    pose, K = inverted(completed(np.linalg.solve(K, projection))), K / K[2, 2]
    if K[0, 2] < 1 or abs(K[0, 1]) > 1e-3 * K[0, 0]:
        raise ValueError("its world_mat is not K [R | t] with K in pixels and free of skew, as IDR's is")
    return pose, lens_from_opencv((K[0, 0], K[1, 1], K[0, 2], K[1, 2]))


def _depth_range(pose: Array, from_sphere: Array) -> tuple[float, float] | None:
    centre, radius = (from_sphere[:3, 3] - pose[:3, 3]) @ pose[:3, 2], np.linalg.norm(from_sphere[:3, 0])
    return (max(centre - radius, 0.01 * radius), centre + radius) if centre + radius > 0.01 * radius else None


LAYOUT = posed("idr", detect, open, "it has image/ beside a cameras.npz with world_mat_0")
