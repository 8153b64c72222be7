"""The base class of every dataset."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, SupportsIndex, TypeVar, cast, overload

import numpy as np
import xxhash

from viewgrain.core.arrays import Array, is_real
from viewgrain.core.errors import DataError, met_in
from viewgrain.core.serialising import content
from viewgrain.core.splits import Splits
from viewgrain.core.view import View
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import DETAILS, NAMES, SIZES, Catalog
from viewgrain.grain_sources.sizes import scanned

T = TypeVar("T")

_FINGERPRINT_SAMPLES = _PROBES = 8
_SIGNED_COLUMNS = {
    **dict.fromkeys((NAMES, DETAILS), "<u8"),
    **dict.fromkeys(("labels", "groups", "frames"), "<i8"),
    **dict.fromkeys(("poses", "depth_range"), "<f4"),
}


class Default(Generic[T]):
    """A property that a subclass or an assignment may replace. It is computed once in each process."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, source: Any, owner: type | None = None) -> T:
        if source is None:
            return self  # type: ignore[return-value]
        try:
            known: dict[str, T] = object.__getattribute__(source, "_computed_defaults")
        except AttributeError:
            object.__setattr__(source, "_computed_defaults", known := {})
        return known[self._name] if self._name in known else known.setdefault(self._name, self._compute(source))

    if TYPE_CHECKING:

        def __set__(self, source: Any, value: T) -> None: ...


class _Deferring(Default[T]):
    """A default that also gives way to an attribute of a later base class, and to a dataclass's required field."""

    def __get__(self, source: Any, owner: Any = None) -> T:
        if hasattr(super(Source, owner), self._name):
            return cast(T, getattr(super(Source, owner if source is None else source), self._name))
        if source is None and self._name in inspect.get_annotations(owner):
            raise AttributeError(self._name)
        return super().__get__(source, owner)


def _from_catalog(look_up: Callable[[Catalog], T]) -> Default[T]:
    return Default(lambda source: look_up(described(source)))


class Source(abc.ABC):
    """A Grain random-access source of `View`s.

    A subclass defines `__len__` and `read`. It must be safe to read from several threads, and picklable without open
    files. The attributes below come from the catalog that `describe` returns, unless the subclass assigns them.

    >>> import numpy as np
    >>> from viewgrain.grain_sources import Source
    >>> class Greys(Source):
    ...     def __len__(self):
    ...         return 10
    ...     def read(self, index):
    ...         return vg.View(image=vg.Image(np.full((4, 6, 3), index, np.uint8)), label=index % 2)
    >>> source = Greys()
    >>> source[-1].size, source[2:5].labels.tolist()
    ((4, 6), [0, 1, 0])

    Attributes:
        layout: The name of the layout or container that the source was read as.
        class_names: The name of each label, if the dataset has them.
        group_names: The name of each object or scene, if the dataset has them.
        groups: Each record's object or scene number, or None.
        splits: The ranges of record indices in each split.
        background_slots: In a multi-object dataset, how many of a mask's first planes are background.
    """

    # A slot is not in `vars`, so it is neither copied nor pickled, even by a subclass's own `__getstate__`.
    __slots__ = ("__dict__", "__weakref__", "_computed_defaults")

    layout = _from_catalog(lambda catalog: catalog.layout)
    class_names = _from_catalog(lambda catalog: catalog.class_names)
    group_names = _from_catalog(lambda catalog: catalog.group_names)
    groups = _from_catalog(lambda catalog: catalog.column("groups"))
    splits: Default[Splits] = _from_catalog(lambda catalog: dict(catalog.splits))
    background_slots: Default[int | None] = _from_catalog(lambda catalog: catalog.about.get("background_slots"))
    stores_mirrors = False
    """Whether `read(len(self) + index)` returns the mirror image of record `index`."""
    _is_plain: bool | None = None
    _amendments: tuple[Mapping[str, Any], ...] = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> View:
        """Returns the record at `index`, which is in `range(len(self))`. Callers use `source[index]` instead."""

    @overload
    def __getitem__(self, index: SupportsIndex) -> View: ...
    @overload
    def __getitem__(self, index: slice | list[int]) -> Source: ...
    def __getitem__(self, index: Any) -> View | Source:
        """Returns one record. For a slice, a list of indices or a boolean mask, returns a source of those records."""
        if type(index) is not int and (isinstance(index, slice | list) or np.ndim(index)):
            from viewgrain.grain_sources.wrappers import part_of  # Imported here to avoid a cycle.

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
        """Returns the record's name in the original dataset, by default its index. Conversion keeps names."""
        return str(index)

    @Default
    def labels(self) -> Array | None:
        """Each record's integer label (-1 where it has none), or None if the records have no integer labels.

        No image is decoded. If the labels are stored inside the records, the first use reads every record.
        """
        listed = described(self).column("labels")
        if listed is not None or all(label_of(view) < 0 for _, view in probed(self)):
            return listed
        return np.fromiter(map(label_of, self), np.int32, len(self))

    @_Deferring
    def sizes(self) -> Array:
        """Each record's canvas as (height, width), in an int32 array (N, 2). It is (0, 0) if the header is unreadable.

        No image is decoded. The first use reads each picture's header, unless conversion has stored the sizes, or an
        earlier `vg.open` of these files has cached them. A record with no picture has (0, 0) too.
        """
        return np.maximum(sizes_at(self, np.arange(len(self))), 0)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the data, whatever its path or container. Saved iterator states hold it.

        It covers the length, a few whole records, and what is known without reading the others: their names, labels,
        groups, cameras and pair lists.
        """
        from viewgrain.grain_sources.wrappers import as_source  # Imported here to avoid a cycle.

        digest = xxhash.xxh3_64(index_digest(as_source(self).catalog).encode())
        for index in spread(len(self), _FINGERPRINT_SAMPLES):
            try:
                digest.update(_storable_content(self.read(index)))
            except (DataError, TypeError):  # A bad record is reported later, by the batch that reads it.
                digest.update(b"unreadable")
        return digest.hexdigest()

    def describe(self) -> Catalog:
        """Builds the source's catalog. Subclasses override this, and callers use `catalog`.

        It is called once in each process. The result is never pickled, so it may hold any function.
        """
        return Catalog(len(self))

    @Default
    def catalog(self) -> Catalog:
        """The result of `describe`, with the changes from `amended` applied. It is cached."""
        if not isinstance(catalog := self.describe(), Catalog):
            raise TypeError(f"{type(self).__name__}.describe() must return a Catalog. Give your method another name.")
        if is_from_outside(self):
            columns = {name: column for name, column in catalog.columns.items() if name != SIZES}
            catalog = dataclasses.replace(catalog, columns=columns, is_foreign=True)
        return functools.reduce(lambda each, changes: each.amended(**changes), self._amendments, catalog)

    def amended(self, **changes: Any) -> Self:
        """Returns a copy of the source whose catalog is `catalog.amended(**changes)`. The changes must be picklable."""
        other = copy.copy(self)
        vars(other)["_amendments"] = (*self._amendments, changes)
        return other

    @property
    def is_amended(self) -> bool:
        """Whether `amended` made this source, so that its catalog is not just the result of `describe`."""
        return bool(self._amendments)

    def record_keys(self, indices: Array) -> Array:
        """Returns a uint64 for each record that identifies it in any dataset. A subset's fingerprint hashes them."""
        return keys_from(self.fingerprint, indices)

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        """Returns the fields of the records at `indices`, each stacked along a new first axis.

        It returns None if they cannot be stacked, and the caller then reads them one by one. The default stacks the
        results of `read` when every field is a numeric array. Override it if the storage can read a batch faster.
        """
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

    def only(self, fields: Collection[str]) -> Source:
        """Returns a source of the same records that may omit every field not in `fields`, to save reading it."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __repr__(self) -> str:
        # Grain's DataLoader restores a state only if this text is unchanged, so it says nothing of the container.
        return f"Source(records={len(self)}, data={self.fingerprint!r})"


def _storable_content(view: View) -> bytes:
    """A field that cannot be stored, such as a date, must not hide the others from the fingerprint."""
    with contextlib.suppress(TypeError):
        return content(view)
    parts = []
    for name, value in view.fields.items() if isinstance(view, View) else ():
        with contextlib.suppress(TypeError):
            parts.append(content(View.of({name: value})))
    return b"".join(parts)


def sizes_at(source: Source, rows: Array) -> Array:
    """Returns `Source.sizes` at `rows`, but with `UNREADABLE` for a bad record. No other record is read."""
    if (listed := described(source).column(SIZES, rows)) is not None:
        return listed
    narrow = source.only(["image"]) if is_built_in(source) else source

    def read(row: int) -> View:
        view = narrow.read(row)
        return view if narrow is source or "image" in view else source.read(row)

    return scanned(read, rows)


def index_digest(catalog: Catalog) -> str:
    """Returns a hash of what the catalog says of the records. Columns get one dtype, whatever their container's."""

    def arrays() -> Iterator[Array]:
        yield np.array(catalog.length, "<i8")
        for name, dtype in _SIGNED_COLUMNS.items():
            if name in catalog.columns and name not in catalog.slow_columns:
                pieces = (catalog.column(name, rows) for rows in digests.batches_of_rows(catalog.length))
                yield from (np.asarray(piece).astype(dtype) for piece in pieces if piece is not None)
        groups = catalog.column("groups") if catalog.group_arrays else None
        present = np.unique(groups) if groups is not None else np.zeros(0, int)
        for name in sorted(catalog.group_arrays):
            # Pair lists are small. Covisibility and points can take gigabytes, so they are sampled.
            for group in present if name == "pairs" else present[spread(len(present), _FINGERPRINT_SAMPLES)]:
                with contextlib.suppress(DataError):
                    if (array := catalog.group_array(name, group)) is not None:
                        yield array.astype("<f4")

    return digests.of_arrays(arrays())


def described(source: Source) -> Catalog:
    """Returns a source's catalog, even if a subclass has an attribute `catalog` of its own."""
    return cast(Catalog, vars(Source)["catalog"].__get__(source))


def keys_from(fingerprint: str, indices: Array) -> Array:
    """Returns the `record_keys` of a source that is no subset of another."""
    return np.asarray(digests.of_texts([fingerprint]) + indices.astype(np.uint64))


def is_from_outside(source: object) -> bool:
    return not type(source).__module__.startswith("viewgrain.")


def is_built_in(source: object) -> bool:
    """Returns whether reading `source` runs only this package's code."""
    return isinstance(source, Source) and not described(source).is_foreign


def spread(length: int, count: int) -> list[int]:
    """Returns at most `count` evenly spaced indices below `length`, including the first and the last."""
    return sorted({(length - 1) * i // (count - 1) for i in range(count)}) if length else []


def probed(source: Source) -> Iterator[tuple[int, View]]:
    """Yields a few evenly spaced records with their indices, so that one odd record decides nothing.

    A bad one is passed over, and is reported by the batch that needs it. If all are bad, the first error is raised.
    """
    indices, errors = spread(len(source), _PROBES), []
    for index in indices:
        try:
            view = source.read(index)
        except DataError as error:
            errors.append(error)
        else:
            yield index, view
    if errors and len(errors) == len(indices):
        raise errors[0]


def label_of(view: Mapping[str, Any]) -> int:
    """Returns a view's label as `Source.labels` lists it: -1 unless it is a non-negative integer that fits int32."""
    label = view.get("label") if "label" in view else None
    return int(label) if isinstance(label, int | np.integer) and 0 <= label < 2**31 else -1


def label_field(label: Any) -> dict[str, Any]:
    """Returns the `label` field for an entry of `Source.labels`, or no field if the entry is negative."""
    return {"label": label if type(label) is np.int32 else np.int32(label)} if int(label) >= 0 else {}
