"""`transforms.json` as NeRF, Instant-NGP and nerfstudio write it. Its poses have OpenGL's axes."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.core import lens as lenses
from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Reader, Scenes
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_FILES = Marker(r"(.*/)?transforms(?:_(\w+))?\.json", ".json", is_scene=True)
_SPLITS = ("train", "val", "test")
_ENDINGS = ("", ".png", ".jpg", ".jpeg", ".JPG", ".PNG", ".webp", ".exr")
_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")
_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
_PERSPECTIVE = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
_MILLIMETRE = 0.001


def detect(store: Store) -> bool:
    return any(b'"frames"' in store.read(name) for name in _FILES.first(store)[:1])


def open(store: Store, *, depth_channel: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        depth_channel: The channel of EXR depth, if `vg.Depth` cannot choose.
    """
    return Scenes(store, _frames, poses_as=("world_from_camera", "opengl"), depth_channel=depth_channel)


def _frames(reader: Reader) -> Iterator[Frame]:
    scenes: dict[str, dict[str | None, str]] = {}
    for match in reader.matching(_FILES):
        scenes.setdefault(match[1] or "", {})[match[2]] = match[0]
    for folder, files in scenes.items():
        # Beside the usual splits, a plain or otherwise named file lists the same pictures again.
        splits: list[str | None] = [s for s in _SPLITS if s in files]
        if "train" not in files and None in files:
            splits = [None]
        for split in splits or list(files):
            name = files[split]
            try:
                yield from _file_frames(reader, folder, reader.json(name), split)
            except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
                detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise reader.error(name, detail) from None


def _file_frames(reader: Reader, folder: str, document: Mapping[str, Any], split: str | None) -> Iterator[Frame]:
    def find(path: str | None) -> str | None:
        if path is None:
            return None
        path = posixpath.normpath(folder + path.replace("\\", "/"))
        # A path from the machine that made the file is tried by its last two parts.
        stems = [path, folder + "/".join(path.split("/")[-2:])]
        stems += [re.sub(r"/(?=[^/]*$)", f"_{factor}/", path) for factor in (2, 4, 8)]  # nerfstudio's smaller copies.
        return next((stem + end for stem in stems for end in _ENDINGS if stem + end in reader.store.names), path)

    listed = {find(path): name for name in reversed(_SPLITS) for path in document.get(f"{name}_filenames", ())}
    picture_size = None
    # Tools list frames in any order. Their names give the order in time.
    numbers = {
        path: i for i, path in enumerate(sorted((e["file_path"] for e in document["frames"]), key=natural_order))
    }
    for entry in document["frames"]:
        settings, image = {**document, **entry}, find(entry["file_path"]) or ""
        matrix = np.array(entry["transform_matrix"], np.float64)
        if matrix.shape not in ((3, 4), (4, 4)):
            raise ValueError(f"the transform_matrix of {image} has shape {matrix.shape}, not 4x4")
        if np.isfinite(matrix).all() and abs(matrix[3:, :3]).sum() > 1e-4:
            raise ValueError(f"the last row of the transform_matrix of {image} is not 0 0 0 1, so it may be transposed")
        if not ("w" in settings and "h" in settings):
            if (
                picture_size is None or entry.keys() & {"fl_x", "cx", "camera_angle_x"}
            ) and image in reader.store.names:
                picture_size = reader.header(image).size
            settings["h"], settings["w"] = picture_size or (1, 1)
        depth = find(entry.get("depth_file_path") or entry.get("depth_path"))
        unit = 1.0 if str(depth).endswith(".exr") else _MILLIMETRE
        yield Frame(
            scene=folder[:-1],
            image=image,
            world_from_camera=np.vstack([matrix[:3], [0, 0, 0, 1]]) * SWAP_AXES,
            lens=_lens(settings),
            depth=depth,
            mask=find(entry.get("mask_path")),
            split=split or listed.get(image),
            number=numbers[entry["file_path"]],
            depth_scale=float(settings.get("depth_unit_scale_factor", settings.get("integer_depth_scale", unit))),
        )


def _lens(settings: Mapping[str, Any]) -> Lens:
    height, width = round(float(settings["h"])), round(float(settings["w"]))

    def focal(axis: str, side: int) -> float | None:
        if f"fl_{axis}" in settings:
            return float(settings[f"fl_{axis}"])
        angle = settings.get(f"camera_angle_{axis}")
        return None if angle is None else side / (2 * math.tan(float(angle) / 2))

    fx, fy = focal("x", width), focal("y", height)
    if fx is None and fy is None:
        raise KeyError("fl_x or camera_angle_x")
    model = settings.get("camera_model", "OPENCV")
    model = next((name for name in _OTHER_LENSES if settings.get(name)), model)
    listed = dict(zip(_COEFFICIENTS, settings.get("distortion_params", ()), strict=False))
    coefficients = {name: float(listed.get(name, settings.get(name, 0))) for name in (*_COEFFICIENTS, "k5", "k6")}
    if model == "OPENCV_FISHEYE" or settings.get("is_fisheye"):
        coefficients |= {"fisheye": 1, "p1": 0, "p2": 0}
    elif model not in _PERSPECTIVE:
        raise ValueError(f"the camera model {model} is not supported")
    elif coefficients["k4"] and model != "FULL_OPENCV":
        raise ValueError("k4 on a perspective lens means one thing to nerfstudio and another to OpenCV")
    cx, cy = float(settings.get("cx", width / 2)), float(settings.get("cy", height / 2))
    return Lens(fx or fy or 0, fy or fx or 0, cx, cy, (height, width), tuple(lenses.from_names(coefficients).tolist()))


LAYOUT = Layout("transforms_json", detect, open)
