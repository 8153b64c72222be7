"""Writes rows into a batch with fixed shapes, and with dtypes that JAX takes unchanged."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch, DifferentFields, misshapen, numeric
from viewgrain.core.fields.field import Field
from viewgrain.core.undrawn import Drawing, Irregular, Undrawn, rows_of

Path = tuple[Any, ...]
"""A field's key, after those of the dicts that hold it."""
Columns = dict[Path, Any]
Form = tuple[tuple[Path, tuple[int, ...], np.dtype[Any]], ...]
"""The path, shape and dtype of each of a row's arrays, in order."""
Allocator = Callable[[Form, int], dict[Path, Array]]

VALID = ("valid",)
_SAMPLES = dict, Mapping  # The first is much quicker to test for.
_NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


def as_batch(samples: list[Any]) -> Batch:
    """Returns a dataset's elements as a batch. One that is not a dict becomes the field `data`."""
    if any(sample is None for sample in samples):
        raise ValueError("An element is None, as after filter(). Choose the records before batching instead.")
    return Batch(sample if isinstance(sample, Mapping) else {"data": sample} for sample in samples)


def columns_of(batch: Batch) -> Columns:
    """Returns the arrays, or plans for them, that a finished batch has, with `valid` among them."""
    if not all(isinstance(sample, _SAMPLES) for sample in batch.distinct):
        batch = as_batch(batch.samples(draw=False))
    columns = dict(_flattened(batch, ()))
    own = columns.setdefault(VALID, np.ones(batch.rows, bool))
    if own.dtype != bool or own.ndim != 1 or any(path[:1] == VALID != path for path in columns):
        raise ValueError("'valid' marks a batch's real rows, so a sample's must be one bool. Rename it.")
    return columns


def _flattened(batch: Batch, prefix: Path) -> Iterator[tuple[Path, Array | Undrawn]]:
    for key in sorted(batch):
        if type(column := numeric(key, batch.held(key))) is Batch:
            yield from _flattened(column, (*prefix, key))
        elif isinstance(column, np.ndarray | Undrawn) and column.dtype.kind not in "OSUTMm" and not column.dtype.names:
            yield (
                (*prefix, key),
                column if column.dtype == _jax_dtype(column.dtype) else _for_jax(key, np.asarray(column)),
            )
        else:
            raise _refusal(key, column)


def _refusal(key: str, column: Any) -> Exception:
    values = column if type(column) is list else [column]
    if len(set(map(type, values))) > 1:
        return Irregular(f"{key!r} holds values of several types.")
    if isinstance(value := values[0], Field):
        return TypeError(f"{key!r} is still a vg.{type(value).__name__}. End the steps with Render().")
    return TypeError(
        f"{key!r} is a {type(value).__name__}, and a batch holds only numbers. Encode it, or drop it with Select."
    )


def _for_jax(key: str, array: Array) -> Array:
    """Casts to at most 32 bits. Raises if an integer does not fit, which JAX would truncate silently."""
    narrow = array.astype(_jax_dtype(array.dtype))
    if array.dtype.kind in "iu" and (narrow != array).any():
        raise ValueError(f"{key!r} holds an integer that does not fit JAX's 32 bits. Split it or drop it.")
    return narrow


@functools.cache
def _jax_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(_NARROWER.get(dtype.name, dtype)).newbyteorder("=")


def form_of(columns: Columns) -> Form:
    return tuple([(path, column.shape[1:], column.dtype) for path, column in columns.items()])


def require_same(one: Form, other: Form) -> None:
    """Raises unless rows of these forms fit into one batch."""
    if one == other:
        return
    first, second = ({path: (dtype, shape) for path, shape, dtype in form} for form in (one, other))
    if odd := first.keys() ^ second.keys():
        depth = min(map(len, odd))
        level = next(path for path in odd if len(path) == depth)[:-1]
        keys = (
            {path[depth - 1] for path in each if path[: depth - 1] == level and path != VALID}
            for each in (first, second)
        )
        raise DifferentFields(*keys)
    for path in first:
        if first[path] != second[path]:
            found = "is {} {} in one sample and {} {} in another".format(*first[path], *second[path])
            raise misshapen(path[-1], found)


class Destination:
    """A batch's memory, which all its shares write into. They all give one form, unless a record is damaged.

    Attributes:
        arrays: The batch of each form that has been written, the latest last.
    """

    def __init__(self, rows: int, allocate: Allocator) -> None:
        self.rows, self.arrays = rows, dict[Form, dict[Path, Array]]()
        self._allocate, self._lock = allocate, threading.Lock()

    def of(self, form: Form) -> dict[Path, Array]:
        with self._lock:
            arrays = self.arrays[form] = self.arrays.pop(form, {}) or self._allocate(form, self.rows)
        return arrays

    def write(self, columns: Columns, form: Form, rows: Array) -> None:
        """Draws or copies the columns into these rows, which are in ascending order."""
        arrays, drawing, span = self.of(form), Drawing(), slice(rows.item(0), rows.item(-1) + 1)
        for path, column in columns.items():
            if span.stop - span.start == len(rows):
                drawing.add(column, arrays[path][span])
            elif isinstance(column, Undrawn):
                for row, value in zip(rows.tolist(), rows_of(column), strict=True):
                    drawing.add(value, arrays[path][row, ...])
            else:
                arrays[path][rows] = column
        drawing.run()


def allocate(form: Form, rows: int) -> dict[Path, Array]:
    return {path: np.empty((rows, *shape), dtype) for path, shape, dtype in form}


def nested(arrays: Mapping[Path, Array]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for (*holders, key), array in arrays.items():
        functools.reduce(lambda level, holder: level.setdefault(holder, {}), holders, batch)[key] = array
    return batch
