"""Tests whether the cameras fit the pictures, and if not, which of the usual convention mistakes explains it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from viewgrain.checks import overlaps
from viewgrain.checks.overlaps import Shot
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, plain_text
from viewgrain.grain_sources import corrections
from viewgrain.grain_sources.source import Source

_POINTS_PER_PAIR, _FEWEST_POINTS = 400, 10
_LEAST_OVERLAP = 0.2
# A point counts as occluded if the second view's depth at its position is smaller by this fraction.
_HIDDEN = 0.05
# An error must be this many times smaller to count as a better fit.
_CLEARLY = 2
_USUAL_AXES = {"opencv": "OpenCV", "opengl": "OpenGL"}
# A sensor's views disagree by a few times its noise, since its timing and calibration are also a little off.
_NOISE_TOLERANCE, _MOST_TOLERANCE = 12, 0.05
_ROUNDING = 0.001  # Noise up to this comes from storing half floats or millimetres, not from a sensor.
_UNITS = (1e-4, 1 / 5000, 1e-3, 1 / 256, 1e-2, 0.0254, 0.1, 0.3048, 1, 10, 100, 1000)


class _Guess(NamedTuple):
    """A hypothesis about the files' conventions, as changes to the options that they were opened with."""

    invert: bool = False
    axes: str | None = None
    swap_depth_kind: bool = False
    depth_scale: float = 1.0
    focal: float = 1.0

    @property
    def changes(self) -> float:
        """The number of changes. Rare axes count for more, since a regular camera rig fits several conventions."""
        return sum(a != b for a, b in zip(self, _Guess(), strict=True)) + 1.5 * (self.axes not in (None, *_USUAL_AXES))

    def stored_as(self, present: Sequence[str]) -> tuple[str, str]:
        return corrections.POSES[corrections.POSES.index(present[0]) ^ self.invert], self.axes or present[1]


class _Method(NamedTuple):
    name: str
    tolerance: float
    noise: float
    """Errors below this are all equally good."""
    show: Callable[[float], str]


_BY_DEPTH = _Method("depth reprojection", 0.02, 0.0002, lambda error: f"{error:.2%} of the depth")
_BY_FEATURES = _Method("feature matches against epipolar lines", 2.0, 0.25, lambda error: f"{error:.2f} pixels")


class _Pair:
    """Two overlapping views. `error` measures how badly they disagree under a guess."""

    def __init__(self, first: Shot, second: Shot, stored_as: tuple[str, str]) -> None:
        self._poses, self._stored_as = np.stack([s.camera.world_from_camera for s in (first, second)]), stored_as
        self._relative: dict[tuple[str, str], Array] = {}

    def second_from_first(self, guess: _Guess) -> Array:
        if (reading := guess.stored_as(self._stored_as)) not in self._relative:
            first, second = corrections.from_stored(corrections.to_stored(self._poses, *self._stored_as), *reading)
            self._relative[reading] = np.linalg.inv(second) @ first
        return self._relative[reading]

    def error(self, guess: _Guess) -> float:
        raise NotImplementedError


def _widened(rays: Array, focal: float) -> Array:
    """Returns the rays as they would be with `focal` times the focal length."""
    return np.asarray(rays / (focal, focal, 1))


class _DepthPair(_Pair):
    """Points of the first view's depth map should land on the second's."""

    def __init__(self, first: Shot, second: Shot, source: Source) -> None:
        super().__init__(first, second, source.catalog.poses_as)
        assert first.depth is not None
        assert second.depth is not None
        present = np.flatnonzero(first.depth)
        rows, columns = np.divmod(np.random.default_rng(0).choice(present, _POINTS_PER_PAIR), first.depth.shape[1])
        self._rays = overlaps.on_plane(first.camera, np.stack([columns, rows], axis=1) + 0.5)
        self._depth, self._camera = first.depth[rows, columns], second.camera.replace(world_from_camera=np.eye(4))
        self._power = 1 if _applied_corrections(source).depth_kind == "ray" else -1
        # Holes, as in sensor or sparse depth, must neither blend in nor count as misses.
        filled = (second.depth > 0).astype(np.float32)
        self._other = np.dstack([second.depth, filled, cv2.morphologyEx(filled, cv2.MORPH_CLOSE, np.ones((15, 15)))])

    def error(self, guess: _Guess) -> float:
        power, rays = self._power * guess.swap_depth_kind, _widened(self._rays, guess.focal)
        depth, pose = (
            self._depth * guess.depth_scale * np.linalg.norm(rays, axis=1) ** power,
            self.second_from_first(guess),
        )
        points = (rays * depth[:, None]) @ pose[:3, :3].T + pose[:3, 3]
        points = points[points[:, 2] > 1e-9]
        if not len(points):
            return np.inf
        pixels = self._camera.project(_widened(points, 1 / guess.focal)).clip(-9, 3e4).astype(np.float32) - 0.5
        total, weight, covered = cv2.remap(self._other, pixels[None], None, cv2.INTER_LINEAR)[0].T
        points, seen = points[weight > 0.1], total[weight > 0.1] / weight[weight > 0.1]
        ratio = seen * guess.depth_scale * (np.linalg.norm(points, axis=1) / points[:, 2]) ** power / points[:, 2]
        errors = abs(ratio[ratio > 1 - _HIDDEN] - 1)
        overlap = (covered > 0.5).sum() / _POINTS_PER_PAIR * len(errors) / max(len(ratio), 1)
        return float(np.median(errors)) if overlap >= _LEAST_OVERLAP and len(errors) >= _FEWEST_POINTS else np.inf


class _FeaturePair(_Pair):
    """Matched points should lie on each other's epipolar lines, and in front of both cameras."""

    def __init__(self, first: Shot, second: Shot, source: Source, matched: tuple[Array, Array]) -> None:
        super().__init__(first, second, source.catalog.poses_as)
        self._a, self._b = overlaps.on_plane(first.camera, matched[0]), overlaps.on_plane(second.camera, matched[1])
        self._focal = abs(second.camera.K[0, 0])

    def error(self, guess: _Guess) -> float:
        pose, focal = self.second_from_first(guess), self._focal * guess.focal
        a, b = _widened(self._a, guess.focal), _widened(self._b, guess.focal)
        turned, shift = a @ pose[:3, :3].T, pose[:3, 3]
        if (
            np.linalg.norm(shift) < 1e-6 * abs(self._poses[:, :3, 3]).max() + 1e-12
        ):  # No baseline, so no epipolar lines.
            return float(np.median(np.linalg.norm(turned / turned[:, 2:] - b, axis=1)) * focal)
        # A ring of upright cameras has the same lines under swapped axes, but the points land behind them.
        parallax = np.cross(b, turned)
        is_behind = (np.cross(shift, b) * parallax).sum(axis=1) < 0
        if np.mean(is_behind & (np.linalg.norm(parallax, axis=1) * focal > _BY_FEATURES.tolerance)) > 0.5:
            return np.inf
        lines = a @ overlaps.essential(pose).T
        return float(np.median(abs((lines * b).sum(axis=1)) / np.linalg.norm(lines[:, :2], axis=1)) * focal)


def _evidence(source: Source, records: Sequence[tuple[int, int]]) -> tuple[_Method, Sequence[_Pair]]:
    shots = []
    for a, b in records:
        with contextlib.suppress(DataError):  # Bad records are listed by the first half of the check.
            shots.append((overlaps.shot(source[a]), overlaps.shot(source[b])))
    with_depth = [pair for pair in shots if all(shot.depth is not None and shot.depth.any() for shot in pair)]
    if with_depth:
        noise = float(np.median([overlaps.noise(first) for first, _ in with_depth]))
        tolerance = min(max(_BY_DEPTH.tolerance, _NOISE_TOLERANCE * noise), _MOST_TOLERANCE)
        # Within its tolerance, a sensor's views fit better or worse by chance.
        method = _BY_DEPTH._replace(tolerance=tolerance, noise=tolerance / _CLEARLY) if noise > _ROUNDING else _BY_DEPTH
        return method, [_DepthPair(*pair, source) for pair in with_depth]
    matched = ((pair, overlaps.matches(*pair)) for pair in shots)
    return _BY_FEATURES, [_FeaturePair(*pair, source, points) for pair, points in matched if points]


def _search(error: Callable[[float], float], rounds: Sequence[tuple[float, int]]) -> float:
    """Returns the factor with the least error, by a coarse-to-fine search.

    Each (reach, count) round tries `count` factors within `reach` times the best so far.
    """
    factor = 1.0
    for reach, count in rounds:
        factor = float(min(factor * np.geomspace(1 / reach, reach, count), key=error))
    return factor


class _Verdict(NamedTuple):
    method: _Method
    pairs: int
    error: float
    best: _Guess | None
    """The fitting guess with the fewest changes, or None if none fits."""
    best_error: float
    tests_the_unit: bool
    """False if depth a thousand times as large would fit as well."""


def _judge(method: _Method, pairs: Sequence[_Pair], source: Source) -> _Verdict:
    @functools.cache
    def error(guess: _Guess) -> float:
        errors, middle = [], (len(pairs) - 1) // 2
        for pair in pairs:
            errors.append(pair.error(guess))
            if errors.count(np.inf) >= len(pairs) - middle:  # The median is infinite, as for most guesses.
                return np.inf
        return float(np.sort(errors)[middle])

    units = [unit / _applied_corrections(source).depth_scale for unit in _UNITS]

    def scaled(guess: _Guess) -> _Guess:
        scale = _search(lambda x: error(guess._replace(depth_scale=x)), ((1e4, 185), (1.11, 21), (1.011, 21)))
        unit = min(units, key=lambda x: abs(np.log(scale / x)))
        is_as_good = error(guess._replace(depth_scale=unit)) <= _CLEARLY * method.noise
        return guess._replace(depth_scale=unit if is_as_good or abs(scale / unit - 1) < 0.01 else scale)

    switches, by_depth = (False, True), method.name == _BY_DEPTH.name
    axes = [None, *(name for name in corrections.AXES if name != source.catalog.poses_as[1])]
    guesses = [_Guess(*g) for g in itertools.product(switches, axes, switches[: 1 + by_depth])]
    best = min(guesses, key=error)
    if by_depth:  # A wrong depth unit hides which pose convention is right, so the usual ones are tried at each unit.
        usual = [guess for guess in guesses if guess.axes in (None, *_USUAL_AXES)]
        close = max(method.tolerance / 10, method.noise)
        if error(best) >= close:
            best = min(best, *(guess._replace(depth_scale=unit) for guess in usual for unit in units), key=error)
        guesses += list(map(scaled, [best._replace(depth_scale=1.0)] if error(best) < close else usual))
    guesses.append(_Guess(focal=_search(lambda x: error(_Guess(focal=x)), ((2.5, 37), (1.06, 21)))))
    good_enough = min(_CLEARLY * max(min(map(error, guesses)), method.noise), method.tolerance)
    fitting = sorted((g for g in guesses if error(g) <= good_enough), key=lambda g: (g.changes, error(g)))
    best_error = error((fitting or guesses)[0])
    tests_the_unit = not by_depth or error(_Guess(depth_scale=1e3)) > good_enough
    return _Verdict(method, len(pairs), error(_Guess()), fitting[0] if fitting else None, best_error, tests_the_unit)


def report(source: Source) -> bool:
    """Prints the verdict. Returns False if the geometry is wrong, and True if it is right or cannot be tested."""
    if source.groups is None:
        print("Geometry: cannot tell which views belong together. For an LN3Diff LMDB, pass -o views_per_object=N.")
        return True
    verdicts = {}
    for scene, records in overlaps.overlapping(source).items():
        method, pairs = _evidence(source, records)
        if pairs:
            verdicts[scene] = _judge(method, pairs, source)
    if not verdicts:
        print("Geometry: cannot tell. No two views of a scene have depth, or enough features in common.")
        return True
    alike = {
        verdict.best and (*verdict.best[:3], *(f"{x:.2g}" for x in verdict.best[3:])) for verdict in verdicts.values()
    }
    if len(alike) == 1:
        worst = max(verdicts.values(), key=lambda verdict: verdict.error / verdict.method.tolerance)
        _explain("Geometry", worst._replace(pairs=sum(verdict.pairs for verdict in verdicts.values())), source)
    else:
        print("Geometry: wrong; the scenes disagree, so no one option suits them all.")
        for scene, verdict in verdicts.items():
            _explain(plain_text(source.group_names[scene] if source.group_names else f"scene {scene}"), verdict, source)
    return all(verdict.best == _Guess() for verdict in verdicts.values())


def _explain(subject: str, verdict: _Verdict, source: Source) -> None:
    def shown(value: float) -> str:
        return f"a median error of {verdict.method.show(value)}" if value < np.inf else "no point that both views show"

    best = verdict.best
    measured = f"{verdict.method.name} on {verdict.pairs} pair(s) of views gives {shown(verdict.error)}"
    print(f"{subject}: {'good' if best == _Guess() else 'wrong'}; {measured}.")
    if best == _Guess() and not verdict.tests_the_unit:
        print("The views are too close together to test the unit of depth.")
    elif best is None:
        print("Cannot tell why: no usual mistake explains it. Check the intrinsics, and each picture's pose.")
    elif best.focal != 1:
        print(
            f"It fits, with {shown(verdict.best_error)}, at {best.focal:.3g} times the focal length. Correct the files."
        )
    elif best != _Guess():
        causes, options = zip(*_causes_and_options(best, source), strict=True)
        print(f"It fits, with {shown(verdict.best_error)}, if {' and '.join(causes)}.")
        print(f"Open it with {', '.join(f'{name}={value!r}' for name, value in options)}", end=" ")
        print(f"({' '.join(f'-o {name}={value}' for name, value in options)}).")


def _causes_and_options(guess: _Guess, source: Source) -> list[tuple[str, tuple[str, object]]]:
    poses, axes = guess.stored_as(source.catalog.poses_as)
    applied = _applied_corrections(source)
    kind, meaning = ("ray", "the ray length, not z") if applied.depth_kind == "z" else ("z", "z, not the ray length")
    scale = float(f"{guess.depth_scale * applied.depth_scale:.4g}")
    named = _USUAL_AXES.get(axes) or ", ".join(corrections.DIRECTIONS[letter] for letter in axes)
    every = [
        (guess.invert, "the poses are inverted", ("poses", poses)),
        (guess.axes, f"the cameras have {named} axes", ("axes", axes)),
        (guess.swap_depth_kind, f"the depth is {meaning}", ("depth_kind", kind)),
        (guess.depth_scale != 1, "the depth is in another unit than the poses", ("depth_scale", scale)),
    ]
    return [(cause, option) for applies, cause, option in every if applies]


def _applied_corrections(source: Source) -> corrections.Corrections:
    return corrections.Corrections(**next(reversed(source.catalog.corrections), {}))
