"""A per-process cache of row groups that can only be read whole, such as Parquet's, and estimates of their size."""

from __future__ import annotations

import dataclasses
import math
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import cachetools
import numpy as np

from viewgrain.grain_sources.files.copies import size_from
from viewgrain.grain_sources.source import Source, described, spread

T = TypeVar("T")

VARIABLE = "VIEWGRAIN_ROW_GROUP_MEMORY"
USUAL_CAPACITY = 10**9
"""`vg.shard_local` derives its default number of lanes from this, so saved states depend on the value."""
_LEAST_GROUPS = 4  # This many are kept whatever their size: a lane's current window and its next.
_SMALL = 2**26


def capacity(group_bytes: int = 0) -> int:
    """Returns the cache's limit in bytes, which always leaves room for a few groups of `group_bytes`."""
    stated = size_from(VARIABLE)
    return max(USUAL_CAPACITY if stated is None else stated, _LEAST_GROUPS * group_bytes)


class Cost(NamedTuple):
    """The mean rows and bytes of a row group, and the bytes of the whole source, estimated from a few records."""

    group_rows: int
    group_bytes: int
    total_bytes: int


def cost(source: object) -> Cost | None:
    """Estimates the size of a source's row groups, or returns None if its records are read individually.

    It uses the catalog's `row_groups` column, which holds the rows and bytes of each record's group.
    """
    if not (isinstance(source, Source) and "row_groups" in described(source).columns):
        return None
    if (groups := source.catalog.column("row_groups", np.array(spread(len(source), 64)))) is None:
        return None
    rows, sizes = groups.T
    return Cost(round(rows.mean()), round(sizes.mean()) + 1, round(len(source) * (sizes / rows).mean()) + 1)


@dataclasses.dataclass
class _Entry:
    size: int
    given_rows: int = 0
    loading: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    content: Any = None


class _Cache:
    """An LRU cache. It also drops a group that has served all its rows, so that a single pass needs little memory."""

    def __init__(self) -> None:
        self.clear()
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        # It has no limit of its own, since `_admit` keeps a few groups of any size.
        self._entries = cachetools.LRUCache[Hashable, _Entry](math.inf, lambda entry: entry.size)
        self._lock = threading.Lock()

    def _admit(self, key: Hashable, entry: _Entry) -> None:
        self._entries[key], most = entry, capacity()
        while self._entries.currsize > most and len(self._entries) > _LEAST_GROUPS:
            self._entries.popitem()

    def for_a_row(self, key: Hashable, rows: int, estimate: int, load: Callable[[], tuple[T, int]]) -> T:
        """Returns a group, and counts one row as served. Concurrent callers share one `load`, which also sizes it."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                self._admit(key, entry := _Entry(estimate))
            entry.given_rows += 1
            if not entry.given_rows % rows and self._entries.currsize > _SMALL:
                del self._entries[key]
        with entry.loading:
            if entry.content is None:
                entry.content, size = load()
                with self._lock:
                    entry.size = size
                    if self._entries.get(key) is entry:
                        self._admit(key, entry)
            return cast(T, entry.content)


cache = _Cache()
