"""An order that reads a few shards at a time, for data that is larger than the cache."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.runs import Runs
from viewgrain.core.splits import catalog_of, training_records
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.records import row_groups
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import as_source
from viewgrain.pipeline.order import randomness
from viewgrain.pipeline.order.copies import Copies
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.stream import Stream

_SHARDS_PER_LANE = 16
_AHEAD = 0.75  # How far ahead shards are fetched, as a fraction of a window.
_RECORDS_AT_ONCE = 2**20


def shard_local(
    ds: grain.MapDataset[Any], global_batch_size: int, *, lanes: int | None = None, window: int = 2
) -> grain.MapDataset[Any]:
    """Returns `ds` in an order in which each host reads only its share of the shards, a few at a time.

    Use it for data that is larger than the cache. The rows of a batch are split into equal groups, called lanes. Each
    epoch deals the shuffled shards out to the lanes, and each lane shuffles the records of `window` shards at a time.
    An epoch has the same records as in `ds`. The stream is the same on any number of hosts, but depends on how the data
    is sharded.

    >>> source = vg.convert(vg.sample_data("photos"), "sharded", shard_size=32, workers=0)
    >>> ds = vg.shard_local(vg.recipes.classification(source, size=32), 16, lanes=2, window=1)
    >>> shards = (next(iter(vg.batches(ds, 16)))["index"] // 32).tolist()
    >>> len(set(shards[:8])), len(set(shards[8:]))  # Each lane is reading one shard.
    (1, 1)

    Args:
        ds: A recipe's result or a `vg.stream`, with `train=True`.
        global_batch_size: The batch size that `vg.batches` will be given.
        lanes: The number of lanes, which must divide the batch size. Make it a multiple of every host count that the
            job may have. The default is the largest that leaves 16 shards for each lane and, for data in row
            groups, whose open groups fit in memory.
        window: The number of shards that a lane reads at a time. A larger window shuffles better, but a host's cache
            must hold this many shards for each of its lanes.
    """
    if not (isinstance(ds, Stream) and ds.train and isinstance(ds.records, Source)):
        raise TypeError("Expected a recipe's result or a vg.stream, of a vg.open source and with train=True.")
    if isinstance(ds.order, ShardLocal):
        raise ValueError("The dataset is already in the shard-local order.")
    if isinstance(ds.order, Copies):
        raise ValueError("This would separate repeated rows. Call vg.shard_local first, then vg.repeated_augmentation.")
    batch_size, (starts, shards) = operator.index(global_batch_size), _runs(ds.records)
    if lanes is None:
        is_training = training_records(ds.records)
        drawn_from = shards if is_training is None else shards[np.logical_or.reduceat(is_training, starts[:-1])]
        most = len(np.unique(drawn_from)) // _SHARDS_PER_LANE
        if cost := row_groups.cost(ds.records):
            most = min(most, row_groups.USUAL_CAPACITY // (2 * max(window, 1) * cost.group_bytes))
        most = max(1, most)
        lanes = max(count for count in range(1, most + 1) if batch_size % count == 0)
    if min(batch_size, lanes, window) < 1 or batch_size % lanes:
        raise ValueError(
            f"lanes must divide the batch size, and window be positive; got {lanes}, {batch_size}, {window}."
        )
    within = np.arange(len(ds.records)) if ds.order is None and shards.max() + 1 < len(shards) else ds.order
    within = np.asarray(within) if isinstance(within, Runs) else within
    order = ShardLocal(batch_size, operator.index(lanes), operator.index(window), starts, shards, within)
    return ds.in_order(order)


def _runs(source: Source) -> tuple[Array, Array]:
    """Finds the runs of consecutive records in one shard. Returns their boundaries, and each run's shard from 0."""
    starts, shards, catalog = [], [], as_source(source).catalog
    for first in range(0, len(source), _RECORDS_AT_ONCE):
        indices = np.arange(max(first - 1, 0), min(first + _RECORDS_AT_ONCE, len(source)))
        numbers = catalog.shards(indices)
        is_start = np.diff(numbers, prepend=numbers[0] if first else -1) != 0
        starts.append(indices[is_start])
        shards.append(numbers[is_start])
    return np.concatenate([*starts, [len(source)]]), np.unique(np.concatenate(shards), return_inverse=True)[1]


@dataclass(frozen=True, eq=False)
class ShardLocal(Order):
    """Concatenates the shuffled shards in each epoch, and cuts the result into one contiguous range for each lane.

    Odd lanes read their range backwards, so that two lanes need the shard that they share at the same time. Saved
    states rely on all this never changing.
    """

    batch_size: int
    lanes: int
    window: int
    starts: Array
    shards: Array
    within: Array | Order | None
    """The records of an epoch. None means each record once, and requires each shard to be one contiguous run."""

    def epoch_length(self, records: int) -> int:
        if isinstance(self.within, Order):
            return self.within.epoch_length(records)
        return records if self.within is None else len(self.within)

    def record_numbers(self, positions: Array, seed: int) -> Array:
        length, width = self.epoch_length(int(self.starts[-1])), self.batch_size // self.lanes
        records, epochs = np.empty_like(positions), positions // length
        for epoch in np.unique(epochs).tolist():
            chosen, plan = epochs == epoch, _epoch_plan(self, seed, epoch, length)
            steps, rows = np.divmod(positions[chosen], self.batch_size)
            records[chosen] = plan.records(rows // width, steps * width + rows % width)
        return records

    def require_batch_size(self, batch_size: int) -> None:
        if batch_size != self.batch_size:
            raise ValueError(f"vg.shard_local was given a batch size of {self.batch_size}, not {batch_size}.")

    def for_copies(self, repeats: int) -> tuple[Order, int]:
        if (width := self.batch_size // self.lanes) < repeats:
            raise ValueError(
                f"Each lane has {width} row(s), too few for {repeats} copies. Give vg.shard_local fewer lanes."
            )
        return dataclasses.replace(self, batch_size=self.lanes * -(-width // repeats)), self.lanes

    def open_shards(self, rows: Array) -> int:
        return self.window * len(np.unique(rows * self.lanes // self.batch_size))

    def fetch_ahead(self, records: Any, positions: Array, seed: int) -> None:
        """Starts fetching the shards that these rows will reach `_AHEAD` windows from here."""
        ahead = _AHEAD * self.window * self.epoch_length(len(records)) / self._shard_count
        later = positions + math.ceil(ahead * self.lanes / self.batch_size) * self.batch_size
        catalog = catalog_of(records) or Catalog(0)
        handles = catalog.column("handles", self.record_numbers(later, seed))
        lanes = math.ceil(len(positions) * self.lanes / self.batch_size)
        for handle in dict.fromkeys(() if handles is None else handles):
            handle.fetch_ahead(3 * self.window * lanes - 1)  # Batches in flight span two windows.

    @functools.cached_property
    def _shard_count(self) -> int:
        return int(self.shards.max()) + 1

    def taken_before(self, position: int) -> Array:
        """Returns how many records each lane has taken before `position`."""
        (step, row), width = divmod(position, self.batch_size), self.batch_size // self.lanes
        return np.asarray(step * width + np.clip(row - np.arange(self.lanes) * width, 0, width))

    def by_shard(self, records: Array) -> tuple[Array, Array]:
        """Returns the records sorted by shard, and the boundaries of the shards among them."""
        shards = self.shards[self.starts.searchsorted(records, "right") - 1]
        sizes = np.bincount(shards)
        return records[np.lexsort((records, shards))], _edges(sizes[sizes > 0])

    @functools.cached_property
    def fixed_epoch(self) -> tuple[Array | None, Array]:
        """`by_shard` of the records, if every epoch has the same ones. None stands for all records in order."""
        return self.by_shard(self.within) if isinstance(self.within, np.ndarray) else (None, self.starts)


def _edges(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


class _EpochPlan:
    """The assignment of shards to lanes and windows in one epoch."""

    def __init__(self, order: ShardLocal, seed: int, epoch: int, length: int) -> None:
        self._seed = randomness.derived_seed(seed, epoch, "shard local")
        self._listed, firsts = order.fixed_epoch
        if isinstance(order.within, Order):
            self._listed, firsts = order.by_shard(order.within.record_numbers(epoch * length + np.arange(length), seed))
        dealt = randomness.shuffled_many(np.arange(len(firsts) - 1), len(firsts) - 1, self._seed)
        self._shard_edges = _edges(np.diff(firsts)[dealt])
        self._shifts = firsts[dealt] - self._shard_edges[:-1]
        self._earlier = order.taken_before(epoch * length)
        self._lane_edges = _edges(order.taken_before((epoch + 1) * length) - self._earlier)
        inner = self._shard_edges.searchsorted(self._lane_edges, "right")
        cuts = [self._shard_edges[a + order.window - 1 : b : order.window] for a, b in itertools.pairwise(inner)]
        self._window_edges = np.unique(np.concatenate([self._lane_edges, *cuts]))

    def records(self, lanes: Array, taken: Array) -> Array:
        """Returns the record that each of `lanes` reads once it has `taken` that many since the stream's start."""
        taken = taken - self._earlier[lanes]
        places = np.where(lanes % 2, self._lane_edges[lanes + 1] - 1 - taken, self._lane_edges[lanes] + taken)
        windows = self._window_edges.searchsorted(places, "right") - 1
        for window in np.unique(windows).tolist():
            chosen, (start, stop) = windows == window, self._window_edges[window : window + 2].tolist()
            seed = randomness.derived_seed(self._seed, window, "window")
            places[chosen] = start + randomness.shuffled_many(places[chosen] - start, stop - start, seed)
        slots = places + self._shifts[self._shard_edges.searchsorted(places, "right") - 1]
        return np.asarray(slots if self._listed is None else self._listed[slots])


_epoch_plan = functools.lru_cache(maxsize=8)(_EpochPlan)
