"""A generated BOP dataset: two blocks and a drum that hide one another, ray-cast in closed form."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array, Size

# Half sides in millimetres. The drum's axis is z.
_HALF_SIDES = {1: (55.0, 30.0, 20.0), 2: (30.0, 30.0, 45.0), 5: (25.0, 60.0, 35.0)}
_DRUM, _DRUM_CORNERS = 2, 96
_COLOURS = {1: (225, 80, 60), 2: (70, 190, 110), 5: (70, 120, 235)}
_SYMMETRIES: dict[int, dict[str, Any]] = {
    1: {},
    2: {"symmetries_continuous": [{"axis": [0, 0, 1], "offset": [0, 0, 0]}]},
    5: {"symmetries_discrete": [np.diag([-1, -1, 1, 1]).ravel().tolist()]},
}
_DEPTH_SCALE = 0.1


def write_poses(folder: Path, frames: int = 12, size: Size = (240, 320), split: str = "train", seed: int = 0) -> None:
    """Writes the models, and one scene with pictures, depth, both kinds of mask and all three scene files."""
    rng, scene, (height, width) = np.random.default_rng(seed), folder / split / "000001", size
    _write_models(folder / "models")
    K = np.array([[1.4 * width, 0, 0.51 * width], [0, 1.41 * width, 0.48 * height], [0, 0, 1]])
    for name in ("rgb", "depth", "mask", "mask_visib"):
        (scene / name).mkdir(parents=True)
    files: dict[str, dict[int, Any]] = {"camera": {}, "gt": {}, "gt_info": {}}
    for number in range(0, 3 * frames, 3):
        poses = [
            (cv2.Rodrigues(rng.normal(0, 1.5, 3))[0], rng.uniform((-85, -50, z), (85, 50, z + 20)))
            for z in rng.permutation([430, 560, 690])
        ]
        depths, colours = zip(
            *(_cast(n, *pose, K, size) for n, pose in zip(_HALF_SIDES, poses, strict=True)), strict=True
        )
        nearest = np.min(depths, axis=0)
        picture = cv2.resize(rng.uniform(60, 200, (9, 12, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
        files["gt_info"][number] = []
        for place, (depth, colour) in enumerate(zip(depths, colours, strict=True)):
            whole = np.isfinite(depth)
            visible = whole & (depth == nearest)
            picture[visible] = colour[visible]
            for name, mask in (("mask", whole), ("mask_visib", visible)):
                PIL.Image.fromarray(mask * np.uint8(255)).save(scene / name / f"{number:06d}_{place:06d}.png")
            files["gt_info"][number].append(_info(whole, visible))
        PIL.Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(scene / f"rgb/{number:06d}.png")
        stored = np.rint(np.where(np.isfinite(nearest), nearest, 900) / _DEPTH_SCALE).astype(np.uint16)
        PIL.Image.fromarray(stored).save(scene / f"depth/{number:06d}.png")
        files["camera"][number] = {"cam_K": K.ravel().tolist(), "depth_scale": _DEPTH_SCALE}
        files["gt"][number] = [
            {"obj_id": n, "cam_R_m2c": rotation.ravel().tolist(), "cam_t_m2c": translation.tolist()}
            for n, (rotation, translation) in zip(_HALF_SIDES, poses, strict=True)
        ]
    for name, entries in files.items():
        (scene / f"scene_{name}.json").write_text(json.dumps(entries))


def _info(whole: Array, visible: Array) -> dict[str, Any]:
    def box(mask: Array) -> list[int]:
        x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
        return [x, y, width - 1, height - 1] if visible.any() else [-1] * 4

    counts = {"px_count_all": int(whole.sum()), "px_count_visib": int(visible.sum())}
    return counts | {
        "bbox_obj": box(whole),
        "bbox_visib": box(visible),
        "visib_fract": visible.sum() / max(1, whole.sum()),
    }


def _write_models(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    info = {}
    for number, half_sides in _HALF_SIDES.items():
        count = _DRUM_CORNERS if number == _DRUM else 4
        angles = 2 * np.pi * (np.arange(count) + 0.5 * (number != _DRUM)) / count
        ring = np.stack([np.cos(angles), np.sin(angles)], axis=1) * (1 if number == _DRUM else 2**0.5)
        vertices = np.array([(*xy, z) for z in (-1, 1) for xy in ring]) * half_sides
        faces: Any = [(i, (i + 1) % count, count + i) for i in range(count)]
        faces += [((i + 1) % count, count + (i + 1) % count, count + i) for i in range(count)]
        faces += [(end, end + i, end + i + 1) for end in (0, count) for i in range(1, count - 1)]
        vertices, faces = _subdivided(vertices[np.array(faces)], 1 if number == _DRUM else 3)
        lines = [
            *("ply", "format ascii 1.0", f"element vertex {len(vertices)}", *(f"property float {a}" for a in "xyz")),
            *(f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header"),
            *("{:.6f} {:.6f} {:.6f}".format(*vertex) for vertex in vertices),
            *("3 {} {} {}".format(*face) for face in faces),
        ]
        (folder / f"obj_{number:06d}.ply").write_text("\n".join(lines) + "\n")
        info[number] = _SYMMETRIES[number] | {"diameter": 2 * np.linalg.norm(vertices, axis=1).max()}
        for axis, half in zip("xyz", half_sides, strict=True):
            info[number] |= {f"min_{axis}": -half, f"size_{axis}": 2 * half}
    (folder / "models_info.json").write_text(json.dumps(info))


def _subdivided(triangles: Array, times: int) -> tuple[Array, Array]:
    """Subdivides the mesh, since regions and model points are chosen among the vertices and corners are too few."""
    for _ in range(times):
        points = np.concatenate([triangles, (triangles + np.roll(triangles, -1, axis=1)) / 2], axis=1)
        triangles = points[:, [(0, 3, 5), (3, 1, 4), (5, 4, 2), (3, 4, 5)]].reshape(-1, 3, 3)
    vertices, faces = np.unique(triangles.reshape(-1, 3).round(6), axis=0, return_inverse=True)
    return vertices, faces.reshape(-1, 3)


def _cast(number: int, rotation: Array, translation: Array, K: Array, size: Size) -> tuple[Array, Array]:
    """Returns the depth in millimetres, which is infinite where a ray misses, and the colour."""
    x, y = (np.arange(size[1]) + 0.5 - K[0, 2]) / K[0, 0], (np.arange(size[0])[:, None] + 0.5 - K[1, 2]) / K[1, 1]
    start = -translation @ rotation / _HALF_SIDES[number]
    step = np.stack(np.broadcast_arrays(x, y, 1.0), axis=-1) @ rotation / _HALF_SIDES[number]
    with np.errstate(all="ignore"):
        entries, exits = -(start + np.sign(step)) / step, (np.sign(step) - start) / step
        if number == _DRUM:
            a, b = np.square(step[..., :2]).sum(axis=-1, keepdims=True), step[..., :2] @ start[:2, None]
            root = np.sqrt(b * b - a * (start[:2] @ start[:2] - 1))
            entries[..., :2], exits[..., :2] = (-b - root) / a, (-b + root) / a
        depth = np.where(entries.max(axis=-1) < exits.min(axis=-1), entries.max(axis=-1), np.inf)
        local = np.nan_to_num(start + step * depth[..., None], posinf=0, neginf=0)
    stripes = np.tanh(3 * np.sin(7 * local[..., 2:]))
    if number != _DRUM:
        stripes = stripes * np.tanh(3 * np.sin(6 * local[..., :1] * local[..., 1:2]))
    shade = 0.8 + 0.15 * stripes + 0.1 * (entries.argmax(axis=-1)[..., None] - 1)
    return depth, shade * _COLOURS[number] + (40 * local if number == 1 else 0)
