"""Samples taken together, as fields with a leading axis of rows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core import memory
from viewgrain.core.arrays import Array, Size, is_real
from viewgrain.core.fields.field import Field
from viewgrain.core.names import Role, role
from viewgrain.core.options import checked
from viewgrain.core.rowwise import each
from viewgrain.core.undrawn import Irregular, Undrawn, derived, drawn, rows_of, stacked, taken
from viewgrain.core.view import View, missing_field
from viewgrain.core.warp import Warp

_ARRAYS, _NUMBERS = (np.ndarray, Undrawn), (bool, int, float, np.number, np.bool_)
_COLUMNS = *_ARRAYS, list, Field
_SIZE = operator.attrgetter("size")


def misshapen(name: Any, found: object) -> Irregular:
    objects = " For vg.Instances, put transforms.PadInstances before Render." * (role(name) is Role.BOXES)
    return Irregular(f"{name!r} {found}. Resize, crop, pad or cast it before batching.{objects}")


class DifferentFields(Irregular):
    def __init__(self, one: Collection[Any], other: Collection[Any]) -> None:
        super().__init__(one, other)
        self.odd = set(one) ^ set(other)

    def __str__(self) -> str:
        return "Samples have different fields: {} and {}.".format(*(sorted(each, key=str) for each in self.args))


class Batch(Mapping[str, Any]):
    """Some rows of a batch, as `transforms.BatchMap` takes them: a mapping of fields with a leading axis of rows.

    `batch[name]` is an array if the field holds numbers, and a `Batch` if it holds dicts. Anything else, such as text
    or a typed field before `Render`, is a list with a value for each row. Only the pictures that are asked for are
    decoded; the others are later drawn straight into the final batch.

    >>> batch = vg.Batch([{"x": [1, 2], "name": "a"}, {"x": [3, 4], "name": "b"}])
    >>> batch.rows, batch["x"].tolist(), batch["name"]
    (2, [[1, 2], [3, 4]], ['a', 'b'])
    >>> batch.replace(y=batch["x"].sum(axis=1)).samples()[1]
    {'x': array([3, 4]), 'name': 'b', 'y': array(7)}

    Args:
        samples: A view or a dict for each row.

    Attributes:
        rows: The number of rows.
    """

    # A field stays in the samples until a step asks for it, so rows may differ in what no step takes together.
    # A column hides the samples' field of its name. In a batch of columns alone, one blank sample stands for all rows.
    __slots__ = ("_columns", "_is_blank", "_samples", "rows")

    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = list(samples)
        self._columns: dict[str, Any] = {}
        self.rows, self._is_blank = len(self._samples), False

    @classmethod
    def of(cls, fields: Mapping[str, Any], rows: int, like: Mapping[str, Any] | None = None) -> Batch:
        """Returns a batch of `fields`, each with `rows` rows. Its samples are dicts, or views if `like` is one."""
        batch = cls([View() if isinstance(like, View) else {}] * rows)
        batch._is_blank = True
        return batch.replace(fields)

    def _with(self, samples: list[Any], columns: dict[str, Any]) -> Batch:
        batch = object.__new__(Batch)
        batch._samples, batch._columns, batch.rows = samples, columns, len(samples)
        batch._is_blank = self._is_blank and samples is self._samples
        return batch

    def __iter__(self) -> Iterator[str]:
        first = _names(self._samples[0])
        for sample in self.distinct[1:]:
            if (names := _names(sample)) != first and (names ^ first) - self._columns.keys():
                raise DifferentFields([*first | self._columns.keys()], [*names | self._columns.keys()])
        return iter(dict.fromkeys((*first, *self._columns)))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        if name in self._columns:
            return True
        if len(found := {name in sample for sample in self.distinct}) > 1:
            iter(self)
        return found.pop()

    def __getitem__(self, name: str) -> Any:
        return self.arrays(name)[0]

    def __repr__(self) -> str:
        return f"<Batch of {self.rows} rows>"

    def arrays(self, *names: str) -> list[Any]:
        """Returns `batch[name]` for each name. Outputs of one file then share a decode."""
        columns = [numeric(name, self.held(name)) for name in names]
        self._columns.update(each for each in zip(names, drawn(columns), strict=True) if type(each[1]) is not list)
        return columns

    def held(self, name: str) -> Any:
        """Returns a field without decoding it. That may be a plan with `shape` and `dtype`, to pass on as a field."""
        if name in self._columns:
            column = self._columns[name]
            return column.gathered(name) if type(column) is Views else column
        try:
            return gathered(name, [sample[name] for sample in self._samples])
        except KeyError:
            raise missing_field(name, dict.fromkeys(self)) from None

    def derived(self, name: str, shape: Sequence[int], dtype: Any, function: Callable[[Array, Array], object]) -> Any:
        """Plans a field whose rows have `shape`. `function(array, out)` writes it once the field `name` is decoded.

        Both its arguments may have any leading axes, or none, in place of the rows.
        """
        return derived(numeric(name, self.held(name)), 1, tuple(shape), dtype, function)

    def replace(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> Batch:
        """Returns a batch with these fields added or replaced: arrays with a leading axis of rows, lists or dicts."""
        added = {name: self._checked(name, value) for name, value in {**(fields or {}), **more}.items()}
        samples, columns = self._samples, self._columns | added
        if samples and isinstance(samples[0], View):  # A typed field may change a view's canvas, so it joins at once.
            for name in [name for name, column in added.items() if type(column) is list]:
                samples = [view.replace({name: value}) for view, value in zip(samples, columns.pop(name), strict=True)]
        return self._with(samples, columns)

    def _checked(self, name: str, column: Any) -> Any:
        if not isinstance(column, _COLUMNS):
            if type(column) is Batch or type(column) is Views:
                return column
            if isinstance(column, Mapping):
                return Batch.of(column, self.rows)
            column = np.asarray(column)
        if (shape := (len(column),) if isinstance(column, list) else column.shape)[:1] != (self.rows,):
            raise ValueError(f"{name!r} needs a leading axis of {self.rows} rows, and has shape {shape}.")
        return column

    def without(self, *names: str) -> Batch:
        """Returns a batch that lacks these fields."""
        return self.rekeyed(lambda present: {name: name for name in present if name not in names})

    @checked
    def samples(self, *, draw: bool = True) -> list[Any]:
        """Returns a view or a dict for each row. With `draw=False`, pictures in dicts stay plans."""
        samples = self._samples
        if self._columns:
            are_views = isinstance(samples[0], View)
            if are_views:
                self._columns = drawn(dict(self._columns))  # A view's fields cannot be drawn later.
            columns = [_split(column, are_views) for column in self._columns.values()]
            added = (dict(zip(self._columns, values, strict=True)) for values in zip(*columns, strict=True))
            samples = [
                sample.replace(more) if isinstance(sample, View) else {**sample, **more}
                for sample, more in zip(samples, added, strict=True)
            ]
        return list(drawn(samples) if draw else samples)

    # The rest is for this package's transforms.

    @property
    def parts(self) -> tuple[list[Any], dict[str, Any]]:
        """The samples without the columns that were added to them, and those columns."""
        return self._samples, self._columns

    @property
    def distinct(self) -> list[Any]:
        """The samples of `parts`, or just the first if they are all blank."""
        return self._samples[:1] if self._is_blank else self._samples

    def each(self, function: Callable[..., Any], *more: Iterable[Any]) -> Batch:
        """Returns the batch of `function(sample, *more)`. The samples may hold plans."""
        return Batch(each(function, self.samples(draw=False), *more))

    def sizes(self) -> list[Size]:
        """Returns the canvas of each view."""
        return each(_SIZE, self._samples)

    def warped(self, warps: Iterable[Warp]) -> Batch:
        """Returns the views on the output canvases of `warps`."""
        return self.each(View.warped, warps)

    def rekeyed(self, choose: Callable[[Collection[str]], Mapping[str, str]]) -> Batch:
        """Returns the fields that `choose(names)` gives as `{new: old}`. A plan that is dropped is still decoded."""
        columns, choices, dropped = self._columns, dict[tuple[str, ...], Mapping[str, str]](), list[Undrawn]()

        def chosen(names: tuple[str, ...]) -> Mapping[str, str]:
            return (
                choices[names]
                if names in choices
                else choices.setdefault(names, choose(dict.fromkeys((*names, *columns))))
            )

        def rekeyed(sample: Any) -> Any:
            old_by_new = chosen(tuple(sample))
            fields = {new: sample[old] for new, old in old_by_new.items() if old not in columns}
            if isinstance(sample, View):
                return View.of(fields, sample.known_size)
            kept = {*old_by_new.values(), *columns}
            dropped.extend(value for name, value in sample.items() if name not in kept and isinstance(value, Undrawn))
            return fields

        samples = each(rekeyed, self._samples) if any(self.distinct) else self._samples
        old_by_new = chosen(tuple(self._samples[0]))
        drawn(
            [
                *dropped,
                *(c for name, c in columns.items() if name not in old_by_new.values() and isinstance(c, Undrawn)),
            ]
        )
        return self._with(samples, {new: columns[old] for new, old in old_by_new.items() if old in columns})

    def taken(self, rows: Array) -> Batch:
        """Returns these rows. With two axes of numbers, the result's fields have both."""
        if rows.ndim == 1:
            return self._with(
                [self._samples[row] for row in rows.tolist()], {n: _taken(self.held(n), rows) for n in self._columns}
            )
        used, places = np.unique(rows, return_inverse=True)
        some = self if len(used) == self.rows else self.taken(used if len(used) else np.zeros(1, int))
        return Batch.of({n: _taken(numeric(n, some.held(n)), places.reshape(rows.shape)) for n in some}, len(rows))


class Place(int):
    """A view's row in the batch of all the views of some sets."""


class Views:
    """A field of sets whose views are the rows of one batch. Each row's entry is a `Place`, or a list with some."""

    def __init__(self, batch: Batch, entries: list[Any]) -> None:
        self.batch, self.entries = batch, entries

    def split(self) -> list[Any]:
        def filled(entry: Any) -> Any:
            return views[entry] if type(entry) is Place else list(map(filled, entry)) if type(entry) is list else entry

        views = self.batch.samples(draw=False)
        return list(map(filled, self.entries))

    def gathered(self, name: str) -> Any:
        is_one_each = all(type(entry) is Place for entry in self.entries)
        return self.batch.taken(np.array(self.entries)) if is_one_each else gathered(name, self.split())


def _names(sample: Any) -> Any:
    return sample.fields.keys() if type(sample) is View else sample.keys()


def _split(column: Any, as_scalars: bool) -> Sequence[Any]:
    if isinstance(column, np.ndarray):
        return list(memory.contiguous(column)) if as_scalars else rows_of(memory.contiguous(column))
    if isinstance(column, Undrawn):
        return column.rows()
    if type(column) is Batch:
        return column.samples(draw=as_scalars)
    return column.split() if type(column) is Views else column


def _taken(column: Any, rows: Array) -> Any:
    if isinstance(column, _ARRAYS):
        return taken(column, rows)
    if type(column) is Batch:
        return column.taken(rows)
    if rows.ndim == 1:
        return [column[row] for row in rows.tolist()]
    if column[1:] and any(isinstance(value, (*_ARRAYS, Mapping)) for value in column):
        raise Irregular
    return np.asarray(column)[rows]


def gathered(name: str, values: list[Any]) -> Any:
    """Returns one value for each row as a column: an array or its plan, a `Batch` of mappings, or else the list."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and isinstance(values[0], _NUMBERS):
        column = np.array(values)
        if column.dtype == np.asarray(values[0]).dtype:  # A huge integer changes the dtype.
            return column
    if all(issubclass(kind, _ARRAYS) for kind in kinds):
        try:
            return stacked(values)
        except Irregular as error:
            raise misshapen(name, error) from None
    return Batch(values) if all(issubclass(kind, Mapping) for kind in kinds) else values


def numeric(name: str, column: Any) -> Any:
    """Returns a list of what NumPy takes as numbers, such as lists or JAX arrays, stacked. Other columns are kept."""
    if type(column) is not list or any(isinstance(value, Field | str | bytes | Mapping | None) for value in column):
        return column
    arrays: list[Array | Undrawn] = []
    for value in column:
        if isinstance(value, list | tuple) and any(isinstance(item, Field | Mapping | None) for item in value):
            return column
        arrays.append(value if isinstance(value, Undrawn) else np.asarray(value))
    return gathered(name, arrays) if all(is_real(a.dtype) or a.dtype.kind == "c" for a in arrays) else column
