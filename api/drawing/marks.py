"""The panels that `viewgrain show` draws: overlays, depth, camera frusta and epipolar lines."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from viewgrain.checks import overlaps
from viewgrain.checks.overlaps import Shot
from viewgrain.core.arrays import Array, Colour, Size
from viewgrain.core.fields.camera import Camera

PALETTE: list[Colour] = [(230, 25, 75), (0, 130, 200), (60, 180, 75), (245, 130, 48), (145, 30, 180), (0, 175, 175)]
_GREY, _PAPER = (175, 175, 175), (246, 246, 246)
_SUBPIXEL_BITS = 4


def _fixed(points: Array) -> Array:
    """OpenCV draws in fixed point, with the first pixel's centre at 0."""
    return np.asarray(np.rint((points.clip(-1e5, 1e5) - 0.5) * 2**_SUBPIXEL_BITS), np.int32)


def _line(picture: Array, points: Any, colour: Colour, width: int = 1) -> None:
    cv2.polylines(picture, [_fixed(np.asarray(points))], False, colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)


def _dot(picture: Array, point: Array, colour: Colour) -> None:
    for radius, shade in ((5, (255, 255, 255)), (4, colour)):
        cv2.circle(picture, _fixed(point).tolist(), radius << _SUBPIXEL_BITS, shade, -1, cv2.LINE_AA, _SUBPIXEL_BITS)


def overlay(image: Array, masks: Sequence[Array], boxes: Sequence[Array]) -> Array:
    """The picture with each mask's regions tinted and outlined, and the boxes drawn."""
    picture, colours = image.copy(), itertools.cycle(PALETTE[2:] + PALETTE[:2])
    for mask in masks:
        labels = mask.reshape(*image.shape[:2], -1).max(axis=-1)
        values = np.unique(labels[labels != 0])
        for region in (labels == value for value in values) if len(values) <= 32 else [labels != 0]:
            colour = next(colours)
            picture[region] = 0.75 * picture[region] + 0.25 * np.array(colour)
            picture[region & (cv2.erode(region.astype(np.uint8), np.ones((3, 3))) == 0)] = colour
    for x0, y0, x1, y1 in (box for array in boxes for box in array.reshape(-1, 4)):
        _line(picture, [(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], PALETTE[3])
    return picture


def depth_colours(depth: Array, near: float, far: float) -> Array:
    """Near is yellow and far is purple. No depth is grey."""
    shade = (255 * (far - depth) / max(far - near, 1e-9)).clip(0, 255).astype(np.uint8)
    colours = cv2.applyColorMap(shade, cv2.COLORMAP_VIRIDIS)[..., ::-1]
    return np.where(depth[..., None] > 0, colours, np.uint8(235))


def _cloud(shots: Sequence[Shot]) -> tuple[Array, Array]:
    points, colours = [np.empty((0, 3))], [np.empty((0, 3), np.uint8)]
    for shot in shots:
        if shot.depth is not None:
            rows, columns = np.nonzero(overlaps.inner(shot.depth))
            points.append(shot.camera.unproject(np.stack([columns, rows], axis=1) + 0.5, shot.depth[rows, columns]))
            colours.append(shot.image[rows, columns])
    return np.concatenate(points), np.concatenate(colours)


def frusta(poses: Array, shots: Mapping[int, Shot], size: Size, elevation: float) -> Array:
    """All of a scene's cameras, from `elevation` degrees above. Those in `shots` are coloured, with their points.

    Args:
        poses: (N, 3, 4).
        shots: By place in `poses`.
    """
    positions, (points, colours) = poses[:, :, 3], _cloud(list(shots.values()))
    # No layout says which way is up, so it is the cameras' own mean.
    up = -poses[:, :, 1].mean(axis=0) - 1e-3 * poses[0, :, 1]
    up /= np.linalg.norm(up)
    right = np.cross(poses[0, :, 2] + 0.6 * poses[0, :, 0], up)
    right /= np.linalg.norm(right) + 1e-12
    tilt, away = np.radians(elevation), np.cross(up, right)
    basis = np.stack([right, -np.cos(tilt) * up - np.sin(tilt) * away, np.cos(tilt) * away - np.sin(tilt) * up])

    camera = next(iter(shots.values())).camera
    height, width = camera.size or (1, 1)
    outline = np.array([[0, 0], [width, 0], [width, height], [0, height], [width / 2, -height / 4]], float)
    corners = overlaps.on_plane(Camera(camera.K), outline)
    extent = np.ptp(positions, axis=0).max() or (np.ptp(points, axis=0).max() if len(points) else 1)
    corners *= 0.1 * extent / np.linalg.norm(corners[0])
    shapes = np.concatenate([positions[:, None], positions[:, None] + corners @ poses[:, :, :3].swapaxes(1, 2)], axis=1)

    flat, cloud = (shapes @ basis.T)[..., :2], points @ basis.T
    framed = np.concatenate(
        [flat.reshape(-1, 2), *([np.percentile(cloud[:, :2], (2, 98), axis=0)] if len(cloud) else [])]
    )
    low, high = framed.min(axis=0), framed.max(axis=0)
    zoom = 0.92 * (size[::-1] / (high - low + 1e-9)).min()

    def placed(xy: Array) -> Array:
        return np.asarray((xy - (low + high) / 2) * zoom + np.array(size[::-1]) / 2)

    picture = np.full((*size, 3), _PAPER, np.uint8)
    farthest_first = np.argsort(-cloud[:, 2])
    x, y = placed(cloud[farthest_first, :2]).clip(-1, 1e5).astype(int).T
    inside = (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0])
    picture[y[inside], x[inside]] = colours[farthest_first][inside]
    highlights = dict(zip(shots, itertools.cycle(PALETTE)))
    for number in [*(i for i in range(0, len(poses), 1 + len(poses) // 300) if i not in shots), *shots]:
        # The apex, the four corners, and a roof that marks the picture's top.
        _line(
            picture,
            placed(flat[number])[[0, 1, 2, 0, 3, 4, 0, 1, 4, 3, 2, 5, 1]],
            highlights.get(number, _GREY),
            1 + (number in shots),
        )
    return picture


def epipolar(first: Shot, second: Shot) -> tuple[Array, Array]:
    """Dots on the first picture, and the lines on which the cameras say that they lie in the second."""
    left, right = first.image.copy(), second.image.copy()
    grey = cv2.cvtColor(left, cv2.COLOR_RGB2GRAY)
    allowed = None if first.depth is None else cv2.erode((first.depth > 0).astype(np.uint8), np.ones((5, 5)))
    corners = cv2.goodFeaturesToTrack(grey, len(PALETTE), 0.001, min(grey.shape) / 14, mask=allowed)
    pixels = np.empty((0, 2)) if corners is None else corners.reshape(-1, 2) + 0.5
    baseline = np.linalg.norm(first.camera.world_from_camera[:3, 3] - second.camera.world_from_camera[:3, 3])
    local = second.camera.replace(world_from_camera=np.eye(4))
    widest = abs(overlaps.on_plane(local, np.array([[0.0, 0], right.shape[1::-1]]))[:, :2]).max(axis=0) * 1.1

    def seen(points: Array) -> Array:
        """Only within the second camera's field of view: beyond it a lens model folds back."""
        points = points @ second.camera.camera_from_world[:3, :3].T + second.camera.camera_from_world[:3, 3]
        return local.project(points[(abs(points[:, :2]) < widest * points[:, 2:]).all(axis=1)])

    for pixel, colour in zip(pixels, PALETTE, strict=False):
        _dot(left, pixel, colour)
        if len(curve := seen(first.camera.unproject(pixel, baseline * np.geomspace(1e-2, 1e4, 1500)))):
            _line(right, curve, colour)
        if first.depth is not None:
            for landed in seen(first.camera.unproject(pixel[None], first.depth[int(pixel[1]), int(pixel[0])])):
                _dot(right, landed, colour)
    return left, right
