"""Finds the records behind a Grain dataset, so that its splits are not lost by wrapping a source."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from viewgrain.core import grain_internals
from viewgrain.core.arrays import Array
from viewgrain.core.limits import ENDLESS
from viewgrain.core.splits import training_records
from viewgrain.grain_sources.selection import subset
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import as_source


def _is_dataset(value: object) -> bool:
    """Conversion need not import Grain, and without it there is no such dataset."""
    return "grain" in sys.modules and isinstance(value, sys.modules["grain"].MapDataset)


def behind_slices(dataset: Any) -> tuple[Any, range]:
    """Returns the dataset behind a finite one's maps and slices, and the position in it of each element."""
    positions, kinds = range(len(dataset)), grain_internals.kinds()
    while type(dataset) is kinds.sliced or type(dataset) in kinds.elementwise:
        if type(dataset) is kinds.sliced:
            start, step = grain_internals.start_and_step(dataset)
            positions = range(start + step * positions.start, start + step * positions.stop, step * positions.step)
        dataset = dataset.parents[0]
    return dataset, positions


def _is_stream(dataset: Any) -> bool:
    return hasattr(dataset, "record_numbers")


def _read_by(dataset: Any) -> Any:
    """Returns what a `vg.stream` or Grain's `source` reads, or None for any other dataset."""
    return dataset.records if _is_stream(dataset) else grain_internals.source_of(dataset)


def sources(dataset: Any, *, behind_streams: bool) -> Iterator[Any]:
    """Yields the sources of which any record may reach `dataset`, whatever its split."""
    if not _is_dataset(dataset):
        yield dataset
    elif not _is_stream(dataset) or (behind_streams and not dataset.train):
        for each in (*dataset.parents, *([] if (read := _read_by(dataset)) is None else [read])):
            yield from sources(each, behind_streams=behind_streams)


def traced(records: Any) -> Any:
    """Returns a source with the splits of `records`, element by element: itself, unless it is a Grain dataset.

    Raises:
        ValueError: If it has held-out records that cannot be told from the others.
    """
    if not _is_dataset(records):
        return records
    inner = records
    numbers: Array | None = None
    while _is_dataset(inner) and len(inner) < ENDLESS:
        inner, positions = behind_slices(inner)
        numbers = positions.start + positions.step * (np.arange(len(positions)) if numbers is None else numbers)
        if (read := _read_by(inner)) is None:
            break
        inner, numbers = read, inner.record_numbers(numbers) if _is_stream(inner) else numbers
    if isinstance(inner, Source) and numbers is not None:
        return subset(as_source(inner), numbers)
    if any(training_records(each) is not None for each in sources(records, behind_streams=True)):
        raise ValueError(
            "This would mix training and held-out records, since only maps and slices of a source or recipe keep its "
            "splits. Pass it without shuffling or joining it, or name a split with vg.open(..., split=)."
        )
    return records
