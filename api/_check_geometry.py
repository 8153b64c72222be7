"""Whether the cameras fit the pictures, and if not, which of the usual mistakes explains it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from viewgrain import _pairs
from viewgrain._pairs import Shot
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources import reading
from viewgrain.grain_sources.source import Source

_POINTS_A_PAIR = 400
_LEAST_OVERLAP = 0.2
# How much smaller an error must be to count as better, and not as the same fit.
_CLEARLY = 2
_UNITS = (1e-4, 1 / 5000, 1e-3, 1 / 256, 1e-2, 0.0254, 0.1, 0.3048, 1, 10, 100, 1000)


class Guess(NamedTuple):
    """A way to read the files, relative to the way they were opened."""

    invert: bool = False
    swap_axes: bool = False
    ray_length: bool = False
    depth_scale: float = 1.0

    @property
    def changes(self) -> int:
        return sum(a != b for a, b in zip(self, Guess(), strict=True))

    def stored_as(self, present: Sequence[str]) -> tuple[str, str]:
        poses, axes = reading.POSES.index(present[0]) ^ self.invert, reading.AXES.index(present[1]) ^ self.swap_axes
        return reading.POSES[poses], reading.AXES[axes]


class _Method(NamedTuple):
    name: str
    tolerance: float
    noise: float
    """Errors below this are all equally good."""
    show: Callable[[float], str]


_BY_DEPTH = _Method("depth reprojection", 0.02, 0.0002, lambda error: f"{error:.2%} of the depth")
_BY_FEATURES = _Method("feature matches against epipolar lines", 2.0, 0.25, lambda error: f"{error:.2f} pixels")


class _Pair:
    def __init__(self, first: Shot, second: Shot, stored_as: tuple[str, str]) -> None:
        self._poses, self._stored_as = np.stack([s.camera.world_from_camera for s in (first, second)]), stored_as

    def second_from_first(self, guess: Guess) -> Array:
        stored = reading.to_stored(self._poses, *self._stored_as)
        first, second = reading.from_stored(stored, *guess.stored_as(self._stored_as))
        return np.asarray(np.linalg.inv(second) @ first)

    def error(self, guess: Guess) -> float:
        raise NotImplementedError


class _DepthPair(_Pair):
    """Points of the first view's depth map should land on the second's."""

    def __init__(self, first: Shot, second: Shot, stored_as: tuple[str, str]) -> None:
        super().__init__(first, second, stored_as)
        assert first.depth is not None
        assert second.depth is not None
        present = np.flatnonzero(first.depth)
        rows, columns = np.divmod(np.random.default_rng(0).choice(present, _POINTS_A_PAIR), first.depth.shape[1])
        self._rays = _pairs.on_plane(first.camera, np.stack([columns, rows], axis=1) + 0.5)
        self._depth, self._camera = first.depth[rows, columns], second.camera._with(world_from_camera=np.eye(4))
        self._maps = second.depth, second.depth * reading.ray_to_z(second.camera, *second.depth.shape)

    def error(self, guess: Guess) -> float:
        depth = self._depth * guess.depth_scale / (np.linalg.norm(self._rays, axis=1) if guess.ray_length else 1)
        pose, other = self.second_from_first(guess), self._maps[guess.ray_length]
        points = (self._rays * depth[:, None]) @ pose[:3, :3].T + pose[:3, 3]
        points = points[points[:, 2] > 1e-9]
        pixels = self._camera.project(points)
        inside = ((pixels > 0) & (pixels < other.shape[::-1])).all(axis=1)
        if inside.sum() < _LEAST_OVERLAP * _POINTS_A_PAIR:
            return np.inf
        seen = cv2.remap(other, (pixels[None, inside] - 0.5).astype(np.float32), None, cv2.INTER_LINEAR)[0]
        return float(np.median(abs(seen * guess.depth_scale / points[inside, 2] - 1)))


class _FeaturePair(_Pair):
    """Matched points should lie on each other's epipolar lines, and in front of both cameras."""

    def __init__(self, first: Shot, second: Shot, stored_as: tuple[str, str], matched: tuple[Array, Array]) -> None:
        super().__init__(first, second, stored_as)
        self._a, self._b = _pairs.on_plane(first.camera, matched[0]), _pairs.on_plane(second.camera, matched[1])
        self._focal = abs(second.camera.K[0, 0])

    def error(self, guess: Guess) -> float:
        pose = self.second_from_first(guess)
        turned, shift = self._a @ pose[:3, :3].T, pose[:3, 3]
        if np.linalg.norm(shift) < 1e-6 * abs(self._poses[:, :3, 3]).max() + 1e-12:  # A pure rotation has no lines.
            return float(np.median(np.linalg.norm(turned / turned[:, 2:] - self._b, axis=1)) * self._focal)
        # A ring of upright cameras has the same lines under swapped axes, but puts the points behind it.
        parallax = np.cross(self._b, turned)
        is_behind = (np.cross(shift, self._b) * parallax).sum(axis=1) < 0
        if np.mean(is_behind & (np.linalg.norm(parallax, axis=1) * self._focal > _BY_FEATURES.tolerance)) > 0.5:
            return np.inf
        lines = self._a @ _pairs.essential(pose).T
        return float(np.median(abs((lines * self._b).sum(axis=1)) / np.linalg.norm(lines[:, :2], axis=1)) * self._focal)


def _evidence(source: Source) -> tuple[_Method, Sequence[_Pair]]:
    shots = []
    for a, b in _pairs.overlapping(source):
        with contextlib.suppress(DataError):  # Bad records are listed by the first half of the check.
            shots.append((_pairs.shot(source[a]), _pairs.shot(source[b])))
    with_depth = [pair for pair in shots if all(shot.depth is not None and shot.depth.any() for shot in pair)]
    if with_depth:
        return _BY_DEPTH, [_DepthPair(*pair, source._stored_as) for pair in with_depth]
    matched = ((pair, _pairs.matches(*pair)) for pair in shots)
    return _BY_FEATURES, [_FeaturePair(*pair, source._stored_as, points) for pair, points in matched if points]


def _best_scale(error: Callable[[Guess], float], guess: Guess, present: float) -> Guess:
    """A search over eight orders of magnitude, then a round unit if one fits about as well."""
    scale = 1.0
    for reach, count in ((1e4, 93), (1.25, 23), (1.02, 21)):
        tries = scale * np.geomspace(1 / reach, reach, count)
        scale = float(min(tries, key=lambda other: error(guess._replace(depth_scale=other))))
    units = (unit / present for unit in _UNITS)
    return guess._replace(depth_scale=next((unit for unit in units if abs(scale / unit - 1) < 0.003), scale))


def report(source: Source) -> bool:
    """Prints the verdict. Returns False if the geometry is wrong, and True if it is right or cannot be tested."""
    if source.groups is None:
        print("Geometry: cannot tell which views belong together. For an LN3Diff LMDB, pass -o views_per_object=N.")
        return True
    method, pairs = _evidence(source)
    if not pairs:
        print("Geometry: cannot tell. No two views of a scene have depth, or enough features in common.")
        return True

    def error(guess: Guess) -> float:
        return float(np.sort([pair.error(guess) for pair in pairs])[(len(pairs) - 1) // 2])

    switches = (False, True)
    guesses = [Guess(*g) for g in itertools.product(switches, switches, switches[: 1 + (method is _BY_DEPTH)])]
    errors = {guess: error(guess) for guess in guesses}
    if method is _BY_DEPTH:
        # A unit that is far off hides which pose is right, so then every guess gets a search.
        best = min(errors, key=errors.__getitem__)
        for guess in [best] if errors[best] < method.tolerance else guesses:
            scaled = _best_scale(error, guess, source._depth_scale)
            errors[scaled] = error(scaled)
    good_enough = _CLEARLY * max(min(errors.values()), method.noise)
    fitting = [guess for guess in errors if errors[guess] <= min(good_enough, method.tolerance)]

    def shown(value: float) -> str:
        return f"a median error of {method.show(value)}" if value < np.inf else "no overlap"

    measured = f"{method.name} on {len(pairs)} pair(s) of views gives {shown(errors[Guess()])}"
    if Guess() in fitting:
        print(f"Geometry: good; {measured}.")
        return True
    print(f"Geometry: wrong; {measured}.")
    if not fitting:
        print(
            "Cannot tell why: no usual mistake explains it. Check the intrinsics, and that poses match their pictures."
        )
        return False
    best = min(fitting, key=lambda guess: (guess.changes, errors[guess]))
    causes, options = zip(*_corrections(best, source), strict=True)
    print(f"It fits, with {shown(errors[best])}, if {' and '.join(causes)}.")
    print(f"Open it with {', '.join(f'{name}={value!r}' for name, value in options)}", end=" ")
    print(f"({' '.join(f'-o {name}={value}' for name, value in options)}).")
    return False


def _corrections(guess: Guess, source: Source) -> list[tuple[str, tuple[str, object]]]:
    poses, axes = guess.stored_as(source._stored_as)
    scale = float(f"{guess.depth_scale * source._depth_scale:.4g}")
    every = [
        (guess.invert, "the poses are inverted", ("poses", poses)),
        (guess.swap_axes, f"the cameras have {'OpenGL' if axes == 'opengl' else 'OpenCV'} axes", ("axes", axes)),
        (guess.ray_length, "the depth is the ray length, not z", ("depth_kind", "ray")),
        (guess.depth_scale != 1, "the depth is in another unit than the poses", ("depth_scale", scale)),
    ]
    return [(cause, option) for applies, cause, option in every if applies]
