"""Refuses a posed dataset that lacks a file which its layout needs, so that it is not read as plain pictures."""

from __future__ import annotations

import re
from typing import NamedTuple, NoReturn

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.pictures import pairs
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, sniffed
from viewgrain.grain_sources.stores.store import Store


class _Part(NamedTuple):
    """A file that shows a layout. Paths start from the first group of `pattern`, and may use its other groups."""

    layout: str
    pattern: str
    needs: str
    """The files and folders that belong with it."""
    content: bytes = b""
    """What its start must hold."""
    beside: str = ""
    """If other datasets have such a file too, the files and folders of which one must be there."""


_MATRIX = rb"\A\W*(\S+\s+){12}(-?0[.0e+]*\s+){3}1"
_PARTS = (
    _Part("colmap", r"((?:.*/)?sparse/\d+/)(?:cameras|images|points3D)\.(bin|txt)", r"cameras.\2 images.\2"),
    _Part("colmap", r"(.*/)?points3D\.(bin|txt)", r"cameras.\2 images.\2", beside=r"cameras.\2 images.\2"),
    _Part("colmap", r"(.*/)?cameras\.txt", "images.txt", b"# Camera list"),
    _Part("colmap", r"(.*/)?images\.txt", "cameras.txt", b"# Image list"),
    _Part("colmap", r"((?:.*/)?sparse/)(?:cameras|images|points3D)\.bin", "cameras.bin images.bin"),
    _Part("co3d", r"(.*/)?sequence_annotations\.jgz", "frame_annotations.jgz"),
    _Part("gobjaverse", r"((?:.*/)?(\d{5})/)\2_nd\.exr", r"\2.json"),
    _Part("idr", r"(.*/)?cameras(?:_sphere)?\.npz", "image/", b"world_mat"),
    _Part("mvsnet", r"(.*/)?[^/]+/\d{8}_cam\.txt", "cams/ images/", b"extrinsic"),
    _Part("mvsnet", r"(.*/)?(?:Rectified|Cleaned)/scan\w+/(?:rect|clean)_\w+\.png", "Cameras/ Rectified/"),
    _Part("replica", r"(.*/)?traj(?:_w_c)?\.txt", "traj.txt results/", _MATRIX, "rgb/rgb_ results/"),
    _Part("replica", r"(.*/)?results/depth\d{6}\.png", "traj.txt", beside="results/frame"),
    _Part("scannet", r"(.*/)?pose/[^/]+\.txt", "color/ intrinsic/intrinsic_color.txt", _MATRIX, "color/ intrinsic"),
    _Part("srn", r"(.*/)?poses/[^/]+\.txt", "pose/ intrinsics.txt", _MATRIX, "calibration/"),
    _Part("seven_scenes", r"(.*/)?(frame-\d{6})\.(?:pose\.txt|depth\.png)", r"\2.color.png \2.pose.txt"),
    _Part("tartanair", r"(.*/)?image_(left|right|[lr]cam_[a-z]+)/\d{6}_\2\.png", r"pose_\2.txt"),
    _Part(
        "tum_rgbd",
        r"(.*/)?(?:rgb|depth|groundtruth)\.txt",
        "rgb.txt groundtruth.txt",
        rb"# timestamp|\.\d+ (rgb|depth)/",
    ),
)
# Files that occur once for a scene are found by their endings. A spread of the names meets those for each view.
_ENDINGS = (
    *("eras.bin", "eras.txt", "ages.bin", "ages.txt", "3D.bin", "3D.txt", ".jgz", ".npz", "traj.txt", "_w_c.txt"),
    *("rgb.txt", "epth.txt", "ruth.txt"),
)
_FILES = CameraFiles(r".*\.(bin|txt|jgz|npz|exr|png)", *_ENDINGS)


def _missing(store: Store) -> str | None:
    for name in (found[0] for found in _FILES.some(store)):
        for part in _PARTS:
            if not (match := re.fullmatch(part.pattern, name)):
                continue
            needed, beside = (
                [(match[1] or "") + path for path in match.expand(each).split()] for each in (part.needs, part.beside)
            )
            absent = " and ".join(repr(path) for path in needed if not store.names.starting_with(path))
            if not absent or (beside and not any(map(store.names.starting_with, beside))):
                continue
            if not part.content or re.search(part.content, sniffed(store.read(name)[:2000])):
                return f"it has {name!r}, like posed views, but lacks {absent}, which the layout {part.layout} needs"
    return None


def detect(store: Store) -> bool | Fit:
    return Fit(Evidence.NAMES, cause) if (cause := _missing(store)) else False


def open(store: Store) -> NoReturn:
    plain = "pairs" if pairs.detect(store) else "pictures"
    remedy = f"Add what it lacks, or read its own form with vg.register_layout. Without cameras, pass layout={plain!r}."
    raise DataError(store.path, _missing(store) or "it has no camera files", remedy)


LAYOUT = Layout(
    "incomplete_scene", detect, open, evidence=Evidence.NAMES, refines=("pairs", "captions", "webdataset", "label_file")
)
