"""Repeat-factor sampling: records of rare classes appear more than once per epoch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array
from viewgrain.core.options import checked
from viewgrain.core.splits import training_records
from viewgrain.pipeline.order import randomness
from viewgrain.pipeline.order.orders import Order


@checked
def repeat_factors(
    source: Any, threshold: float, *, by: Literal["image", "class"] = "image", keep: npt.ArrayLike | None = None
) -> Repeats:
    """Returns an `order=` for `vg.stream` that oversamples rare classes, as in LVIS's repeat-factor sampling.

    A class that appears in a fraction f of the images has the factor `max(1, sqrt(threshold / f))`. On average, a
    record appears its factor times per epoch. All epochs have the same length.

    >>> source = vg.open(vg.sample_data("photos"))[:160]  # 128 photos of class 0, and 32 of class 1.
    >>> ds = vg.stream(source, [], order=vg.repeat_factors(source, threshold=0.8))
    >>> labels = [int(ds[i]["label"]) for i in range(192)]
    >>> labels.count(0), labels.count(1)
    (128, 64)

    Args:
        source: A source with `labels`. Its `groups` are the images; without them, each record is its own image.
        threshold: Classes that appear in a smaller fraction of the images than this are repeated.
        by: "image" gives a record the largest factor in its image, and "class" the factor of its own class.
        keep: A bool for each record. Records marked False are never drawn, but still count towards f.
    """
    if not threshold >= 0:
        raise ValueError(f"threshold must be at least 0; got {threshold!r}.")
    labels, groups = getattr(source, "labels", None), getattr(source, "groups", None)
    is_training = training_records(source)
    rows = slice(None) if is_training is None else is_training
    if labels is None or np.min(labels := np.asarray(labels)[rows]) < 0:
        raise ValueError("Repeat factors need a label on every record.")
    images = np.arange(len(labels)) if groups is None else np.unique(np.asarray(groups)[rows], return_inverse=True)[1]
    count, labels = int(images.max()) + 1, np.asarray(labels, np.int64)
    shares = np.bincount(np.unique(labels * count + images) // count) / count
    factors = np.sqrt(np.maximum(1, threshold / shares[labels]))
    if by == "image":
        largest = np.ones(count)
        np.maximum.at(largest, images, factors)
        factors = largest[images]
    of_all = np.zeros(len(source))
    of_all[rows] = factors
    return Repeats(of_all if keep is None else of_all * np.asarray(keep, bool))


@dataclass(frozen=True, eq=False)
class Repeats(Order):
    """Repeats each record `floor(factor)` times per epoch, and once more with a probability of the fractional part.

    The extra repeats are drawn by systematic sampling over all the fractional parts. Every epoch thus has the same
    length, and a position's record can be found without computing earlier epochs.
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
