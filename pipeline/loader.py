"""The unit of work: this host's rows of one step."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grain
import numpy as np

from viewgrain.core import memory, processes
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.combine import InMemory
from viewgrain.grain_sources.remote import urls
from viewgrain.pipeline import collate, randomness
from viewgrain.pipeline.collate import Batch
from viewgrain.pipeline.mixture import Mixture
from viewgrain.pipeline.shard_local import ShardLocal
from viewgrain.pipeline.stream import ENDLESS, Failed, Stream

_Result = TypeVar("_Result")

# So many bad records in a row mean a broken dataset and not a few bad files.
_MOST_TRIES = 20
_RETRY_SECONDS = (0.05, 0.25, 1.0, 4.0)
ROWS_AT_ONCE, _MOST_BUSY_ROWS = 64, 8
_ROWS_A_GROUP = 8
_LASTING = FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError


@dataclasses.dataclass
class Loaded:
    """A batch, and what went wrong on the way to it."""

    batch: Batch = dataclasses.field(default_factory=dict)
    bad_records: list[DataError] = dataclasses.field(default_factory=list)
    retries: int = 0
    restarts: int = 0

    def retrying(self, read: Callable[..., _Result], *arguments: Any) -> _Result:
        """Outlasts a passing I/O error, or raises it. Taking another record would part this host from the rest."""
        for seconds in _RETRY_SECONDS:
            try:
                return read(*arguments)
            except _LASTING:
                raise
            except OSError:
                self.retries += 1
                time.sleep(seconds)
        try:
            return read(*arguments)
        except OSError as error:
            error.add_note(f"viewgrain tried {len(_RETRY_SECONDS) + 1} times. Calling next() again retries this step.")
            raise


class Loader:
    """Row r of the global batch at step n is element n * batch_size + r."""

    def __init__(self, dataset: grain.MapDataset[Any], batch_size: int, rows: Array, *, replace: bool) -> None:
        self.dataset, self.batch_size, self.rows, self.replace = dataset, batch_size, rows, replace
        self.steps = -(-len(dataset) // batch_size)
        self.overlaps = False
        """Whether a batch's rows are loaded at once, because each waits for the network."""
        if isinstance(order := getattr(dataset, "order", None), ShardLocal) and order.batch_size != batch_size:
            raise ValueError(f"vg.shard_local was given a batch size of {order.batch_size}, not {batch_size}.")

    @property
    def keeps_records(self) -> bool:
        return any(isinstance(getattr(dataset, "records", None), InMemory) for dataset in _leaves(self.dataset))

    def reads_remotely(self, step: int) -> bool:
        """Whether records are fetched one by one, as a sample of each dataset shows."""
        before = urls.reads()
        for dataset in _leaves(self.dataset) if urls.in_use() else ():
            with contextlib.suppress(DataError, OSError):  # It is raised by the batch that needs it.
                dataset[(step * self.batch_size + int(self.rows[0])) % len(dataset)]
        return urls.reads() > before

    def __call__(self, step: int, empty: memory.Allocator = np.empty) -> Loaded:
        start = step * self.batch_size
        positions = start + self.rows[self.rows < len(self.dataset) - start]
        loaded, valid = Loaded(), np.zeros(len(self.rows), bool)
        try:
            batch = loaded.batch = self._load(positions, valid, loaded, empty)
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError(f"A transform raised StopIteration at step {step}.") from error
        own = batch.get("valid")
        if own is not None and not (isinstance(own, np.ndarray) and own.dtype == bool and own.ndim == 1):
            raise ValueError("'valid' marks a batch's real rows, so a sample's must be one bool. Rename it.")
        batch["valid"] = valid if own is None else valid & own
        return loaded

    def _load(self, positions: Array, valid: Array, loaded: Loaded, empty: memory.Allocator) -> Batch:
        batch = None
        for dataset, rows, places in _parts(self.dataset, np.arange(len(positions)), positions):
            records = dataset.record_numbers(places) if isinstance(dataset, Stream) else None
            columns = None
            if isinstance(dataset, Stream) and len(rows) and not self.overlaps:
                # A bad record is dealt with row by row below.
                with contextlib.suppress(DataError), memory.taken_from(empty):
                    columns = loaded.retrying(dataset.columns, records)
            if columns is not None and len(rows) == len(self.rows):
                valid[:] = True
                with memory.taken_from(empty):
                    return collate.from_columns(columns)
            samples = self._samples(dataset, places, records, loaded) if columns is None else _rows_of(columns)
            for row, sample in zip(rows.tolist(), samples, strict=True):
                if sample is not None:
                    batch = batch or collate.allocate(sample, len(self.rows), empty)
                    collate.put(batch, row, sample)
                    valid[row] = True
        if batch is None or not valid.all():
            # A real sample, since zeros can make a masked loss NaN; and the same one on every host.
            filler, padding = _first_good(self.dataset, loaded), np.flatnonzero(~valid)
            batch = batch or collate.allocate(filler, len(self.rows), empty)
            for row in padding.tolist():
                collate.put(batch, row, filler)
            collate.mark_as_padding(batch, padding)
        return batch

    def _samples(
        self, dataset: Any, positions: Array, records: Array | None, loaded: Loaded
    ) -> Iterator[Mapping[str, Any] | None]:
        """The sample at each position. None is a bad record of a finite dataset."""
        places = positions.tolist()
        reads: Iterable[Callable[[], Any]]
        if records is None:
            reads = (functools.partial(dataset.__getitem__, place) for place in places)
        elif self.overlaps:
            reads = (functools.partial(dataset.element, *row) for row in zip(places, records.tolist(), strict=True))
        else:
            reads = _in_groups(dataset, places, records.tolist())
        tasks = (functools.partial(loaded.retrying, read) for read in reads)
        for position, task in zip(places, _started(list(tasks)) if self.overlaps else tasks, strict=True):
            try:
                sample = task()
            except DataError as error:
                if not self.replace:
                    raise
                loaded.bad_records.append(error)
                if len(dataset) < ENDLESS:
                    yield None
                    continue
                sample = _stand_in(dataset, position, loaded)
            yield collate.as_fields(sample)

    def batch_bytes(self) -> int:
        """The size of this host's rows, from one sample of each dataset."""
        sizes = [collate.sample_bytes(_first_good(dataset, Loaded())) for dataset in _leaves(self.dataset)]
        return max(1, *sizes) * len(self.rows)


def _in_groups(dataset: Stream, positions: list[int], records: list[int]) -> Iterator[Callable[[], Any]]:
    """For each row, what gives the outcome of its group's pass, and on later calls tries again."""

    def read(first: list[Any], position: int, record: int) -> Any:
        sample = first.pop() if first else dataset.element(position, record)
        if isinstance(sample, Failed):
            raise sample.error
        return sample

    for start in range(0, len(positions), _ROWS_A_GROUP):
        group = positions[start : start + _ROWS_A_GROUP], records[start : start + _ROWS_A_GROUP]
        for sample, position, record in zip(dataset.elements(*group), *group, strict=True):
            yield functools.partial(read, [sample], position, record)


@functools.cache
def _row_threads(process: int) -> tuple[ThreadPoolExecutor, threading.Semaphore]:
    turns = min(processes.usable_cores(), _MOST_BUSY_ROWS) + 1
    return ThreadPoolExecutor(ROWS_AT_ONCE, "viewgrain-row"), threading.Semaphore(turns)


def _started(tasks: list[Callable[[], Any]]) -> Iterator[Callable[[], Any]]:
    """What gives each task's result. Those not begun are dropped if the batch fails."""
    pool, turns = _row_threads(os.getpid())
    futures = collections.deque(pool.submit(urls.taking_turns, turns, task) for task in tasks)
    try:
        while futures:
            yield futures.popleft().result
    finally:
        for future in futures:
            future.cancel()


def _parts(dataset: Any, rows: Array, positions: Array) -> Iterator[tuple[Any, Array, Array]]:
    """The datasets behind a mixture, each with the rows that it fills and its own positions for them."""
    if not isinstance(dataset, Mixture):
        yield dataset, rows, positions
        return
    chosen, places = dataset.locate(positions)
    for number in np.unique(chosen).tolist():
        yield from _parts(dataset.parents[number], rows[chosen == number], places[chosen == number])


def _leaves(dataset: Any) -> Iterator[Any]:
    if not isinstance(dataset, Mixture):
        yield dataset
        return
    for parent, share in zip(dataset.parents, dataset.shares, strict=True):
        if share:
            yield from _leaves(parent)


def _rows_of(columns: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    arrays = collate.from_columns(columns)
    return (dict(zip(arrays, values, strict=True)) for values in zip(*arrays.values(), strict=True))


def _stand_in(dataset: Any, position: int, loaded: Loaded) -> Any:
    """A good element in place of the one at `position`: the same one on every host."""
    rng = randomness.generator(getattr(dataset, "random_seed", 0), position, "replacement")
    for _ in range(_MOST_TRIES):
        try:
            return loaded.retrying(dataset.__getitem__, int(rng.random() * ENDLESS))
        except DataError as error:
            loaded.bad_records.append(error)
    raise too_many(loaded.bad_records[-1], f"{_MOST_TRIES} records in a row")


def _first_good(dataset: Any, loaded: Loaded) -> Mapping[str, Any]:
    """A bad element before it is reported at the step that needs it."""
    last = min(len(dataset), _MOST_TRIES) - 1
    for position in range(last):
        with contextlib.suppress(DataError):
            return collate.as_fields(loaded.retrying(dataset.__getitem__, position))
    return collate.as_fields(loaded.retrying(dataset.__getitem__, last))


def too_many(last: DataError, count: str, remedy: str = "Repair the dataset.") -> DataError:
    return DataError(last.where, f"{last.cause}, and {count} are bad", remedy)
