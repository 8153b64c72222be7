"""Loads a share of this host's rows of one step, which is the unit of work for threads and workers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np

from viewgrain.core import rowwise
from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch, DifferentFields
from viewgrain.core.errors import DataError
from viewgrain.core.limits import ENDLESS
from viewgrain.core.splits import catalog_of
from viewgrain.core.undrawn import Irregular
from viewgrain.grain_sources.files import overlap
from viewgrain.grain_sources.files.retries import Unreachable, count_retry, counted, until
from viewgrain.grain_sources.records import row_groups
from viewgrain.grain_sources.wrappers import InMemory
from viewgrain.pipeline.loading import collate, overlapping, pickling
from viewgrain.pipeline.loading.bad_records import MOST_TRIES, Filler, Judge, of_the_same_dataset
from viewgrain.pipeline.order import graph, randomness
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.schedule import BucketSchedule, Planned, schedule_of
from viewgrain.pipeline.order.stream import MOST_ROWS, Stream, read_some, weight
from viewgrain.transforms.buckets import BucketCrop
from viewgrain.transforms.per_batch import current_batch
from viewgrain.transforms.steps import Finisher, with_inner_steps

_SAME_FIELDS = "Open one split at a time with split=, or keep the common fields with Select."


class Share(NamedTuple):
    """Rows `start` to `stop` of the `rows` that this host has at `step`."""

    step: int
    start: int
    stop: int
    rows: int


@dataclasses.dataclass
class Loaded:
    """A batch, or a share's part in one, and the faults met while loading it."""

    batch: dict[str, Any] = dataclasses.field(default_factory=dict)
    bad_records: list[DataError] = dataclasses.field(default_factory=list)
    retries: int = 0
    restarts: int = 0
    multiple: int = 1
    """The batch's size, as a multiple of the global batch size."""
    incomplete_rows: int = 0


class Stopped(BaseException):
    """The batch is no longer wanted."""


class Loader:
    """Loads any step on request. Row r at step n is element n * batch_size + r, and is invalid from `length` on.

    A batch with m times the rows takes the next m such blocks and interleaves them. Each host thus keeps its own part
    of every block, as a shard-local order requires. With buckets, the schedule lists each batch's elements.
    """

    def __init__(
        self, dataset: grain.MapDataset[Any], batch_size: int, rows: Array, *, replace: bool, length: int | None = None
    ) -> None:
        self.dataset, self.batch_size, self.rows, self.replace = dataset, batch_size, rows, replace
        self.length = len(dataset) if length is None else length
        self.schedule = schedule_of(dataset, batch_size)
        if isinstance(self.schedule, BucketSchedule) and not replace:
            self.schedule.require_known()
        self.steps = self.schedule.steps(self.length)
        self.overlaps = False
        """Whether a share's rows are read concurrently, because each waits for the network."""
        self.judge, self.filler = Judge(batch_size), Filler.of(dataset)
        self.plain = graph.with_maps_as_steps(dataset)
        steps: list[Any] = [step for stream in graph.streams(self.plain) for step in with_inner_steps(stream.steps)]
        self.finishers: list[Finisher] = list(
            {repr(step): step for step in steps if isinstance(step, Finisher)}.values()
        )
        self.crops_to_buckets = any(isinstance(step, BucketCrop) for step in steps)
        """Whether any record can be given any batch's shape."""
        if isinstance(order := getattr(graph.behind_maps(dataset), "order", None), Order):
            order.require_batch_size(batch_size)

    @property
    def leaves(self) -> list[Any]:
        return list(graph.leaves(self.plain))

    @property
    def keeps_records(self) -> bool:
        """Whether a source has a cache, which each worker would have to fill again."""
        return any(isinstance(getattr(dataset, "records", None), InMemory) for dataset in self.leaves)

    @property
    def rereads_in_workers(self) -> bool:
        """Whether each worker would read the same row groups, over the network or in every epoch."""
        costs = ((dataset, row_groups.cost(getattr(dataset, "records", None))) for dataset in self.leaves)
        return any(cost and (cost.total_bytes > row_groups.capacity() or _is_remote(each)) for each, cost in costs)

    def reads_remotely(self, step: int) -> bool:
        """Returns whether each record costs a request. A remote dataset may be cached, so one record of it is tried."""
        before = overlap.reads()
        for dataset in filter(_is_remote, self.leaves):
            position = (step * self.batch_size + int(self.rows[0])) % len(dataset)
            with contextlib.suppress(Exception):  # It is raised by the batch that needs it.
                if isinstance(dataset, Stream) and _is_remote_source(dataset.records):
                    weight(dataset.read_record(dataset.record_numbers(np.array([position])).item()))
                else:
                    dataset[position]
        return overlap.reads() > before

    def rows_of(self, multiple: int) -> Array:
        """Returns this host's rows of a global batch that has `multiple` times the usual size."""
        return np.ravel(self.rows[:, None] * multiple + np.arange(multiple))

    def shares(self, step: int, count: int) -> list[Share]:
        """Divides a step's rows into `count` shares, or as many as there are rows."""
        rows = len(self.rows) * self.schedule.plan(step).multiple
        count = min(count, rows)
        return [Share(step, rows * n // count, rows * (n + 1) // count, rows) for n in range(count)]

    def offsets(self, plan: Planned) -> Array:
        """Returns the position of each of this host's rows, relative to the batch's start."""
        if plan.members is not None:
            # Padding repeats the batch's own rows, so a loss that ignores `valid` is nearly their mean.
            return np.asarray(plan.members[self.rows % len(plan.members)])
        return np.ravel(self.rows[:, None] + self.batch_size * np.arange(plan.multiple))

    def __call__(self, share: Share, destination: collate.Destination, stop: threading.Event | None = None) -> Loaded:
        """Writes the share's rows into `destination`. The result has no batch yet: `joined` makes that."""
        builder = _Builder(self, plan := self.schedule.plan(share.step), destination, stop)
        info = current_batch.set(plan.info)
        loop = rowwise.loop.set(builder.loop)
        try:
            with counted() as tally:
                until(stop, builder.build, share)
        except StopIteration as error:  # The caller would mistake it for the end of the data.
            raise RuntimeError(f"A transform raised StopIteration at step {share.step}.") from error
        finally:
            current_batch.reset(info)
            rowwise.loop.reset(loop)
        return Loaded(bad_records=builder.bad_records, retries=len(tally))

    def joined(self, parts: Sequence[Loaded], arrays: Mapping[collate.Path, Array]) -> Loaded:
        """Returns the batch that these shares have written."""
        batch = collate.nested(arrays)
        is_short = np.zeros(len(batch["valid"]), bool)
        for step in self.finishers:
            is_short |= step.incomplete(batch)
        return Loaded(
            batch,
            [error for part in parts for error in part.bad_records],
            retries=sum(part.retries for part in parts),
            multiple=len(batch["valid"]) // len(self.rows),
            incomplete_rows=int((batch["valid"] & is_short).sum()),
        )


def _is_remote_source(source: Any) -> bool:
    return bool((catalog := catalog_of(source)) and catalog.is_remote)


def _is_remote(dataset: Any) -> bool:
    return any(map(_is_remote_source, (getattr(dataset, "records", None), *pickling.sources_in(dataset))))


class _Builder:
    """Builds one share: some rows at a time are read, go through the steps, and are drawn into the batch.

    If that fails, each of those rows is loaded again by itself, which shows whose record is bad.
    """

    def __init__(
        self, loader: Loader, plan: Planned, destination: collate.Destination, stop: threading.Event | None
    ) -> None:
        self._loader, self._plan, self._destination, self._stop = loader, plan, destination, stop
        self._form: collate.Form | None = None
        self._padding: list[int] = []
        self.bad_records: list[DataError] = []

    def loop(self, function: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> list[Any]:
        if self._loader.overlaps:
            return overlapping.loop(function, rows, self._raise_if_stopped)
        results = []
        for row in rows:
            self._raise_if_stopped()
            results.append(function(*row))
        return results

    def build(self, share: Share) -> None:
        loader, rows = self._loader, np.arange(share.start, share.stop)
        start, offsets = self._plan.start, loader.offsets(self._plan)[share.start : share.stop]
        exists = offsets < len(loader.dataset) - start
        for part, own, positions in graph.parts(loader.plain, rows[exists], start + offsets[exists]):
            if isinstance(part, Stream) and isinstance(part.order, Order) and _is_remote_source(part.records):
                part.order.fetch_ahead(part.records, positions, part.random_seed)
            records = part.record_numbers(positions) if isinstance(part, Stream) else positions
            while len(own):
                count = self._add_some(
                    part, own, positions, records, lambda row: start + offsets.item(row - share.start)
                )
                own, positions, records = own[count:], positions[count:], records[count:]
        if padding := [*self._padding, *rows[~exists].tolist()]:
            # Padding is a real sample, since zeros can make a masked loss NaN. Every host uses the same one.
            others = self._stand_ins(loader.filler.positions(len(loader.dataset), self._raise_if_stopped))
            filler = loader.judge.first_good(loader.plain, others)
            self._put([filler] * len(padding), sorted(padding))
        is_extra = offsets >= loader.length - start
        if self._plan.members is not None:
            is_extra |= loader.rows[share.start : share.stop] >= len(self._plan.members)
        if padding := [*padding, *rows[is_extra].tolist()]:
            self._mark(padding)

    def _stand_ins(self, anywhere: Iterable[int], rng: np.random.Generator | None = None) -> Iterator[int]:
        """Yields positions whose elements may fill a row of this batch. Those of its bucket come first."""
        if (alike := self._plan.alike) is not None:
            first = int(rng.integers(len(alike))) if rng else 0
            count = min(len(alike), MOST_TRIES // 2) if rng else len(alike)
            yield from (self._plan.start + alike.item((first + n) % len(alike)) for n in range(count))
        if alike is None or self._loader.crops_to_buckets:
            yield from anywhere

    def _add_some(
        self, part: Any, rows: Array, positions: Array, records: Array, in_dataset: Callable[[int], int]
    ) -> int:
        """Adds as many of the first rows as should be held at once, and returns how many that was."""
        count, may_wait = min(len(rows), MOST_ROWS), self._loader.overlaps
        try:
            if isinstance(part, Stream):
                batch = part.read(records, may_wait)
                count, batch = batch.rows, part.run_steps(batch, positions[: batch.rows].tolist())
            else:
                batch = collate.as_batch(read_some(part.__getitem__, positions, may_wait))
                count = batch.rows
            columns = collate.columns_of(batch)
            self._loader.judge.vet(part, positions.item(0), form := collate.form_of(columns))
            self._write(columns, form, rows[:count])
        except Unreachable:
            raise
        except Exception as error:
            if isinstance(error, OSError):
                count_retry()
            if self._add_singly(part, rows[:count].tolist(), positions[:count].tolist(), in_dataset) and not isinstance(
                error, OSError | MemoryError | DataError | Irregular
            ):
                raise  # No record is at fault, so a step is.
        return count

    def _add_singly(self, part: Any, rows: list[int], positions: list[int], in_dataset: Callable[[int], int]) -> bool:
        """Returns whether every record was good."""
        loader, are_good = self._loader, True

        def load(position: int) -> Any:
            self._raise_if_stopped()
            try:
                return loader.judge.load(part, position)
            except DataError as error:
                return error

        fetched = dict(zip(rows, rowwise.each(load, positions), strict=True)) if loader.overlaps else {}
        for row, position in zip(rows, positions, strict=True):
            sample = fetched.pop(row) if fetched else load(position)
            if isinstance(sample, DataError):
                if not loader.replace:
                    raise sample
                are_good = False
                self.bad_records.append(sample)
                if len(loader.dataset) < ENDLESS:
                    self._padding.append(row)
                    continue
                ((dataset, _, place),) = graph.parts(loader.dataset, np.array([row]), np.array([in_dataset(row)]))
                rng = randomness.generator(getattr(dataset, "random_seed", 0), place.item(), "replacement")
                others = self._stand_ins(of_the_same_dataset(dataset, place.item(), rng), rng)
                sample = loader.judge.replacement(dataset, others, self.bad_records)
            self._put([sample], [row])
        return are_good

    def _put(self, samples: list[Any], rows: list[int]) -> None:
        columns = collate.columns_of(Batch(samples))
        try:
            self._write(columns, collate.form_of(columns), np.array(rows))
        except DifferentFields as error:
            remedies = (step.remedy(error.odd) for step in self._loader.finishers)
            raise ValueError(f"{error} {next(filter(None, remedies), _SAME_FIELDS)}") from None

    def _write(self, columns: collate.Columns, form: collate.Form, rows: Array) -> None:
        self._raise_if_stopped()
        collate.require_same(self._form or form, form)
        self._destination.write(columns, form, rows)
        self._form = form  # Only now, since a damaged file may claim any size.

    def _mark(self, padding: list[int]) -> None:
        """Sets `valid` to False and the record numbers to -1 in these rows, in nested dicts too."""
        numbers = {"index", *itertools.chain(*(step.record_keys() for step in self._loader.finishers))}
        for (*_, key), array in self._destination.of(self._form or ()).items():
            if key == "valid" or (key in numbers and array.dtype.kind == "i"):
                array[padding] = False if key == "valid" else -1

    def _raise_if_stopped(self) -> None:
        if self._stop is not None and self._stop.is_set():
            raise Stopped
