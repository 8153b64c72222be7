"""Draws a random set of views of one scene, within limits on their frame gap, pose, lens and overlap."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
from grain.transforms import RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_integer, as_view, settle
from viewgrain.transforms.covisibility import Links, walk
from viewgrain.transforms.draws import permutation
from viewgrain.transforms.per_batch import current_batch
from viewgrain.transforms.sampling import Bounds, FromSource, as_bounds, within

_Chosen: TypeAlias = list[list[int]]
"""Two lists of views, by number: the context and the targets."""
_Read: TypeAlias = Callable[[int], View]

# How many first views `redraw` tries. Saved states rely on these. A usable set that is not full gets a few tries. An
# unusable one gets more in its own scene, and then enough in the whole source that a long run never exhausts them if
# one view in fifty qualifies. With `covisibility` there are fewer, since each may read depth.
_STARTS_TO_FILL, _STARTS_IN_THE_SCENE = 4, 16
_STARTS_ANYWHERE, _COSTLY_STARTS_ANYWHERE = 4096, 1024
_SURVEYED_RECORDS = 100


def _count(chosen: _Chosen) -> int:
    return sum(map(len, chosen))


@dataclass(frozen=True)
class SampleViews(FromSource, RandomMap):
    """Turns a view into a set of distinct views of its scene: `{"context": [...], "target": [...], "index": ...}`.

    The input is the first context view, and `index` is that view's record number. If too few views are within the
    limits, the lists are padded with None; a limit is never broken to fill them. `gap`, `angle`, `baseline` and `fov`
    each take a maximum, or (minimum, maximum) in which the maximum may be None.

    Attributes:
        source: The source that the stream reads. Its `groups` say which records share a scene.
        context: The number of context views.
        target: The number of target views.
        gap: The number of frames between the first and second context views. All other views lie between those two.
            With one context view, or with `covisibility`, it instead limits every view's gap from the first.
        angle: The angle in degrees between the first view's optical axis and every other view's.
        baseline: The distance from the first camera, in world units. The maximum applies to every view. The minimum
            applies to the second context view, or with one context view or `covisibility`, to every view.
        fov: The larger of each view's horizontal and vertical fields of view, in degrees.
        covisibility: An overlap from 0 to below 1. Each context view overlaps an earlier one by more than this, and
            each target a context view. Overlap comes from the scene's stored matrix or pair list, or else from depth.
        initial_gap: The gap at step 0 of `vg.batches`. Its bounds move linearly to those of `gap`, which applies
            outside `vg.batches`.
        widen_steps: The step at which the bounds reach `gap`.
        fewest: The fewest views that make a set usable. If given, the set gets a boolean `valid` that says if it is.
        redraw: Whether to draw an unusable set again from another first view: one of the same scene, and then of any
            scene. A set that is usable but not full gets up to three more tries. It needs `fewest`.

    >>> from viewgrain import transforms as T
    >>> source = vg.open(vg.sample_data("renders"))
    >>> steps = [T.SampleViews(source, 2, 3), T.EachView([T.Resize(32), T.Render()]), T.StackViews()]
    >>> sample = vg.stream(source, steps)[0]
    >>> sample["context"]["image"].shape, sample["target"]["K"].shape
    ((2, 32, 32, 3), (3, 3, 3))
    """

    context: int
    target: int
    _: KW_ONLY
    gap: Bounds = None
    angle: Bounds = None
    baseline: Bounds = None
    fov: Bounds = None
    covisibility: float | None = None
    initial_gap: Bounds = None
    widen_steps: int = 0
    fewest: int | None = None
    redraw: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer(self.context, 1, "at least one context view")
        as_integer(self.target, 0, "a number of target views")
        for name, least in {"gap": 1, "initial_gap": 1, "angle": 0, "baseline": 0, "fov": 0}.items():
            settle(self, **{name: as_bounds(getattr(self, name), name, least)})
        if (self.initial_gap or self.widen_steps) and not (self.initial_gap and self.gap and self.widen_steps > 0):
            raise ValueError("A gap that widens needs initial_gap, gap, and a positive widen_steps.")
        if self.covisibility is not None and (isinstance(self.covisibility, bool) or not 0 <= self.covisibility < 1):
            raise ValueError(
                f"covisibility must be a share from 0 to under 1, such as 0.25; got {self.covisibility!r}."
            )
        if (self.redraw or self.fewest is not None) and not 1 <= (self.fewest or 0) <= self.context + self.target:
            raise ValueError(f"fewest must be from 1 to the number of views, and redraw needs it; got {self.fewest!r}.")

    def random_map(self, view: View, rng: np.random.Generator) -> dict[str, Any]:
        view = as_view(view, self)
        record, read = self._record(view), functools.lru_cache(2 * (self.context + self.target))(self._read_record)
        if self.angle or self.baseline:  # Or a view without a pose would only seem to have no partners.
            self._groups.camera(view, record)
        chosen = self._choose(record, read, rng)
        if self.redraw:
            chosen = self._redrawn(record, chosen, read, rng)
        views = self._set(
            lambda other: view if other == record else read(other),
            (self.context, self.target),
            chosen if chosen[0] else [[record], []],
        )
        return views if self.fewest is None else views | {"valid": _count(chosen) >= self.fewest}

    def waste(self) -> float:
        """Estimates, from up to 100 records, the fraction of sets with no target, or if `target` is 0, a short context.

        It reads no records, so it ignores the limits that would need them.
        """
        unposed: dict[str, Any] = {} if self._groups.lists_poses else {"angle": None, "baseline": None}
        plain = dataclasses.replace(self, fov=None, covisibility=None, **unposed)
        groups = self._groups.for_training
        places = np.unique(np.linspace(0, groups.size - 1, _SURVEYED_RECORDS).round().astype(int))
        records = groups.numbered(places).tolist()
        rng, wasted = np.random.default_rng(0), 0
        for record in records:
            with contextlib.suppress(DataError):  # The batch that needs this record will raise it.
                context, target = plain._choose(record, self._read_record, rng)
                wasted += not target if self.target else len(context) < self.context
        return wasted / len(records)

    def scene_sizes(self, train: bool) -> Array:
        """Returns how many views each scene has. With `train`, held-out views do not count."""
        return (self._groups.for_training if train else self._groups).sizes

    def finds_depth(self) -> bool:
        """Returns whether any of four evenly spaced records, or of their neighbours, has depth."""
        last = len(self.source) - 1
        for record in {min(max(last * part // 3 + step, 0), last) for part in range(4) for step in (-1, 0, 1)}:
            with contextlib.suppress(DataError):
                view = self.source[record]
                if isinstance(view, Mapping) and isinstance(view.get("depth"), Depth):
                    return True
        return False

    def finds_covisibility(self) -> bool:
        """Returns whether the source seems to have a matrix, pair list or depth for `covisibility` to use."""
        return bool(self._groups.kinds_of_arrays & {"covisibility", "pairs"}) or self.finds_depth()

    def _read_record(self, record: int) -> View:
        view = self._partner(record)
        return view if self.covisibility is None else view.mapped(Depth, Depth.decoded_once)

    def _redrawn(self, record: int, best: _Chosen, read: _Read, rng: np.random.Generator) -> _Chosen:
        """Tries other first views until a set is good enough, and returns the largest set found."""
        starts = self._starts(record, rng)
        for tries in itertools.count(1):
            most = min(self.context + self.target, len(self._scene(best[0][0])[0])) if best[0] else 0
            if _count(best) >= max(self.fewest or 0, most if tries < _STARTS_TO_FILL else 0):
                break
            if (start := next(starts, None)) is None:
                now = f" (now {tuple(map(float, self._current_gap()))})" if self.widen_steps else ""
                raise ValueError(
                    f"Few views, or none, make a set of {self.fewest} within the limits of {self}{now}. Widen the "
                    "limits, or ask for fewer views. view_sets pads them with usable_only=False."
                )
            best = max(best, self._choose(start, read, rng), key=_count)
        return best

    def _starts(self, record: int, rng: np.random.Generator) -> Iterator[int]:
        """Yields records to try as the first view: some of `record`'s scene, and then some of the whole source."""
        members, groups = self._scene(record)[0], self._groups.around(record)
        count = groups.size
        if len(members) >= (self.fewest or 0):
            yield from members[permutation(len(members), rng)[:_STARTS_IN_THE_SCENE]].tolist()
        most = _STARTS_ANYWHERE if self.covisibility is None else _COSTLY_STARTS_ANYWHERE
        shares = rng.random(min(count, most))
        yield from groups.numbered(np.argsort(shares) if count <= most else (shares * count).astype(np.int64)).tolist()

    def _choose(self, record: int, read: _Read, rng: np.random.Generator) -> _Chosen:
        """Returns the context and target records of a set that starts at `record`, or none if that fails `fov`."""
        members, own = self._scene(record)
        if self.fov and not within(self._field_of_view(read(record)), self.fov):
            return [[], []]
        allowed, far_enough = self._pose_masks(members, own)
        while True:
            chosen = self._choose_places(members, own, allowed.copy(), far_enough, read, rng)
            places = [*chosen[0][1:], *chosen[1]] if self.fov else []
            if not (unfit := [p for p in places if not within(self._field_of_view(read(members.item(p))), self.fov)]):
                return [members[each].tolist() for each in chosen]
            allowed[unfit] = False

    def _pose_masks(self, members: Array, own: int) -> tuple[Array, Array]:
        """Returns masks of the other members within `angle` and the maximum baseline, and of those past the minimum."""
        allowed, far_enough = np.arange(len(members)) != own, np.ones(len(members), bool)
        poses = self._groups.poses(members) if self.angle or self.baseline else np.zeros(0)
        if self.angle:
            axes = poses[:, :, 2] / np.linalg.norm(poses[:, :, 2], axis=1, keepdims=True)
            allowed &= within(np.degrees(np.arccos((axes @ axes[own]).clip(-1, 1))), self.angle)
        if isinstance(self.baseline, tuple):
            distances = np.linalg.norm(poses[:, :, 3] - poses[own, :, 3], axis=1)
            allowed, far_enough = allowed & (distances <= self.baseline[1]), distances >= self.baseline[0]
        return allowed, far_enough

    def _choose_places(
        self, members: Array, own: int, allowed: Array, far_enough: Array, read: _Read, rng: np.random.Generator
    ) -> _Chosen:
        """Draws the context and target views, as indices into `members`. `own` is the first view's index."""
        at_distance, offsets = allowed & far_enough, None
        if self.gap:
            offsets = (frames := self._groups.frames(members)) - frames[own]
            at_distance &= within(abs(offsets), self._current_gap())
        if self.covisibility is not None:
            links = Links(self._groups, members, self.covisibility, read)
            return walk(links, own, at_distance, self.context, self.target, rng)
        order, context = permutation(len(members), rng), [own]
        ends = order[at_distance[order]]
        if self.context == 1 or not len(ends):
            allowed = at_distance
        elif offsets is not None:
            context.append(end := self._second_context(offsets, allowed, ends))
            allowed &= (np.sign(offsets) == np.sign(offsets[end])) & (abs(offsets) < abs(offsets[end]))
        elif self.baseline:
            context.append(int(ends[0]))
            allowed[ends[0]] = False
        others = order[allowed[order]].tolist()
        # With too few views, reserve one as a target.
        spare = max(0, min(self.context - len(context), len(others) - (self.target > 0)))
        return [context + others[:spare], others[spare : spare + self.target]]

    def _second_context(self, offsets: Array, allowed: Array, ends: Array) -> int:
        """Returns the first of `ends` that leaves room for all other views in between, or else the roomiest."""
        ordered, (low, high) = np.sort(offsets[allowed]), np.sort([offsets[ends], 0 * ends], axis=0)
        between = ordered.searchsorted(high) - ordered.searchsorted(low, "right")
        return int(ends[np.argmax(np.minimum(between, self.context + self.target - 2))])

    def _current_gap(self) -> Any:
        step = current_batch.get().step
        if step is None or step >= self.widen_steps:
            return self.gap
        first, last = np.array([self.initial_gap, self.gap]).clip(max=2**31)
        return np.floor(first + (last - first) * step / self.widen_steps) if step else first
