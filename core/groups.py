"""Which records show the same object or scene."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array


class Catalogued:
    """Marks a source whose `catalog` is a `grain_sources.Catalog`, and no attribute of a user's."""


class Groups:
    """Looks records up by group, from a source's `groups`: one number a record. No record is read."""

    def __init__(self, source: Any) -> None:
        groups = getattr(source, "groups", None)
        if groups is None:
            raise ValueError(
                "This source does not say which views belong together. For an LN3Diff LMDB, open it with "
                "views_per_object=; a source of your own needs a `groups` array."
            )
        self._source, self.of = source, np.asarray(groups)
        self._column = source.catalog.column if isinstance(source, Catalogued) else lambda *_: None  # type: ignore[attr-defined]
        self._order = np.argsort(self.of, kind="stable")
        self._sorted, self._frames = self.of[self._order], self._column("frames")

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (self._source,)

    @functools.cached_property
    def numbers(self) -> Array:
        return np.unique(self.of)

    def members(self, group: int) -> Array:
        """A group's records, in the scene's own order."""
        key = self._sorted.dtype.type(group)  # Or NumPy would convert the whole array to the key's type.
        return self._order[self._sorted.searchsorted(key) : self._sorted.searchsorted(key, "right")]

    def frames(self, members: Array) -> Array:
        """What their scene calls one group's `members`: views that are left out keep their numbers."""
        return np.arange(len(members)) if self._frames is None else np.asarray(self._frames[members])

    def poses(self, records: Array) -> Array:
        """The top three rows of each record's `world_from_camera`."""
        if (listed := self._column("poses", records)) is not None:
            return np.asarray(listed).reshape(-1, 3, 4)
        views = map(self._source.__getitem__, records.tolist())
        return np.array([getattr(view, "fields", view)["camera"].world_from_camera[:3] for view in views])

    @functools.cached_property
    def _by_name(self) -> dict[str, int]:
        names = getattr(self._source, "group_names", ())
        present = {names[number] if names else str(number): number for number in self.numbers.tolist()}
        return {name.rpartition("/")[2]: number for name, number in reversed(present.items())} | present

    def named(self, name: str) -> int | None:
        """A group by its name or the last part of it; by its number as text where groups have no names."""
        return self._by_name.get(str(name))
