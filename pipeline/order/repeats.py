"""Repeat-factor sampling: records of rare classes come more than once an epoch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array
from viewgrain.pipeline.order import randomness
from viewgrain.pipeline.order.orders import Order


def repeat_factors(
    source: Any, threshold: float, *, by: Literal["image", "class"] = "image", keep: npt.ArrayLike | None = None
) -> Repeats:
    """An `order=` in which a class that is in a share f of the images comes `sqrt(threshold / f)` times, or once.

    Args:
        source: One with `labels`. Its `groups` are the images; without them, each record is one.
        threshold: Classes in a smaller share of the images than this are repeated.
        by: "image" gives a record the largest factor in its image, and "class" its own class's.
        keep: A bool for each record. The others never come, but still count in the shares.
    """
    if by not in ("image", "class") or not threshold >= 0:
        raise ValueError(f"by must be 'image' or 'class', and threshold at least 0; got {by!r} and {threshold!r}.")
    labels, groups = getattr(source, "labels", None), getattr(source, "groups", None)
    if labels is None or np.min(labels) < 0:
        raise ValueError("Repeat factors need a label on every record.")
    images = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    count, labels = int(images.max()) + 1, np.asarray(labels, np.int64)
    shares = np.bincount(np.unique(labels * count + images) // count) / count
    factors = np.sqrt(np.maximum(1, threshold / shares[labels]))
    if by == "image":
        largest = np.ones(count)
        np.maximum.at(largest, images, factors)
        factors = largest[images]
    return Repeats(factors if keep is None else factors * np.asarray(keep, bool))


@dataclass(frozen=True, eq=False)
class Repeats(Order):
    """Each record comes the whole part of its factor times an epoch, and once more with the chance of the rest.

    The extra turns are drawn by one comb over all the fractions, so that every epoch has the same length, and
    a position needs no earlier epoch to find its record.
    """

    factors: Array

    @functools.cached_property
    def _ends(self) -> tuple[Array, Array]:
        fractions, wholes = np.modf(self.factors)
        return np.cumsum(wholes.astype(np.int64)), np.cumsum(fractions)

    def epoch_length(self, records: int) -> int:
        if records != len(self.factors):
            raise ValueError(f"These repeat factors are for {len(self.factors):,} records, not {records:,}.")
        return int(self._ends[0][-1]) + round(float(self._ends[1][-1]))

    def record_numbers(self, positions: Array, seed: int) -> Array:
        (wholes, fractions), length = self._ends, self.epoch_length(len(self.factors))
        slots, epochs = randomness.shuffled_many(positions, length, seed), positions // length
        records = wholes.searchsorted(slots, "right")
        for epoch in np.unique(epochs[slots >= wholes[-1]]).tolist():
            extra = (epochs == epoch) & (slots >= wholes[-1])
            teeth = slots[extra] - wholes[-1] + 1 - randomness.generator(seed, epoch, "repeats").random()
            records[extra] = fractions.searchsorted(teeth / (length - wholes[-1]) * fractions[-1])
        return np.asarray(records)
