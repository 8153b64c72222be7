"""Decides which choice of a `PerBatch` step each batch uses, and so where in the stream each batch starts."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from viewgrain.pipeline.order import graph, randomness
from viewgrain.pipeline.order.stream import Stream
from viewgrain.transforms.per_batch import PerBatch


class _Location(NamedTuple):
    """A batch's choice, and its start and size in units of the global batch size."""

    choice: str | None
    start: int
    multiple: int


@dataclass(frozen=True)
class Schedule:
    """Uses each choice once per round. All rounds thus have the same size, so any step can be located directly."""

    rows: Mapping[str, int]
    seed: int = 0

    @classmethod
    def of(cls, dataset: Any) -> Schedule:
        found = list(_per_batch_steps(dataset))
        if any(step.rows != found[0][0].rows for step, _ in found):
            raise ValueError(
                "Datasets that mix must have the same lists of sizes and view counts, or the same choices."
            )
        return cls(found[0][0].rows, found[0][1]) if found else cls({})

    @property
    def varies_in_rows(self) -> bool:
        return any(multiple > 1 for multiple in self.rows.values())

    def locate(self, step: int) -> _Location:
        if not self.rows:
            return _Location(None, step, 1)
        names, first = sorted(self.rows), step - step % len(self.rows)
        picks = randomness.shuffled_many(
            np.arange(first, step + 1), len(names), randomness.derived_seed(self.seed, 0, "shapes")
        )
        *earlier, choice = (names[pick] for pick in picks.tolist())
        start = first // len(names) * sum(self.rows.values()) + sum(self.rows[name] for name in earlier)
        return _Location(choice, start, self.rows[choice])

    def steps(self, length: int, batch_size: int) -> int:
        """Returns the number of batches needed to cover `length` elements."""
        units = -(-length // batch_size)
        if not self.varies_in_rows:
            return units
        first = units // sum(self.rows.values()) * len(self.rows)
        return first + bisect.bisect_left(
            range(first, first + len(self.rows)), units, key=lambda n: self.locate(n).start
        )


def _per_batch_steps(dataset: Any) -> Iterator[tuple[PerBatch, int]]:
    """Yields every `PerBatch` step behind `dataset`, with the seed of its stream."""
    for leaf in graph.leaves(dataset):
        if isinstance(leaf, Stream):
            yield from ((step, leaf.random_seed) for step in leaf.steps if isinstance(step, PerBatch))
        for parent in leaf.parents:
            yield from _per_batch_steps(parent)
