"""7-Scenes: `<scene>/seq-01/frame-000000.color.png`, with `.depth.png` and `.pose.txt`. Each sequence is a group.

ScanNet's C++ exporter, BundleFusion and 12-Scenes name frames alike, and describe their camera in an `info.txt`.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.raster import Raster
from viewgrain.grain_sources.layouts.scenes.downloads import in_place, own_name
from viewgrain.grain_sources.layouts.scenes.frames import MILLIMETRE, Frame, Lens, Scenes, lens_from_opencv
from viewgrain.grain_sources.layouts.scenes.pictures_folder import outward
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, posed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_POSES = CameraFiles(r"(.*/)?frame-(\d{1,9})\.pose\.txt", "pose.txt")
_SIZE, _NO_DEPTH = (480, 640), 65535
_DEPTH_LENS, _COLOUR_LENS = Lens(585, 585, 320, 240, _SIZE), Lens(525, 525, 320, 240, _SIZE)
# How far to the right of the depth camera the colour camera sits. The small rotation that other loaders add comes from
# another Kinect, and on real frames it moves the edges of depth off those of colour.
_OFFSET_MILLIMETRES = 26


def detect(store: Store) -> bool:
    return any(store.names.starting_with(f"{match[0][:-8]}color.") for match in _POSES.some(store))


def open(store: Store, *, register: bool | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        register: Gives the colour camera's K and poses, and reprojects depth into that camera. By default that is done
            for each sequence that has the camera and the size of 7-Scenes. False keeps the depth camera.
    """
    return _Sequences(store, _frames, decoders={"depth": _depth}, register=register)


class _Sequences(Scenes):
    def adjusted(self, field: Raster, image: Raster) -> Raster:
        return field.holding(functools.partial(_registered, field))


def _depth(data: bytes) -> Array:
    depth = codecs.parse(data).decode_channel(None)
    return np.asarray(depth * (depth != _NO_DEPTH))


def _registered(depth: Raster) -> Array:
    if (stored := depth.samples()).shape != _SIZE:
        raise depth.error("only the Kinect's 640x480 can be registered to colour", "Pass register=False.")
    shrink, (height, width) = _COLOUR_LENS.fx / _DEPTH_LENS.fx, _SIZE
    y = (np.arange(height)[:, None] + 0.5 - _DEPTH_LENS.cy) * shrink + _COLOUR_LENS.cy
    x = np.maximum(stored, 1, dtype=np.float32)
    np.divide(-_COLOUR_LENS.fx * _OFFSET_MILLIMETRES, x, out=x)
    x += ((np.arange(width) + 0.5 - _DEPTH_LENS.cx) * shrink + _COLOUR_LENS.cx + 1).astype(np.float32)
    # An extra first column takes whatever lands left of the picture, as holes do.
    places = np.maximum(x, 0, out=x).astype(np.intp)
    places += y.astype(np.intp) * (width + 1)
    nearest = np.full((height, width + 1), _NO_DEPTH, np.uint16)
    np.minimum.at(nearest.ravel(), places.ravel(), stored.ravel())
    return np.asarray(nearest[:, 1:] * (nearest[:, 1:] != _NO_DEPTH))


def _nearby(reader: Reader, sequence: str, name: str) -> list[str]:
    """Returns the file `name` in the sequence's folder or else its parent, as a list of at most one."""
    return [folder + name for folder in list(outward(sequence))[:2] if folder + name in reader.store.names][:1]


def _calibration(reader: Reader, sequence: str) -> tuple[Lens, float]:
    """Returns the sequence's lens, and the unit of its depth."""
    for name in _nearby(reader, sequence, "camera-intrinsics.txt"):
        K = reader.matrix(name, 3)
        return Lens(K[0, 0], K[1, 1], K[0, 2], K[1, 2]), MILLIMETRE
    for name in _nearby(reader, sequence, "_info.txt") + _nearby(reader, sequence, "info.txt"):
        info = {key.strip(): value for key, _, value in (line.partition("=") for line in reader.lines(name))}
        if "m_calibrationColorIntrinsic" in info:
            with reader.blaming(name):
                K = np.reshape(reader.numbers(name, info["m_calibrationColorIntrinsic"], 16), (4, 4))
                size = int(info["m_colorHeight"]), int(info["m_colorWidth"])
                return lens_from_opencv((K[0, 0], K[1, 1], K[0, 2], K[1, 2]), size), 1 / float(info["m_depthShift"])
    return _DEPTH_LENS, MILLIMETRE


def _splits(reader: Reader, sequence: str) -> tuple[str, ...]:
    """Returns the splits whose lists name the sequence. In them, `sequence1` means the folder `seq-01`."""
    own = re.fullmatch(r"seq-0*(\d+)", own_name(reader.store, sequence))
    files = ((split, name) for split in ("Train", "Test") for name in _nearby(reader, sequence, f"{split}Split.txt"))
    return tuple(split.lower() for split, name in files if own and f"sequence{own[1]}" in reader.lines(name))


def _has_the_kinects_size(reader: Reader, images: Sequence[str]) -> bool:
    for image in images:
        with contextlib.suppress(DataError):  # A bad picture is reported when its record is read.
            return reader.header(image).size == _SIZE
    return False


def _frames(reader: Reader, register: bool | None) -> Iterator[Frame]:
    names = reader.store.names
    for sequence, matches in reader.by_folder(_POSES).items():
        (lens, unit), splits = _calibration(reader, sequence), _splits(reader, sequence)
        starts = (f"{match[0][:-8]}color." for match in matches)
        images = [next((names[at] for at in names.starting_with(start)), f"{start}png") for start in starts]
        is_kinect = lens[:4] == _DEPTH_LENS[:4]
        if register and not is_kinect:
            raise reader.error(sequence, "its camera is not that of 7-Scenes", "Leave register= out.")
        registers = is_kinect and _has_the_kinects_size(reader, images) if register is None else register
        lens = _COLOUR_LENS if registers else lens
        for match, image in zip(matches, images, strict=True):
            pose, number = reader.matrix(match[0]), int(match[2])
            stem = f"{match[0][:-8]}depth."
            depth = reader.optional(f"{stem}pgm" if f"{stem}pgm" in names else f"{stem}png", image)
            if registers:
                pose[:3, 3] += pose[:3, 0] * _OFFSET_MILLIMETRES * MILLIMETRE
                reader.mark(depth)
            yield Frame(sequence[:-1], image, pose, lens, depth, split=splits, depth_scale=unit, number=number)


LAYOUT = posed(
    "seven_scenes",
    detect,
    open,
    "its frames have .color, .depth and .pose files",
    refines=("tum_rgbd",),
    gather=in_place(detect, ("TrainSplit.txt", "TestSplit.txt")),
    passes_over={"a picture of the whole scene": r"(.*/)?(chess|fire|heads|office|pumpkin|redkitchen|stairs)\.png"},
)
