"""TUM RGB-D: `rgb.txt`, `depth.txt` and `groundtruth.txt`, each with its own time stamps."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.layouts.layout import LEFT_OUT
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes, lens_from_opencv
from viewgrain.grain_sources.layouts.scenes.pictures_folder import moved, plain
from viewgrain.grain_sources.layouts.scenes.poses import from_quaternion
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

Intrinsics: TypeAlias = Literal["default", "calibrated"] | Sequence[float] | None

_COLOUR = Marker(r"(.*/)?rgb\.txt", "rgb.txt")
_DEFAULT = (525, 525, 319.5, 239.5)
# fx, fy, cx, cy, k1, k2, p1, p2 and k3 of each Kinect.
_CALIBRATED = {
    "1": (517.3, 516.5, 318.6, 255.3, 0.2624, -0.9531, -0.0054, 0.0026, 1.1633),
    "2": (520.9, 521.0, 325.1, 249.7, 0.2312, -0.7849, -0.0033, -0.0001, 0.9172),
    "3": (535.4, 539.2, 320.1, 247.6),
}
_SIZE, _DEPTH_UNIT = (480, 640), 1 / 5000
_DEPTH_SECONDS, _LONGEST_GAP_SECONDS = 0.02, 0.1


def detect(store: Store) -> bool:
    return any(f"{name.removesuffix('rgb.txt')}groundtruth.txt" in store.names for name in _COLOUR.first(store))


def open(store: Store, *, intrinsics: Intrinsics = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        intrinsics: No file holds them. The default is what the dataset's owners advise: f = 525, with no distortion.
            "calibrated" takes their values for each Kinect. Or give fx, fy, cx, cy and any distortion, as OpenCV does.
    """
    is_numbers = not (intrinsics is None or isinstance(intrinsics, str)) and 4 <= len(intrinsics) <= 12
    if not is_numbers and intrinsics not in (None, "default", "calibrated"):
        raise ValueError(f"intrinsics must be 'default', 'calibrated' or (fx, fy, cx, cy); got {intrinsics!r}.")
    return Scenes(store, _frames, intrinsics=intrinsics)


def _lens(reader: Reader, name: str, intrinsics: Intrinsics) -> Lens:
    text = f"{' '.join(reader.lines(name)[:3])} {reader.store.where(name)}"
    kinect = re.search("freiburg([123])", text)
    if intrinsics == "calibrated" and not kinect:
        raise reader.error(name, "nothing says which Kinect took it", "Give intrinsics=(fx, fy, cx, cy).")
    if intrinsics is None and not kinect:
        reader.warnings.append(f"{name} is not one of TUM's own, so f = 525 is a guess. Give intrinsics=.")
    if intrinsics is None or isinstance(intrinsics, str):
        return lens_from_opencv(_CALIBRATED[kinect[1]] if kinect and intrinsics == "calibrated" else _DEFAULT, _SIZE)
    return lens_from_opencv(intrinsics)


def _timed_files(reader: Reader, scene: str, name: str) -> tuple[Array, list[str]]:
    """Returns the time stamps and file names of a list such as `rgb.txt`, sorted by time."""
    lines = (line.split(maxsplit=1) for line in reader.lines(scene + name) if line and not line.startswith("#"))
    with reader.blaming(scene + name):
        entries = sorted((float(time), path) for time, path in lines)
    if not entries:
        raise reader.error(scene + name, "it lists no file")
    found = moved(reader.store, scene, [path for _, path in entries])
    return np.array([time for time, _ in entries]), [found.get(path) or plain(scene, path) for _, path in entries]


def _pose_at(track: Array, time: float) -> Array | None:
    """Interpolates rows of time, position and quaternion (x, y, z, w). Returns None outside them or in a gap."""
    before, after = track[:, 0].searchsorted(time, "right") - 1, track[:, 0].searchsorted(time)
    if before < 0 or after == len(track) or (gap := track[after, 0] - track[before, 0]) > _LONGEST_GAP_SECONDS:
        return None
    first, second = track[before, 1:], track[after, 1:].copy()
    second[3:] *= math.copysign(1, first[3:] @ second[3:])
    *position, x, y, z, w = first + (second - first) * ((time - track[before, 0]) / gap if gap else 0)
    return from_quaternion((w, x, y, z), position)


def _frames(reader: Reader, intrinsics: Intrinsics) -> Iterator[Frame]:
    for match in reader.matching(_COLOUR):
        scene = match[1] or ""
        if f"{scene}groundtruth.txt" not in reader.store.names:
            reader.warnings.append(f"{scene} is left out, since it has no groundtruth.txt.")
            reader.pass_over(LEFT_OUT, scene)
            continue
        lens, track = _lens(reader, match[0], intrinsics), reader.rows(f"{scene}groundtruth.txt", 8)
        track = np.asfortranarray(track[np.argsort(track[:, 0], kind="stable")])
        has_depth = f"{scene}depth.txt" in reader.store.names
        depth_times, depths = _timed_files(reader, scene, "depth.txt") if has_depth else (np.zeros(0), [])
        for number, (time, image) in enumerate(zip(*_timed_files(reader, scene, "rgb.txt"), strict=True)):
            nearest = abs(depth_times - time).argmin() if depths else 0
            if depths and abs(depth_times[nearest] - time) > _DEPTH_SECONDS:
                reader.leave_out(f"no depth is within {_DEPTH_SECONDS} s of them", image)
            elif (pose := _pose_at(track, time)) is None:
                reader.leave_out("they are outside the track, or in a gap of it", image)
            else:
                depth = reader.optional(depths[nearest], image) if depths else None
                yield Frame(scene[:-1], image, pose, lens, depth, depth_scale=_DEPTH_UNIT, number=number)


LAYOUT = posed(
    "tum_rgbd",
    detect,
    open,
    "it has rgb.txt and groundtruth.txt",
    passes_over={
        "depth that is not the nearest to any picture": r"(.*/)?depth/[\d.]+\.png",
        "other sensors, and times paired beforehand": r"(.*/)?(accelerometer|associat\w+)\.txt",
    },
)
