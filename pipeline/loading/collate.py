"""Collates samples into a batch with fixed shapes, and with dtypes that JAX takes unchanged."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.columns import Rows
from viewgrain.core.drawing import Undrawn
from viewgrain.core.fields.field import Field
from viewgrain.core.memory import Allocator, contiguous

Batch = dict[str, Any]

_SAME_FIELDS = "Open one split at a time with split=, or keep the common fields with Select."
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


def as_fields(sample: Any) -> Mapping[str, Any]:
    if sample is None:
        raise ValueError("An element is None, as after filter(). Choose the records before batching instead.")
    return sample if isinstance(sample, Mapping) else {"data": sample}


def allocate(template: Mapping[str, Any], rows: int, empty: Allocator) -> Batch:
    """Returns an uninitialised batch for samples like `template`. On a CPU, JAX may alias its memory."""
    batch: Batch = {}
    for key, value in sorted(template.items()):
        if isinstance(value, Mapping):
            batch[key] = allocate(value, rows, empty)
        else:
            array = value if type(value) is Undrawn else _numeric(key, value)
            batch[key] = empty((rows, *array.shape), _jax_dtype(array.dtype))
    return batch


def form(sample: Mapping[str, Any], with_shapes: bool) -> Hashable:
    """Returns a value that is equal for samples which fit into one batch. Raises if this one fits into none."""
    forms = []
    for key, value in sample.items():
        if isinstance(value, Mapping):
            forms.append((key, form(value, with_shapes)))
        else:
            array = value if type(value) is Undrawn else _numeric(key, value)
            forms.append((key, (_jax_dtype(array.dtype), array.shape if with_shapes else len(array.shape))))
    return frozenset(forms)


def sample_bytes(sample: Mapping[str, Any]) -> int:
    return sum(
        sample_bytes(value) if isinstance(value, Mapping) else _numeric(key, value).nbytes
        for key, value in sample.items()
    )


def from_columns(columns: Mapping[str, Array]) -> Batch:
    return {key: contiguous(_for_jax(key, columns[key])) for key in sorted(columns)}


def put(batch: Batch, row: int, sample: Mapping[str, Any]) -> list[tuple[Undrawn, Array]]:
    """Copies `sample` into a row, except for its `Undrawn` pictures. Returns those, each with its target array."""
    if batch.keys() != sample.keys():
        raise ValueError(
            f"Samples have different fields: {sorted(batch)} and {sorted(sample)}. {_remedy(batch, sample)}"
        )
    targets = []
    for key, column in batch.items():
        value = sample[key]
        if type(column) is dict:
            if not isinstance(value, Mapping):
                raise ValueError(f"{key!r} is a dict in one sample and a {type(value).__name__} in another.")
            targets += put(column, row, value)
            continue
        if type(value) is not Undrawn and (type(value) is not np.ndarray or value.dtype != column.dtype):
            value = _for_jax(key, value)
        if value.shape != column.shape[1:] or value.dtype != column.dtype:
            raise ValueError(
                f"{key!r} is {column.dtype} {column.shape[1:]} in one sample and {value.dtype} {value.shape} in "
                "another. Resize, crop, pad or cast it before batching."
            )
        if type(value) is Undrawn:
            targets.append((value, column[row]))
        else:
            column[row] = value
    return targets


def _remedy(batch: Batch, sample: Mapping[str, Any]) -> str:
    odd = batch.keys() ^ sample.keys()
    if odd <= {"depth", "mask"} and "K" in batch:
        return "Give view_sets depth='always' and mask=False, or use EnsureDepth and Select."
    return "Put Undistort() before Render." if odd == {"distortion"} else _SAME_FIELDS


def has_one_shape(columns: Mapping[str, Any]) -> bool:
    """Returns whether each column is an array, or a column of `Undrawn` pictures of one shape and dtype."""
    return all(
        type(column) is np.ndarray
        or (
            type(column) is Rows
            and set(map(type, column)) == {Undrawn}
            and len(set(map(_SHAPE_AND_DTYPE, column))) == 1
        )
        for column in columns.values()
    )


def put_columns(batch: Batch, rows: Array, columns: Mapping[str, Any]) -> list[tuple[Rows, Array]] | None:
    """Like `put`, for columns that pass `has_one_shape`. Returns None on a mismatch, which `put` then reports."""
    if batch.keys() != columns.keys():
        return None
    targets = []
    for key, target in batch.items():
        column = columns[key]
        if type(target) is dict:
            return None
        kind = target.shape[1:], target.dtype
        if type(column) is np.ndarray and ((column := _for_jax(key, column)).shape[1:], column.dtype) == kind:
            target[rows] = column
        elif type(column) is Rows and _SHAPE_AND_DTYPE(column[0]) == kind:
            targets.append((column, target))
        else:
            return None
    return targets


def mark_as_padding(batch: Batch, rows: Array) -> None:
    """Sets `valid` to False and the indices to -1 in these rows, in nested dicts too."""
    for key, column in batch.items():
        if type(column) is dict:
            mark_as_padding(column, rows)
        elif key == "valid" or (key in ("index", "nv_index") and column.dtype.kind == "i"):
            column[rows] = False if key == "valid" else -1


def incomplete_rows(batch: Batch) -> int:
    """Counts the valid rows in which a list of views has padding or repeats."""
    lists = (column.get("valid") for column in batch.values() if type(column) is dict)
    full = [valid.all(axis=1) for valid in lists if type(valid) is np.ndarray and valid.ndim == 2]
    if type(repeats := batch.get("is_repeat")) is np.ndarray and repeats.ndim == 2:
        full.append(~repeats.any(axis=1))
    return int((batch["valid"] & ~np.all(full, axis=0)).sum()) if full else 0


def _for_jax(key: str, value: Any) -> Array:
    """Casts `value` to at most 32 bits. Raises if an integer does not fit, which JAX would truncate silently."""
    array = _numeric(key, value)
    narrow = array.astype(_jax_dtype(array.dtype), copy=False)
    if narrow.itemsize < array.itemsize and array.dtype.kind in "iu" and _overflows(narrow, array):
        raise ValueError(f"{key!r} holds an integer that does not fit JAX's 32 bits. Split it or drop it.")
    return narrow


def _overflows(narrow: Array, wide: Array) -> bool:
    return bool((narrow != wide).any() if wide.ndim else narrow.item() != wide.item())


@functools.cache
def _jax_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(_NARROWER.get(dtype.name, dtype)).newbyteorder("=")


def _numeric(key: str, value: Any) -> Array:
    if isinstance(value, Field):
        raise TypeError(f"{key!r} is still a vg.{type(value).__name__}. End the steps with Render().")
    array = np.asarray(value)
    if array.dtype.kind in "OSUTMm" or array.dtype.names:
        raise TypeError(
            f"{key!r} is a {type(value).__name__}, and a batch holds only numbers. Encode it, or drop it with Select."
        )
    return array
