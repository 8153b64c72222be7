"""Choosing other views of the same object or scene. Only the chosen ones are read.

The result is a *set*: a dict whose values are views, or lists of them with None for padding.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.groups import Groups
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_view, integers, settle


@dataclass(frozen=True)
class _FromSource:
    source: Any = field(repr=False, hash=False)

    def __post_init__(self) -> None:
        self._groups  # noqa: B018 (A source without groups fails now, not in a worker.)

    @functools.cached_property
    def _groups(self) -> Groups:
        return Groups(self.source)

    def _scene(self, view: View) -> tuple[Array, int]:
        """The records of the view's scene, and its place among them."""
        if "index" not in as_view(view, self):
            raise ValueError(f"{type(self).__name__} needs the field 'index', which vg.stream adds.")
        members = self._groups.members(self._groups.of[view["index"]])
        return members, int(np.argmax(members == view["index"]))

    def _read(self, record: Any, anchor: View) -> View:
        return anchor if record == anchor["index"] else View(self.source[int(record)], index=int(record))

    def _by_frame(self, members: Array, frames: Sequence[int]) -> list[int]:
        records = dict(zip(self._groups.frames(members).tolist()[::-1], members.tolist()[::-1], strict=True))
        if missing := [frame for frame in frames if frame not in records]:
            name = self.source.name(int(members[0])) if hasattr(self.source, "name") else f"record {members[0]}"
            raise DataError(f"the scene of {name}", f"it has no view {missing[0]}", "Restore it, or choose another.")
        return [records[frame] for frame in frames]

    def _set(self, anchor: View, counts: Sequence[int], *chosen: Sequence[Any]) -> dict[str, Any]:
        lists = (
            [self._read(r, anchor) for r in records] + [None] * (n - len(records))
            for n, records in zip(counts, chosen, strict=True)
        )
        return dict(zip(("context", "target"), lists, strict=True)) | {"index": anchor["index"]}


@dataclass(frozen=True)
class PairViews(_FromSource, RandomMap):
    """Gives `{"input": view, "novel": another view of its object}`. An object with one view is paired with itself.

    Attributes:
        source: The stream's source.
        allow_same: Lets the draw fall on the view itself, as LN3Diff's does.
        reference: For evaluation. The input is always this view of the object, and the record is the novel one.
    """

    _: KW_ONLY
    allow_same: bool = False
    reference: int | None = None

    def random_map(self, view: View, rng: np.random.Generator) -> dict[str, Any]:
        members, own = self._scene(view)
        if self.reference is not None:
            return {
                "input": self._read(self._by_frame(members, [self.reference])[0], view),
                "novel": view,
                "index": view["index"],
            }
        others = members if self.allow_same or len(members) == 1 else np.delete(members, own)
        return {
            "input": view,
            "novel": self._read(others[int(rng.random() * len(others))], view),
            "index": view["index"],
        }


def _as_range(bounds: Any, name: str, least: float) -> tuple[float, float] | None:
    if bounds is None:
        return None
    low, high = (least, bounds) if np.ndim(bounds) == 0 else bounds
    if not least <= low <= high:
        raise ValueError(f"{name} must be a maximum or (minimum, maximum), from {least}; got {bounds!r}.")
    return float(low), float(high)


@dataclass(frozen=True)
class SampleViews(_FromSource, RandomMap):
    """Gives lists of `context` and `target` views, all different. The record is the first context view.

    Where too few views qualify, the lists are padded with None. A bound is never broken to fill them.

    Attributes:
        source: The stream's source.
        context: How many context views.
        target: How many target views.
        gap: A maximum or (minimum, maximum), in frames. The second context view is that far from the first,
            and all the others lie between the two. With one context view, the targets are that far from it.
        angle: A maximum or (minimum, maximum), in degrees between the first view's axis and each other's.
    """

    context: int
    target: int
    _: KW_ONLY
    gap: int | tuple[int, int] | None = None
    angle: float | tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        integers(self.context, 1, 1, "at least one context view")
        integers(self.target, 1, 0, "a number of target views")
        settle(self, gap=_as_range(self.gap, "gap", 1), angle=_as_range(self.angle, "angle", 0))

    def random_map(self, view: View, rng: np.random.Generator) -> dict[str, Any]:
        members, own = self._scene(view)
        allowed = np.arange(len(members)) != own
        if isinstance(self.angle, tuple):
            axes = self._groups.poses(members)[:, :, 2]
            axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
            degrees = np.degrees(np.arccos((axes @ axes[own]).clip(-1, 1)))
            allowed &= (self.angle[0] <= degrees) & (degrees <= self.angle[1])
        order, context = np.argsort(rng.random(len(members))), [own]
        if isinstance(self.gap, tuple):
            frames = self._groups.frames(members)
            allowed, ends = self._within_gap(frames - frames[own], allowed, order, self.gap)
            context += ends
        others = order[allowed[order]].tolist()
        # A short scene keeps one view to be a target.
        spare = max(0, min(self.context - len(context), len(others) - (self.target > 0)))
        chosen = members[context + others[:spare]], members[others[spare : spare + self.target]]
        return self._set(view, (self.context, self.target), *chosen)

    def _within_gap(
        self, offsets: Array, allowed: Array, order: Array, gap: tuple[float, float]
    ) -> tuple[Array, list[int]]:
        """The views left to draw from, and the far context view if there is one."""
        at_distance = allowed & (gap[0] <= abs(offsets)) & (abs(offsets) <= gap[1])
        if self.context == 1:
            return at_distance, []
        # An end with room for all the other views before it, or else the farthest.
        between = [
            int((allowed & (offsets * offsets[end] > 0) & (abs(offsets) < abs(offsets[end]))).sum())
            for end in order[at_distance[order]]
        ]
        if not between:
            return at_distance, []
        end = int(order[at_distance[order]][np.argmax(np.minimum(between, self.context + self.target - 2))])
        return allowed & (offsets * offsets[end] > 0) & (abs(offsets) < abs(offsets[end])), [end]


@dataclass(frozen=True)
class FixedViews(_FromSource, Map):
    """Like `SampleViews`, but takes each scene's views from an evaluation index, such as pixelSplat's.

    Attributes:
        source: The stream's source.
        context: The length to pad the context to.
        target: The length to pad the targets to.
        index: `{scene: {"context": [...], "target": [...]} or None}`. A view's number is the one in its
            name for renders; otherwise its place, from 0, among its split's, those that are absent included.
    """

    context: int
    target: int
    index: Mapping[str, Mapping[str, Sequence[int]] | None] = field(repr=False, hash=False)

    @functools.cached_property
    def _records(self) -> dict[int, tuple[list[int], list[int]]]:
        """By group."""
        records = {}
        for name, entry in self.index.items():
            if entry is None or (group := self._groups.named(name)) is None:
                continue
            if not isinstance(entry, Mapping) or not entry.get("context") or "target" not in entry:
                raise DataError(f"the index's entry {name}", "it needs lists called context and target", "Correct it.")
            if len(entry["context"]) > self.context or len(entry["target"]) > self.target:
                raise ValueError(
                    f"The index gives {name} {len(entry['context'])} context and {len(entry['target'])} target "
                    f"views, more than context={self.context} and target={self.target} hold."
                )
            members = self._groups.members(group)
            records[group] = self._by_frame(members, entry["context"]), self._by_frame(members, entry["target"])
        return records

    @property
    def order(self) -> list[int]:
        """For `vg.stream`: one record for each scene that is in both the index and the source."""
        return [context[0] for context, _ in self._records.values()]

    def map(self, view: View) -> dict[str, Any]:
        records = self._records.get(int(self._groups.of[as_view(view, self)["index"]]))
        if records is None:
            raise ValueError("The index does not list this record's scene. Pass this step's `order` to vg.stream.")
        return self._set(view, (self.context, self.target), *records)
