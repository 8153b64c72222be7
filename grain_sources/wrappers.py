"""Sources around one other: a user's own, or one whose records are changed or kept."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog, Splits
from viewgrain.grain_sources.source import CatalogSource, Source

_STATED: tuple[str, ...] = ("layout", "class_names", "group_names", "splits", "labels", "groups")


class Rewritten(CatalogSource):
    """The same records in the same order. A subclass changes what it must."""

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


class InMemory(Rewritten):
    """Keeps each record once it has been read. Each process fills its own copy."""

    def __init__(self, inner: CatalogSource, decoded: bool) -> None:
        super().__init__(inner)
        self._decoded = decoded
        self._views: dict[int, View] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_views": {}}

    def read(self, index: int) -> View:
        if index not in self._views:
            view = self.inner.read(index)
            for field in view.fields.values():
                if isinstance(field, Raster):
                    field.keep_in_memory(self._decoded)
                elif isinstance(field, np.ndarray):
                    field.flags.writeable = False  # A step that wrote to it would change later epochs.
            self._views[index] = view
        return self._views[index]


class _Adapted(CatalogSource):
    """A user's `Source`, or any sequence of views or dicts. It is never changed, and its attributes show through."""

    def __init__(self, items: Any) -> None:
        self._adapted = items

    def __getattr__(self, name: str) -> Any:
        items = vars(self).get("_adapted")
        if name.startswith("__") or not isinstance(items, Source):
            raise AttributeError(f"The source has no attribute {name!r}.")
        return getattr(items, name)

    @property
    def title(self) -> str:
        return type(self._adapted if isinstance(self._adapted, Source) else self).__name__

    def describe(self) -> Catalog:
        items, is_source = self._adapted, isinstance(self._adapted, Source)
        names = _STATED if is_source else _STATED[1:]
        if is_source and "labels" not in vars(items) and type(items).labels is Source.labels:
            names = tuple(name for name in names if name != "labels")  # That would read every record.
        slots = items.background_slots if is_source else None
        return Catalog(
            len(self),
            about={} if slots is None else {"background_slots": slots},
            is_foreign=type(items) not in (list, tuple),
            unsigned=frozenset(["labels"] if is_source else ["labels", "groups"]),
        ).amended(**_stated(items, names))

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._adapted.fingerprint if isinstance(self._adapted, Source) else super().fingerprint

    def __len__(self) -> int:
        return len(self._adapted)

    def name(self, index: int) -> str:
        return self._adapted.name(index) if isinstance(self._adapted, Source) else str(index)

    def read(self, index: int) -> View:
        item = self._adapted[index]
        if isinstance(item, View) or isinstance(self._adapted, Source):
            return cast(View, item)
        if not isinstance(item, Mapping):
            raise TypeError(f"Record {index} is a {type(item).__name__}; it must be a vg.View or a dict.")
        return View(item)


def _stated(items: Any, names: Iterable[str]) -> dict[str, Any]:
    """What these attributes say, as changes to a catalog. One that holds something else is the user's own affair."""
    changes: dict[str, Any] = {"columns": {}}
    for name in names:
        value = getattr(items, name, None)
        if name in ("labels", "groups"):
            with contextlib.suppress(TypeError, ValueError):
                if (column := np.asarray(value)).shape == (len(items),) and column.dtype.kind in "iu":
                    changes["columns"][name] = column
        elif name == "splits":
            spans = value.values() if isinstance(value, Mapping) else [None]
            if all(isinstance(each, Sequence) and all(isinstance(span, range) for span in each) for each in spans):
                changes[name] = dict(cast(Splits, value))
        elif name == "layout":
            changes[name] = value
        elif isinstance(value, list | tuple | np.ndarray):
            changes[name] = tuple(map(str, value))
    return changes


def as_source(items: Any) -> CatalogSource:
    """Any source, or sequence of views or dicts, with a `catalog` of what its attributes say."""
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(f"A source needs len() and [i]; got a {type(items).__name__}.")
    if not isinstance(items, CatalogSource):
        return _Adapted(items)
    assigned = [name for name in _STATED if name in vars(items)]
    return items.amended(**_stated(items, assigned)) if assigned else items
