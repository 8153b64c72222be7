"""An order in which every scene comes equally often, however many views it has."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.groups import Groups
from viewgrain.pipeline.order import randomness
from viewgrain.pipeline.order.orders import Order


def by_scene(source: Any, train: bool = True) -> ByScene | Array:
    """An `order=` in which an epoch has each scene once, by a view drawn afresh. Without `train`, by its first."""
    groups = Groups.shared(source)
    return ByScene(source) if train else groups.drawn(groups.numbers, np.zeros(len(groups.numbers)))


@dataclass(frozen=True, eq=False)
class ByScene(Order):
    source: Any = field(repr=False)

    @functools.cached_property
    def _groups(self) -> Groups:
        return Groups.shared(self.source)

    def epoch_length(self, records: int) -> int:
        if records != len(self.source):
            raise ValueError(f"This order is for {len(self.source):,} records, not {records:,}.")
        return len(self._groups.numbers)

    def record_numbers(self, positions: Array, seed: int) -> Array:
        count = len(self._groups.numbers)
        slots = randomness.shuffled_many(positions, count, seed)
        epochs, shares = positions // count, np.empty(len(positions))
        for epoch in np.unique(epochs).tolist():
            is_in_epoch = epochs == epoch
            shares[is_in_epoch] = randomness.generator(seed, epoch, "by scene").random(count)[slots[is_in_epoch]]
        return self._groups.drawn(self._groups.numbers[slots], shares)
