"""Which of a `PerBatch` step's choices each batch takes, and so where in the stream each batch starts."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from viewgrain.pipeline.order import graph, randomness
from viewgrain.pipeline.order.stream import Stream
from viewgrain.transforms.turns import PerBatch


class Place(NamedTuple):
    """A batch's choice; and in units of the global batch size, its start and its rows."""

    choice: str | None
    start: int
    multiple: int


@dataclass(frozen=True)
class Schedule:
    """Every round has each choice once, and so the same rows, and a step's place needs no earlier round."""

    rows: Mapping[str, int]
    seed: int = 0

    @classmethod
    def of(cls, dataset: Any) -> Schedule:
        found = list(_choosers(dataset))
        if any(step.rows != found[0][0].rows for step, _ in found):
            raise ValueError(
                "Datasets that mix must have the same lists of sizes and view counts, or the same choices."
            )
        return cls(found[0][0].rows, found[0][1]) if found else cls({})

    @property
    def varies_in_rows(self) -> bool:
        return any(multiple > 1 for multiple in self.rows.values())

    def place(self, step: int) -> Place:
        if not self.rows:
            return Place(None, step, 1)
        names, first = sorted(self.rows), step - step % len(self.rows)
        turns = randomness.shuffled_many(
            np.arange(first, step + 1), len(names), randomness.derived_seed(self.seed, 0, "shapes")
        )
        *earlier, choice = (names[turn] for turn in turns.tolist())
        start = first // len(names) * sum(self.rows.values()) + sum(self.rows[name] for name in earlier)
        return Place(choice, start, self.rows[choice])

    def steps(self, length: int, batch_size: int) -> int:
        """How many batches it takes to give so many elements."""
        units = -(-length // batch_size)
        if not self.varies_in_rows:
            return units
        first = units // sum(self.rows.values()) * len(self.rows)
        return first + bisect.bisect_left(
            range(first, first + len(self.rows)), units, key=lambda n: self.place(n).start
        )


def _choosers(dataset: Any) -> Iterator[tuple[PerBatch, int]]:
    """Each with its stream's seed."""
    for leaf in graph.leaves(dataset):
        if isinstance(leaf, Stream):
            yield from ((step, leaf.random_seed) for step in leaf.steps if isinstance(step, PerBatch))
        for parent in leaf.parents:
            yield from _choosers(parent)
