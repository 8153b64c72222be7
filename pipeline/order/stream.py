"""A source and a list of steps, as a dataset whose element p depends only on the seed and p."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import logging
import math
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grain
import numpy as np
import numpy.typing as npt
from grain.transforms import Map, MapWithIndex, RandomMap

from viewgrain.core import grain_internals
from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.errors import DataError, plain_text
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.stack import Stack
from viewgrain.core.numbering import OWN_INDEX, SeenEnough, index_fields, is_watched, only_reads_count, read_numbered
from viewgrain.core.options import checked
from viewgrain.core.rowwise import each
from viewgrain.core.runs import Runs
from viewgrain.core.view import View
from viewgrain.grain_sources import opening
from viewgrain.grain_sources.layouts.columns.arrays import is_columns
from viewgrain.grain_sources.source import Source
from viewgrain.pipeline.order import blame, randomness
from viewgrain.pipeline.order.buckets import Buckets
from viewgrain.pipeline.order.held_out import HeldOut
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.usual import Usual
from viewgrain.pipeline.settings import Describer, Settings
from viewgrain.transforms.keys import Rename, Select
from viewgrain.transforms.objects import LabelMap
from viewgrain.transforms.per_batch import PerBatch
from viewgrain.transforms.render import Render
from viewgrain.transforms.sampling import FromSource
from viewgrain.transforms.steps import Chain, Step, is_random_function
from viewgrain.transforms.values import ChannelsFirst, Normalize, OneHot

# Records are taken together up to this many, or about this many bytes of files and arrays.
MOST_ROWS, _MOST_HELD_BYTES = 64, 2**24
# These take a source's whole columns, which need not have the types of its rows until they are rendered.
_ON_COLUMNS = Select, Rename, Normalize, ChannelsFirst, OneHot, LabelMap


@checked
def stream(
    source: Any,
    steps: Sequence[Step],
    *,
    train: bool = True,
    seed: int = 0,
    order: npt.ArrayLike | Order | None = None,
    buckets: npt.ArrayLike | None = None,
) -> grain.MapDataset[Any]:
    """Returns a `grain.MapDataset` that applies `steps` to the records of `source`.

    A record that is a view or a dict gets the field `index`, its number in the source, before the first step. An
    `index` of its own becomes `index_column`. Each random step gets a generator made from the seed, the position and
    the name of the step's class or function, so adding a step of another name leaves the draws of the others unchanged.

    If a step fails because a record lacks a field that others have, or holds it in another type, the error is a
    `vg.DataError` that names the record and the field.

    >>> from viewgrain import transforms as T
    >>> source = vg.open(vg.sample_data("photos"))
    >>> ds = vg.stream(source, [T.RandomResizedCrop(48), T.RandomFlip(), T.Render()])
    >>> sorted(ds[0]), ds[0]["image"].shape
    (['image', 'index', 'label'], (48, 48, 3))

    Args:
        source: Anything with `len()` and `[i]`, such as the result of `vg.open`.
        steps: Grain `Map`, `RandomMap` or `MapWithIndex` transforms, or functions of `(sample)` or `(sample, rng)`.
            A `transforms.BatchMap` takes many rows at once.
        train: True gives endless epochs, each in a new random order. They leave out held-out records, unless the source
            was opened with `split=`. False gives one epoch, in order.
        seed: Any integer. A later `.random_map` uses it too.
        order: The record numbers that make up an epoch, by default each once. Repeat a number to see
            that record more often. It also takes the result of `vg.by_scene` or `vg.repeat_factors`.
        buckets: An integer, or a row of them such as (height, width), for each record. `vg.batches` then puts only
            records with equal ones in a batch, and fills each bucket's last batch of an epoch with invalid repeats.
            A negative one marks a bad record.
    """
    return Stream(source, steps, train=train, seed=seed, order=order, buckets=buckets)


class Stream(grain.MapDataset[Any]):
    def __init__(
        self,
        source: Any,
        steps: Sequence[Step],
        *,
        train: bool,
        seed: int,
        order: npt.ArrayLike | Order | None,
        buckets: npt.ArrayLike | None = None,
    ) -> None:
        super().__init__()
        if isinstance(source, str | os.PathLike):
            raise TypeError(f"Expected a source, not a path. Pass vg.open({os.fspath(source)!r}).")
        if is_columns(source):
            source = opening.open(source)
        if not len(source):
            raise ValueError("The source has no records.")
        # Grain's own methods are called `source` and `seed`, hence these names.
        self.records, self.train = source, bool(train)
        self.random_seed = operator.index(seed)
        grain_internals.seed_later_operations(self, randomness.derived_seed(self.random_seed, 0, "grain"))
        self.buckets = None if buckets is None else Buckets(buckets, len(source))
        if isinstance(order, Order) and not train:
            raise ValueError(f"{type(order).__name__} is an order for training. With train=False, leave it out.")
        listed = None if order is None or isinstance(order, Order) else _checked_order(order, len(source))
        held_out = HeldOut(source)
        kept = held_out.training_order(listed) if train else listed
        # An `Order` was made from the source, and leaves held-out records out by itself.
        self.order: Array | Runs | Order | None = order if isinstance(order, Order) else kept
        if isinstance(self.order, Order):
            self.epoch_length = self.order.epoch_length(len(source))
        else:
            self.epoch_length = len(source if self.order is None else self.order)
        self.leaves_records_out = kept is not listed
        """Whether this stream skips held-out records."""
        self.refusal_to_evaluate = None if train else held_out.refusal_to_evaluate(listed)
        if self.leaves_records_out:
            logging.getLogger("viewgrain").warning("%s", plain_text(held_out.notice()))
        self._use(steps)
        describe = Describer(source)
        self.settings = Settings(", ".join(map(describe, self.steps)), describe.sources)
        """What names the steps in a saved state. A recipe puts its own call here."""

    def _use(self, steps: Sequence[Step]) -> None:
        source, self.steps = self.records, tuple(steps)
        self._draw_names, self._chain = _draw_names(self.steps), Chain(self.steps)
        leading = itertools.takewhile(lambda step: type(step) is not Render, self.steps)
        self._reads_columns = isinstance(source, Source) and all(type(step) in _ON_COLUMNS for step in leading)
        self._reads_columns &= not any(isinstance(step, Render) and step.resized for step in self.steps)
        self._reader = source
        choosing = [number for number, step in enumerate(self.steps) if isinstance(step, FromSource | PerBatch)]
        self.has_partners = bool(choosing)
        """Whether an element may read other records than its own."""
        self._choosing = Chain(self.steps[: max(choosing, default=-1) + 1])
        names = None
        if self.steps and type(first := self.steps[0]) is Select:
            names = {*first.fields, *first.optional}
            names |= {"index"} if OWN_INDEX in names else set()
            self._reader = self._reader.only(names) if isinstance(source, Source) else self._reader
        usual = functools.partial(Usual, self._reader, None if self.has_partners else names, buckets=self.buckets)
        self.usual = usual()
        self.usually_drawn = usual(self.order) if isinstance(self.order, np.ndarray) else self.usual
        """What the records of an epoch usually hold. A list may choose, say, just those without a label."""

    def __len__(self) -> int:
        return sys.maxsize if self.train else self.epoch_length

    def __str__(self) -> str:
        return f"Stream({', '.join(getattr(step, '__name__', type(step).__name__) for step in self.steps)})"

    def __repr__(self) -> str:
        order = f", order={type(self.order).__name__}" if isinstance(self.order, Order) else ""
        passes = "endless" if self.train else "one pass"
        return f"<{self} of {len(self.records):,} records: {passes}, seed={self.random_seed}{order}>"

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

    def read_record(self, record: int) -> Any:
        return read_numbered(self._reader, record)

    def element(self, position: int, record: int) -> Any:
        def run(chain: Chain = self._chain) -> Any:
            return self.run_steps(Batch([self.read_record(record)]), [position], chain).samples()[0]

        if is_watched():  # This run is part of a search for a bad record.
            if self.has_partners and only_reads_count():
                run(self._choosing)
                raise SeenEnough
            return run()
        try:
            return run()
        except Exception as error:
            if blame.may_be_a_records_fault(error) and (
                found := blame.odd_record(run, [self.usual], has_failed=True, has_partners=self.has_partners)
            ):
                raise found from error
            raise

    def read(self, records: Array, may_wait: bool) -> Batch:
        """Returns the first of these records, as many as should be held at once. `may_wait` is for remote ones."""
        if self._reads_columns and not may_wait and (fields := self._reader.read_rows(records)) is not None:
            return Batch.of(fields | index_fields(fields, records), len(records), View())
        return Batch(read_some(self.read_record, records, may_wait))

    def run_steps(self, batch: Batch, positions: Sequence[int], chain: Chain | None = None) -> Batch:
        """Applies the steps to the records of these positions. The result's pictures may still be plans."""

        def draws(step: int) -> list[np.random.Generator]:
            return [randomness.generator(self.random_seed, position, self._draw_names[step]) for position in positions]

        return (chain or self._chain)(batch, draws, positions)

    def followed_by(self, step: Step) -> Stream:
        longer = copy.copy(self)
        longer._use([*self.steps, step])
        return longer

    def in_order(self, order: Order) -> Stream:
        """Returns this stream in an order that was made from its own."""
        other = copy.copy(self)
        other.order, other.epoch_length = order, order.epoch_length(len(self.records))
        return other


def read_some(read: Callable[[int], Any], keys: Array, may_wait: bool) -> list[Any]:
    """Reads the first of `keys`: as many as the weight of the very first allows, unless that would mean waiting."""
    if may_wait:
        return each(read, keys[:MOST_ROWS].tolist())
    first = read(keys.item(0))
    count = min(MOST_ROWS, _MOST_HELD_BYTES // max(weight(first), 1)) if len(keys) > 1 else 1
    return [first, *each(read, keys[1:count].tolist())]


def weight(record: Any) -> int:
    """Estimates the bytes that a record holds once it is read. Each frame counts as much as the main raster's file."""
    fields = (
        list((record.fields if isinstance(record, View) else record).values())
        if isinstance(record, Mapping)
        else [record]
    )
    size = sum(getattr(field, "nbytes", 0) for field in fields)
    if isinstance(record, View):
        frames = sum(len(field) for field in fields if isinstance(field, Clip)) or 1
        with contextlib.suppress(DataError):  # It is raised by the step that needs it, if any does.
            main = record.main_raster
            size += frames * (
                math.prod(main.shape) if isinstance(main, Stack) else main.picture().held_bytes if main else 0
            )
    return size


def _draw_names(steps: Sequence[Step]) -> list[str]:
    """Checks the steps, and returns what seeds each one's generator: its name, and its count among its namesakes."""
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for step in steps:
        if isinstance(step, type) and issubclass(step, Map | RandomMap | MapWithIndex):
            raise TypeError(f"The step {step.__name__} is a class. Write {step.__name__}(...).")
        if not (isinstance(step, Map | RandomMap | MapWithIndex) or callable(step)):
            raise TypeError(
                f"{step!r} is not a Map, RandomMap, MapWithIndex or function. To filter, pass order= with "
                "the records to keep."
            )
        name = getattr(step, "__name__", "function") if is_random_function(step) else type(step).__name__
        names.append(f"{name} {seen[name]}")
        seen[name] += 1
    return names


def _checked_order(order: npt.ArrayLike, length: int) -> Array:
    numbers = np.asarray(order)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or not numbers.size:
        raise ValueError("order must be a non-empty list of record numbers.")
    if numbers.min() < 0 or numbers.max() >= length:
        raise ValueError(f"order must hold record numbers from 0 to {length - 1}.")
    return numbers.astype(np.int64)
