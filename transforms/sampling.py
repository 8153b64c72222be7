"""Transforms that choose other views of the same object or scene. Only the chosen views are read.

The result is a *set*: a dict whose values are views, or lists of them with None for padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.camera import NORMALISED
from viewgrain.core.groups import Groups
from viewgrain.core.numbering import read_numbered
from viewgrain.core.records import view_of
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_view, settle
from viewgrain.transforms.draws import integer_up_to

Bounds: TypeAlias = float | tuple[float, float] | None


def as_bounds(bounds: Any, name: str, least: float) -> tuple[float, float] | None:
    if bounds is None:
        return None
    low, high = (least, bounds) if np.ndim(bounds) == 0 else bounds
    high = math.inf if high is None else high
    if not least <= low <= high:
        raise ValueError(f"{name} must be a maximum or (minimum, maximum), from {least}; got {bounds!r}.")
    return float(low), float(high)


def within(values: Any, bounds: Any) -> Any:
    return (bounds[0] <= values) & (values <= bounds[1])


@dataclass(frozen=True)
class FromSource:
    """The base of transforms that look up other records of the stream's source."""

    source: Any = field(repr=False, hash=False)

    def __post_init__(self) -> None:
        self._groups  # noqa: B018 (A source without groups fails here, not in a worker.)

    @functools.cached_property
    def _groups(self) -> Groups:
        return Groups.shared(self.source)

    def _record(self, view: View) -> int:
        if "index" not in view:
            raise ValueError(f"{type(self).__name__} needs the field 'index', which vg.stream adds.")
        return int(view["index"])

    def _scene(self, record: int) -> tuple[Array, int]:
        """Returns the records of `record`'s scene that may be its partners, and its index among them."""
        members = self._groups.around(record).members(self._groups.of[record])
        return members, int((members == record).argmax())

    def _read(self, record: Any, anchor: View) -> View:
        return anchor if record == anchor["index"] else self._partner(int(record))

    def _partner(self, record: int) -> View:
        return view_of(read_numbered(self.source, record))

    def _by_frame(self, members: Array, frames: Sequence[int]) -> list[int | None]:
        """Returns the record among `members` that has each of these frame numbers, or None."""
        records = dict(zip(self._groups.frames(members).tolist()[::-1], members.tolist()[::-1], strict=True))
        return list(map(records.get, frames))

    def _field_of_view(self, view: View) -> float:
        """Returns the larger of the horizontal and vertical fields of view, in degrees."""
        camera = self._groups.camera(view, self._record(view))
        K = camera.replace(size=camera.size or view.size).at(NORMALISED).K
        x, y, z = lens.directions(
            np.array([0, 1, K[0, 2], K[0, 2]]), np.array([K[1, 2], K[1, 2], 0, 1]), K, camera.distortion
        )
        angles = np.degrees(np.arctan2([*x[:2], *y[2:]], z))
        return float(max(abs(angles[1] - angles[0]), abs(angles[3] - angles[2])))

    def _set(
        self, read: Callable[[int], View], counts: Sequence[int], chosen: Sequence[Sequence[int | None]]
    ) -> dict[str, Any]:
        """Reads the `chosen` context and target records into a set, padding each list to its count."""
        context, target = (
            [*(None if record is None else read(record) for record in records), *[None] * (count - len(records))]
            for count, records in zip(counts, chosen, strict=True)
        )
        return {"context": context, "target": target, "index": chosen[0][0]}


@dataclass(frozen=True)
class PairViews(FromSource, RandomMap):
    """Pairs a view with a random other view of its object: `{"input": view, "novel": other, "index": ...}`.

    An object with only one view is paired with itself.

    Attributes:
        source: The source that the stream reads. Its `groups` say which records show the same object.
        allow_same: Whether the novel view may be the input itself, as in LN3Diff.
        reference: A view number, for evaluation. That view of the object is then always the input, and the stream's
            record is the novel view.
    """

    _: KW_ONLY
    allow_same: bool = False
    reference: int | None = None

    def random_map(self, view: View, rng: np.random.Generator) -> dict[str, Any]:
        view = as_view(view, self)
        members, own = self._scene(self._record(view))
        if self.reference is not None:
            if (reference := self._by_frame(members, [self.reference])[0]) is None:
                where = f"the scene of {self._groups.name(members.item(0))}"
                raise DataError(where, f"it has no view {self.reference}", "Restore it, or choose another.")
            return {"input": self._read(reference, view), "novel": view, "index": view["index"]}
        skips = not (self.allow_same or len(members) == 1)
        place = integer_up_to(len(members) - 1 - skips, rng)
        novel = self._read(members.item(place + (skips and place >= own)), view)
        return {"input": view, "novel": novel, "index": view["index"]}


class _Listed(NamedTuple):
    """A scene's entry in an index, as records."""

    first: int
    context: list[int | None]
    target: list[int | None]
    is_whole: bool


@dataclass(frozen=True)
class FixedViews(FromSource, Map):
    """Makes a set like `SampleViews`, but takes each scene's views from an evaluation index, such as pixelSplat's.

    Pass its `order` to `vg.stream`, to get one set for each scene. The set has a boolean `valid`, which is false if a
    listed view is missing or a limit is broken. A missing view's place is padding.

    Attributes:
        source: The source that the stream reads.
        context: The length to pad the context to.
        target: The length to pad the targets to.
        index: `{scene: {"context": [...], "target": [...]} or None}`, listing view numbers. For renders, a view's
            number is the one in its file name. Otherwise it is its position in its scene and split, from 0, counting
            views that are missing.
        fov: Limits each view's field of view, as in `SampleViews`.
        baseline: Limits the distance from the first context camera to the farthest other one, in the same form.
    """

    context: int
    target: int
    index: Mapping[str, Mapping[str, Sequence[int]] | None] = field(repr=False, hash=False)
    _: KW_ONLY
    fov: Bounds = None
    baseline: Bounds = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, fov=as_bounds(self.fov, "fov", 0), baseline=as_bounds(self.baseline, "baseline", 0))

    @functools.cached_property
    def _records(self) -> dict[int, _Listed]:
        """The context and target records of each listed scene, by group number."""
        records, lacking = {}, []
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
            context, target = self._by_frame(members, entry["context"]), self._by_frame(members, entry["target"])
            found = [record for record in (*context, *target) if record is not None]
            first, is_whole = found[0] if found else members.item(0), len(found) == len(context) + len(target)
            if not np.isin(found, self._scene(first)[0]).all():
                raise ValueError(f"The index pairs training views of {name} with held-out ones. Pass split='all'.")
            # Later steps need a context camera, even in a set that is not valid.
            context = [first, *context[1:]] if set(context) == {None} else context
            records[group] = _Listed(first, context, target, is_whole)
            lacking += [] if is_whole else [name]
        if lacking:
            warn("the index", f"{len(lacking):,} scene(s), such as {lacking[0]!r}, lack a view and are not valid.")
        return records

    @property
    def order(self) -> list[int]:
        """The `order=` for `vg.stream`: one record for each scene that is in both the index and the source."""
        return [listed.first for listed in self._records.values()]

    def map(self, view: View) -> dict[str, Any]:
        view = as_view(view, self)
        listed = self._records.get(int(self._groups.of[view["index"]]))
        if listed is None:
            raise ValueError("The index does not list this record's scene. Pass this step's `order` to vg.stream.")
        counts = self.context, self.target
        chosen = self._set(lambda record: self._read(record, view), counts, (listed.context, listed.target))
        return chosen | {"index": view["index"], "valid": listed.is_whole and self._meets_the_limits(chosen)}

    def _meets_the_limits(self, chosen: Mapping[str, Any]) -> bool:
        context, target = ([view for view in chosen[key] if view is not None] for key in ("context", "target"))
        if self.fov and not all(within(self._field_of_view(view), self.fov) for view in (*context, *target)):
            return False
        if not self.baseline or len(context) < 2:
            return True
        positions = np.array([self._groups.camera(view, view["index"]).world_from_camera[:3, 3] for view in context])
        return bool(within(np.linalg.norm(positions - positions[0], axis=1).max(), self.baseline))
