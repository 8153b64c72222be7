"""COLMAP models, binary or text, with the pictures that they name."""

from __future__ import annotations

import array
import functools
import itertools
import posixpath
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from viewgrain.core import lens as lenses
from viewgrain.core.arrays import Array
from viewgrain.core.text import decode_text
from viewgrain.grain_sources.files.names import decode, natural_order
from viewgrain.grain_sources.layouts.layout import LEFT_OUT
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes import llff
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.pictures_folder import outward, paired
from viewgrain.grain_sources.layouts.scenes.poses import from_quaternion, inverted
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import RECONSTRUCTED, posed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_CAMERAS = Marker(r"(.*/)?cameras\.(bin|txt)", "eras.bin", "eras.txt")
# Each model's parameters, in the order of COLMAP's model numbers. `Camera` cannot hold a `_`, so it must be 0.
_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "fx fy cx cy _",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 _ _ k3 k4 _ _",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 k3 k4 _ _ _ _ _ _ _ _",
    "SIMPLE_DIVISION": "f cx cy _",
    "DIVISION": "fx fy cx cy _",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "",
    "EQUIRECTANGULAR": "",
}
_OBSERVATION_BYTES, _TRACK_STEP_BYTES = 24, 8
_POINT = struct.Struct("<8x3d3B8xQ")
_WORKING_FOLDERS = ("input/", "distorted/", "stereo/", "dense/")
_USUAL_FOLDERS = ("images/", "images_2/", "images_4/", "images_8/", "")


class _Shot(NamedTuple):
    """A registered image of a model."""

    name: str
    camera: int
    pose: Sequence[float]
    """`camera_from_world` as a quaternion (w, x, y, z) and a translation."""


def detect(store: Store) -> bool:
    return any(_model_file(name) in store.names for name in _CAMERAS.first(store))


def open(store: Store, *, model: str | None = None, images: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        model: The end of the path of the models to read, such as `sparse/1`. By default each folder of
            pictures gets the model nearest to it.
        images: The name of the folder of pictures, such as `images_4`. By default the largest that is there.
    """
    poses_as = "camera_from_world", "opencv"
    decoders = {"points": functools.partial(_points, store.encoding)}
    source = Scenes(store, _frames, poses_as=poses_as, decoders=decoders, model=model, images=images)
    return source.amended(about=llff.DEFAULT_HOLDOUT) if llff.detect(store) else source


def _model_file(cameras: str, stem: str = "images") -> str:
    """Returns the name of another file of the same model, in the same format as `cameras`."""
    folder, _, kind = cameras.rpartition("cameras.")
    return f"{folder}{stem}.{kind}"


def _frames(reader: Reader, model: str | None, images: str | None) -> Iterator[Frame]:
    files: dict[str, str] = {}
    for match in reader.matching(_CAMERAS):
        if _model_file(match[0]) in reader.store.names and f"/{match[1] or ''}".endswith(
            f"/{model.strip('/')}/" if model else ""
        ):
            files.setdefault(match[1] or "", match[0])
    models: dict[str, list[_Model]] = {}
    unused = []
    for folder, file in sorted(files.items(), key=lambda item: (item[0].count("/"), natural_order(item[0]))):
        names = [shot.name for shot in _shots(reader, _model_file(file))]
        if not names and len(files) == 1:
            raise reader.error(_model_file(file), "it lists no picture")
        found = _Model(posixpath.dirname(file) or "the model", file, len(names))
        if (pictures := _pictures_folder(reader.store, folder, names, images)) is None:
            unused.append(f"{found} cannot be paired with any picture in {images or 'images'}/")
        else:
            models.setdefault(pictures, []).append(found)

    for pictures, same in sorted(models.items()):
        scene, chosen = posixpath.dirname(pictures[:-1]), _main_model(same)
        if (dense := re.match("(.*/)?dense/", pictures)) and f"{dense[1] or ''}images/" in models:
            unused.append(f"{chosen} is an undistorted copy")
            reader.pass_over(LEFT_OUT, pictures)
            continue
        unused += [f"{other} is a second model of the pictures of {chosen}" for other in same if other != chosen]
        reader.pass_over("COLMAP's working files", *(posixpath.join(scene, name) for name in _WORKING_FOLDERS))
        cameras, shots = _cameras(reader, chosen.file), _shots(reader, _model_file(chosen.file))
        located = paired(reader.store, pictures, [shot.name for shot in shots])
        ranges = llff.depth_ranges(reader, scene, [shot.name for shot in shots])
        if (points := _model_file(chosen.file, "points3D")) in reader.store.names:
            reader.attach(scene, "points", points)
        for shot in sorted(shots, key=lambda shot: natural_order(shot.name)):
            if shot.camera not in cameras:
                raise reader.error(chosen.file, f"it lacks camera {shot.camera}, which took {shot.name}")
            picture = located.get(shot.name, pictures + shot.name)
            pose = inverted(from_quaternion(shot.pose[:4], shot.pose[4:]))
            yield Frame(scene, picture, pose, cameras[shot.camera], depth_range=ranges.get(shot.name))
    if unused:
        reader.warnings.append(f"{len(unused)} model(s) are left out: {'; '.join(unused[:3])}.")


class _Model(NamedTuple):
    folder: str
    file: str
    views: int

    def __str__(self) -> str:
        return f"{self.folder} ({self.views:,} views)"


def _main_model(models: Sequence[_Model]) -> _Model:
    """Returns the first model, unless it is a stub: COLMAP often gives up after a few views and starts another."""
    beside = [each for each in models if posixpath.dirname(each.folder) == posixpath.dirname(models[0].folder)]
    largest = max(beside, key=lambda each: each.views)
    return largest if 2 * models[0].views < largest.views else models[0]


def _pictures_folder(store: Store, model: str, names: Sequence[str], images: str | None) -> str | None:
    folders = [f"{images.strip('/')}/"] if images else _USUAL_FOLDERS
    candidates = [parent + folder for parent in outward(model) for folder in folders]
    by_name = (folder for folder in candidates if any(folder + name in store.names for name in names))
    return next(itertools.chain(by_name, (folder for folder in candidates if paired(store, folder, names))), None)


def _points(encoding: str | None, data: bytes) -> Array:
    """Decodes `points3D.bin` or `points3D.txt` to rows of x, y, z, R, G and B."""
    if b"\0\0" not in data[:8]:
        lines = (line.split(maxsplit=7) for line in decode_text(data, "", encoding).splitlines() if line[:1] != "#")
        return np.array([words[1:7] for words in lines if words], np.float64).reshape(-1, 6)
    numbers, at = array.array("d"), 8
    for _ in range(struct.unpack_from("<Q", data)[0]):
        *point, track = _POINT.unpack_from(data, at)
        numbers.extend(point)
        at += _POINT.size + _TRACK_STEP_BYTES * track
    if at != len(data):
        raise ValueError("its length does not match its number of points")
    return np.array(numbers).reshape(-1, 6)


def _parameter_names(reader: Reader, file: str, model: str, values: Sequence[float] = ()) -> list[str]:
    """Raises for a model that `Camera` cannot hold, with these values if they are given."""
    names = _MODELS.get(model, "").split()
    if not names or any(value for name, value in zip(names, values, strict=False) if name == "_"):
        remedy = "Reconstruct with another." if model == "EQUIRECTANGULAR" else "Run COLMAP's image_undistorter."
        raise reader.error(file, f"the camera model {model} is not supported", remedy)
    return names


def _lens(reader: Reader, file: str, model: str, width: int, height: int, values: Sequence[float]) -> Lens:
    parameters = dict(zip(_parameter_names(reader, file, model, values), values, strict=True))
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
                    cameras[int(number)] = _lens(reader, file, model, int(width), int(height), list(map(float, values)))
            return cameras
        data, at = reader.bytes(file), 8
        for _ in range(struct.unpack_from("<Q", data)[0]):
            identity, kind, columns, rows = struct.unpack_from("<IIQQ", data, at)
            model = next(itertools.islice(_MODELS, kind, None), f"number {kind}")
            names = _parameter_names(reader, file, model)
            numbers = struct.unpack_from(f"<{len(names)}d", data, at + 24)
            cameras[identity], at = _lens(reader, file, model, columns, rows, numbers), at + 24 + 8 * len(names)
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
            raise ValueError("its length does not match its number of pictures")
    except (struct.error, ValueError, OverflowError) as error:
        raise reader.error(file, f"it is truncated or damaged ({error})") from None
    return shots


LAYOUT = posed("colmap", detect, open, "it has COLMAP's cameras and images files", refines=RECONSTRUCTED)
