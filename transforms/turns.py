"""Steps that go by the batch that a sample is for."""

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


class Turn(NamedTuple):
    """The batch that `vg.batches` is making. Elsewhere both are None."""

    step: int | None = None
    choice: str | None = None


_ELSEWHERE = Turn()
current_turn = contextvars.ContextVar("turn", default=_ELSEWHERE)


@dataclass(frozen=True)
class PerBatch(RandomMap):
    """Applies one of several lists of steps: the same to all rows of a batch, so each list may give another shape.

    `vg.batches` takes each choice once in every round of so many batches, in a new order each round.

    Attributes:
        choices: The steps, by name. Outside `vg.batches` the first is taken, and it also sizes the workers'
            memory, so let it make the largest batch.
        rows: By name, how many times the global batch size its batches have. The default is once.
    """

    choices: Mapping[str, Sequence[Step]] = field(hash=False)
    rows: Mapping[str, int] = field(default_factory=dict, hash=False)

    holds_the_gil = True

    def __post_init__(self) -> None:
        if not self.choices or self.rows.keys() - self.choices.keys():
            raise ValueError("PerBatch needs at least one choice, and rows may name only those.")
        rows = {name: as_integer(self.rows.get(name, 1), 1, "a positive multiple of rows") for name in self.choices}
        settle(self, choices={name: tuple(steps) for name, steps in self.choices.items()}, rows=rows)

    @functools.cached_property
    def _chains(self) -> dict[str, Chain]:
        return {name: Chain(steps) for name, steps in self.choices.items()}

    def random_map(self, sample: Any, rng: np.random.Generator) -> Any:
        return drawn(self.deferred(sample, rng))

    def deferred(self, sample: Any, rng: np.random.Generator) -> Any:
        step, choice = current_turn.get()
        if step is not None and choice not in self.choices:
            raise ValueError("PerBatch must be one of the steps of vg.stream itself. Put EachView inside its choices.")
        return self._chains[next(iter(self.choices)) if choice is None else choice](drawn(sample), 0, lambda *_: rng)
