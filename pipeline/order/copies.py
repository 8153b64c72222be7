"""Repeated augmentation: each record appears several times in one batch, each time augmented differently."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.runs import Runs
from viewgrain.pipeline.order import randomness
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.stream import Stream


def repeated_augmentation(ds: grain.MapDataset[Any], global_batch_size: int, repeats: int = 3) -> grain.MapDataset[Any]:
    """Returns `ds` with each record in `repeats` adjacent rows of one batch, each with its own random augmentation.

    The batches are the same on any number of hosts. If `repeats` does not divide the batch size, a batch's last record
    has fewer copies. As in DeiT, an epoch keeps its number of rows, so it covers 1 / `repeats` of the records, and the
    following epochs cover the rest.

    >>> ds = vg.recipes.classification(vg.open(vg.sample_data("photos")), size=32)
    >>> batch = next(iter(vg.batches(vg.repeated_augmentation(ds, 8, repeats=3), 8)))
    >>> indices = batch["index"].tolist()
    >>> [indices.count(index) for index in indices]
    [3, 3, 3, 3, 3, 3, 2, 2]

    Args:
        ds: A recipe's result or a `vg.stream`, with `train=True`. Apply `vg.shard_local` first, if you use it.
        global_batch_size: The batch size that `vg.batches` will be given.
        repeats: The number of copies of each record.
    """
    if not (isinstance(ds, Stream) and ds.train):
        raise TypeError("Expected a recipe's result or a vg.stream, with train=True. Call .map after this.")
    batch_size, repeats = operator.index(global_batch_size), operator.index(repeats)
    if not 1 <= repeats <= batch_size:
        raise ValueError(f"repeats must be from 1 to the batch size; got {repeats} and {batch_size}.")
    if isinstance(ds.order, Copies):
        raise ValueError("The dataset already repeats its records.")
    within, lanes = ds.order, 1
    if isinstance(within, Order):
        within.require_batch_size(batch_size)
        within, lanes = within.for_copies(repeats)
    order = Copies(batch_size, repeats, lanes, within, ds.epoch_length)
    return ds.in_order(order)


@dataclass(frozen=True, eq=False)
class Copies(Order):
    """Takes smaller batches from the order `within`, and repeats their records to fill whole batches.

    The copies of a record stay within one lane of a shard-local order.
    """

    batch_size: int
    repeats: int
    lanes: int
    within: Array | Runs | Order | None
    length: int

    def epoch_length(self, records: int) -> int:
        return self.length

    def records_per_batch(self, batch_size: int) -> int:
        return self.lanes * -(-batch_size // (self.lanes * self.repeats))

    def _inner_positions(self, positions: Array) -> Array:
        """Maps positions in this order to positions in `within`."""
        lanes, rows = np.divmod(positions, self.batch_size // self.lanes)
        return np.asarray(lanes * (self.records_per_batch(self.batch_size) // self.lanes) + rows // self.repeats)

    def record_numbers(self, positions: Array, seed: int) -> Array:
        if isinstance(self.within, Order):
            return self.within.record_numbers(self._inner_positions(positions), seed)
        slots = randomness.shuffled_many(self._inner_positions(positions), self.length, seed)
        return slots if self.within is None else self.within[slots]

    def require_batch_size(self, batch_size: int) -> None:
        if batch_size != self.batch_size:
            raise ValueError(f"vg.repeated_augmentation was given a batch size of {self.batch_size}, not {batch_size}.")

    def fetch_ahead(self, records: Any, positions: Array, seed: int) -> None:
        if isinstance(self.within, Order):
            self.within.fetch_ahead(records, np.unique(self._inner_positions(positions)), seed)

    def open_shards(self, rows: Array) -> int | None:
        return self.within.open_shards(self._inner_positions(rows)) if isinstance(self.within, Order) else None
