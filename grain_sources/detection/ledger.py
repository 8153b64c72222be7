"""The log of what one call of `vg.open` has read, from which the account of files is built."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store


class Reading(NamedTuple):
    store: Store
    layout: Layout
    source: Source


@dataclasses.dataclass
class _Tree:
    readings: dict[Store, Reading] = dataclasses.field(default_factory=dict)
    claims: list[Callable[[], Mapping[str, Array]]] = dataclasses.field(default_factory=list)
    """The files that detection itself read or skipped, in the form of a catalog's `files`."""


@dataclasses.dataclass
class Ledger:
    opened: dict[str, Store] = dataclasses.field(default_factory=dict)
    """The containers of files, by the path that they were opened from."""
    trees: dict[Store, _Tree] = dataclasses.field(default_factory=lambda: collections.defaultdict(_Tree))
    """What happened to the files of each outermost store."""
    doubts: list[str] = dataclasses.field(default_factory=list)
    reasons: list[str] = dataclasses.field(default_factory=list)
    containers: int = 0
    """How many containers of records were read."""

    @property
    def readings(self) -> list[Reading]:
        return [reading for tree in self.trees.values() for reading in tree.readings.values()]

    def stores(self) -> list[Store]:
        """Returns the outermost stores whose files are all accounted for."""
        return [top for top, tree in self.trees.items() if all(r.source.catalog.files for r in tree.readings.values())]

    @property
    def lists_files(self) -> bool:
        """Whether every layout says which files it reads."""
        return len(self.stores()) == len(self.trees)

    def used(self, top: Store) -> Array:
        """Returns the positions of the files that have been read."""
        return next(self.explained(top))[1]

    def explained(self, top: Store) -> Iterator[tuple[str, Array]]:
        """Yields "" with the positions of the files that were read, then each reason with those skipped for it."""
        readings = self.trees[top].readings.values()
        listings = [files() for files in self.trees[top].claims]
        listings += [each.source.catalog.files() for each in readings if each.source.catalog.files]
        is_left = np.ones(len(top.names), bool)
        for files in listings:
            is_left[files.get("", [])] = False
        yield "", np.flatnonzero(~is_left)

        def taken(positions: Array) -> Array:
            left = np.unique(positions[is_left[positions]])
            is_left[left] = False
            return left

        yield from ((reason, taken(files[reason])) for files in listings for reason in files if reason)
        # A layout's `passes_over` also applies to a folder that only holds the archives that it read.
        of_archives = {each.layout.name: (top, each.layout) for each in (() if readings else self.readings)}
        for store, layout in [*(each[:2] for each in readings), *of_archives.values()]:
            for reason, pattern in layout.passes_over.items():
                start, fits = store.in_top([0]).item(), re.compile(pattern).fullmatch
                left = np.flatnonzero(is_left[start : start + len(store.names)]).tolist()
                yield reason, taken(store.in_top([position for position in left if fits(store.names[position])]))
