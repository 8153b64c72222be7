"""Tells steps which batch a sample is for, and lets each batch choose its own steps."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from grain.transforms import RandomMap

from viewgrain.core.drawing import drawn
from viewgrain.transforms.arguments import as_integer, settle
from viewgrain.transforms.steps import Chain, Step


class BatchInfo(NamedTuple):
    """The step number and `PerBatch` choice of the batch that `vg.batches` is making. Elsewhere both are None."""

    step: int | None = None
    choice: str | None = None


_ELSEWHERE = BatchInfo()
current_batch = contextvars.ContextVar("batch", default=_ELSEWHERE)


@dataclass(frozen=True)
class PerBatch(RandomMap):
    """Applies one of several lists of steps, the same for all rows of a batch, so that batches may differ in shape.

    With n choices, `vg.batches` takes each once in every n batches, and reshuffles their order each round. It must be
    one of the steps of `vg.stream` itself, and not nested in another.

    Attributes:
        choices: The lists of steps, by name. The first is used outside `vg.batches` and to size the workers' memory,
            so it should give the largest batch.
        rows: For each name, the size of its batches as a multiple of the global batch size. The default is 1.
    """

    choices: Mapping[str, Sequence[Step]] = field(hash=False)
    rows: Mapping[str, int] = field(default_factory=dict, hash=False)

    holds_the_gil = True

    def __post_init__(self) -> None:
        if not self.choices or self.rows.keys() - self.choices.keys():
            raise ValueError("PerBatch needs at least one choice, and rows may name only those.")
        rows = {
            name: as_integer(self.rows.get(name, 1), 1, "a positive integer for each entry of rows")
            for name in self.choices
        }
        settle(self, choices={name: tuple(steps) for name, steps in self.choices.items()}, rows=rows)

    @functools.cached_property
    def _chains(self) -> dict[str, Chain]:
        return {name: Chain(steps) for name, steps in self.choices.items()}

    def random_map(self, sample: Any, rng: np.random.Generator) -> Any:
        return drawn(self.deferred(sample, rng))

    def deferred(self, sample: Any, rng: np.random.Generator) -> Any:
        step, choice = current_batch.get()
        if step is not None and choice not in self.choices:
            raise ValueError("PerBatch must be one of the steps of vg.stream itself. Put EachView inside its choices.")
        return self._chains[next(iter(self.choices)) if choice is None else choice](drawn(sample), 0, lambda *_: rng)
