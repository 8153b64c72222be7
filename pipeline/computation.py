"""A function over the batches of a dataset: the passes that `vg.precompute` makes to probe, check and compute it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from viewgrain.conversion.probe import Probe, Results
from viewgrain.core.errors import DataError
from viewgrain.pipeline.batches import Batches
from viewgrain.pipeline.results import Input, PendingBatch, RecordMaker


class Computation:
    """Runs `function` on the first, middle and last batch of one shape at once, to probe it.

    Attributes:
        probe: The function's results for the good rows of those batches.
        probed: The ranks of those rows.
        record_bytes: The rough size of a record.
    """

    def __init__(
        self,
        load: Callable[..., Batches],
        function: Callable[[dict[str, Any]], Any],
        records: RecordMaker,
        batch_size: int,
        progress: bool,
    ) -> None:
        self._load, self._function, self.records, self.batch_size = load, function, records, batch_size
        self.steps, self._progress = range(len(load())), progress
        self._unusable: dict[int, list[DataError]] = {}
        usable = dict([self._first_usable(self.steps)])
        alike = [step for step in self.steps if records.buckets[step] == records.buckets[min(usable)]]
        usable |= map(self._first_usable, ([*alike[(len(alike) - 1) // 2 :], *alike], reversed(alike)))
        self._probed_steps = sorted(usable)
        inputs = [usable[step] for step in self._probed_steps]
        self.probed = np.array([each.first + row for each in inputs for row in each.rows])
        self.probe = Probe(lambda: self._probe(map(self._alone, self._probed_steps)), self._probe(inputs))

    def _alone(self, step: int) -> Input:
        return self.records.input(step, next(iter(self._load(threads=0, workers=0, start_step=step))))

    def _first_usable(self, steps: Iterable[int]) -> tuple[int, Input]:
        for step in (step for step in steps if step not in self._unusable):
            if (found := self._alone(step)).rows:
                return step, found
            self._unusable[step] = found.errors
        errors = itertools.chain(*self._unusable.values())
        raise next(errors, DataError("vg.precompute", "no row of the dataset is valid", "Repair the source."))

    def _probe(self, inputs: Iterable[Input]) -> Results:
        tables: list[Results] = []
        for each in inputs:
            results = (pending := self.records.start(self._function, each)).results()
            tables.append({name: array[list(each.rows)] for name, array in results.items()})
            self.record_bytes = 64 + sum(array[0].nbytes for array in (pending.kept | results).values())
        if odd := next((table for table in tables if table.keys() != tables[0].keys()), None):
            raise ValueError(
                f"Batches give different fields: {list(tables[0])} and {list(odd)}. Take one split at a time."
            )
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    @property
    def fields(self) -> list[str]:
        return [name for name in self.probe.results if name != "label"]

    def inputs(self, steps: Sequence[int], title: str, done: int = 0) -> Generator[Input]:
        """Loads these steps, which ascend. Consecutive ones share an iterator. The bar starts at `done` records."""
        total, is_quiet = done + self.rows(steps), not (self._progress and steps)
        with tqdm(desc=title, total=total, initial=done, unit=" records", disable=is_quiet) as bar:
            for _, pairs in itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0]):
                run = [step for _, step in pairs]
                with contextlib.closing(iter(self._load(start_step=run[0]))) as iterator:
                    for step in run:
                        each = self.records.input(step, next(iterator))
                        bar.update(len(each.rows) + len(each.bad))
                        yield each

    def rows(self, steps: Iterable[int]) -> int:
        return sum(self.records.starts[step + 1] - self.records.starts[step] for step in steps)

    def computed(self, inputs: Iterable[Input]) -> Iterator[PendingBatch]:
        """Starts a JAX function on the next batch before yielding a result, so that the device works during writing."""
        pending: list[PendingBatch] = []
        for each in inputs:
            pending.append(batch := self.records.start(self._function, each))
            # Only JAX arrays are held back, since any other function may reuse its output buffer on the next call.
            held = 1 if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch.result)) else 0
            while len(pending) > held:
                yield pending.pop(0)
        yield from pending
