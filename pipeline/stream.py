"""A source and a list of steps, as a dataset whose element p depends only on the seed and p."""

from __future__ import annotations

import collections
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
import numpy.typing as npt
from grain.transforms import Map, MapWithIndex, RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.view import View
from viewgrain.grain_sources.source import Source
from viewgrain.pipeline import randomness
from viewgrain.pipeline.orders import Order

Step = Map | RandomMap | MapWithIndex | Callable[[Any], Any]

# A dataset at least this long is endless: a training stream, Grain's `repeat()`, or a slice of either.
ENDLESS = 2**48


def stream(
    source: Any,
    steps: Sequence[Step],
    *,
    train: bool = True,
    seed: int = 0,
    order: npt.ArrayLike | Order | None = None,
) -> grain.MapDataset[Any]:
    """Applies `steps` to the records of `source`.

    A record that is a view or a dict gets the field `index`, its number in the source, before the first
    step. Each random step gets a generator made from the seed, the position and the step's class name, so
    adding a step leaves the draws of the others as they were.

    Args:
        source: Anything with `len()` and `[i]`, such as the result of `vg.open`.
        steps: Grain `Map`, `RandomMap` or `MapWithIndex` transforms, or plain functions.
        train: True gives endless epochs, each shuffled afresh. False gives one epoch, in order.
        seed: Any integer.
        order: The record numbers that make up an epoch, by default each once. Repeat a number to see
            that record more often.
    """
    return Stream(source, steps, train=train, seed=seed, order=order)


class Stream(grain.MapDataset[Any]):
    def __init__(
        self, source: Any, steps: Sequence[Step], *, train: bool, seed: int, order: npt.ArrayLike | Order | None
    ) -> None:
        super().__init__()
        if isinstance(source, str | os.PathLike):
            raise TypeError(f"Expected a source, not a path. Pass vg.open({os.fspath(source)!r}).")
        if not len(source):
            raise ValueError("The source has no records.")
        # Grain's own methods are called `source` and `seed`, hence these names.
        self.records, self.steps, self.train = source, tuple(steps), bool(train)
        self.random_seed = operator.index(seed)
        self.order = order if order is None or isinstance(order, Order) else _checked_order(order, len(source))
        if isinstance(self.order, Order):
            if not train:
                raise ValueError(f"{type(order).__name__} is an order for training. With train=False, leave it out.")
            self.epoch_length = self.order.epoch_length(len(source))
        else:
            self.epoch_length = len(source if self.order is None else self.order)
        self.draw_names = _draw_names(self.steps)

    def __len__(self) -> int:
        return sys.maxsize if self.train else self.epoch_length

    def __str__(self) -> str:
        return f"Stream({', '.join(type(step).__name__ for step in self.steps)})"

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return self.slice(position)
        position = operator.index(position) % len(self)  # Grain's datasets wrap, and `repeat` relies on it.
        if isinstance(self.order, Order):
            return self.element(position, int(self.record_numbers(np.array([position]))[0]))
        slot = randomness.shuffled(position, self.epoch_length, self.random_seed) if self.train else position
        return self.element(position, slot if self.order is None else int(self.order[slot]))

    def record_numbers(self, positions: Array) -> Array:
        if isinstance(self.order, Order):
            return self.order.record_numbers(positions, self.random_seed)
        slots = randomness.shuffled_many(positions, self.epoch_length, self.random_seed) if self.train else positions
        return slots if self.order is None else self.order[slots]

    def _read(self, record: int) -> Any:
        sample = self.records[record]
        if isinstance(sample, View):
            return View._of(sample._fields | {"index": record}, sample._size)
        return {**sample, "index": record} if isinstance(sample, Mapping) else sample

    def element(self, position: int, record: int) -> Any:
        sample = self._read(record)
        for step, draw_name in zip(self.steps, self.draw_names, strict=True):
            sample = self._apply_step(step, draw_name, sample, position)
        return sample

    def elements(self, positions: Sequence[int], records: Sequence[int]) -> list[Any]:
        """Each element, or the `Failed` in its place.

        They pass each step together, which is up to a fifth faster: decoding a picture sweeps the
        interpreter out of the processor's caches.
        """
        samples = [_attempt(self._read, record) for record in records]
        for step, draw_name in zip(self.steps, self.draw_names, strict=True):
            for row, position in enumerate(positions):
                if type(samples[row]) is not Failed:
                    samples[row] = _attempt(self._apply_step, step, draw_name, samples[row], position)
        return samples

    def columns(self, records: Array) -> Mapping[str, Any] | None:
        """The batched path: these records through the steps at once. None unless records and steps allow it.

        A step allows it by setting `_takes_batches` in its own class, if it treats every row alike.
        """
        if not (isinstance(self.records, Source) and all("_takes_batches" in vars(type(s)) for s in self.steps)):
            return None
        columns = self.records._columns(records)
        if columns is None:
            return None
        batch: Mapping[str, Any] = View._of(columns | {"index": records}, None)
        for step in self.steps:
            batch = self._apply_step(step, None, batch, 0)
        return batch

    def _apply_step(self, step: Any, draw_name: str | None, sample: Any, position: int) -> Any:
        if draw_name:
            sample = step.random_map(sample, randomness.generator(self.random_seed, position, draw_name))
        elif isinstance(step, Map):
            sample = step.map(sample)
        else:
            sample = step.map_with_index(position, sample) if isinstance(step, MapWithIndex) else step(sample)
        if sample is None:  # Grain would drop the element, and every later row would shift.
            raise TypeError(f"The step {step!r} returned None. It must return the sample.")
        return sample


class Failed(NamedTuple):
    error: Exception


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # noqa: BLE001 (It is raised when its row is due.)
        return Failed(error)


def _draw_names(steps: Sequence[Step]) -> list[str | None]:
    seen: collections.Counter[str] = collections.Counter()
    names: list[str | None] = []
    for step in steps:
        if isinstance(step, type) and issubclass(step, Map | RandomMap | MapWithIndex):
            raise TypeError(f"The step {step.__name__} is a class. Write {step.__name__}(...).")
        if not (isinstance(step, Map | RandomMap | MapWithIndex) or callable(step)):
            raise TypeError(
                f"{step!r} is not a Map, RandomMap, MapWithIndex or function. To filter, pass order= with "
                "the records to keep."
            )
        name = type(step).__name__
        names.append(f"{name} {seen[name]}" if isinstance(step, RandomMap) else None)
        seen[name] += 1
    return names


def _checked_order(order: npt.ArrayLike, length: int) -> Array:
    numbers = np.asarray(order)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or not numbers.size:
        raise ValueError("order must be a non-empty list of record numbers.")
    if numbers.min() < 0 or numbers.max() >= length:
        raise ValueError(f"order must hold record numbers from 0 to {length - 1}.")
    return numbers.astype(np.int64)
