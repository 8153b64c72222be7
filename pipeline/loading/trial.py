"""Checks that workers load what this process does, on one row of each dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.pipeline.loading.collate import Path
from viewgrain.pipeline.loading.loader import Loader, Share
from viewgrain.pipeline.loading.progress import warn_once
from viewgrain.pipeline.loading.workers import build
from viewgrain.pipeline.order import graph

Row = Mapping[Path, Array]
# A step that flips a fair coin goes unnoticed in this many repeats once in 65,536 runs.
_REPEATS = 16
# Other threads or devices round differently. Floats may differ by these fractions of the array's largest value, and
# integers by 1 in this fraction of their elements.
_FLOAT_TOLERANCE, _HALF_TOLERANCE, _ROUNDED_SHARE = 1e-3, 2e-2, 0.01
_START_UP_SETTING = (
    "Workers import modules afresh, so they miss a setting made at start-up, such as an argparse or absl flag or a "
    "module's global. Pass the value to the step as an argument or attribute."
)


def probes(loader: Loader, step: int) -> list[Share]:
    """Returns the first row that each dataset has in this host's batch."""
    (whole,) = loader.shares(step, 1)
    plan = loader.schedule.plan(step)
    parts = graph.parts(loader.plain, np.arange(whole.rows), plan.start + loader.offsets(plan))
    return [Share(step, rows.item(0), rows.item(0) + 1, whole.rows) for _, rows, _ in parts]


def rows_in(batch: Mapping[str, Any], shares: Sequence[Share]) -> list[Row]:
    return [{path: array[share.start : share.stop].copy() for path, array in _flattened(batch, ())} for share in shares]


def _flattened(batch: Mapping[str, Any], prefix: Path) -> Iterator[tuple[Path, Array]]:
    for key, value in batch.items():
        yield from _flattened(value, (*prefix, key)) if isinstance(value, Mapping) else [((*prefix, key), value)]


def row_of(loader: Loader, share: Share) -> Row:
    return build(loader, share).rows or {}


def difference(loader: Loader, shares: Sequence[Share], ours: Sequence[Row], theirs: Sequence[Row]) -> str | None:
    """Describes how a worker's rows differ from ours. Rounding and unrepeatable steps do not count."""
    for share, one, other in zip(shares, ours, theirs, strict=True):
        if paths := differing_paths(one, other):
            if unrepeatable := unrepeatable_paths(loader, share, one):
                warn_once(not_repeatable(unrepeatable))
            if paths - unrepeatable:
                return (
                    f"{first_of(paths - unrepeatable)!r} differs between this process and a worker. {_START_UP_SETTING}"
                )
    return None


def differing_paths(one: Row, other: Row) -> set[Path]:
    return {path for path in {*one, *other} if not _is_close(one.get(path), other.get(path))}


def unrepeatable_paths(loader: Loader, share: Share, row: Row) -> set[Path]:
    again = (row_of(loader, share) for _ in range(_REPEATS))
    return {path for other in again for path in {*row, *other} if not _is_same(row.get(path), other.get(path))}


def not_repeatable(paths: set[Path]) -> str:
    return (
        f"A step is not repeatable: {first_of(paths)!r} differs when one sample is loaded twice, so batches will "
        "change with the threads, workers and hosts, and after resuming. It may use np.random, the time or a counter. "
        "Make it a function of (sample, rng) or a grain.transforms.RandomMap, and draw from that generator."
    )


def first_of(paths: set[Path]) -> str:
    return min("/".join(map(str, path)) for path in paths)


def _is_same(one: Array | None, other: Array | None) -> bool:
    return one is not None and other is not None and np.array_equal(one, other, equal_nan=True)


def _is_close(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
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
