"""TartanAir v1 and v2: for each camera of a trajectory `pose_<camera>.txt`, and folders of pictures, depth and flow."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.downloads import overlaid
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.poses import from_quaternion
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.layouts.scenes.tartanair_flow import with_flow
from viewgrain.grain_sources.records import npy_rows
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_POSES = Marker(r"(.*/)?pose_(left|right|[lr]cam_(?:front|back|left|right|top|bottom))\.txt", ".txt")
_FRAME = re.compile(r"(^|/)(image|depth|seg)_(left|right|[lr]cam_[a-z]+)/\d{6}_\3[._]")
_MAIN_CAMERAS = ("left", "lcam_front")
_V1, _V2 = Lens(320, 320, 320, 240, (480, 640)), Lens(320, 320, 320, 320, (640, 640))
_SKY = 10_000


def detect(store: Store) -> bool:
    return any(
        store.names.starting_with(f"{'image_'.join(name[:-4].rsplit('pose_', 1))}/") for name in _POSES.first(store)
    )


def open(store: Store, *, cameras: str | Sequence[str] | None = None, flow: bool = True) -> Source:
    """Takes these options of `vg.open`.

    Args:
        cameras: Which to read, such as "left" or "lcam_front". By default all. Each is a group. The left front
            camera's is named `<trajectory>`, and any other's `<trajectory>/<camera>`.
        flow: False leaves out `flow` and `flow_valid`, which every view has if the download has any flow.
    """
    cameras = [cameras] if isinstance(cameras, str) else cameras
    scenes = Scenes(store, _frames, poses_as=("world_from_camera", "FRD"), decoders={"depth": _depth}, cameras=cameras)
    return with_flow(scenes, store) if flow else scenes


def _depth(data: bytes) -> Array:
    if data.startswith(npy_rows.SIGNATURE):
        depth = npy_rows.npy(data, "")
    else:
        rgba = codecs.parse(data).decode()
        if rgba.dtype != np.uint8 or rgba.shape[2:] != (4,):
            raise ValueError("TartanAir's depth is an 8-bit RGBA PNG")
        depth = cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGRA).view("<f4")[..., 0]
    return np.where(depth < _SKY, depth, 0)


def _frames(reader: Reader, cameras: Sequence[str] | None) -> Iterator[Frame]:
    # Each archive of a trajectory repeats its pose files, so the dict drops the duplicates.
    tracks = {match[0]: match.groups("") for match in reader.matching(_POSES)}
    if unknown := set(cameras or ()) - (known := {camera for _, camera in tracks.values()}):
        raise DataError(reader.store.path, f"it has no camera {min(unknown)!r}", f"Choose from {sorted(known)}.")
    for name, (folder, camera) in tracks.items():
        if cameras is not None and camera not in cameras:
            reader.pass_over(
                "other cameras, for cameras=", *(f"{folder}{kind}_{camera}/" for kind in ("image", "depth"))
            )
            continue
        if not (pictures := reader.pictures(f"{folder}image_{camera}/")):
            continue
        by_stem, is_v2 = {posixpath.splitext(picture)[0]: picture for picture in pictures}, "cam_" in camera
        scene = folder[:-1] if camera in _MAIN_CAMERAS else folder + camera
        for number, (*position, x, y, z, w) in enumerate(reader.rows(name, 7)):
            pose = from_quaternion((w, x, y, z), position)[:, [1, 2, 0, 3]]  # Stored as forward, right, down.
            stem = f"{camera}/{number:06d}_{camera}"
            image = by_stem.get(f"{folder}image_{stem}", f"{folder}image_{stem}.png")
            depth = reader.optional(f"{folder}depth_{stem}_depth.{'png' if is_v2 else 'npy'}", image)
            yield Frame(scene, image, pose, _V2 if is_v2 else _V1, depth)


LAYOUT = posed(
    "tartanair",
    detect,
    open,
    "it has a camera's pose file beside its image folder",
    passes_over={
        "segmentation, other sensors, and flow that is not asked for": r"(.*/)?(flow|seg|imu|lidar)(_\w+)?/.*"
    },
    gather=overlaid(lambda archive: any(map(_FRAME.search, archive.names.spaced(8)))),
)
