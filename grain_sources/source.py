"""What every dataset offers, and what those with a catalog add to that."""

from __future__ import annotations

import abc
import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Generic, Self, SupportsIndex, TypeVar, cast, overload

import numpy as np
import xxhash

from viewgrain.core.arrays import Array, is_real
from viewgrain.core.errors import DataError, met_in
from viewgrain.core.groups import Catalogued
from viewgrain.core.serialising import content
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog, Splits

T = TypeVar("T")

_FINGERPRINT_SAMPLES = 8
# No attribute of a subclass can have this name.
_DERIVED = "derived by viewgrain"


class _Kept(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()  # A subclass's own `__getstate__` does not know to leave it out.


class _Derived(Generic[T]):
    """A property that a subclass or a user may assign. With `kept` it is worked out once in each process."""

    def __init__(self, work_out: Callable[[Any], T], kept: bool = True) -> None:
        self._work_out, self._kept, self.__doc__ = work_out, kept, work_out.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, source: Any, owner: type | None = None) -> T:
        if source is None:
            return self  # type: ignore[return-value]
        if self._name in vars(source):
            return cast(T, vars(source)[self._name])
        if not self._kept:
            return self._work_out(source)
        known: dict[str, T] = vars(source).setdefault(_DERIVED, _Kept())
        return known[self._name] if self._name in known else known.setdefault(self._name, self._work_out(source))

    def __set__(self, source: Any, value: T) -> None:
        vars(source)[self._name] = value

    def __delete__(self, source: Any) -> None:
        vars(source).pop(self._name, None)
        vars(source).get(_DERIVED, {}).pop(self._name, None)


class Source(abc.ABC):
    """A Grain source of `View`s: picklable without handles, and safe in threads and processes.

    A subclass defines `__len__` and `read`. It may assign any of the attributes, and any name of its own.

    Attributes:
        layout: The name of the layout or container that it was read as.
        class_names: The name of each label, if the dataset has them.
        group_names: The name of each object or scene, if the dataset has them.
        groups: Each record's object or scene number.
        splits: The records of each split.
        background_slots: In a multi-object dataset, how many of a mask's first planes are background.
    """

    layout: str = "custom"
    class_names: tuple[str, ...] = ()
    group_names: tuple[str, ...] = ()
    groups: Array | None = None
    splits: Splits = MappingProxyType({})
    background_slots: int | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> View:
        """The record at `index`, which is within range. Callers use `source[index]`."""

    @overload
    def __getitem__(self, index: SupportsIndex) -> View: ...
    @overload
    def __getitem__(self, index: slice | list[int]) -> CatalogSource: ...
    def __getitem__(self, index: Any) -> View | CatalogSource:
        """A record; or for a slice or a list of numbers, a source of those records."""
        if type(index) is not int and (isinstance(index, slice | list) or np.ndim(index)):
            from viewgrain.grain_sources.wrappers import part_of  # It builds on this module.

            return part_of(self, index)
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"Record {index} is out of range for {length} records.")
        try:
            return self.read(index % length)
        except DataError as error:
            met_in(index % length, error)
            raise

    def __iter__(self) -> Iterator[View]:
        return map(self.read, range(len(self)))

    def name(self, index: int) -> str:
        """What the record is called in the original dataset. Conversion keeps it."""
        return str(index)

    @_Derived
    def labels(self) -> Array | None:
        """Each record's integer label (-1 where it has none), or None if there are no such labels.

        No pixel is decoded. Where labels are stored inside the records, the first use reads them all.
        """
        listed = self.catalog.column("labels") if isinstance(self, CatalogSource) else None
        if listed is not None or all(label_of(self.read(i)) < 0 for i in spread(len(self), 2)):
            return listed
        return np.fromiter(map(label_of, self), np.int32, len(self))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the length, labels, groups and a few whole records, whatever their path or container."""
        catalog = self.catalog if isinstance(self, CatalogSource) else Catalog(len(self))
        digest = xxhash.xxh3_64(str(len(self)).encode())
        for name, dtype in (("labels", "<i8"), ("groups", "<i8"), ("poses", "<f4")):
            if name not in catalog.unsigned:
                column = self.groups if name == "groups" else catalog.column(name)
                digest.update(b"" if column is None else np.asarray(column).astype(dtype).tobytes())
        for index in spread(len(self), _FINGERPRINT_SAMPLES):
            try:
                digest.update(content(self.read(index)))
            except (DataError, TypeError):  # A bad record is reported where a batch needs it.
                digest.update(b"unreadable")
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != _DERIVED}

    def __repr__(self) -> str:
        # Grain's DataLoader keeps this in its states.
        title = self.repr_name if isinstance(self, CatalogSource) else type(self).__name__
        return f"{title}(layout={self.layout!r}, records={len(self)}, data={self.fingerprint!r})"


def _from_catalog(look_up: Callable[[Catalog], Any]) -> Any:
    return _Derived(lambda source: look_up(source.catalog), kept=False)


class CatalogSource(Source, Catalogued):
    """A source that describes itself in one `Catalog`, and may read many rows at once. `vg.open` gives these."""

    layout = _from_catalog(lambda catalog: catalog.layout)
    class_names = _from_catalog(lambda catalog: catalog.class_names)
    group_names = _from_catalog(lambda catalog: catalog.group_names)
    groups = _from_catalog(lambda catalog: catalog.column("groups"))
    splits = _from_catalog(lambda catalog: dict(catalog.splits))
    background_slots = _from_catalog(lambda catalog: catalog.about.get("background_slots"))
    stores_mirrors = False
    """Whether `read(len(self) + index)` gives a record's mirror image."""
    _is_plain: bool | None = None
    _amendments: tuple[Mapping[str, Any], ...] = ()

    def describe(self) -> Catalog:
        """Called once in each process. The result is not pickled, so it may hold any function."""
        return Catalog(len(self))

    @_Derived
    def catalog(self) -> Catalog:
        catalog = self.describe()
        if not type(self).__module__.startswith("viewgrain."):
            catalog = catalog.amended(is_foreign=True)
        return functools.reduce(lambda each, changes: each.amended(**changes), self._amendments, catalog)

    def amended(self, **changes: Any) -> Self:
        """A copy with `Catalog.amended`'s changes, which must pickle."""
        other = copy.copy(self)
        vars(other).update({_DERIVED: _Kept(), "_amendments": (*self._amendments, changes)})
        if "layout" in changes:  # Its class may name another.
            vars(other)["layout"] = changes["layout"]
        return other

    @property
    def repr_name(self) -> str:
        return type(self).__name__

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        """The fields of these records, each with a leading axis of rows. None has them read one by one."""
        if self._is_plain is None:
            view = self.read(indices.item(0))
            values = view.fields.values() if isinstance(view, View) else [None]
            self._is_plain = all(isinstance(v, np.ndarray | np.generic) and is_real(v.dtype) for v in values)
        if not self._is_plain:
            return None
        views = [self.read(index).fields for index in indices.tolist()]
        try:
            columns = {name: np.stack([view[name] for view in views], casting="no") for name in views[0]}
        except (KeyError, ValueError, TypeError):
            return None
        is_plain = all(is_real(column.dtype) for column in columns.values())
        return columns if is_plain and all(len(view) == len(columns) for view in views) else None

    def only(self, fields: Collection[str]) -> CatalogSource:
        """The same records, for a reader that needs only `fields`. The others may be missing."""
        return self


def is_built_in(source: object) -> bool:
    """Whether reading it runs no code from outside the package."""
    return isinstance(source, CatalogSource) and not source.catalog.is_foreign


def spread(length: int, count: int) -> list[int]:
    """At most `count` evenly spaced record numbers, the first and last among them."""
    return sorted({(length - 1) * i // (count - 1) for i in range(count)}) if length else []


def label_of(view: Mapping[str, Any]) -> int:
    """A view's entry in `Source.labels`."""
    label = view.get("label") if "label" in view else None
    return int(label) if isinstance(label, int | np.integer) and 0 <= label < 2**31 else -1


def label_field(label: Any) -> dict[str, Any]:
    """A view's `label` from an entry of `Source.labels`."""
    return {"label": label if type(label) is np.int32 else np.int32(label)} if int(label) >= 0 else {}
