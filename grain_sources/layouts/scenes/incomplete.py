"""Refuses a posed dataset that lacks a file which its layout needs, so that it is not read as plain pictures."""

from __future__ import annotations

import re
from typing import NoReturn

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, sniffed
from viewgrain.grain_sources.stores.store import Store

_MATRIX = rb"\A\W*(\S+\s+){12}(-?0[.0e+]*\s+){3}1"
# A file that only this layout has, what its start must hold, and the files and folders that belong in group 1.
_PARTS = (
    ("colmap", r"((?:.*/)?sparse/(?:\d+/)?)(?:cameras|images)\.(bin|txt)", b"", r"cameras.\2 images.\2"),
    ("colmap", r"(.*/)?points3D\.(bin|txt)", b"", r"cameras.\2 images.\2"),
    ("co3d", r"(.*/)?sequence_annotations\.jgz", b"", "frame_annotations.jgz"),
    ("gobjaverse", r"((?:.*/)?(\d{5})/)\2_nd\.exr", b"", r"\2.json"),
    ("idr", r"(.*/)?cameras(?:_sphere)?\.npz", b"world_mat", "image/"),
    ("mvsnet", r"(.*/)?[^/]+/\d{8}_cam\.txt", b"extrinsic", "cams/ images/"),
    ("mvsnet", r"(.*/)?Rectified/scan\w+/rect_\w+\.png", b"", "Cameras/"),
    ("replica", r"(.*/)?traj(?:_w_c)?\.txt", _MATRIX, "traj.txt results/"),
    ("replica", r"(.*/)?results/depth\d{6}\.png", b"", "traj.txt"),
    ("scannet", r"(.*/)?poses?/[^/]+\.txt", _MATRIX, "color/ intrinsic/intrinsic_color.txt"),
    ("seven_scenes", r"(.*/)?(frame-\d{6})\.(?:pose\.txt|depth\.png)", b"", r"\2.color.png \2.pose.txt"),
    ("tartanair", r"(.*/)?image_(left|right|[lr]cam_[a-z]+)/\d{6}_\2\.png", b"", r"pose_\2.txt"),
    ("tum_rgbd", r"(.*/)?(?:rgb|depth|groundtruth)\.txt", rb"# timestamp|\d (rgb|depth)/", "rgb.txt groundtruth.txt"),
)
# Files that occur once for a scene are found by their endings. A spread of the names meets those for each view.
_ENDINGS = (
    *("eras.bin", "eras.txt", "ages.bin", "ages.txt", "3D.bin", "3D.txt", ".jgz", ".npz", "traj.txt", "_w_c.txt"),
    *("rgb.txt", "epth.txt", "ruth.txt"),
)
_FILES = CameraFiles(r".*\.(bin|txt|jgz|npz|exr|png)", *_ENDINGS)


def _missing(store: Store) -> str | None:
    for name in (found[0] for found in _FILES.some(store)):
        for layout, pattern, content, needed in _PARTS:
            if not (match := re.fullmatch(pattern, name)):
                continue
            parts = [(match[1] or "") + part for part in match.expand(needed).split()]
            absent = " and ".join(repr(part) for part in parts if not store.names.starting_with(part))
            if absent and (not content or re.search(content, sniffed(store.read(name)[:2000]))):
                return f"it has {name!r}, as posed views in the layout {layout} do, but lacks {absent}"
    return None


def detect(store: Store) -> bool | Fit:
    return Fit(Evidence.NAMES, cause) if (cause := _missing(store)) else False


def open(store: Store) -> NoReturn:
    remedy = "Restore what it lacks. For pictures without cameras, pass layout='pictures' or layout='pairs'."
    raise DataError(store.path, _missing(store) or "it has no camera files", remedy)


LAYOUT = Layout("incomplete_scene", detect, open, evidence=Evidence.NAMES, refines=("pairs", "captions", "webdataset"))
