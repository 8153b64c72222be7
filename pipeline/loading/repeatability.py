"""Checks that a sample comes out the same each time, and in each process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.pipeline.loading import pickling
from viewgrain.pipeline.loading.loader import Loader
from viewgrain.pipeline.loading.progress import warn_once

# The number of rows to try in search of a good record.
_MOST_ROWS = 4
# A step that flips a fair coin goes unnoticed in this many repeats once in 65,536 runs.
_MANY_REPEATS = 16
# Other threads or devices round differently. Floats may differ by these fractions of the array's largest value, and
# integers by 1 in this fraction of their elements.
_FLOAT_TOLERANCE, _HALF_TOLERANCE, _ROUNDED_SHARE = 1e-3, 2e-2, 0.01

# The datasets already checked, by id, since they need not be hashable.
_checked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_Fields = dict[str, Array]


@dataclasses.dataclass
class FirstSample:
    """A dataset's first good sample among this host's rows of a step, and the errors of the rows before it."""

    position: int | None = None
    fields: _Fields = dataclasses.field(default_factory=dict)
    errors: dict[int, str] = dataclasses.field(default_factory=dict)


def first_samples(loader: Loader, step: int) -> list[FirstSample]:
    """Returns a first sample of each dataset in a mixture. User steps run in a copy, if one can be made."""
    copies = (pickling.copy_of_user_code(dataset) or dataset for dataset in loader.leaves)
    with _restoring_global_generators():
        return [
            _first_sample(functools.partial(retrying, copy.__getitem__), _positions(copy, loader, step))
            for copy in copies
        ]


def _positions(dataset: Any, loader: Loader, step: int) -> list[int]:
    return [(step * loader.batch_size + row) % len(dataset) for row in loader.rows[:_MOST_ROWS].tolist()]


def _first_sample(read: Callable[[int], Any], positions: list[int]) -> FirstSample:
    first = FirstSample()
    for position in positions:
        try:
            first.fields, first.position = _fields(read(position)), position
        except Exception as error:  # noqa: BLE001 (It is raised by the batch that needs it.)
            first.errors[position] = f"{type(error).__name__}: {error}"
            if isinstance(error, DataError):
                continue
        break
    return first


def _fields(sample: Any) -> _Fields:
    return dict(_flattened(sample if isinstance(sample, Mapping) else {"data": sample}, ""))


def _flattened(sample: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Array]]:
    for key, value in sample.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        elif np.can_cast((array := np.asarray(value)).dtype, complex):  # Batching reports non-numeric fields.
            yield f"{prefix}{key}", array.copy()  # A step may reuse its output buffer.


def check(loader: Loader, step: int) -> None:
    """Warns if a user's step is not repeatable. It runs a copy of the steps, and checks each dataset only once."""
    if id(loader.dataset) in _checked:
        return
    _checked[id(loader.dataset)] = loader.dataset
    for dataset in loader.leaves:
        if (copy := pickling.copy_of_user_code(dataset)) is not None:
            with _restoring_global_generators() as before:
                first = _first_sample(copy.__getitem__, _positions(dataset, loader, step))
                _unrepeatable_keys(copy, first, 1 if _global_generators() == before else _MANY_REPEATS)


@contextlib.contextmanager
def _restoring_global_generators() -> Iterator[bytes]:
    """Restores the global generators of NumPy and `random`, so that a check takes no draws from a seeded program."""
    before = _global_generators()
    try:
        yield before
    finally:
        if _global_generators() != before:
            numpy_state, python_state = pickle.loads(before)
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)


def _global_generators() -> bytes:
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))  # noqa: NPY002


def _unrepeatable_keys(dataset: Any, first: FirstSample, repeats: int) -> set[str]:
    """Returns the keys that change when the sample is loaded again, and warns if there are any."""
    keys = set[str]()
    for _ in range(repeats):
        try:
            again = first.fields if first.position is None else _fields(dataset[first.position])
        except Exception:  # noqa: BLE001 (It is raised by the batch that needs it.)
            break
        keys |= {key for key in again | first.fields if not _is_same(again.get(key), first.fields.get(key))}
    if keys:
        warn_once(
            f"A step is not repeatable: {min(keys)!r} differs when one sample is loaded twice, so batches will change "
            "with the threads, workers and hosts, and after resuming. It may use np.random, the time or a counter. "
            "Make it a grain.transforms.RandomMap, and draw from the generator that it is given."
        )
    return keys


def difference(dataset: Any, ours: FirstSample, theirs: FirstSample) -> str | None:
    """Describes how a worker's sample differs from this process's. Rounding and unrepeatable steps do not count."""
    if ours.position in theirs.errors:
        return f"a sample that loads in this process fails in a worker ({theirs.errors[ours.position]})"
    if ours.position != theirs.position:
        return None
    keys = {key for key in ours.fields | theirs.fields if not _is_close(ours.fields.get(key), theirs.fields.get(key))}
    if keys:
        with _restoring_global_generators():
            keys -= _unrepeatable_keys(pickling.copy_of_user_code(dataset) or dataset, ours, _MANY_REPEATS)
    return f"{min(keys)!r} differs between this process and a worker" if keys else None


def _is_same(one: Array | None, other: Array | None) -> bool:
    return one is not None and other is not None and np.array_equal(one, other, equal_nan=True)


def _is_close(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    # A batch has 32 bits at most, so wider types do not show in it.
    if (one.dtype.kind, min(one.itemsize, 4)) != (other.dtype.kind, min(other.itemsize, 4)):
        return False
    if _is_same(one, other):
        return True
    if one.dtype.kind in "biu":
        gaps = np.abs(one.astype(float) - other)
        return bool(gaps.max() <= 1 and gaps.mean() <= _ROUNDED_SHARE)
    tolerance = _FLOAT_TOLERANCE if one.itemsize > 2 else _HALF_TOLERANCE
    one, other = one.astype(complex), other.astype(complex)
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=0, atol=tolerance * largest, equal_nan=True))
