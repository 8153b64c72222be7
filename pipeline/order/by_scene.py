"""An order that draws every scene equally often, however many views it has."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.groups import Groups
from viewgrain.core.options import checked
from viewgrain.pipeline.order import randomness
from viewgrain.pipeline.order.orders import Order


@checked
def by_scene(source: Any, train: bool = True) -> ByScene | Array:
    """Returns an `order=` for `vg.stream` in which an epoch has one view of each scene.

    >>> source = vg.open(vg.sample_data("renders"))  # 4 scenes of 16 views.
    >>> ds = vg.stream(source, [], order=vg.by_scene(source))
    >>> sorted(int(source.groups[ds[i]["index"]]) for i in range(4))
    [0, 1, 2, 3]
    >>> vg.by_scene(source, train=False).tolist()
    [0, 16, 32, 48]

    Args:
        source: A source with `groups`, which give each record's scene.
        train: True draws a random view of each scene in every epoch. False returns the record number of each
            scene's first view.
    """
    groups = Groups.shared(source)
    return ByScene(source) if train else groups.drawn(groups.numbers, np.zeros(len(groups.numbers)))


@dataclass(frozen=True, eq=False)
class ByScene(Order):
    source: Any = field(repr=False)

    @functools.cached_property
    def _groups(self) -> Groups:
        return Groups.shared(self.source).for_training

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
