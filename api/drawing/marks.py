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
from viewgrain.core.fields.flow import flow_to_rgb

PALETTE: list[Colour] = [(230, 25, 75), (0, 130, 200), (60, 180, 75), (245, 130, 48), (145, 30, 180), (0, 175, 175)]
_GREY, _PAPER = (175, 175, 175), (246, 246, 246)
_INK = (40, 40, 40)
_SUBPIXEL_BITS, _AXIS_PIXELS, _ARROW_GAP = 4, 22, 20


def _fixed_point(points: Array) -> Array:
    """Converts positions for OpenCV, which draws in fixed point with the first pixel's centre at 0."""
    return np.asarray(np.rint((points.clip(-1e5, 1e5) - 0.5) * 2**_SUBPIXEL_BITS), np.int32)


def _line(picture: Array, points: Any, colour: Colour, width: int = 1) -> None:
    cv2.polylines(picture, [_fixed_point(np.asarray(points))], False, colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)


def dot(picture: Array, point: Array, colour: Colour, radius: int = 4) -> None:
    centre = _fixed_point(point).tolist()
    for reach, shade in ((radius + 1, (255, 255, 255)), (radius, colour)):
        cv2.circle(picture, centre, reach << _SUBPIXEL_BITS, shade, -1, cv2.LINE_AA, _SUBPIXEL_BITS)


def overlay(image: Array, masks: Sequence[Array], boxes: Sequence[Array], points: Sequence[Array] = ()) -> Array:
    """Returns a copy of the picture with each mask's regions tinted and outlined, and the boxes and points drawn."""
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
    for point in (each for array in points for each in array.reshape(-1, 2) if np.isfinite(each).all()):
        dot(picture, point, PALETTE[0], radius=2)
    return picture


def flow_arrows(flow: Array, full_length: float) -> Array:
    """Returns the flow in colour, with a grid of its vectors drawn at their true length."""
    flow = np.nan_to_num(flow, posinf=0, neginf=0)
    picture = flow_to_rgb(flow, full_length)
    for y, x in itertools.product(*(range(_ARROW_GAP // 2, side, _ARROW_GAP) for side in flow.shape[:2])):
        start = np.array([x, y]) + 0.5
        _line(picture, [start, start + flow[y, x]], _INK)
        cv2.circle(picture, (x, y), 1, _INK, -1)
    return picture


def depth_colours(depth: Array, near: float, far: float) -> Array:
    """Colours a depth map: near is yellow, far is purple, and missing depth is grey."""
    shade = (255 * (far - depth) / max(far - near, 1e-9)).clip(0, 255).astype(np.uint8)
    colours = cv2.applyColorMap(shade, cv2.COLORMAP_VIRIDIS)[..., ::-1]
    return np.where(depth[..., None] > 0, colours, np.uint8(235))


def depth_limits(depths: Sequence[Array]) -> tuple[float, float]:
    """Returns (near, far) for a colour scale, ignoring outliers such as sky, even if they are a fifth of the pixels."""
    present = np.log(np.concatenate([np.ones(0), *(depth[overlaps.inner(depth)] for depth in depths)]))
    if not len(present):
        return 0, 1
    near, far = np.exp(np.percentile(present[_are_inliers(present)], (1, 99)))
    return near, far


def _are_inliers(values: Array) -> Array:
    """Returns which values lie within Tukey's fences, computed along the first axis."""
    low, high = np.percentile(values, (25, 75), axis=0)
    return np.asarray((values >= low - 2 * (high - low)) & (values <= high + 2 * (high - low)))


def depth_scale(near: float, far: float, width: int) -> Array:
    """Returns a labelled colour bar for `depth_colours`."""
    picture, values = np.full((34, width, 3), 255, np.uint8), np.linspace(near, far, width)
    picture[:14] = depth_colours(np.maximum(values, 1e-9)[None], near, far)
    for x in np.linspace(0, width - 1, 5).astype(int).tolist():
        picture[14:19, x] = _INK
        text = f"{values[x]:.3g}"
        _write(picture, text, (min(max(x - 3.5 * len(text), 2), width - 7.5 * len(text)), 30), _INK)
    return picture


def _write(picture: Array, text: str, place: Any, colour: Colour) -> None:
    cv2.putText(picture, text, (int(place[0]), int(place[1])), cv2.FONT_HERSHEY_SIMPLEX, 0.4, colour, 1, cv2.LINE_AA)


def _draw_axes_and_scale(picture: Array, basis: Array, zoom: float) -> None:
    """Draws the world's axes in the lower left corner, and a scale bar in the lower right."""
    height, width = picture.shape[:2]
    corner = np.array([_AXIS_PIXELS + 12, height - _AXIS_PIXELS - 12])
    for name, direction, colour in zip("xyz", basis[:2].T, (PALETTE[0], PALETTE[2], PALETTE[1]), strict=True):
        _line(picture, [corner, corner + _AXIS_PIXELS * direction], colour, 2)
        _write(picture, name, corner + (_AXIS_PIXELS + 7) * direction + (-3, 4), colour)
    power = 10 ** np.floor(np.log10(most := width / 4 / zoom))
    length = max(step * power for step in (1, 2, 5) if step * power <= most * (1 + 1e-9))
    left, right, y = width - 10 - length * zoom, width - 10, height - 10
    _line(picture, [(left, y - 4), (left, y), (right, y), (right, y - 4)], _INK)
    _write(picture, f"{length:g}", ((left + right) / 2 - 3.5 * len(f"{length:g}"), y - 5), _INK)


def _cloud(shots: Sequence[Shot]) -> tuple[Array, Array]:
    points, colours = [np.empty((0, 3))], [np.empty((0, 3), np.uint8)]
    for shot in shots:
        if shot.depth is not None:
            rows, columns = np.nonzero(overlaps.inner(shot.depth))
            points.append(shot.camera.unproject(np.stack([columns, rows], axis=1) + 0.5, shot.depth[rows, columns]))
            colours.append(shot.image[rows, columns])
    return np.concatenate(points), np.concatenate(colours)


def frusta(poses: Array, shots: Mapping[int, Shot], size: Size, elevation: float, listed: Array | None = None) -> Array:
    """Draws a scene's cameras from `elevation` degrees above. Those in `shots` are coloured and show their points.

    Args:
        poses: The top three rows of each `world_from_camera`, as (N, 3, 4).
        shots: The views to highlight, by their index in `poses`.
        listed: The scene's own point cloud, as (M, 6) positions and colours.
    """
    positions, (points, colours) = poses[:, :, 3], _cloud(list(shots.values()))
    if listed is not None:
        listed = listed[np.isfinite(listed).all(axis=1)]
        points, colours = (
            np.concatenate([points, listed[:, :3]]),
            np.concatenate([colours, listed[:, 3:].astype(np.uint8)]),
        )
    usual = points[_are_inliers(points).all(axis=1)] if len(points) else points
    # No layout says which way is up, so this takes the mean of the cameras' up vectors.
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
    extent = np.ptp(positions, axis=0).max() or (np.ptp(usual, axis=0).max() if len(usual) else 0) or 1
    corners *= 0.1 * extent / np.linalg.norm(corners[0])
    shapes = np.concatenate([positions[:, None], positions[:, None] + corners @ poses[:, :, :3].swapaxes(1, 2)], axis=1)

    flat, cloud = (shapes @ basis.T)[..., :2], points @ basis.T
    spans = [np.percentile(usual @ basis[:2].T, (2, 98), axis=0)] if len(usual) else []
    framed = np.concatenate([flat.reshape(-1, 2), *spans])
    low, high = framed.min(axis=0), framed.max(axis=0)
    zoom = 0.84 * (size[::-1] / (high - low + 1e-9)).min()

    def placed(xy: Array) -> Array:
        return np.asarray((xy - (low + high) / 2) * zoom + np.array(size[::-1]) / 2)

    picture = np.full((*size, 3), _PAPER, np.uint8)
    farthest_first = np.argsort(-cloud[:, 2])
    x, y = placed(cloud[farthest_first, :2]).clip(-1, 1e5).astype(int).T
    inside = (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0])
    x, y, colours = x[inside], y[inside], colours[farthest_first[inside]]
    for across, down in np.ndindex((1, 1) if len(points) > 20_000 else (2, 2)):  # Few points get larger dots.
        picture[np.minimum(y + down, size[0] - 1), np.minimum(x + across, size[1] - 1)] = colours
    highlights = dict(zip(shots, itertools.cycle(PALETTE)))
    for number in [*(i for i in range(0, len(poses), 1 + len(poses) // 300) if i not in shots), *shots]:
        # The apex, the four corners, and a roof that marks the picture's top.
        _line(
            picture,
            placed(flat[number])[[0, 1, 2, 0, 3, 4, 0, 1, 4, 3, 2, 5, 1]],
            highlights.get(number, _GREY),
            1 + (number in shots),
        )
    _draw_axes_and_scale(picture, basis, zoom)
    return picture


def epipolar(first: Shot, second: Shot) -> tuple[Array, Array]:
    """Returns the first picture with a few points marked, and the second with their epipolar lines."""
    left, right = first.image.copy(), second.image.copy()
    grey = cv2.cvtColor(left, cv2.COLOR_RGB2GRAY)
    allowed = None if first.depth is None else cv2.erode((first.depth > 0).astype(np.uint8), np.ones((5, 5)))
    corners = cv2.goodFeaturesToTrack(grey, len(PALETTE), 0.001, min(grey.shape) / 14, mask=allowed)
    pixels = np.empty((0, 2)) if corners is None else corners.reshape(-1, 2) + 0.5
    baseline = np.linalg.norm(first.camera.world_from_camera[:3, 3] - second.camera.world_from_camera[:3, 3])
    local = second.camera.replace(world_from_camera=np.eye(4))
    widest = abs(overlaps.on_plane(local, np.array([[0.0, 0], right.shape[1::-1]]))[:, :2]).max(axis=0) * 1.1

    def seen(points: Array) -> Array:
        """Projects the points inside the second camera's field of view. Beyond it, a lens model can fold back."""
        points = points @ second.camera.camera_from_world[:3, :3].T + second.camera.camera_from_world[:3, 3]
        return local.project(points[(abs(points[:, :2]) < widest * points[:, 2:]).all(axis=1)])

    for pixel, colour in zip(pixels, PALETTE, strict=False):
        dot(left, pixel, colour)
        if len(curve := seen(first.camera.unproject(pixel, baseline * np.geomspace(1e-2, 1e4, 1500)))):
            _line(right, curve, colour)
        if first.depth is not None:
            for landed in seen(first.camera.unproject(pixel[None], first.depth[int(pixel[1]), int(pixel[0])])):
                dot(right, landed, colour)
    return left, right
