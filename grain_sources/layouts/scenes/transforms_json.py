"""`transforms.json` as NeRF, Instant-NGP and nerfstudio write it. Its poses have OpenGL's axes."""

from __future__ import annotations

import contextlib
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from viewgrain.core import lens as lenses
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.core.fields.valid_mask import ValidMask
from viewgrain.grain_sources.files.names import is_picture, natural_order
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.markers import Marker, is_json
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.scenes.frames import MILLIMETRE, Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.pictures_folder import outward
from viewgrain.grain_sources.layouts.scenes.poses import completed
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

Folder: TypeAlias = str | os.PathLike[str] | None

_FILES = Marker(r"(.*/)?transforms(?:_(\w+))?\.json", ".json")
_SPLITS = ("train", "val", "test")
_ENDINGS = ("", ".png", ".jpg", ".jpeg", ".JPG", ".PNG", ".webp", ".exr")
_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")
_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
_PERSPECTIVE = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")


def detect(store: Store) -> bool:
    texts = map(store.read, _FILES.first(store)[:3])
    return any(b'frames"' in text or b"\0" in text[:4] or not is_json(text) for text in texts)


def open(store: Store, *, depth_channel: str | None = None, images: Folder = None, masks: Folder = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        depth_channel: The channel of EXR depth, if `vg.Depth` cannot choose.
        images: The folder of the pictures, if they are not where the file says. It may be in any parent folder.
        masks: The folder of the masks, in the same way.
    """
    images, masks = images and os.fspath(images), masks and os.fspath(masks)
    poses_as = "world_from_camera", "opengl"
    return _Captures(store, _frames, poses_as=poses_as, depth_channel=depth_channel, images=images, masks=masks)


class _Captures(Scenes):
    mask_type = ValidMask  # nerfstudio ignores the pixels where a mask is 0.


def _frames(reader: Reader, images: str | None, masks: str | None) -> Iterator[Frame]:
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
            with reader.blaming(name):
                yield from _file_frames(reader, _Finder(reader, folder, images, masks), reader.json(name), split)


class _Finder:
    """Resolves the paths in one scene's file to names in the store. An absent file keeps its path."""

    def __init__(self, reader: Reader, folder: str, images: str | None, masks: str | None) -> None:
        self._store, self.folder = reader.store, folder
        self.images, self._masks = self._option_folder(images, "images"), self._option_folder(masks, "masks")

    def _option_folder(self, name: str | None, option: str) -> str | None:
        if name is None:
            return None
        # The name may also start from the top of what was opened, above any wrapping folder that detection skipped.
        from_top = posixpath.relpath(posixpath.join(self._store.top.path, name), self._store.path)
        paths = [*(parent + name for parent in outward(self.folder)), from_top]
        folders = (f"{posixpath.normpath(path)}/" for path in paths)
        if found := next(filter(self._store.names.starting_with, folders), None):
            return found
        remedy = f"Open a folder that holds both it and the camera file, or check {option}=."
        raise DataError(self._store.path, f"it has no folder {name!r}", remedy)

    def file(self, path: str, elsewhere: str | None = None) -> str:
        given = path.replace("\\", "/")
        path = posixpath.normpath(self.folder + given)
        if elsewhere:
            parts = posixpath.normpath(given).split("/")
            stems = [elsewhere + "/".join(parts[start:]) for start in range(len(parts))]
            stems, path = [*stems, *(posixpath.splitext(stem)[0] for stem in stems)], stems[-1]
        else:
            # A path from the machine that made the file is tried by its last two parts.
            stems = [path, self.folder + "/".join(path.split("/")[-2:])]
            stems += [re.sub(r"/(?=[^/]*$)", f"_{factor}/", path) for factor in (2, 4, 8)]  # nerfstudio's copies.
        if not path.isascii():  # macOS stores an accent apart from its letter.
            stems += [unicodedata.normalize(form, stem) for form in ("NFC", "NFD") for stem in stems]
        return next((stem + end for stem in stems for end in _ENDINGS if stem + end in self._store.names), path)

    def folders_with(self, path: str) -> list[str]:
        """Returns the folders under the scene's parent that have a picture with this path's stem."""
        around = posixpath.dirname(self.folder[:-1])
        names = self._store.names.under(around) if around else self._store.names
        stem = posixpath.splitext(posixpath.basename(path))[0]
        return [posixpath.dirname(n) for n in filter(is_picture, names) if roles.stem(n) == stem]

    def mask(self, path: str) -> str:
        if (name := self.file(path, self._masks)) not in self._store.names and self._masks is None:
            folders = [folder for folder in self.folders_with(name) if "mask" in folder.lower()]
            if len(folders) > 1:
                raise DataError(self._store.where(name), f"it is absent, but {folders} have one", "Choose with masks=.")
            if folders:
                self._masks = self._option_folder(folders[0], "masks")
                return self.mask(path)
        return name


def _file_frames(reader: Reader, finder: _Finder, document: Mapping[str, Any], split: str | None) -> Iterator[Frame]:
    def find(path: str) -> str:
        return finder.file(path, finder.images)

    listed: dict[str, dict[str, None]] = {}
    entries = list(document["frames"])
    for number, entry in enumerate(entries):
        if not (isinstance(entry, dict) and isinstance(entry.get("file_path"), str)):
            raise ValueError(f"frame {number} lacks 'file_path'")
    further = {name: document[f"{name}_frames"] for name in _SPLITS if document.get(f"{name}_frames")}
    for name in _SPLITS:
        paths = [entry["file_path"] for entry in further.get(name, entries if further and name == "train" else ())]
        for path in document.get(f"{name}_filenames") or paths:
            listed.setdefault(find(path), {})[name] = None
    known = {entry["file_path"] for entry in entries}
    entries += {e["file_path"]: e for each in further.values() for e in each if e["file_path"] not in known}.values()
    if entries and not any(find(entry["file_path"]) in reader.store.names for entry in entries) and not reader.warnings:
        folders = [
            folder for folder in finder.folders_with(find(entries[0]["file_path"])) if "mask" not in folder.lower()
        ]
        reader.warnings += [f"Pass images= for the folder of the pictures: one of {folders}."] * bool(folders)

    picture_size, numbers = None, frame_numbers(entries)
    for entry in entries:
        settings, image = {**_shared(document, entry), **entry}, find(entry["file_path"])
        if not ("w" in settings and "h" in settings):
            if (
                picture_size is None or entry.keys() & {"fl_x", "cx", "camera_angle_x"}
            ) and image in reader.store.names:
                picture_size = reader.header(image).size
            settings["h"], settings["w"] = picture_size or (1, 1)
        depth = entry.get("depth_file_path") or entry.get("depth_path")
        depth, mask = depth and finder.file(depth), entry.get("mask_path") and finder.mask(entry["mask_path"])
        unit = 1.0 if str(depth).endswith(".exr") else MILLIMETRE
        scale_key = "depth_unit_scale_factor" if "depth_unit_scale_factor" in settings else "integer_depth_scale"
        yield Frame(
            scene=finder.folder[:-1],
            image=image,
            world_from_camera=matrix_of(entry["transform_matrix"], image) * SWAP_AXES,
            lens=lens_of(settings),
            depth=depth or None,
            mask=mask or None,
            split=split or tuple(listed.get(image, ())),
            number=numbers[entry["file_path"]],
            depth_scale=_number(settings, scale_key, unit),
        )


def _shared(document: Mapping[str, Any], entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the file's settings, without the focal lengths that the frame overrides with angles."""
    replaced = {"fl_y"} if "camera_angle_y" in entry else set()
    if "camera_angle_x" in entry and "fl_x" not in entry:
        replaced |= {"fl_x", "fl_y", "camera_angle_y"}
    return {key: value for key, value in document.items() if key not in replaced} if replaced else document


def _number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = settings.get(key, default)
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"the {key} of {settings['file_path']} is {value!r:.40}, which is not a finite number")


def frame_numbers(entries: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Numbers each `file_path`. Tools list frames in any order, so only the names give the order in time."""
    return {path: i for i, path in enumerate(sorted((entry["file_path"] for entry in entries), key=natural_order))}


def matrix_of(given: Any, image: str) -> Array:
    """Checks a frame's `transform_matrix`, and returns it as 4x4 without changing its axes."""
    try:
        matrix = np.array(given, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the transform_matrix of {image} is not 4x4 numbers ({error})") from None
    if matrix.shape not in ((3, 4), (4, 4)):
        raise ValueError(f"the transform_matrix of {image} has shape {matrix.shape}, not 4x4")
    if np.isfinite(matrix).all() and abs(matrix[3:, :3]).sum() > 1e-4:
        raise ValueError(f"the last row of the transform_matrix of {image} is not 0 0 0 1, so it may be transposed")
    return completed(matrix[:3])


def lens_of(settings: Mapping[str, Any]) -> Lens:
    """Returns the intrinsics in `settings`, which is a frame's entry merged over the file's top level."""
    height, width = round(_number(settings, "h")), round(_number(settings, "w"))

    def focal(axis: str, side: int) -> float | None:
        if f"fl_{axis}" in settings:
            return _number(settings, f"fl_{axis}")
        key = f"camera_angle_{axis}"
        return None if settings.get(key) is None else side / (2 * math.tan(_number(settings, key) / 2))

    fx, fy = focal("x", width), focal("y", height)
    if fx is None and fy is None:
        raise KeyError("fl_x or camera_angle_x")
    model = settings.get("camera_model", "OPENCV")
    model = next((name for name in _OTHER_LENSES if settings.get(name)), model)
    listed = {**settings, **dict(zip(_COEFFICIENTS, settings.get("distortion_params", ()), strict=False))}
    coefficients = {name: _number(listed, name, 0) for name in (*_COEFFICIENTS, "k5", "k6")}
    if model == "OPENCV_FISHEYE" or settings.get("is_fisheye"):
        coefficients |= {"fisheye": 1, "p1": 0, "p2": 0}
    elif model not in _PERSPECTIVE:
        raise ValueError(f"the camera model {model} is not supported")
    elif coefficients["k4"] and model != "FULL_OPENCV":
        raise ValueError("k4 on a perspective lens means one thing to nerfstudio and another to OpenCV")
    cx, cy = _number(settings, "cx", width / 2), _number(settings, "cy", height / 2)
    return Lens(fx or fy or 0, fy or fx or 0, cx, cy, (height, width), tuple(lenses.from_names(coefficients).tolist()))


LAYOUT = Layout(
    "transforms_json",
    detect,
    open,
    sign="it has a transforms.json",
    passes_over={"Blender's previews of depth and normals": r".*_(depth|normal)_\d{4}\.png"},
    evidence=Evidence.DECLARED,
    refines=("colmap",),
)
