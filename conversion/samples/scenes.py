"""Generated 3D scenes with exact depth and cameras: textured balls and blocks, ray-cast in closed form."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import OpenEXR
import PIL.Image

from viewgrain.core.arrays import Array

_FOCAL, _DISTANCE = 525 / 512, 1.2  # As in the ShapeNet renders.
_LIGHT = np.array([0.4, 0.8, 0.45])


class _Solid(NamedTuple):
    centre: Array
    half_sides: Array
    is_ball: bool
    colours: Array
    waves: Array


def write_scenes(folder: Path, objects: int = 4, views: int = 16, size: int = 128, seed: int = 0) -> None:
    """Writes RGBA pictures, EXR depth and poses, in the layout of the ShapeNet renders."""
    rng = np.random.default_rng(seed)
    for number in range(objects):
        root, solids = folder / f"object_{number}", random_solids(rng)
        for name in ("rgb", "pose"):
            (root / name).mkdir(parents=True)
        for view in range(views):
            pose = looking_at_the_origin(2 * np.pi * (view + rng.uniform(0, 0.3)) / views, rng.uniform(0.25, 0.6))
            rgba, depth = cast(solids, pose, size)
            PIL.Image.fromarray(rgba).save(root / f"rgb/{view:06d}.png")
            header = {"compression": OpenEXR.ZIP_COMPRESSION}
            OpenEXR.File(header, dict.fromkeys("RGB", depth)).write(str(root / f"rgb/{view:06d}_depth0001.exr"))
            (root / f"pose/{view:06d}.txt").write_text(" ".join(f"{value:.9g}" for value in pose.ravel()))


def random_solids(rng: np.random.Generator) -> list[_Solid]:
    def solid(centre: Array, half_sides: Array, is_ball: bool) -> _Solid:
        return _Solid(centre, half_sides, is_ball, rng.uniform(30, 255, (2, 3)), rng.normal(0, 45, (4, 3)))

    solids = [solid(np.array([0, -0.16, 0]), np.array([0.3, 0.02, 0.3]), False)]
    for corner, (x, z) in enumerate([(-1, -1), (-1, 1), (1, 1), (1, -1)]):
        half_sides = (
            np.full(3, rng.uniform(0.09, 0.13)) if corner % 2 else rng.uniform((0.05, 0.08, 0.05), (0.11, 0.2, 0.11))
        )
        solids.append(solid(np.array([0.15 * x, half_sides[1] - 0.14, 0.15 * z]), half_sides, bool(corner % 2)))
    return solids


def looking_at_the_origin(azimuth: float, elevation: float) -> Array:
    forward = -np.array([np.cos(elevation) * np.sin(azimuth), np.sin(elevation), np.cos(elevation) * np.cos(azimuth)])
    right = np.cross(forward, (0, 1, 0)) / np.cos(elevation)
    pose = np.eye(4)
    pose[:3] = np.stack([right, np.cross(forward, right), forward, -_DISTANCE * forward], axis=1)
    return pose


def cast(solids: list[_Solid], pose: Array, size: int) -> tuple[Array, Array]:
    plane = ((np.arange(size) + 0.5) / size - 0.5) / _FOCAL
    # With z = 1 in the camera's frame, the distance along a ray is the depth.
    rays = np.stack(np.broadcast_arrays(plane, plane[:, None], 1.0), axis=-1) @ pose[:3, :3].T
    depth, rgba = np.full((size, size), np.inf), np.zeros((size, size, 4))
    for solid in solids:
        start, step = (pose[:3, 3] - solid.centre) / solid.half_sides, rays / solid.half_sides
        with np.errstate(all="ignore"):
            if solid.is_ball:
                a, b = (step * step).sum(axis=-1), step @ start
                entry = (-b - np.sqrt(b * b - a * (start @ start - 1))) / a
            else:
                entry = (-(start + np.sign(step)) / step).max(axis=-1)
                entry[entry > ((np.sign(step) - start) / step).min(axis=-1)] = np.nan
        hit = entry < depth
        local = start + step[hit] * entry[hit, None]
        normal = local if solid.is_ball else np.trunc(local * (1 + 1e-9))
        pattern = np.sin((local * solid.half_sides) @ solid.waves.T).sum(axis=-1, keepdims=True)
        colour = solid.colours[0] + (solid.colours[1] - solid.colours[0]) * (0.5 + 0.5 * np.tanh(3 * pattern))
        rgba[hit, :3], rgba[hit, 3], depth[hit] = colour * (0.72 + 0.28 * normal @ _LIGHT)[:, None], 255, entry[hit]
    return rgba.clip(0, 255).round().astype(np.uint8), depth.astype(np.float32)
