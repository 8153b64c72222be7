"""Decides which positions of a dataset make up each batch, and what shape it has."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.limits import ENDLESS
from viewgrain.grain_sources import tracing
from viewgrain.pipeline.order import graph, randomness
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.stream import Stream
from viewgrain.transforms.per_batch import BatchInfo, PerBatch

_POSITIONS_AT_ONCE = 2**20
_planning = threading.Lock()


class Planned(NamedTuple):
    """One global batch."""

    info: BatchInfo
    start: int
    multiple: int = 1
    """Its size, as a multiple of the global batch size."""
    members: Array | None = None
    """Its positions relative to `start`, unless they are consecutive. Rows beyond them are padding."""
    alike: Array | None = None
    """Likewise, the positions of all the elements that could share it."""


class Schedule:
    """Takes consecutive positions, and each choice of a `PerBatch` step once per round.

    All rounds thus have the same size, so any step can be located directly.
    """

    def __init__(self, batch_size: int, rows: Mapping[str, int], seed: int = 0) -> None:
        self._batch_size, self._rows, self._seed = batch_size, rows, seed

    def plan(self, step: int) -> Planned:
        if not self._rows:
            return Planned(BatchInfo(step), step * self._batch_size)
        names, first = sorted(self._rows), step - step % len(self._rows)
        picks = randomness.shuffled_many(
            np.arange(first, step + 1), len(names), randomness.derived_seed(self._seed, 0, "shapes")
        )
        *earlier, choice = (names[pick] for pick in picks.tolist())
        start = first // len(names) * sum(self._rows.values()) + sum(self._rows[name] for name in earlier)
        return Planned(BatchInfo(step, choice), start * self._batch_size, self._rows[choice])

    def steps(self, length: int) -> int:
        """Returns the number of batches needed to cover `length` elements."""
        units = -(-length // self._batch_size)
        if all(multiple == 1 for multiple in self._rows.values()):
            return units
        first = units // sum(self._rows.values()) * len(self._rows)
        last_round = range(first, first + len(self._rows))
        return first + bisect.bisect_left(last_round, length, key=lambda step: self.plan(step).start)


class _Epoch(NamedTuple):
    by_bucket: Array
    """The positions within the epoch, sorted by their buckets."""
    edges: Array
    """Where in those each bucket starts, and the last ends."""
    starts: Array
    """Where in those each batch starts, in the order of the steps."""


class BucketSchedule:
    """Queues each epoch's elements by their buckets. Batches come in the order of their first elements.

    A bucket's last batch may be short. Every epoch thus has the same number of batches, so any step can be located
    directly.
    """

    def __init__(self, batch_size: int, stream: Stream, positions: range) -> None:
        assert stream.buckets is not None
        self._batch_size, self._stream, self._buckets, self._positions = batch_size, stream, stream.buckets, positions
        self._length = stream.epoch_length if len(positions) >= ENDLESS else len(positions)
        self._epochs: dict[int, _Epoch] = {}
        self._batches = len(self._epoch(0).starts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_epochs": {}}

    def plan(self, step: int) -> Planned:
        number, batch = divmod(step, self._batches)
        by_bucket, edges, starts = self._epoch(number)
        bucket = int(edges.searchsorted(start := starts.item(batch), "right")) - 1
        members = by_bucket[start : min(start + self._batch_size, edges.item(bucket + 1))].astype(np.int64)
        info = BatchInfo(step, bucket=self._buckets.value(bucket))
        return Planned(info, number * self._length, 1, members, by_bucket[edges[bucket] : edges[bucket + 1]])

    def steps(self, length: int) -> int:
        epochs, rest = divmod(length, self._length)
        if not rest or length >= ENDLESS:
            return epochs * self._batches
        by_bucket, _, starts = self._epoch(epochs)
        return epochs * self._batches + int(by_bucket[starts].searchsorted(rest))

    def require_known(self) -> None:
        """Loads the records of unknown bucket. Repairing one later would change the plan, and so end the run."""
        if len(unknown := self._buckets.unknown):
            for records in self._records(0):
                for record in records[np.isin(records, unknown)].tolist():
                    self._stream.element(0, record)

    def _records(self, epoch: int) -> Iterator[Array]:
        positions = self._positions[epoch * self._length :][: self._length]
        for at in range(0, self._length, _POSITIONS_AT_ONCE):
            piece = positions[at : at + _POSITIONS_AT_ONCE]
            yield self._stream.record_numbers(np.arange(piece.start, piece.stop, piece.step))

    def _epoch(self, number: int) -> _Epoch:
        with _planning:
            if number not in self._epochs:  # Loading is at most one epoch ahead, unless the epochs are tiny.
                self._epochs = {**dict(list(self._epochs.items())[-1:]), number: self._queued(number)}
            return self._epochs[number]

    def _queued(self, number: int) -> _Epoch:
        buckets = np.concatenate([self._buckets.numbers[records] for records in self._records(number)])
        by_bucket = np.argsort(buckets, kind="stable").astype(np.min_scalar_type(self._length))
        edges = np.concatenate([[0], np.bincount(buckets).cumsum()])
        starts = np.concatenate([np.arange(*span, self._batch_size) for span in itertools.pairwise(edges)])
        return _Epoch(by_bucket, edges, starts[np.argsort(by_bucket[starts])])


def schedule_of(dataset: Any, batch_size: int) -> Schedule | BucketSchedule:
    found = list(_per_batch_steps(dataset))
    if len(dataset) and any(stream.buckets is not None for stream in graph.streams(dataset)):
        stream, positions = tracing.behind_slices(dataset)
        is_whole = len(positions) < ENDLESS or len(positions) == len(stream)
        if not (isinstance(stream, Stream) and is_whole) or isinstance(stream.order, Order) or found:
            raise ValueError(
                "Buckets decide which records share a batch, so they take only maps and finite slices: no mix, "
                "shuffle, repeat, PerBatch or other order. To join datasets, give vg.open a list of them."
            )
        return BucketSchedule(batch_size, stream, positions)
    if not found:
        return Schedule(batch_size, {})
    (first, seed), *others = found
    if any(step.rows != first.rows for step, _ in others):
        raise ValueError("Datasets that mix must have the same lists of sizes and view counts, or the same choices.")
    if max(first.rows.values()) > 1 and len(dataset) < ENDLESS:
        raise ValueError("Batch sizes can vary only in an endless dataset. For one pass, leave rows= out.")
    return Schedule(batch_size, first.rows, seed)


def _per_batch_steps(dataset: Any) -> Iterator[tuple[PerBatch, int]]:
    """Yields every `PerBatch` step behind `dataset`, with the seed of its stream."""
    for leaf in graph.leaves(dataset):
        if isinstance(leaf, Stream):
            yield from ((step, leaf.random_seed) for step in leaf.steps if isinstance(step, PerBatch))
        for parent in leaf.parents:
            yield from _per_batch_steps(parent)
