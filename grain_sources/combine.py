"""Sources made of other sources: joined, cut down, doubled by mirroring, or kept in memory."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.source import Source, label_of


class Joined(Source):
    """Parts end to end. Where they name their classes differently, labels follow the sorted union of the names."""

    def __init__(self, parts: Sequence[Source], split_names: Sequence[str | None]) -> None:
        self._parts, self._split_names = tuple(parts), tuple(split_names)
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))
        self.layout = max(parts, key=len).layout
        self._stored_as = parts[0]._stored_as
        self._about = {k: v for k, v in parts[0]._about.items() if all(part._about.get(k) == v for part in parts)}
        if all(part.group_names for part in parts):
            self.group_names = tuple(name for part in parts for name in part.group_names)
        self._notes = tuple(dict.fromkeys(note for part in parts for note in part._notes))[:4]
        namings = {part.class_names for part in parts} - {()}
        self.class_names = next(iter(namings), ()) if len(namings) < 2 else tuple(sorted(set().union(*namings)))
        number = {name: i for i, name in enumerate(self.class_names)}
        # The last entry keeps -1, no label, as it is.
        self._renumber = {
            names: np.array([*map(number.get, names), -1], np.int32) for names in namings - {self.class_names}
        }
        self._label_maps = [self._renumber.get(part.class_names) for part in parts]

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[int, int]:
        part = bisect.bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]

    def _relabelled(self, part: int, view: View) -> View:
        table = self._label_maps[part]
        return view if table is None or label_of(view) < 0 else view.replace(label=table[label_of(view)])

    def read(self, index: int) -> View:
        part, inner = self._locate(index)
        return self._relabelled(part, self._parts[part].read(inner))

    def _mirrored(self, index: int) -> View:
        part, inner = self._locate(index)
        return self._relabelled(part, self._parts[part]._mirrored(inner))

    def name(self, index: int) -> str:
        part, inner = self._locate(index)
        split = self._split_names[part]
        return (f"{split}/" if split else "") + self._parts[part].name(inner)

    def _columns(self, indices: Array) -> dict[str, Array] | None:
        return self._mirror_columns(indices, None)

    def _mirror_columns(self, indices: Array, mirrored: Array | None) -> dict[str, Array] | None:
        part, _ = self._locate(int(indices.min()))
        if indices.max() < self._starts[part + 1] and self._label_maps[part] is None:
            source, inner = self._parts[part], indices - self._starts[part]
            return source._columns(inner) if mirrored is None else source._mirror_columns(inner, mirrored)
        return super()._columns(indices) if mirrored is None else None

    def _shard_of(self, indices: Array) -> Array:
        parts = np.searchsorted(self._starts, indices, "right") - 1
        shards = np.empty_like(indices)
        for part in np.unique(parts).tolist():
            inner = self._parts[part]._shard_of(indices[parts == part] - self._starts[part])
            shards[parts == part] = inner * len(self._parts) + part
        return shards

    def _only(self, fields: Collection[str]) -> Source:
        parts = tuple(part._only(fields) for part in self._parts)
        if parts == self._parts:
            return self
        narrow = copy.copy(self)
        narrow._parts = parts
        return narrow

    def _damaged_files(self) -> Iterator[DataError]:
        return itertools.chain.from_iterable(part._damaged_files() for part in self._parts)

    def _listed_labels(self) -> Array | None:
        columns = []
        for part, table in zip(self._parts, self._label_maps, strict=True):
            labels = part._listed_labels()
            if labels is None and len(part) and label_of(part.read(0)) >= 0:
                return None
            labels = np.full(len(part), -1, np.int32) if labels is None else labels
            columns.append(labels if table is None else table[labels])
        joined = np.concatenate(columns)
        return joined if (joined >= 0).any() else None

    @property
    def groups(self) -> Array | None:
        columns, first = [], 0
        for part in self._parts:
            if (groups := part.groups) is None:
                return None
            columns.append(groups + first)
            first += len(part.group_names) or int(groups.max(initial=-1)) + 1
        return np.concatenate(columns)

    def _column(self, name: str) -> Array | None:
        columns = [column for part in self._parts if (column := part._column(name)) is not None]
        return np.concatenate(columns) if len(columns) == len(self._parts) else None

    def _poses(self, indices: Array) -> Array:
        located = map(self._locate, indices.tolist())
        return np.concatenate([self._parts[part]._poses(np.array([inner])) for part, inner in located])

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        splits: dict[str, list[range]] = {}
        for part, name, start in zip(self._parts, self._split_names, self._starts, strict=False):
            for split, spans in (part.splits or ({name: [range(len(part))]} if name else {})).items():
                for span in spans:
                    known = splits.setdefault(split, [])
                    begin = known.pop().start if known and known[-1].stop == start + span.start else start + span.start
                    known.append(range(begin, start + span.stop))
        return splits


class _Derived(Source):
    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.layout, self.class_names, self._notes = inner.layout, inner.class_names, inner._notes
        self.group_names, self._stored_as, self._depth_as = inner.group_names, inner._stored_as, inner._depth_as
        self._about = inner._about

    def _damaged_files(self) -> Iterator[DataError]:
        return self._inner._damaged_files()

    def _shard_of(self, indices: Array) -> Array:
        return self._inner._shard_of(indices % len(self._inner))  # A mirror image lies where its original does.

    def _fingerprint_after(self, change: bytes) -> str:
        return xxhash.xxh3_64_hexdigest(self._inner.fingerprint.encode() + change)


class Subset(_Derived):
    """The records in `spans`, which do not overlap."""

    def __init__(self, inner: Source, starts: Array, lengths: Array) -> None:
        super().__init__(inner)
        self._firsts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
        self._shifts = starts - self._firsts[:-1]

    @classmethod
    def of(cls, inner: Source, spans: Sequence[range]) -> Source:
        if list(spans) == [range(len(inner))]:
            return inner
        return cls(inner, np.array([s.start for s in spans], np.int64), np.array(list(map(len, spans)), np.int64))

    @classmethod
    def at(cls, inner: Source, indices: Array) -> Source:
        return cls(inner, indices, np.ones_like(indices))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _outer(self, indices: Any) -> Any:
        return indices + self._shifts[self._firsts.searchsorted(indices, "right") - 1]

    def _all(self) -> Array:
        return np.asarray(self._outer(np.arange(len(self))))

    def read(self, index: int) -> View:
        return self._inner.read(int(self._outer(index)))

    def _mirrored(self, index: int) -> View:
        return self._inner._mirrored(int(self._outer(index)))

    def name(self, index: int) -> str:
        return self._inner.name(int(self._outer(index)))

    def _columns(self, indices: Array) -> dict[str, Array] | None:
        return self._inner._columns(self._outer(indices))

    def _shard_of(self, indices: Array) -> Array:
        return self._inner._shard_of(self._outer(indices))

    def _only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._inner = self._inner._only(fields)
        return narrow

    def _mirror_columns(self, indices: Array, mirrored: Array) -> dict[str, Array] | None:
        return self._inner._mirror_columns(self._outer(indices), mirrored)

    def _listed_labels(self) -> Array | None:
        labels = self._inner._listed_labels()
        labels = None if labels is None else labels[self._all()]
        return labels if labels is not None and (labels >= 0).any() else None

    @property
    def groups(self) -> Array | None:
        groups = self._inner.groups
        return None if groups is None else groups[self._all()]

    def _column(self, name: str) -> Array | None:
        column = self._inner._column(name)
        return None if column is None else column[self._all()]

    def _poses(self, indices: Array) -> Array:
        return self._inner._poses(self._outer(indices))

    def _for_storage(self, indices: Array | None = None) -> Source | None:
        return self._inner._for_storage(self._all() if indices is None else self._outer(indices))

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        splits, kept = {}, self._all()
        for name, spans in self._inner.splits.items():
            inside = np.zeros(len(kept) + 2, bool)
            for span in spans:
                inside[1:-1] |= (kept >= span.start) & (kept < span.stop)
            if len(edges := np.flatnonzero(np.diff(inside))):
                splits[name] = [range(*pair) for pair in edges.reshape(-1, 2).tolist()]
        return splits

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._fingerprint_after(self._all().astype("<i8").tobytes())


class Doubled(_Derived):
    """All records, then the mirror image of each."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.group_names = ()
        inner._mirrored(0)  # If these records have no mirror image, say so now.

    def __len__(self) -> int:
        return 2 * len(self._inner)

    def read(self, index: int) -> View:
        mirrored, inner = divmod(index, len(self._inner))
        return self._inner._mirrored(inner) if mirrored else self._inner.read(inner)

    def name(self, index: int) -> str:
        mirrored, inner = divmod(index, len(self._inner))
        return self._inner.name(inner) + " (mirrored)" * mirrored

    def _columns(self, indices: Array) -> dict[str, Array] | None:
        mirrored, inner = np.divmod(indices, len(self._inner))
        return self._inner._mirror_columns(inner, mirrored)

    def _listed_labels(self) -> Array | None:
        labels = self._inner._listed_labels()
        return None if labels is None else np.tile(labels, 2)

    @property
    def groups(self) -> Array | None:
        groups = self._inner.groups
        return None if groups is None else np.concatenate([groups, groups + groups.max() + 1])

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        shifts = 0, len(self._inner)
        return {
            n: [range(s.start + d, s.stop + d) for d in shifts for s in spans]
            for n, spans in self._inner.splits.items()
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._fingerprint_after(b"mirrored")


class Rewritten(_Derived):
    """The same records in the same order, each perhaps changed."""

    def __len__(self) -> int:
        return len(self._inner)

    def name(self, index: int) -> str:
        return self._inner.name(index)

    def _listed_labels(self) -> Array | None:
        return self._inner._listed_labels()

    @property
    def groups(self) -> Array | None:
        return self._inner.groups

    def _column(self, name: str) -> Array | None:
        return self._inner._column(name)

    def _poses(self, indices: Array) -> Array:
        return self._inner._poses(indices)

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        return self._inner.splits

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._inner.fingerprint


class InMemory(Rewritten):
    """Keeps each record once it has been read. Each process fills its own copy."""

    def __init__(self, inner: Source, decoded: bool) -> None:
        super().__init__(inner)
        self._decoded = decoded
        self._views: dict[int, View] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_views": {}}

    def _for_storage(self, indices: Array | None = None) -> Source | None:
        return self._inner._for_storage(indices)

    def read(self, index: int) -> View:
        if index not in self._views:
            view = self._inner.read(index)
            for field in view.fields.values():
                if isinstance(field, Raster):
                    field.keep_in_memory(self._decoded)
                elif isinstance(field, np.ndarray):
                    field.flags.writeable = False  # A step that wrote to it would change later epochs.
            self._views[index] = view
        return self._views[index]
