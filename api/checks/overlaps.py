"""Finds pairs of overlapping views and their correspondences, for checking and drawing geometry."""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple, cast

import cv2
import numpy as np

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.raster import Raster
from viewgrain.core.groups import Groups
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.source import Source, spread

_SCENES, _PAIRS, _FEWEST_PAIRS = 4, 12, 4
_BEST_ANGLE = 15
_FARTHEST_FRAME = 8
_LONGEST_SIDE, _NOISE_REACH = 1000, 4
_FEWEST_MATCHES = 20


class Shot(NamedTuple):
    """A view's camera, with its picture and any depth as arrays."""

    camera: Camera
    image: Array
    depth: Array | None


def shot(view: View, longest_side: int = _LONGEST_SIDE) -> Shot:
    height, width = (max(1, round(side * min(1, longest_side / max(view.size)))) for side in view.size)
    view = View.of({name: view[name] for name in ("image", "camera", "depth") if isinstance(view.get(name), Field)})
    view = view.warped(Warp.resize(view.size, (height, width)))
    depth = view["depth"].on_canvas(view.size) if isinstance(view.get("depth"), Raster) else None
    return Shot(view["camera"], view["image"].on_canvas(view.size), depth)


def blurred(shot: Shot) -> Array:
    """Returns the picture's brightness, without the detail that blur or a small error would change."""
    return np.asarray(cv2.GaussianBlur(shot.image.mean(axis=2, dtype=np.float32), (0, 0), max(shot.image.shape) / 200))


def inner(depth: Array) -> Array:
    """Returns where there is depth, without the rim, which some renderers blend with the background's 0."""
    return np.asarray(cv2.erode((depth > 0).astype(np.uint8), np.ones((3, 3))) > 0)


def noise(shot: Shot) -> float:
    """Returns the median relative distance of a depth value from the plane through pixels to its left and right."""
    depth = cast(Array, shot.depth)
    left, middle, right = (depth[:, start :: 3 * _NOISE_REACH] for start in _NOISE_REACH * np.arange(3))
    left, middle, right = (each[:, : right.shape[1]].ravel() for each in (left, middle, right))
    present = (left > 0) & (middle > 0) & (right > 0)
    errors = abs(middle[present] * (1 / left[present] + 1 / right[present]) / 2 - 1)
    return float(np.median(errors)) if len(errors) else 0.0


def _angles_between(rotations: Array, others: Array) -> Array:
    return np.asarray(np.degrees(np.arccos((((rotations * others).sum(axis=(1, 2)) - 1) / 2).clip(-1, 1))))


def _best_listed(groups: Groups, members: Array, own: int) -> int | None:
    """Returns the best partner of `members[own]` by the scene's covisibility or pair list, or None."""
    frames, group, scores = groups.frames(members), groups.of.item(members[0]), np.zeros(len(members))
    with contextlib.suppress(DataError, IndexError):  # The check of the scenes' files reports it.
        if (matrix := groups.matrix("covisibility", group)) is not None:
            scores = np.minimum(matrix[frames[own], frames], matrix[frames, frames[own]])
            scores *= scores < 0.8 * scores[own]  # A view from the same place tests nothing.
        elif (pairs := groups.array("pairs", group)) is not None:
            listed = dict(pairs[pairs[:, 0] == frames[own], 1:].tolist())
            scores = np.array([listed.get(frame, 0) for frame in frames.tolist()])
    scores[own] = 0
    return int(members[scores.argmax()]) if scores.max() > 0 else None


def partner(groups: Groups, record: int) -> int | None:
    """Returns another record of the same scene that probably overlaps `record`, or None if there is no other.

    Without covisibility or a pair list, it goes by the angle of the relative rotation, which none of the usual
    convention mistakes changes.
    """
    members = groups.members(groups.of[record])
    if len(members) < 2:
        return None
    own, places = int(np.argmax(members == record)), np.arange(len(members))
    if (listed := _best_listed(groups, members, own)) is not None:
        return listed
    rotations = groups.poses(members)[:, :, :3]
    rotations = rotations / np.linalg.norm(rotations, axis=1, keepdims=True)
    angles = _angles_between(rotations, rotations[own])
    near = places[(places != own) & (abs(places - own) <= _FARTHEST_FRAME)]
    # In a video, a camera that looks the same way much later may be in another room.
    is_video = np.median(_angles_between(rotations[1:], rotations[:-1])) < _BEST_ANGLE / 3
    candidates = near if is_video else places[places != own]
    if angles[candidates].max() < _BEST_ANGLE:
        return int(members[near[np.argmax(abs(near - own))]])
    return int(members[candidates[np.argmin(abs(angles[candidates] - _BEST_ANGLE))]])


def overlapping(source: Source) -> dict[int, list[tuple[int, int]]]:
    """Returns a few pairs of records for each of a few scenes, by scene number."""
    groups = Groups(source)
    numbers = np.flatnonzero(np.bincount(groups.of) > 1)
    scenes, found = numbers[spread(len(numbers), _SCENES)].tolist(), {}
    for scene in scenes:
        members = groups.members(scene)
        pairs = (
            (record, partner(groups, record))
            for record in members[spread(len(members), max(_PAIRS // len(scenes), _FEWEST_PAIRS))].tolist()
        )
        chosen = {(min(a, b), max(a, b)) for a, b in pairs if b is not None}
        # In a small scene, views choose each other, or all choose the same one.
        if len(chosen) < _FEWEST_PAIRS - 1 or set.intersection(*map(set, chosen)):
            chosen |= set(itertools.pairwise(members[:_FEWEST_PAIRS].tolist()))
        found[scene] = sorted(chosen)
    return found


def on_plane(camera: Camera, pixels: Array) -> Array:
    """Returns the undistorted rays (N, 3), with z = 1, through pixel positions (N, 2)."""
    rays = np.stack(lens.directions(pixels[:, 0], pixels[:, 1], camera.K, camera.distortion), axis=-1)
    return np.asarray(rays / rays[:, 2:])


def matches(first: Shot, second: Shot) -> tuple[Array, Array] | None:
    """Returns the pixel positions of SIFT matches in both pictures, or None if there are too few. No pose is used."""
    sift = cv2.SIFT.create(4000)
    found = [sift.detectAndCompute(cv2.cvtColor(each.image, cv2.COLOR_RGB2GRAY), None) for each in (first, second)]
    if min(len(points) for points, _ in found) < _FEWEST_MATCHES:
        return None
    nearest = cv2.BFMatcher().knnMatch(found[0][1], found[1][1], k=2)
    kept = [best for best, runner_up in nearest if best.distance < 0.75 * runner_up.distance]
    if len(kept) < _FEWEST_MATCHES:
        return None
    # OpenCV puts the first pixel's centre at 0.
    a = np.array([found[0][0][match.queryIdx].pt for match in kept]) + 0.5
    b = np.array([found[1][0][match.trainIdx].pt for match in kept]) + 0.5
    ideal = [on_plane(each.camera, points)[:, :2] * each.camera.K[0, 0] for each, points in ((first, a), (second, b))]
    inliers = cv2.findFundamentalMat(ideal[0], ideal[1], cv2.FM_RANSAC, 1.5, 0.999)[1]
    agree = np.zeros(len(a), bool) if inliers is None else inliers.ravel() > 0
    return (a[agree], b[agree]) if agree.sum() >= _FEWEST_MATCHES else None


def essential(second_from_first: Array) -> Array:
    return np.asarray(np.cross(second_from_first[:3, 3], second_from_first[:3, :3].T).T)
