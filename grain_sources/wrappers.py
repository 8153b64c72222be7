"""Sources that wrap one other source, to adapt a user's object or to change or cache its records."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.fields.clip import Clip, frames_of
from viewgrain.core.fields.raster import Raster
from viewgrain.core.long_flow import blanked
from viewgrain.core.nesting import NESTS, typed_in
from viewgrain.core.numbering import item_of
from viewgrain.core.records import with_files_typed
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.selection import subset
from viewgrain.grain_sources.source import Default, Source, described, is_from_outside

_METADATA: tuple[str, ...] = ("layout", "class_names", "group_names", "splits", "labels", "groups")


class Rewritten(Source):
    """A wrapper that forwards everything to `inner`, in the same order. A subclass overrides what it changes."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def describe(self) -> Catalog:
        return self.inner.catalog

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, index: int) -> View:
        return self.inner.read(index)

    def name(self, index: int) -> str:
        return self.inner.name(index)

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.inner.fingerprint

    def record_keys(self, indices: Array) -> Array:
        is_unchanged = self.fingerprint == self.inner.fingerprint
        return self.inner.record_keys(indices) if is_unchanged else super().record_keys(indices)


class InMemory(Rewritten):
    """Caches each record in memory when it is first read. Each process fills its own cache."""

    def __init__(self, inner: Source, decoded: bool) -> None:
        super().__init__(inner)
        self._decoded = decoded
        self._views: dict[int, View] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_views": {}}

    def read(self, index: int) -> View:
        if index not in self._views:
            view = self.inner.read(index).mapped(Clip, Clip.held)
            nested = typed_in(value for value in view.fields.values() if isinstance(value, NESTS))
            for field in (frame for each in (*view.fields.values(), *nested) for frame in frames_of(each)):
                if isinstance(field, Raster):
                    field.keep_in_memory(self._decoded)
                elif isinstance(field, np.ndarray):
                    field.flags.writeable = False  # A step that wrote to it would change later epochs.
            self._views[index] = view
        return self._views[index]


class _JoinedFlow(Rewritten):
    """Blanks the flow of each view that the next frame of its scene does not follow."""

    def __init__(self, inner: Source, has_flow: Array) -> None:
        super().__init__(inner)
        self._has_flow = has_flow

    def describe(self) -> Catalog:
        return self.inner.catalog.amended(columns={"has_flow": self._has_flow})

    def read(self, index: int) -> View:
        view = self.inner.read(index)
        return view if self._has_flow[index] else blanked(view, "flow")


def with_joined_flow(source: Source) -> Source:
    """Returns a selection of views in which flow is left only where it ends in the next record."""
    if "has_flow" not in (catalog := source.catalog).columns:
        return source
    has_flow, groups, frames = (np.asarray(catalog.column(name)) for name in ("has_flow", "groups", "frames"))
    joined = has_flow & np.append((np.diff(groups) == 0) & (np.diff(frames) == 1), False)
    return source if np.array_equal(joined, has_flow) else _JoinedFlow(source, joined)


class _Adapted(Source):
    """Adapts any sequence of views or dicts."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def describe(self) -> Catalog:
        """Takes only the object's groups, since its `labels` or `splits` attributes could mean anything."""
        catalog = Catalog(len(self), is_foreign=type(self._items) not in (list, tuple))
        return catalog.amended(**_catalog_changes(self._items, ("groups", "group_names")))

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> View:
        return as_record(item_of(self._items, index), index)


def as_record(item: object, index: int) -> View:
    if not isinstance(item, Mapping):
        raise TypeError(f"Record {index} is a {type(item).__name__}; it must be a vg.View or a dict.")
    return with_files_typed(item, f"record {index}")


class _Outside(Rewritten):
    """Stands for a user's `Source`, which `amended` must not copy, since it may own open files."""

    def __init__(self, source: Source) -> None:
        vars(self).update(inner=source, __wrapped__=source, stores_mirrors=source.stores_mirrors)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if hasattr(Source, name) else setattr(self.inner, name, value)

    def __repr__(self) -> str:
        return repr(self.inner)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if isinstance(index, slice) else self.inner[index]

    def describe(self) -> Catalog:
        catalog, slots = described(self.inner), self.inner.background_slots
        names = _assigned(self.inner)
        is_computed = "labels" in names and hasattr(inspect.getattr_static(self.inner, "labels"), "__get__")
        return catalog.amended(
            **_catalog_changes(self.inner, names),
            about={**catalog.about, **({} if slots is None else {"background_slots": slots})},
            slow_columns=catalog.slow_columns.union(["labels"] * is_computed),
        )

    def name(self, index: int) -> str:
        return str(self.inner.name(index))

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        return self.inner.read_rows(indices)

    def only(self, fields: Collection[str]) -> Source:
        return self if (narrow := self.inner.only(fields)) is self.inner else narrow


def _assigned(source: Source) -> list[str]:
    """Returns the attributes that do not come from the source's catalog."""
    return [name for name in _METADATA if name in vars(source) or not isinstance(getattr(type(source), name), Default)]


def _numeric_column(items: Any, name: str, rows: Array | slice = slice(None)) -> Array | None:
    """Returns an attribute's values at `rows`, or None unless it holds one number for each record."""
    with contextlib.suppress(ValueError):
        if (column := np.asarray(getattr(items, name, None))).shape == (len(items),) and column.dtype.kind in "iuf":
            return column[rows]
    return None


def _catalog_changes(items: Any, names: Iterable[str]) -> dict[str, Any]:
    """Returns the arguments of `Catalog.amended` that copy these attributes of `items` into a catalog."""
    changes: dict[str, Any] = {"columns": {}}
    for name in names:
        if name == "labels":  # Read lazily, since it may scan every record.
            changes["columns"][name] = functools.partial(_numeric_column, items, name)
        elif name == "groups":
            if (groups := _numeric_column(items, name)) is not None:
                changes["columns"][name] = groups
        elif name == "splits":
            changes[name] = {split: list(_unit_ranges(spans)) for split, spans in items.splits.items()}
        elif (value := getattr(items, name, None)) is not None:
            changes[name] = value if name == "layout" else tuple(value)
    return changes


def _unit_ranges(spans: Iterable[range]) -> Iterator[range]:
    """Yields the same indices as ranges of step 1."""
    for span in spans:
        yield from [span] if span.step == 1 else (range(index, index + 1) for index in span)


def as_source(items: Any) -> Source:
    """Returns any sequence of views or dicts as a `Source`, whose catalog has all that its attributes say.

    A `Source` may assign attributes such as `labels`, `groups` and `splits`. From another sequence, only `groups` and
    `group_names` are taken.
    """
    if isinstance(items, str | os.PathLike):
        raise TypeError(f"Expected a source, not a path. Pass vg.open({os.fspath(items)!r}).")
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(f"A source needs len() and [i]; got a {type(items).__name__}.")
    if not isinstance(items, Source):
        return _Adapted(items)
    if is_from_outside(items):
        return _Outside(items)
    names = _assigned(items)
    return items.amended(**_catalog_changes(items, names)) if names else items


def part_of(source: Source, chosen: Any) -> Source:
    """Returns `source[chosen]` for a slice, a list of indices, or a boolean mask."""
    if isinstance(chosen, slice) and (span := range(len(source))[chosen]).step == 1:
        return with_joined_flow(subset(as_source(source), [span]))
    numbers = np.arange(len(source))[chosen]
    if numbers.ndim != 1:
        raise IndexError(f"Record numbers must be a flat list; got the shape {numbers.shape}.")
    return with_joined_flow(subset(as_source(source), numbers))
