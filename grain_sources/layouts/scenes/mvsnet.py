"""MVSNet's forms: plain and BlendedMVS, with `cams/` in each scene; and DTU for training, with one `Cameras/`."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.text import decode_text
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts.scenes.downloads import listed_splits, own_name
from viewgrain.grain_sources.layouts.scenes.frames import NO_LENS, Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.poses import NO_POSE, inverted
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, posed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_CAMERAS = CameraFiles(r"(.*/)?(cams|Cameras/train|Cameras)/(\d{1,9})_cam\.txt", "_cam.txt")
_DTU_PICTURE = re.compile(r"(scan\d+)(_train)?/rect_(\d+)_(\d)_r5000\.\w+")
_DTU_TEST = (1, 4, 9, 10, 11, 12, 13, 15, 23, 24, 29, 32, 33, 34, 48, 49, 62, 75, 77, 110, 114, 118)
_DTU_VAL = (3, 5, 17, 21, 28, 35, 37, 38, 40, 43, 56, 59, 66, 67, 82, 86, 106, 117)
_DTU_UNUSED = (25, 26, 27, 54, 73, 78, 79, 80, 81)
_DTU_SCANS, _DTU_DEPTH_SIZE = 128, (128, 160)
_PICTURE_FOLDERS = ("images", "blended_images", "Rectified")
_USUAL_STEPS = 192


class _Camera(NamedTuple):
    world_from_camera: Array
    lens: Lens
    depth_range: tuple[float, float] | None


def detect(store: Store) -> bool:
    roots = {match[1] or "" for match in _CAMERAS.some(store)}
    return any(store.names.starting_with(f"{root}{folder}/") for root in roots for folder in _PICTURE_FOLDERS)


def open(store: Store, *, lights: int | Sequence[int] = 3, masked: bool = False) -> Source:
    """Takes these options of `vg.open`.

    Args:
        lights: Which of DTU's lighting conditions to read, from 0 to 6. With several, each is a scene of its own.
        masked: Takes BlendedMVS's `_masked` pictures.
    """
    if not np.size(lights) or not np.isin(lights, range(7)).all():
        raise ValueError(f"lights must be from 0 to 6; got {lights!r}.")
    options = {"lights": np.ravel(lights).tolist(), "masked": masked}
    return Scenes(store, _frames, poses_as=("camera_from_world", "opencv"), decoders={"pairs": _pairs}, **options)


def _pairs(data: bytes) -> Array:
    """Decodes `pair.txt` to rows of a view, a neighbour and their score."""
    numbers, rows, at = [float(word) for word in decode_text(data, "").split()], [], 1
    for _ in range(int(numbers[0]) if numbers else 1):
        if len(numbers) < at + 2 or len(numbers) < at + 2 + 2 * numbers[at + 1]:
            raise ValueError("it is empty or cut short")
        view, count = numbers[at : at + 2]
        listed = np.reshape(numbers[at + 2 : at + 2 + 2 * int(count)], (abs(int(count)), 2))
        rows += [(view, other, score) for other, score in listed.tolist()]
        at += 2 + listed.size
    return np.array(rows, np.float64).reshape(-1, 3)


def _camera(reader: Reader, name: str) -> _Camera:
    if not (match := re.fullmatch(r"\s*extrinsic(.*)intrinsic(.*)", reader.text(name), re.DOTALL)):
        raise reader.error(name, "it needs the words extrinsic and intrinsic, each before its matrix")
    pose = inverted(np.reshape(reader.numbers(name, match[1], 16), (4, 4)))
    numbers = reader.numbers(name, match[2], *range(9, 20))
    return _Camera(pose, Lens(numbers[0], numbers[4], numbers[2], numbers[5]), _depth_range(numbers[9:]))


def _depth_range(numbers: Sequence[float]) -> tuple[float, float] | None:
    match numbers:
        case [near, _, _, far]:
            pass
        case [near, step, count]:
            far = near + step * (count - 1)
        case [near, second]:  # Usually the depth interval, but some writers put the far bound there.
            far = second if second > near else near + second * (_USUAL_STEPS - 1)
        case _:
            return None
    return (near, far) if 0 < near < far else None


def _frames(reader: Reader, lights: Sequence[int], masked: bool) -> Iterator[Frame]:
    folders: dict[tuple[str, str], dict[int, str]] = {}
    for match in reader.matching(_CAMERAS):
        folders.setdefault((match[1] or "", match[2]), {})[int(match[3])] = match[0]
    splits = listed_splits(reader)
    for (root, kind), files in folders.items():
        cameras = {number: _camera(reader, name) for number, name in sorted(files.items())}
        if kind == "cams":
            yield from _scene(reader, root, cameras, masked, _split(own_name(reader.store, root), splits))
        elif (kind == "Cameras/train") == any(
            "_train/" in name for name in reader.store.names.under(f"{root}Rectified")
        ):
            yield from _scans(reader, root, cameras, lights, kind == "Cameras/train", splits)


def _split(scene: str, listed: Mapping[str, str]) -> str | None:
    scan = re.fullmatch(r"scan(\d{1,3})", scene)
    if scene in listed or not scan or int(scan[1]) > _DTU_SCANS or int(scan[1]) in _DTU_UNUSED:
        return listed.get(scene)
    return "test" if int(scan[1]) in _DTU_TEST else "val" if int(scan[1]) in _DTU_VAL else "train"


def _attach_pairs(reader: Reader, scene: str, *names: str) -> None:
    if name := next(filter(reader.store.names.__contains__, names), None):
        reader.attach(scene, "pairs", name)


def _scene(
    reader: Reader, root: str, cameras: Mapping[int, _Camera], masked: bool, split: str | None
) -> Iterator[Frame]:
    _attach_pairs(reader, root[:-1], f"{root}pair.txt", f"{root}cams/pair.txt")
    files = reader.pictures(f"{root}blended_images/") or reader.pictures(f"{root}images/")
    pictures = {posixpath.splitext(posixpath.basename(name))[0]: name for name in files}
    for number, (pose, lens, depth_range) in cameras.items():
        stem = f"{number:08d}{'_masked' * masked}"
        image = pictures.get(stem, f"{root}images/{stem}.jpg")
        depth = reader.optional(f"{root}rendered_depth_maps/{number:08d}.pfm", image)
        yield Frame(root[:-1], image, pose, lens, depth, split=split, number=number, depth_range=depth_range)


def _scans(
    reader: Reader,
    root: str,
    cameras: Mapping[int, _Camera],
    lights: Sequence[int],
    is_for_training: bool,
    splits: Mapping[str, str],
) -> Iterator[Frame]:
    """Yields DTU's views. `scan1_train` has small crops, with K at the depth maps' size, and `scan1` full images."""
    found = filter(None, map(_DTU_PICTURE.fullmatch, reader.store.names.under(f"{root}Rectified")))
    wanted = (match for match in found if bool(match[2]) == is_for_training and int(match[4]) in lights)
    for match in sorted(wanted, key=lambda match: (natural_order(match[1]), match[4], int(match[3]))):
        scene = root + match[1] + f"_light{match[4]}" * (len(lights) > 1)
        image, number = f"{root}Rectified/{match[0]}", int(match[3]) - 1
        pose, lens, depth_range = cameras.get(number, _Camera(NO_POSE, NO_LENS, None))
        depth = None
        if is_for_training:
            lens = lens._replace(size=_DTU_DEPTH_SIZE)
            depth = reader.optional(f"{root}Depths/{match[1]}_train/depth_map_{number:04d}.pfm", image)
        _attach_pairs(reader, scene, f"{root}Cameras/pair.txt")
        split = _split(match[1], splits)
        yield Frame(scene, image, pose, lens, depth, split=split, number=number, depth_range=depth_range)


LAYOUT = posed(
    "mvsnet",
    detect,
    open,
    "it has MVSNet's _cam.txt files",
    refines=("llff", "idr"),
    passes_over={
        "other lights, for lights=": r"(.*/)?Rectified/.*/rect_\d+_\w+\.\w+",
        "the pictures with or without a mask, for masked=": r"(.*/)?blended_images/\d+(_masked)?\.\w+",
        "previews of depth": r".*/depth_visual_\d+\.png",
        "lists of scenes": r"[^/]*(_list|BlendedMV\w+)\.txt",
    },
)
