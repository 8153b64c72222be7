"""Tells steps which batch a sample is for, and lets each batch choose its own steps."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from viewgrain.core.batch import Batch
from viewgrain.transforms.arguments import as_integer, settle
from viewgrain.transforms.steps import Generators, Nesting, Step


class BatchInfo(NamedTuple):
    """The step number, `PerBatch` choice and bucket of the batch that `vg.batches` is making. Elsewhere, None."""

    step: int | None = None
    choice: str | None = None
    bucket: Any = None


_ELSEWHERE = BatchInfo()
current_batch = contextvars.ContextVar("batch", default=_ELSEWHERE)


@dataclass(frozen=True)
class PerBatch(Nesting):
    """Applies one of several lists of steps, the same for all rows of a batch, so that batches may differ in shape.

    With n choices, `vg.batches` takes each once in every n batches, and reshuffles their order each round. It must be
    one of the steps of `vg.stream` itself, and not nested in another.

    Attributes:
        choices: The lists of steps, by name. The first is used outside `vg.batches`.
        rows: For each name, the size of its batches as a multiple of the global batch size. The default is 1.
    """

    choices: Mapping[str, Sequence[Step]] = field(hash=False)
    rows: Mapping[str, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.choices or self.rows.keys() - self.choices.keys():
            raise ValueError("PerBatch needs at least one choice, and rows may name only those.")
        rows = {
            name: as_integer(self.rows.get(name, 1), 1, "a positive integer for each entry of rows")
            for name in self.choices
        }
        settle(self, choices={name: tuple(steps) for name, steps in self.choices.items()}, rows=rows)

    def _lists(self) -> Sequence[Sequence[Step]]:
        return list(self.choices.values())

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        step, choice, _ = current_batch.get()
        if step is not None and choice not in self.choices:
            raise ValueError("PerBatch must be one of the steps of vg.stream itself. Put EachView inside its choices.")
        return self.chains[0 if choice is None else list(self.choices).index(choice)].within(batch, rngs)
