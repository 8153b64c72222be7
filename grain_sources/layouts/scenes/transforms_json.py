"""`transforms.json` as NeRF, Instant-NGP and nerfstudio write it. Its poses have OpenGL's axes."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from viewgrain.core import lens as lenses
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.core.fields.valid_mask import ValidMask
from viewgrain.grain_sources.files.names import is_picture, natural_order
from viewgrain.grain_sources.layouts.scenes.frames import MILLIMETRE, Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.pictures_folder import located, outward, plain
from viewgrain.grain_sources.layouts.scenes.poses import completed, focal_of, rounded
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import RECONSTRUCTED, CameraFiles, posed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

Folder: TypeAlias = str | os.PathLike[str] | None
_Names: TypeAlias = dict[str, dict[str, str]]
"""For each of `_PATHS`, the name in the store of each path. An absent file keeps its path."""

_FILES = CameraFiles(r"(.*/)?transforms(?:_(\w+))?\.json", ".json")
_SPLITS = ("train", "val", "test")
_PATHS = ("file_path", "depth_file_path", "depth_path", "mask_path")
_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")
_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
_PERSPECTIVE = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")


def detect(store: Store) -> bool:
    return _FILES.mention(store, b'frames"')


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
    scenes = reader.by_folder(_FILES)
    for folder, matches in scenes.items():
        files: dict[str | None, str] = {match[2]: match[0] for match in matches}
        # Beside the usual splits, a plain or otherwise named file lists the same pictures again.
        splits: list[str | None] = [s for s in _SPLITS if s in files]
        if "train" not in files and None in files:
            splits = [None]
        documents, entries = {split: reader.json(files[split]) for split in splits or files}, {}
        for split, document in documents.items():
            with reader.blaming(files[split]):
                entries[split] = _entries(document)
        finder = _Finder(reader.store, folder, scenes.keys(), images, masks)
        names = finder.names([entry for each in entries.values() for entry in each])
        for split, document in documents.items():
            with reader.blaming(files[split]):
                listed = {} if split else _listed_splits(document, finder, names["file_path"])
                for frame in _file_frames(reader, document, entries[split], names):
                    yield frame._replace(scene=folder[:-1], split=split or tuple(listed.get(frame.image, ())))


def _entries(document: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the frames, followed by those that only a list such as `test_frames` has."""
    further = [entry for name in _SPLITS for entry in document.get(f"{name}_frames") or ()]
    for number, entry in enumerate([*document["frames"], *further]):
        if not (isinstance(entry, dict) and isinstance(entry.get("file_path"), str)):
            raise ValueError(f"frame {number} lacks 'file_path'")
    known = {entry["file_path"] for entry in document["frames"]}
    return [*document["frames"], *{e["file_path"]: e for e in further if e["file_path"] not in known}.values()]


def _listed_splits(
    document: Mapping[str, Any], finder: _Finder, pictures: dict[str, str]
) -> dict[str, dict[str, None]]:
    """Returns the splits of each picture, from lists such as `val_filenames` or `test_frames`."""
    listed: dict[str, dict[str, None]] = {}
    is_divided = any(document.get(f"{split}_frames") for split in _SPLITS)
    for split in _SPLITS:
        entries = document.get(f"{split}_frames") or (document["frames"] if is_divided and split == "train" else ())
        paths = document.get(f"{split}_filenames") or [entry["file_path"] for entry in entries]
        others = finder.names([{"file_path": path} for path in paths if path not in pictures])["file_path"]
        for path in paths:
            listed.setdefault(pictures.get(path) or others[path], {})[split] = None
    return listed


class _Finder(NamedTuple):
    """Resolves the paths in one scene's files."""

    store: Store
    folder: str
    scenes: Collection[str]
    images: str | None
    masks: str | None

    def names(self, entries: Sequence[Mapping[str, Any]]) -> _Names:
        store, folder, masks = self.store, self.folder, self.masks
        images = self.images and self._option_folder(self.images, "images")
        paths = {key: [str(entry[key]) for entry in entries if entry.get(key) is not None] for key in _PATHS}
        every, parent = {path for each in paths.values() for path in each if path}, [*outward(folder), folder][1]
        found = located(store, folder, every, _small_copies)
        if not found and parent not in self.scenes:
            found = located(store, parent, every)
        if masks is None and any(paths["mask_path"]) and found.keys().isdisjoint(paths["mask_path"]):
            masks = self._masks_folder(plain(folder, next(filter(None, paths["mask_path"]))))
        names = {key: {path: found.get(path) or plain(folder, path) for path in each} for key, each in paths.items()}
        for key, other in ("file_path", images), ("mask_path", masks and self._option_folder(masks, "masks")):
            if other:
                found = located(store, other, paths[key], lambda path: posixpath.splitext(path)[:1])
                names[key] = {path: found.get(path) or plain(other, posixpath.basename(path)) for path in paths[key]}
        return names

    def _option_folder(self, name: str, option: str) -> str:
        # The name may also start from the top of what was opened, above any wrapping folder that detection skipped.
        from_top = posixpath.relpath(posixpath.join(self.store.top.path, name), self.store.path)
        paths = [*(parent + name for parent in outward(self.folder)), from_top]
        folders = (f"{posixpath.normpath(path)}/" for path in paths)
        if found := next(filter(self.store.names.starting_with, folders), None):
            return found
        remedy = f"Open a folder that holds both it and the camera file, or check {option}=."
        raise DataError(self.store.path, f"it has no folder {name!r}", remedy)

    def _masks_folder(self, mask: str) -> str | None:
        """Returns the folder of masks under the scene's parent, for a file that lists bare names as ScanNet++'s do."""
        around, stem = posixpath.dirname(self.folder[:-1]), posixpath.splitext(posixpath.basename(mask))[0]
        names = self.store.names.under(around) if around else self.store.names
        pictures = map(posixpath.split, filter(is_picture, names))
        folders = [folder for folder, name in pictures if name.startswith(f"{stem}.") and "mask" in folder.lower()]
        if len(folders) > 1:
            raise DataError(self.store.where(mask), f"it is not there, but {folders} have one", "Choose with masks=.")
        return folders[0] if folders else None


def _small_copies(path: str) -> list[str]:
    """Returns where nerfstudio keeps the downscaled copies of a file."""
    return [f"{folder}_{factor}/{name}" for folder, name in [posixpath.split(path)] if folder for factor in (2, 4, 8)]


def _file_frames(
    reader: Reader, document: Mapping[str, Any], entries: Sequence[Mapping[str, Any]], names: _Names
) -> Iterator[Frame]:
    picture_size, numbers = None, frame_numbers(entries)
    for entry in entries:
        settings, image = {**_shared(document, entry), **entry}, names["file_path"][entry["file_path"]]
        if not ("w" in settings and "h" in settings):
            is_new = picture_size is None or entry.keys() & {"fl_x", "cx", "camera_angle_x"}
            if is_new and image in reader.store.names:
                picture_size = reader.header(image).size
            settings["h"], settings["w"] = picture_size or (1, 1)
        first, second, mask = (names[key][str(entry[key])] if entry.get(key) else None for key in _PATHS[1:])
        depth = first or second
        unit = 1.0 if str(depth).endswith(".exr") else MILLIMETRE
        scale_key = "depth_unit_scale_factor" if "depth_unit_scale_factor" in settings else "integer_depth_scale"
        pose, number = matrix_of(entry["transform_matrix"], image) * SWAP_AXES, numbers[entry["file_path"]]
        scale = _number(settings, scale_key, unit)
        yield Frame("", image, pose, lens_of(settings), depth, mask, depth_scale=scale, number=number)


def _shared(document: Mapping[str, Any], entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the file's settings, without the focal lengths that the frame overrides with angles."""
    replaced = {"fl_y"} if "camera_angle_y" in entry else set()
    if "camera_angle_x" in entry and "fl_x" not in entry:
        replaced |= {"fl_x", "fl_y", "camera_angle_y"}
    return {key: value for key, value in document.items() if key not in replaced} if replaced else document


def _number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = settings.get(key, default)
    with contextlib.suppress(TypeError, ValueError):
        return float(value)
    raise ValueError(f"the {key} of {settings['file_path']} is {value!r:.40}, which is not a number")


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
    height, width = rounded(_number(settings, "h")), rounded(_number(settings, "w"))

    def focal(axis: str, side: int) -> float | None:
        if f"fl_{axis}" in settings:
            return _number(settings, f"fl_{axis}")
        key = f"camera_angle_{axis}"
        return None if settings.get(key) is None else focal_of(_number(settings, key), side)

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
    focals = [each for each in (fx, fy) if each is not None]
    return Lens(focals[0], focals[-1], cx, cy, (height, width), tuple(lenses.from_names(coefficients).tolist()))


LAYOUT = posed(
    "transforms_json",
    detect,
    open,
    "it has a transforms.json",
    passes_over={"Blender's previews of depth and normals": r".*_(depth|normal)_\d{4}\.png"},
    refines=("colmap", "gobjaverse", *RECONSTRUCTED),
)
