"""Tests whether the cameras fit the pictures, and if not, which of the usual convention mistakes explains it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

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
# Fewer pairs than this prove a mistake only if a whole convention fits this many times better, and the colours agree.
_FEWEST_PAIRS, _BEYOND_DOUBT, _LEAST_CORRELATION = 3, 4, 0.6
_USUAL_AXES = {"opencv": "OpenCV", "opengl": "OpenGL"}
_POSES = "the poses"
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
    is_fitted: bool = False
    """Whether a number in it was tuned to the pairs, and is not one of a few conventions."""

    @property
    def changes(self) -> float:
        """The number of changes. Rare axes count for more, since a regular camera rig fits several conventions."""
        return sum(a != b for a, b in zip(self[:5], _Guess(), strict=False)) + 1.5 * (
            self.axes not in (None, *_USUAL_AXES)
        )

    def stored_as(self, present: Sequence[str]) -> tuple[str, str]:
        return corrections.POSES[corrections.POSES.index(present[0]) ^ self.invert], self.axes or present[1]


class _Method(NamedTuple):
    name: str
    tolerance: float
    noise: float
    """Errors below this are all equally good."""
    gross: float
    """An error is wrong without an explanation from this many times the tolerance."""
    show: Callable[[float], str]


_BY_DEPTH = _Method("depth reprojection", 0.02, 0.0002, _CLEARLY, lambda error: f"{error:.2%} of the depth")
# A hand-held sensor's own poses are several pixels off, and without depth nothing shows that it is a sensor.
_BY_FEATURES = _Method(
    "feature matches against epipolar lines", 2.0, 0.25, _BEYOND_DOUBT, lambda error: f"{error:.2f} pixels"
)


class _Pair:
    """Two overlapping views. `error` measures how badly they disagree under a guess."""

    def __init__(self, first: Shot, second: Shot, stored_as: tuple[str, str]) -> None:
        self._poses, self._stored_as = np.stack([s.camera.world_from_camera for s in (first, second)]), stored_as
        self._relative: dict[tuple[str, str], Array] = {}
        self.shots = first, second

    def second_from_first(self, guess: _Guess) -> Array:
        if (reading := guess.stored_as(self._stored_as)) not in self._relative:
            first, second = corrections.from_stored(corrections.to_stored(self._poses, *self._stored_as), *reading)
            self._relative[reading] = np.linalg.inv(second) @ first
        return self._relative[reading]

    def error(self, guess: _Guess) -> float:
        raise NotImplementedError

    def contradicts(self, tolerance: float) -> bool:
        """Returns whether the views show that the cameras are wrong as they are."""
        return self.error(_Guess()) > tolerance

    def confirms(self, guess: _Guess) -> bool:
        """Returns whether the pictures agree with a guess that fits."""
        return True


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
        self._source, self._colours = source, overlaps.blurred(first)[rows, columns]
        self._power = 1 if _applied_corrections(source).depth_kind == "ray" else -1
        # Holes, as in sensor or sparse depth, must neither blend in nor count as misses.
        filled = (second.depth > 0).astype(np.float32)
        self._other = np.dstack([second.depth, filled, cv2.morphologyEx(filled, cv2.MORPH_CLOSE, np.ones((15, 15)))])

    def _landing(self, guess: _Guess) -> tuple[Array, Array, Array]:
        """Returns which points are in front of the second camera, and those points with their positions in it."""
        power, rays = self._power * guess.swap_depth_kind, _widened(self._rays, guess.focal)
        depth = self._depth * guess.depth_scale * np.linalg.norm(rays, axis=1) ** power
        pose = self.second_from_first(guess)
        points = (rays * depth[:, None]) @ pose[:3, :3].T + pose[:3, 3]
        points = points[(in_front := points[:, 2] > 1e-9)]
        pixels = self._camera.project(_widened(points, 1 / guess.focal)).clip(-9, 3e4).astype(np.float32) - 0.5
        return in_front, points, pixels

    def contradicts(self, tolerance: float) -> bool:
        """Views that share no points may only look at different things. Matches between their pictures tell."""
        if (error := self.error(_Guess())) < np.inf:
            return error > tolerance
        matched = overlaps.matches(*self.shots)
        limit = _BY_FEATURES.gross * _BY_FEATURES.tolerance
        return matched is not None and _FeaturePair(*self.shots, self._source, matched).contradicts(limit)

    def confirms(self, guess: _Guess) -> bool:
        """Any wall fits any other, so the points must also keep their brightness."""
        in_front, _, pixels = self._landing(guess)
        seen = cv2.remap(overlaps.blurred(self.shots[1]), pixels[None], None, cv2.INTER_LINEAR, borderValue=np.nan)[0]
        with np.errstate(all="ignore"):
            return bool(np.corrcoef(self._colours[in_front][seen >= 0], seen[seen >= 0])[0, 1] > _LEAST_CORRELATION)

    def error(self, guess: _Guess) -> float:
        power, (_, points, pixels) = self._power * guess.swap_depth_kind, self._landing(guess)
        if not len(points):
            return np.inf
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
    shots = {}
    for record in {record for pair in records for record in pair}:
        with contextlib.suppress(DataError):  # Bad records are listed by the first half of the check.
            shots[record] = overlaps.shot(source[record])
    pairs = [(shots[a], shots[b]) for a, b in records if a in shots and b in shots]
    with_depth = [pair for pair in pairs if all(shot.depth is not None and shot.depth.any() for shot in pair)]
    if with_depth:
        noise = float(np.median([overlaps.noise(first) for first, _ in with_depth]))
        tolerance = min(max(_BY_DEPTH.tolerance, _NOISE_TOLERANCE * noise), _MOST_TOLERANCE)
        # Within its tolerance, a sensor's views fit better or worse by chance.
        method = _BY_DEPTH._replace(tolerance=tolerance, noise=tolerance / _CLEARLY) if noise > _ROUNDING else _BY_DEPTH
        return method, [_DepthPair(*pair, source) for pair in with_depth]
    matched = ((pair, overlaps.matches(*pair)) for pair in pairs)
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
    word: Literal["good", "wrong", "cannot tell"]
    method: _Method
    pairs: int
    error: float
    remedy: _Guess | None = None
    remedy_error: float = np.inf
    untested: Sequence[str] = ()
    """What would fit as well if it were far off."""


def _median_error(pairs: Sequence[_Pair], guess: _Guess) -> float:
    errors, middle = [], (len(pairs) - 1) // 2
    for pair in pairs:
        errors.append(pair.error(guess))
        if errors.count(np.inf) >= len(pairs) - middle:  # The median is infinite, as for most guesses.
            return np.inf
    return float(np.sort(errors)[middle]) if errors else np.inf


def _fitting(method: _Method, pairs: Sequence[_Pair], source: Source) -> list[_Guess]:
    """Returns the guesses that fit about as well as any, with the fewest changes first."""
    error = functools.cache(functools.partial(_median_error, pairs))
    units = [unit / _applied_corrections(source).depth_scale for unit in _UNITS]

    def scaled(guess: _Guess) -> _Guess:
        scale = _search(lambda x: error(guess._replace(depth_scale=x)), ((1e4, 185), (1.11, 21), (1.011, 21)))
        unit = min(units, key=lambda x: abs(np.log(scale / x)))
        if error(guess._replace(depth_scale=unit)) <= _CLEARLY * method.noise or abs(scale / unit - 1) < 0.01:
            return guess._replace(depth_scale=unit)
        return guess._replace(depth_scale=scale, is_fitted=True)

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
    guesses.append(_Guess(focal=_search(lambda x: error(_Guess(focal=x)), ((2.5, 37), (1.06, 21))), is_fitted=True))
    good_enough = min(_CLEARLY * max(min(map(error, guesses)), method.noise), method.tolerance)
    return sorted((g for g in guesses if error(g) <= good_enough), key=lambda g: (g.changes, error(g)))


def _are_enough(pairs: Sequence[_Pair]) -> bool:
    """Returns whether there are several pairs, and no one bad view is in them all."""
    return len(pairs) >= _FEWEST_PAIRS and not set.intersection(*(set(map(id, pair.shots)) for pair in pairs))


def _is_proved(guess: _Guess, method: _Method, pairs: Sequence[_Pair]) -> bool:
    """Returns whether a guess fits clearly better than the cameras as they are, pair by pair."""
    errors = {pair: (pair.error(_Guess()), max(pair.error(guess), method.noise)) for pair in pairs}
    better = [pair for pair, (old, new) in errors.items() if new <= min(method.tolerance, old / _CLEARLY)]
    worse = [pair for pair, (old, new) in errors.items() if old <= min(method.tolerance, new / _CLEARLY)]
    if 2 * len(better) < len(pairs) or len(better) <= 2 * len(worse):
        return False
    gross = [pair for pair in better if errors[pair][0] > max(method.tolerance / 2, _BEYOND_DOUBT * errors[pair][1])]
    if not _are_enough(better) and (guess.is_fitted or guess.changes > 3 or 2 * len(gross) <= len(better)):
        return False
    # Views that share no points as they are may be made to by chance.
    is_doubtful = not _are_enough([pair for pair in better if errors[pair][0] < np.inf])
    return not is_doubtful or 2 * sum(pair.confirms(guess) for pair in better) > len(better)


def _is_belied(pairs: Sequence[_Pair], guesses: Sequence[_Guess]) -> bool:
    """Returns whether the pictures of pairs that fit agree only under another guess, as on a round object."""
    if any(pair.confirms(_Guess()) for pair in pairs):
        return False
    return any(all(pair.error(guess) < np.inf and pair.confirms(guess) for pair in pairs) for guess in guesses)


def _untested(method: _Method, pairs: Sequence[_Pair], source: Source) -> list[str]:
    """Returns what the pairs say nothing about, since they fit about as well with a gross mistake in it."""
    other_axes = (_Guess(axes=axes) for axes in _USUAL_AXES if axes != source.catalog.poses_as[1])
    mistakes = {
        _POSES: [_Guess(invert=True), *other_axes],
        "the focal length": [_Guess(focal=0.5), _Guess(focal=2)],
        "the unit of depth": [_Guess(depth_scale=1e3)] if method.name == _BY_DEPTH.name else [],
    }
    limit = min(method.tolerance, _CLEARLY * max(_median_error(pairs, _Guess()), method.noise))
    return [what for what, guesses in mistakes.items() if any(_median_error(pairs, each) <= limit for each in guesses)]


def _judge(source: Source, records: Sequence[tuple[int, int]]) -> _Verdict | None:
    method, pairs = _evidence(source, records)
    if not pairs:
        return None
    fitting = _fitting(method, pairs, source)
    rivals = list(itertools.takewhile(lambda guess: guess.changes, fitting))
    for guess in rivals:
        if _is_proved(guess, method, pairs):
            error, remedy_error = (_median_error(pairs, each) for each in (_Guess(), guess))
            return _Verdict("wrong", method, len(pairs), error, guess, remedy_error)
    fit = [pair for pair in pairs if pair.error(_Guess()) <= method.tolerance]
    misfit = [pair for pair in pairs if pair.contradicts(method.tolerance)]
    verdict = _Verdict("cannot tell", method, len(fit + misfit), _median_error(fit + misfit, _Guess()))
    if len(fit) > len(misfit) and not rivals and not _is_belied(fit, fitting):
        untested = _untested(method, fit, source)
        return verdict if _POSES in untested else verdict._replace(word="good", untested=untested)
    is_wrong = len(misfit) > len(fit) and _are_enough(misfit) and verdict.error > method.gross * method.tolerance
    return verdict._replace(word="wrong") if is_wrong else verdict


def report(source: Source) -> bool:
    """Prints the verdict. Returns False if the geometry is wrong, and True if it is right or cannot be tested."""
    if source.groups is None:
        remedy = "For an LN3Diff LMDB, pass -o views_per_object=N. For your own views, use vg.scenes."
        print(f"Geometry: cannot tell which views belong together. {remedy}")
        return True
    scenes = overlaps.overlapping(source)
    verdicts = {scene: verdict for scene, records in scenes.items() if (verdict := _judge(source, records))}
    if not verdicts:
        print("Geometry: cannot tell. No two views of a scene have depth, or enough features in common.")
        return True
    decided = [verdict for verdict in verdicts.values() if verdict.word != "cannot tell"]
    if not decided:  # Scenes of a few views each may say enough together.
        together = len(verdicts) > 1 and _judge(source, [pair for records in scenes.values() for pair in records])
        decided = [together or next(iter(verdicts.values()))]
    remedies = {(v.word, v.remedy and (*v.remedy[:3], *(f"{x:.2g}" for x in v.remedy[3:5]))) for v in decided}
    if len(remedies) == 1:
        worst = max(decided, key=lambda verdict: verdict.error / verdict.method.tolerance)
        _explain("Geometry", worst._replace(pairs=sum(verdict.pairs for verdict in decided)), source)
    else:
        print("Geometry: wrong; the scenes disagree, so no one option suits them all.")
        for scene, verdict in verdicts.items():
            _explain(plain_text(source.group_names[scene] if source.group_names else f"scene {scene}"), verdict, source)
    return all(verdict.word != "wrong" for verdict in decided)


def _explain(subject: str, verdict: _Verdict, source: Source) -> None:
    def shown(value: float) -> str:
        return f"a median error of {verdict.method.show(value)}" if value < np.inf else "no point that both views show"

    measured = f"{verdict.method.name} on {verdict.pairs} pair(s) of views gives {shown(verdict.error)}"
    print(f"{subject}: {verdict.word}; {measured if verdict.pairs else 'no two views show the same points'}.")
    if verdict.word == "cannot tell":
        print("That is too little evidence either way. It takes more views that overlap.")
    elif verdict.untested:
        print(f"These views do not test {' or '.join(verdict.untested)}.")
    elif verdict.remedy and verdict.remedy.focal != 1:
        factor = f"{verdict.remedy.focal:.3g} times the focal length"
        print(f"It fits, with {shown(verdict.remedy_error)}, at {factor}. Correct the files.")
    elif verdict.remedy:
        causes, options = zip(*_causes_and_options(verdict.remedy, source), strict=True)
        print(f"It fits, with {shown(verdict.remedy_error)}, if {' and '.join(causes)}.")
        print(f"Open it with {', '.join(f'{name}={value!r}' for name, value in options)}", end=" ")
        print(f"({' '.join(f'-o {name}={value}' for name, value in options)}).")
    elif verdict.word == "wrong":
        print("Cannot tell why: no usual mistake explains it. Check the intrinsics, and each picture's pose.")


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
