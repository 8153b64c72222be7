"""Sources that wrap one other source, to adapt a user's object or to change or cache its records."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.fields.clip import Clip, frames_of
from viewgrain.core.fields.raster import Raster
from viewgrain.core.long_flow import blanked
from viewgrain.core.nesting import NESTS, typed_in
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.selection import subset
from viewgrain.grain_sources.source import CatalogSource, Source

_METADATA: tuple[str, ...] = ("layout", "class_names", "group_names", "splits", "labels", "groups")


class Rewritten(CatalogSource):
    """A wrapper that forwards everything to `inner`, in the same order. A subclass overrides what it changes."""

    def __init__(self, inner: CatalogSource) -> None:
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

    def __init__(self, inner: CatalogSource, decoded: bool) -> None:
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

    def __init__(self, inner: CatalogSource, has_flow: Array) -> None:
        super().__init__(inner)
        self._has_flow = has_flow

    def describe(self) -> Catalog:
        return self.inner.catalog.amended(columns={"has_flow": self._has_flow})

    def read(self, index: int) -> View:
        view = self.inner.read(index)
        return view if self._has_flow[index] else blanked(view, "flow")


def with_joined_flow(source: CatalogSource) -> CatalogSource:
    """Returns a selection of views in which flow is left only where it ends in the next record."""
    if "has_flow" not in (catalog := source.catalog).columns:
        return source
    has_flow, groups, frames = (np.asarray(catalog.column(name)) for name in ("has_flow", "groups", "frames"))
    joined = has_flow & np.append((np.diff(groups) == 0) & (np.diff(frames) == 1), False)
    return source if np.array_equal(joined, has_flow) else _JoinedFlow(source, joined)


class _Adapted(CatalogSource):
    """Adapts any sequence of views or dicts to a `CatalogSource`."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def describe(self) -> Catalog:
        """Takes only the object's groups, since its `labels` or `splits` attributes could mean anything."""
        catalog = Catalog(len(self), is_foreign=type(self._items) not in (list, tuple))
        return catalog.amended(**_catalog_changes(self._items, ("groups", "group_names")))

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> View:
        return as_record(self._items[index], index)


def as_record(item: object, index: int) -> View:
    if not isinstance(item, Mapping):
        raise TypeError(f"Record {index} is a {type(item).__name__}; it must be a vg.View or a dict.")
    return item if isinstance(item, View) else View(item)


class _Own(CatalogSource):
    """Adapts a user's `Source` to a `CatalogSource`, and forwards access to its other attributes."""

    def __init__(self, source: Source) -> None:
        vars(self)["__wrapped__"] = source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(CatalogSource, name):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def describe(self) -> Catalog:
        own, slots = self.__wrapped__, self.__wrapped__.background_slots
        about = {} if slots is None else {"background_slots": slots}
        is_computed = hasattr(getattr(type(own), "labels", None), "__get__") and "labels" not in vars(own)
        slow = frozenset(["labels"] * is_computed)
        catalog = Catalog(len(self), about=about, is_foreign=True, slow_columns=slow)
        return catalog.amended(**_catalog_changes(own, _overridden(own)))

    @functools.cached_property
    def fingerprint(self) -> str:
        return str(self.__wrapped__.fingerprint)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if isinstance(index, slice) else self.__wrapped__[index]

    def name(self, index: int) -> str:
        return str(self.__wrapped__.name(index))

    def read(self, index: int) -> View:
        return cast(View, self.__wrapped__.read(index))


def _overridden(source: Source) -> list[str]:
    """Returns the metadata attributes that are set on the instance, or by a class from outside the package."""
    owners = [source, *(each for each in type(source).__mro__ if not each.__module__.startswith("viewgrain."))]
    return [name for name in _METADATA if any(name in vars(owner) for owner in owners)]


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


def as_source(items: Any) -> CatalogSource:
    """Returns `items` as a `CatalogSource`. It may be any `Source`, or any sequence of views or dicts.

    The catalog is built from a `Source`'s attributes, such as `labels`, `groups` and `splits`. From another sequence it
    takes only `groups` and `group_names`.
    """
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(f"A source needs len() and [i]; got a {type(items).__name__}.")
    if not isinstance(items, CatalogSource):
        return _Own(items) if isinstance(items, Source) else _Adapted(items)
    names = _overridden(items)
    return items.amended(**_catalog_changes(items, names)) if names else items


def part_of(source: Source, chosen: Any) -> CatalogSource:
    """Returns `source[chosen]` for a slice, a list of indices, or a boolean mask."""
    if isinstance(chosen, slice) and (span := range(len(source))[chosen]).step == 1:
        return with_joined_flow(subset(as_source(source), [span]))
    numbers = np.arange(len(source))[chosen]
    if numbers.ndim != 1:
        raise IndexError(f"Record numbers must be a flat list; got the shape {numbers.shape}.")
    return with_joined_flow(subset(as_source(source), numbers))
