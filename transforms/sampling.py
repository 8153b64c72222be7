"""Transforms that choose other views of the same object or scene. Only the chosen views are read.

The result is a *set*: a dict whose values are views, or lists of them with None for padding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.groups import Groups
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_view
from viewgrain.transforms.draws import integer_up_to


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
        if "index" not in as_view(view, self):
            raise ValueError(f"{type(self).__name__} needs the field 'index', which vg.stream adds.")
        return int(view["index"])

    def _scene(self, record: int) -> tuple[Array, int]:
        """Returns the records of `record`'s scene that may be its partners, and its index among them."""
        members = self._groups.around(record).members(self._groups.of[record])
        return members, int(np.argmax(members == record))

    def _read(self, record: Any, anchor: View) -> View:
        return anchor if record == anchor["index"] else View(self.source[int(record)], index=int(record))

    def _by_frame(self, members: Array, frames: Sequence[int]) -> list[int]:
        """Returns the records among `members` that have these frame numbers."""
        records = dict(zip(self._groups.frames(members).tolist()[::-1], members.tolist()[::-1], strict=True))
        if missing := [frame for frame in frames if frame not in records]:
            name = self.source.name(int(members[0])) if hasattr(self.source, "name") else f"record {members[0]}"
            raise DataError(f"the scene of {name}", f"it has no view {missing[0]}", "Restore it, or choose another.")
        return [records[frame] for frame in frames]

    def _set(
        self, read: Callable[[int], View], counts: Sequence[int], chosen: Sequence[Sequence[int]]
    ) -> dict[str, Any]:
        """Reads the `chosen` context and target records into a set, padding each list to its count."""
        context, target = (
            [*map(read, records), *[None] * (count - len(records))]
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
        members, own = self._scene(self._record(view))
        if self.reference is not None:
            return {
                "input": self._read(self._by_frame(members, [self.reference])[0], view),
                "novel": view,
                "index": view["index"],
            }
        others = members if self.allow_same or len(members) == 1 else np.delete(members, own)
        return {
            "input": view,
            "novel": self._read(others[integer_up_to(len(others) - 1, rng)], view),
            "index": view["index"],
        }


@dataclass(frozen=True)
class FixedViews(FromSource, Map):
    """Makes a set like `SampleViews`, but takes each scene's views from an evaluation index, such as pixelSplat's.

    Pass its `order` to `vg.stream`, to get one set for each scene.

    Attributes:
        source: The source that the stream reads.
        context: The length to pad the context to.
        target: The length to pad the targets to.
        index: `{scene: {"context": [...], "target": [...]} or None}`, listing view numbers. For renders, a view's
            number is the one in its file name. Otherwise it is its position in its scene and split, from 0, counting
            views that are missing.
    """

    context: int
    target: int
    index: Mapping[str, Mapping[str, Sequence[int]] | None] = field(repr=False, hash=False)

    @functools.cached_property
    def _records(self) -> dict[int, tuple[list[int], list[int]]]:
        """The context and target records of each listed scene, by group number."""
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
        """The `order=` for `vg.stream`: one record for each scene that is in both the index and the source."""
        return [context[0] for context, _ in self._records.values()]

    def map(self, view: View) -> dict[str, Any]:
        records = self._records.get(int(self._groups.of[as_view(view, self)["index"]]))
        if records is None:
            raise ValueError("The index does not list this record's scene. Pass this step's `order` to vg.stream.")
        chosen = self._set(lambda record: self._read(record, view), (self.context, self.target), records)
        return chosen | {"index": view["index"]}
