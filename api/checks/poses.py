"""`viewgrain check` on pose data: do the meshes, in their poses, fit the boxes, the masks and the depth?"""

from __future__ import annotations

import collections
import contextlib
import math
from typing import NamedTuple

import cv2
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, plain_text
from viewgrain.core.view import View
from viewgrain.grain_sources.source import Source, spread
from viewgrain.meshes.mesh import Mesh
from viewgrain.meshes.silhouettes import CastMask, Placed
from viewgrain.transforms.pose.grid import is_set
from viewgrain.transforms.undistort import Undistort

_RECORDS_PER_OBJECT = 12
# One or two instances may be odd ones, so they must be this many times over a limit.
_FEWEST, _BEYOND_DOUBT = 3, 3
# Real annotations are within 2% of the box, 3% of the mask and 1% of the distance.
_LIMITS = {"box": 0.06, "mask": 0.12, "depth": 0.04}
_WORDS = {
    "box": "boxes are {:.1%} of their size from the mesh's outline",
    "mask": "masks differ from its silhouette in {:.1%} of their pixels",
    "depth": "depth is {:.2%} from its surface",
}


class _Measurement(NamedTuple):
    errors: dict[str, float]
    depth_ratio: float | None


def report(source: Source) -> bool:
    """Prints a verdict, and the objects that do not fit. Returns whether all of them fit."""
    labels, passed, is_sure = source.labels, True, True
    measurements, misfits = list[_Measurement](), {}
    assert labels is not None
    for label in np.unique(labels).tolist():
        name = source.class_names[label] if source.class_names else f"label {label}"
        records, views = np.flatnonzero(labels == label), []
        for place in spread(len(records), _RECORDS_PER_OBJECT):
            with contextlib.suppress(DataError):  # Bad records are listed already.
                (view := source[records[place]]).verify()
                views += [Undistort().map(view)] if "rotation" in view else []
        try:
            own = [_measure(view, view["rotation"]) for view in views]
        except DataError as error:
            print(error)
            passed = False
            continue
        measurements += own
        if _beyond_the_limits(own, 1 if len(own) >= _FEWEST else _BEYOND_DOUBT):
            misfits[name] = views, own
        elif errors := _beyond_the_limits(own):
            is_sure, measured = False, f"{_in_words(errors)}, but {len(own)} instance(s) are too little evidence"
            print(plain_text(f"{name}: cannot tell; {measured}."))
    for name, (views, own) in misfits.items():
        cause = _cause(views, own, _depth_remedy(source, measurements))
        print(plain_text(f"{name} does not fit: {_in_words(_beyond_the_limits(own))}. {cause}"))
        passed = False
    medians = _medians(measurements)
    if passed and not medians:
        print("Poses: cannot tell, since there are no annotated boxes, masks or depth to compare them with.")
    elif passed and is_sure:
        print(f"Poses and meshes fit, over {len(measurements):,} instances (medians): {_in_words(medians)}.")
    return passed


def _medians(measurements: list[_Measurement]) -> dict[str, float]:
    errors = collections.defaultdict(list)
    for measurement in measurements:
        for name, error in measurement.errors.items():
            errors[name].append(error)
    return {name: float(np.median(values)) for name, values in errors.items()}


def _beyond_the_limits(measurements: list[_Measurement], times: float = 1) -> dict[str, float]:
    return {name: error for name, error in _medians(measurements).items() if error > times * _LIMITS[name]}


def _in_words(errors: dict[str, float]) -> str:
    return "; ".join(_WORDS[name].format(error) for name, error in errors.items())


def _measure(view: View, rotation: Array) -> _Measurement:
    def whole(name: str) -> Array:
        pixels: Array = view[name].on_canvas(view.size)
        return pixels

    (height, width), errors, ratio = view.size, {}, None
    placed = Placed(view["mesh"], rotation, view["translation"])
    depth = placed.depth(view["camera"].K, np.arange(width) + 0.5, np.arange(height) + 0.5)
    cast, box = depth > 0, view["box"].xyxy
    if not view["box_is_derived"] and 0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height:
        x, y, columns, rows = cv2.boundingRect(cast.view(np.uint8))
        # One pixel of slack, since renderers disagree on where a pixel's centre is.
        errors["box"] = max(0, abs(box - (x, y, x + columns, y + rows)).max() - 1) / (box[2:] - box[:2]).max()
    if "mask" in view and not isinstance(view["mask"], CastMask) and ((mask := is_set(whole("mask"))) | cast).any():
        errors["mask"] = (mask ^ cast).sum() / (mask | cast).sum()
    if "depth" in view and "mask_visib" in view:
        stored = whole("depth")
        if (both := cast & (stored > 0) & is_set(whole("mask_visib"))).any():
            ratio = float(np.median(depth[both] / stored[both]))
            errors["depth"] = abs(1 / ratio - 1)
    return _Measurement(errors, ratio)


def _depth_remedy(source: Source, measurements: list[_Measurement]) -> str:
    """Returns the advice for depth that is off. A factor is given only if it mends nearly all objects' instances."""
    ratios = np.array([measurement.depth_ratio for measurement in measurements if measurement.depth_ratio] or [1])
    ratio = float(np.median(ratios))
    is_mended = np.mean(abs(ratio / ratios - 1) <= _LIMITS["depth"]) > 0.75 and abs(ratio - 1) > _LIMITS["depth"]
    if len(ratios) < _FEWEST or not is_mended:
        return "No one factor was found to mend the depth. Check depth_scale in scene_camera.json, and cam_t_m2c."
    scale = ratio * math.prod(each.get("depth_scale", 1) for each in source.catalog.corrections[-1:])
    return f"Depth times {ratio:.3g} fits: correct depth_scale in scene_camera.json, or pass depth_scale={scale:.3g}."


def _cause(views: list[View], measurements: list[_Measurement], depth_remedy: str) -> str:
    """Returns the most likely cause of the misfit, with its remedy."""
    mesh: Mesh = views[0]["mesh"]
    listed, extent = max(mesh.info.get(f"size_{axis}", 0) for axis in "xyz"), 1000 * mesh.extent.max()
    if listed and not 0.9 < extent / listed < 1.1:
        return f"Its mesh is {extent:.4g} long, and models_info.json says {listed:.4g} mm: check the mesh and its unit."
    if _beyond_the_limits(measurements).keys() == {"depth"}:
        return depth_remedy
    if not _beyond_the_limits([_measure(view, view["rotation"].T) for view in views]):
        return "The transposed rotations fit: cam_R_m2c must be written row by row."
    return "Check that the mesh is the one that was annotated, and that cam_t_m2c is in millimetres."
