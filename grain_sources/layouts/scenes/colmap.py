"""COLMAP models, binary or text, with the pictures that they name."""

from __future__ import annotations

import itertools
import posixpath
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from viewgrain.core import lens as lenses
from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.names import decode, natural_order
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Reader, Scenes, inverted
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_CAMERAS = Marker(r"(.*/)?cameras\.(bin|txt)", ".bin", ".txt", is_scene=True)
# In the order of COLMAP's model numbers. Those without parameters here are not supported.
_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "",
}
_OBSERVATION_BYTES = 24


class _Shot(NamedTuple):
    name: str
    camera: int
    pose: Sequence[float]
    """`camera_from_world` as a quaternion (w, x, y, z) and a translation."""


def detect(store: Store) -> bool:
    return any(_images_file(name) in store.names for name in _CAMERAS.first(store))


def open(store: Store, *, model: str | None = None, images: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        model: The end of the path of the models to read, such as `sparse/1`. By default each folder of
            pictures gets the model nearest to it.
        images: The name of the folder of pictures, such as `images_4`. By default the largest that is there.
    """
    return Scenes(store, _frames, poses_as=("camera_from_world", "opencv"), model=model, images=images)


def _images_file(cameras: str) -> str:
    folder, _, kind = cameras.rpartition("cameras.")
    return f"{folder}images.{kind}"


def _frames(reader: Reader, model: str | None, images: str | None) -> Iterator[Frame]:
    files: dict[str, str] = {}
    for match in reader.matching(_CAMERAS):
        if _images_file(match[0]) in reader.store.names and f"/{match[1] or ''}".endswith(
            f"/{model.strip('/')}/" if model else ""
        ):
            files.setdefault(match[1] or "", match[0])
    models: dict[str, list[str]] = {}
    unused = []
    for folder, file in sorted(files.items(), key=lambda item: (item[0].count("/"), natural_order(item[0]))):
        pictures = _pictures_folder(reader.store, folder, _shots(reader, _images_file(file)), images)
        if pictures is None:
            unused.append(f"the pictures of {folder or 'the model'} are absent")
        elif (dense := re.match("(.*/)?dense/", pictures)) and f"{dense[1] or ''}images/" in models:
            unused.append(f"{folder} is an undistorted copy")
        else:
            models.setdefault(pictures, []).append(file)
    unused += [
        f"{posixpath.dirname(file)} is a second model of its pictures" for same in models.values() for file in same[1:]
    ]
    if unused:
        reader.warnings.append(f"{len(unused)} model(s) are left out: {unused[0]}. See model= and images=.")

    for pictures, (file, *_) in sorted(models.items()):
        cameras, scene = _cameras(reader, file), posixpath.dirname(pictures[:-1])
        for shot in sorted(_shots(reader, _images_file(file)), key=lambda shot: natural_order(shot.name)):
            if shot.camera not in cameras:
                raise reader.error(file, f"it lacks camera {shot.camera}, which took {shot.name}")
            yield Frame(scene, pictures + shot.name, inverted(_matrix(shot.pose)), cameras[shot.camera])


def _pictures_folder(store: Store, model: str, shots: Sequence[_Shot], images: str | None) -> str | None:
    parts = model.split("/")[:-1]
    for depth in range(len(parts), -1, -1):
        parent = "".join(f"{part}/" for part in parts[:depth])
        for folder in [f"{images.strip('/')}/"] if images else ["images/", "images_2/", "images_4/", "images_8/", ""]:
            if any(parent + folder + shot.name in store.names for shot in shots):
                return parent + folder
    return None


def _matrix(pose: Sequence[float]) -> Array:
    matrix = np.eye(4)
    with np.errstate(all="ignore"):
        w, x, y, z = np.divide(pose[:4], np.linalg.norm(pose[:4]))
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        matrix[:3, :3], matrix[:3, 3] = np.eye(3) + 2 * w * cross + 2 * cross @ cross, pose[4:]
    return matrix


def _parameter_names(reader: Reader, file: str, model: str) -> list[str]:
    if not _MODELS.get(model):
        raise reader.error(file, f"the camera model {model} is not supported; run COLMAP's image_undistorter")
    return _MODELS[model].split()


def _lens(model: str, width: int, height: int, parameters: dict[str, float]) -> Lens:
    if not (0 < width < 2**31 and 0 < height < 2**31):
        raise ValueError(f"a camera is {width}x{height}")
    coefficients = {name: value for name, value in parameters.items() if name in lenses.NAMES}
    distortion = lenses.from_names(coefficients | {"fisheye": "FISHEYE" in model})
    fx, fy = (parameters.get(name, parameters.get("f", 0)) for name in ("fx", "fy"))
    return Lens(fx, fy, parameters["cx"], parameters["cy"], (height, width), tuple(distortion.tolist()))


def _cameras(reader: Reader, file: str) -> dict[int, Lens]:
    cameras = {}
    try:
        if file.endswith(".txt"):
            for line in reader.lines(file):
                if line and not line.startswith("#"):
                    number, model, width, height, *values = line.split()
                    named = dict(zip(_parameter_names(reader, file, model), map(float, values), strict=True))
                    cameras[int(number)] = _lens(model, int(width), int(height), named)
            return cameras
        data, at = reader.bytes(file), 8
        for _ in range(struct.unpack_from("<Q", data)[0]):
            identity, kind, columns, rows = struct.unpack_from("<IIQQ", data, at)
            model = next(itertools.islice(_MODELS, kind, None), f"number {kind}")
            names = _parameter_names(reader, file, model)
            named = dict(zip(names, struct.unpack_from(f"<{len(names)}d", data, at + 24), strict=True))
            cameras[identity], at = _lens(model, columns, rows, named), at + 24 + 8 * len(names)
    except (struct.error, ValueError) as error:
        raise reader.error(file, f"it is truncated or damaged ({error})") from None
    return cameras


def _shots(reader: Reader, file: str) -> list[_Shot]:
    shots = []
    try:
        if file.endswith(".txt"):
            # Each picture's line is followed by one of observations, which may be empty.
            lines = (line for line in reader.lines(file) if not line.startswith("#"))
            for line in filter(None, lines):
                _, *pose, camera, name = line.split(maxsplit=9)
                if len(pose) != 7 or len(next(lines, "").split()) % 3:
                    raise ValueError(f"at {line[:40]!r}")
                shots.append(_Shot(name.replace("\\", "/"), int(camera), list(map(float, pose))))
            return shots
        data, at = reader.bytes(file), 8
        for _ in range(struct.unpack_from("<Q", data)[0]):
            *numbers, identity = struct.unpack_from("<4x7dI", data, at)
            end = data.index(b"\0", at + 64)
            shots.append(_Shot(decode(data[at + 64 : end]).replace("\\", "/"), identity, numbers))
            at = end + 9 + _OBSERVATION_BYTES * struct.unpack_from("<Q", data, end + 1)[0]
        if at != len(data):
            raise ValueError("its length is not that of its pictures")
    except (struct.error, ValueError, OverflowError) as error:
        raise reader.error(file, f"it is truncated or damaged ({error})") from None
    return shots


LAYOUT = Layout("colmap", detect, open)
