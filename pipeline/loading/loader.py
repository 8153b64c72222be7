"""Loads this host's rows of one step, which is the unit of work for threads and workers."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import cachetools
import grain
import numpy as np

from viewgrain.core import memory
from viewgrain.core.arrays import Array
from viewgrain.core.columns import picture_name, row_of
from viewgrain.core.drawing import Drawing, draw_column, drawn
from viewgrain.core.errors import DataError
from viewgrain.core.limits import ENDLESS
from viewgrain.core.splits import catalog_of
from viewgrain.grain_sources.files import overlap
from viewgrain.grain_sources.files.retries import Unreachable, counted, retrying, until
from viewgrain.grain_sources.records import row_groups
from viewgrain.grain_sources.wrappers import InMemory
from viewgrain.pipeline.loading import collate, pickling
from viewgrain.pipeline.loading.bad_records import MOST_TRIES, Filler, Judge
from viewgrain.pipeline.loading.collate import Batch
from viewgrain.pipeline.loading.threads import Pool
from viewgrain.pipeline.order import graph
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.schedule import Schedule
from viewgrain.pipeline.order.stream import FAULTS_OF_A_ROW, Columns, Stream
from viewgrain.pipeline.order.usual import scattered
from viewgrain.processes import machine
from viewgrain.transforms.per_batch import BatchInfo, current_batch

ROWS_AT_ONCE, _MOST_BUSY_ROWS = 64, 8
# The limit on encoded data held by rows that have been through the steps but are not yet drawn.
_MOST_HELD_BYTES = 2**24
_MOST_FETCHED_ROWS = 2 * ROWS_AT_ONCE


@dataclasses.dataclass
class Loaded:
    """A batch, and the faults met while loading it."""

    batch: Batch = dataclasses.field(default_factory=dict)
    bad_records: list[DataError] = dataclasses.field(default_factory=list)
    retries: int = 0
    restarts: int = 0
    multiple: int = 1
    """The batch's size, as a multiple of the global batch size."""
    incomplete_rows: int = 0


class _Stopped(Exception):
    """The batch is no longer wanted."""


class Loader:
    """Loads any step on request. Row r at step n is element n * batch_size + r, and is invalid from `length` on.

    A batch with m times the rows takes the next m such blocks and interleaves them. Each host thus keeps its own part
    of every block, as a shard-local order requires.
    """

    def __init__(
        self, dataset: grain.MapDataset[Any], batch_size: int, rows: Array, *, replace: bool, length: int | None = None
    ) -> None:
        self.dataset, self.batch_size, self.rows, self.replace = dataset, batch_size, rows, replace
        self.length = len(dataset) if length is None else length
        self.schedule = Schedule.of(dataset)
        if self.schedule.varies_in_rows and len(dataset) < ENDLESS:
            raise ValueError("Batch sizes can vary only in an endless dataset. For one pass, leave rows= out.")
        self.steps = self.schedule.steps(self.length, batch_size)
        self.overlaps = False
        """Whether a batch's rows are loaded concurrently, because each waits for the network."""
        self.fetches_pictures = False
        """Whether only the fetching is concurrent, since each record is one picture, and the steps take columns."""
        self.judge, self._filler = Judge(batch_size), Filler.of(dataset)
        self._plain = graph.with_maps_as_steps(dataset)
        if isinstance(order := getattr(graph.behind_maps(dataset), "order", None), Order):
            order.require_batch_size(batch_size)

    @property
    def leaves(self) -> list[Any]:
        return list(graph.leaves(self._plain))

    def holds_the_gil(self, step: int) -> bool:
        """Returns whether samples spend so much time in Python that threads would contend for the GIL."""
        position = step * self.batch_size + int(self.rows[0])
        return any(isinstance(leaf, Stream) and leaf.holds_the_gil(position % len(leaf)) for leaf in self.leaves)

    @property
    def keeps_records(self) -> bool:
        return any(isinstance(getattr(dataset, "records", None), InMemory) for dataset in self.leaves)

    @property
    def rereads_in_workers(self) -> bool:
        """Whether each worker would read the same row groups, over the network or in every epoch."""
        costs = ((dataset, row_groups.cost(getattr(dataset, "records", None))) for dataset in self.leaves)
        return any(cost and (cost.total_bytes > row_groups.capacity() or _is_remote(each)) for each, cost in costs)

    def reads_remotely(self, step: int) -> bool:
        """Returns whether each record costs a request. A remote dataset may be cached, so one sample of it is tried."""
        before = overlap.reads()
        for dataset in filter(_is_remote, self.leaves):
            with contextlib.suppress(Exception):  # It is raised by the batch that needs it.
                dataset[(step * self.batch_size + int(self.rows[0])) % len(dataset)]
        return overlap.reads() > before

    def has_only_pictures(self) -> bool:
        with contextlib.suppress(Exception):  # It is raised by the batch that needs it.
            return all(leaf.takes_pictures and picture_name(leaf.read_record(0)) for leaf in self.leaves)
        return False

    def batch_bytes(self) -> int:
        """Estimates the size of this host's rows of a batch, from one sample of each dataset."""
        copies = (pickling.copy_of_user_code(dataset) or dataset for dataset in self.leaves)
        judge = Judge(self.batch_size)
        tries = ((copy, [0, *scattered(min(len(copy), ENDLESS), MOST_TRIES)]) for copy in list(copies))
        sizes = [collate.sample_bytes(judge.first_good(*each)) for each in tries]
        return max(1, *sizes) * len(self.rows) * next(iter(self.schedule.rows.values()), 1)

    def filler(self, check: Callable[[], None]) -> Mapping[str, Any]:
        """Returns the first good element of a finite dataset. `check` is called between tries, and may raise."""
        return self.judge.first_good(self._plain, self._filler.positions(len(self.dataset), check))

    def rows_of(self, multiple: int) -> Array:
        """Returns this host's rows of a global batch that has `multiple` times the usual size."""
        return np.ravel(self.rows[:, None] * multiple + np.arange(multiple))

    def __call__(self, step: int, empty: memory.Allocator = np.empty, stop: threading.Event | None = None) -> Loaded:
        choice, block, multiple = self.schedule.locate(step)
        start, offsets = block * self.batch_size, (self.rows[:, None] + self.batch_size * np.arange(multiple)).ravel()
        builder = _BatchBuilder(self, start + offsets[offsets < len(self.dataset) - start], len(offsets), empty, stop)
        token = current_batch.set(BatchInfo(step, choice))
        try:
            with counted() as tally:
                batch = builder.loaded.batch = until(stop, builder.build, self._plain)
        except StopIteration as error:  # The caller would mistake it for the end of the data.
            raise RuntimeError(f"A transform raised StopIteration at step {step}.") from error
        finally:
            current_batch.reset(token)
        builder.loaded.retries, own = len(tally), batch.get("valid")
        if own is not None and not (isinstance(own, np.ndarray) and own.dtype == bool and own.ndim == 1):
            raise ValueError("'valid' marks a batch's real rows, so a sample's must be one bool. Rename it.")
        batch["valid"] = builder.valid if own is None else builder.valid & own
        if self.length - start < multiple * self.batch_size:
            collate.mark_as_padding(batch, np.flatnonzero(offsets >= self.length - start))
        builder.loaded.multiple, builder.loaded.incomplete_rows = multiple, collate.incomplete_rows(batch)
        return builder.loaded


def _is_remote(dataset: Any) -> bool:
    sources = getattr(dataset, "records", None), *pickling.sources_in(dataset)
    return any(catalog and catalog.is_remote for catalog in map(catalog_of, sources))


class _BatchBuilder:
    """Builds one batch.

    Rows go through the steps, and their pictures are then drawn straight into the batch. Several rows go through the
    steps before any is drawn, since pixel work evicts the interpreter from the CPU's caches.
    """

    def __init__(
        self, loader: Loader, positions: Array, rows: int, empty: memory.Allocator, stop: threading.Event | None
    ) -> None:
        self.loaded, self.valid = Loaded(), np.ones(rows, bool)
        self.valid[len(positions) :] = False
        self._loader, self._positions, self._empty, self._stop = loader, positions, empty, stop
        self._batch: Batch | None = None
        self._drawings: collections.deque[tuple[int, Drawing]] = collections.deque()
        self._held_bytes = 0

    def build(self, dataset: Any) -> Batch:
        for part, rows, positions in graph.parts(dataset, np.arange(len(self._positions)), self._positions):
            if not isinstance(part, Stream):
                self._add_rows(part, rows, positions, part.__getitem__)
                continue
            records = part.record_numbers(positions)
            if isinstance(part.order, Order) and (catalog := catalog_of(part.records)) and catalog.is_remote:
                part.order.fetch_ahead(part.records, positions, part.random_seed)
            if part.takes_pictures and not self._loader.overlaps:
                self._add_pictures(part, rows, positions, records)
            elif part.takes_pictures and self._loader.fetches_pictures:
                for start in range(0, len(rows), _MOST_FETCHED_ROWS):
                    some = slice(start, start + _MOST_FETCHED_ROWS)
                    read = _fetched_ahead(part, records[some].tolist(), self._raise_if_stopped)
                    self._add_pictures(part, rows[some], positions[some], records[some], read)
            elif (columns := self._columns(part, positions, records)) is None:
                self._add_rows(part, rows, positions, part.row, records.tolist())
            elif columns.steps_done < len(part.steps) or len(rows) < len(self.valid):
                self._add_columns(part, rows, positions, columns)
            elif self._starts_well(part, positions, columns):
                with memory.taken_from(self._empty):
                    return collate.from_columns(columns.fields)
            else:
                self._add_rows(part, rows, positions, part.row, records.tolist())
        self._draw()
        if self._batch is None or not self.valid.all():
            # Padding is a real sample, since zeros can make a masked loss NaN. Every host uses the same one.
            filler, padding = self._loader.filler(self._raise_if_stopped), np.flatnonzero(~self.valid)
            for row in padding.tolist():
                self._put(row, filler)
            collate.mark_as_padding(cast(Batch, self._batch), padding)
        return cast(Batch, self._batch)

    def _columns(self, stream: Stream, positions: Array, records: Array) -> Columns | None:
        if len(records) and not self._loader.overlaps:
            with contextlib.suppress(*FAULTS_OF_A_ROW), memory.taken_from(self._empty):
                return retrying(stream.columns, positions, records)
        return None

    def _starts_well(self, stream: Stream, positions: Array, columns: Columns) -> bool:
        """Returns whether the first row of finished columns may set the batch's fields and shapes."""
        try:
            self._loader.judge.vet(stream, positions.item(0), row_of(columns.fields, 0))
        except FAULTS_OF_A_ROW:
            return False
        return True

    def _add_pictures(
        self, stream: Stream, rows: Array, positions: Array, records: Array, read: Callable[[int], Any] | None = None
    ) -> None:
        """Adds rows of pictures as columns, in chunks of about `_MOST_HELD_BYTES` of encoded data."""
        while len(rows):
            self._raise_if_stopped()
            count, columns = stream.pictures(positions, records, _MOST_HELD_BYTES, read)
            if columns is None:
                self._add_rows(stream, rows[:count], positions[:count], stream.row, records[:count].tolist())
            else:
                self._add_columns(stream, rows[:count], positions[:count], columns)
            self._draw()
            rows, positions, records = rows[count:], positions[count:], records[count:]

    def _add_columns(self, stream: Stream, rows: Array, positions: Array, columns: Columns) -> None:
        fields, targets = columns.fields, None
        is_finished = columns.steps_done == len(stream.steps) and len(rows) > 1 and collate.has_one_shape(fields)
        if is_finished and (self._batch or self._starts_well(stream, positions, columns)):
            batch = self._batch or collate.allocate(row_of(fields, 0), len(self.valid), self._empty)
            targets = collate.put_columns(batch, rows, fields)
        if targets is None:
            self._add_rows(stream, rows, positions, functools.partial(stream.finish_row, columns), range(len(rows)))
        else:
            self._batch = batch
            for pictures, target in targets:
                self._drawings += draw_column(pictures, target, rows.tolist())

    def _add_rows(
        self, part: Any, rows: Array, positions: Array, read: Callable[..., Any], *more: Iterable[int]
    ) -> None:
        """Adds `read(position, *more)` for each row."""
        places = positions.tolist()
        tasks = [functools.partial(retrying, read, *each) for each in zip(places, *more, strict=True)]
        with _run_concurrently(tasks) if self._loader.overlaps else contextlib.nullcontext(tasks) as results:
            for row, position, result in zip(rows.tolist(), places, results, strict=True):
                self._raise_if_stopped()
                try:
                    self._add_row(part, row, position, result)
                except DataError as error:
                    self._draw()  # Errors in earlier rows must be handled first.
                    self._replace(row, error)
                if self._held_bytes > _MOST_HELD_BYTES:
                    self._draw()

    def _add_row(self, part: Any, row: int, position: int, result: Callable[[], Any]) -> None:
        """Only the row that sets the batch's form is vetted, and one that does not fit it."""
        judge = self._loader.judge
        try:
            sample = collate.as_fields(result())
        except Exception as error:
            judge.explain(part, position, error)
            raise
        if self._batch is None:
            judge.vet(part, position, sample)
        try:
            self._put(row, sample)
        except (ValueError, TypeError):
            judge.vet(part, position, sample)
            raise

    def _put(self, row: int, sample: Mapping[str, Any]) -> None:
        """Puts a sample into a row, and queues its pictures to be drawn.

        A damaged file may claim any size. So a picture is decoded before it sets the batch's shapes, and before a shape
        mismatch is reported.
        """
        batch = self._batch or collate.allocate(sample, len(self.valid), self._empty)
        try:
            targets = collate.put(batch, row, sample)
        except ValueError:
            drawn(sample)
            raise
        if targets and self._batch is None:
            Drawing(targets).run()
        elif targets:
            self._drawings.append((row, drawing := Drawing(targets)))
            self._held_bytes += drawing.held_bytes
        self._batch = batch

    def _draw(self) -> None:
        self._held_bytes = 0
        while self._drawings:
            self._raise_if_stopped()
            row, drawing = self._drawings.popleft()
            try:
                drawing.run()
            except DataError as error:
                self._replace(row, error)

    def _replace(self, row: int, error: DataError) -> None:
        if not self._loader.replace:
            raise error
        self.loaded.bad_records.append(error)
        if len(self._loader.dataset) < ENDLESS:
            self.valid[row] = False
            return
        ((dataset, _, positions),) = graph.parts(self._loader.dataset, np.array([row]), self._positions[[row]])
        self._put(row, self._loader.judge.replacement(dataset, positions.item(), self.loaded.bad_records))

    def _raise_if_stopped(self) -> None:
        if self._stop is not None and self._stop.is_set():
            raise _Stopped


@cachetools.cached({}, condition=threading.Condition())  # Several batches may ask at once.
def _row_threads(process: int) -> tuple[Pool, threading.Semaphore]:
    turns = min(machine.usable_cores(), _MOST_BUSY_ROWS) + 1
    return Pool(ROWS_AT_ONCE), threading.Semaphore(turns)


def _fetched_ahead(stream: Stream, records: list[int], raise_if_stopped: Callable[[], None]) -> Callable[[int], Any]:
    """Fetches these records' pictures concurrently, and returns a function like `stream.read_record`."""
    outages: list[Unreachable] = []

    def fetch(record: int) -> Any:
        raise_if_stopped()
        if outages:  # The rows that were waiting for a thread do not go through all the tries again.
            raise outages[0]
        try:
            if name := picture_name(view := stream.read_record(record)):
                view.fields[name].stored.data()
        except Unreachable as error:
            outages.append(error)
            raise
        return view

    pool, _ = _row_threads(os.getpid())
    jobs = {record: pool.submit(retrying, fetch, record) for record in dict.fromkeys(records)}
    for job in reversed(jobs.values()):  # The last is likely to end last, so this thread is woken few times.
        job.wait()
    return lambda record: jobs[record].result()


@contextlib.contextmanager
def _run_concurrently(tasks: Sequence[Callable[[], Any]]) -> Iterator[Iterable[Callable[[], Any]]]:
    """Starts all the tasks, and yields a callable for each one's result. No task is running once the block exits."""
    pool, turns = _row_threads(os.getpid())
    jobs = collections.deque(pool.submit(overlap.taking_turns, turns, task) for task in tasks)
    try:
        yield (jobs.popleft().result for _ in tasks)
    finally:
        for job in jobs:
            job.is_wanted = False
        for job in jobs:
            job.wait()
