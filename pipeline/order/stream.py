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
from typing import Any, NamedTuple

import grain
import numpy as np
import numpy.typing as npt
from grain.transforms import Map, MapWithIndex, RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.columns import gathered, picture_name, row_of
from viewgrain.core.drawing import drawn
from viewgrain.core.errors import DataError, plain_text
from viewgrain.core.fields.image import Image
from viewgrain.core.numbering import OWN_INDEX, index_fields, is_watched, read_numbered
from viewgrain.core.runs import Runs
from viewgrain.core.view import View
from viewgrain.grain_sources import opening
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.grain_sources.layouts.columns.arrays import is_columns
from viewgrain.grain_sources.source import Source, is_built_in
from viewgrain.pipeline.order import blame, randomness
from viewgrain.pipeline.order.held_out import HeldOut
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.usual import Usual
from viewgrain.pipeline.settings import Describer, Settings
from viewgrain.transforms.keys import Select
from viewgrain.transforms.per_batch import PerBatch
from viewgrain.transforms.render import Render
from viewgrain.transforms.sampling import FromSource
from viewgrain.transforms.steps import Chain, Step, declared

# This few small records load quickly anyway, so they are not worth the seconds that workers take to start.
_FEW_RECORDS = 4096
# A picture of up to this many pixels takes less time to decode than its record spends in Python.
_FEW_PIXELS = 96 * 96
FAULTS_OF_A_ROW = DataError, AttributeError, KeyError, TypeError, ValueError
"""What one bad record may raise among columns. The rows are then read again one by one, to find it."""


def stream(
    source: Any,
    steps: Sequence[Step],
    *,
    train: bool = True,
    seed: int = 0,
    order: npt.ArrayLike | Order | None = None,
) -> grain.MapDataset[Any]:
    """Returns a `grain.MapDataset` that applies `steps` to the records of `source`.

    A record that is a view or a dict gets the field `index`, its number in the source, before the first step. An
    `index` of its own becomes `index_column`. Each random step gets a generator made from the seed, the position and
    the step's class name, so adding a step of another class leaves the draws of the others unchanged.

    If a step fails because a record lacks a field that others have, or holds it in another type, the error is a
    `vg.DataError` that names the record and the field.

    >>> from viewgrain import transforms as T
    >>> source = vg.open(vg.sample_data("photos"))
    >>> ds = vg.stream(source, [T.RandomResizedCrop(48), T.RandomFlip(), T.Render()])
    >>> sorted(ds[0]), ds[0]["image"].shape
    (['image', 'index', 'label'], (48, 48, 3))

    Args:
        source: Anything with `len()` and `[i]`, such as the result of `vg.open`.
        steps: Grain `Map`, `RandomMap` or `MapWithIndex` transforms, or plain functions.
        train: True gives endless epochs, each in a new random order. They leave out held-out records, unless the source
            was opened with `split=`. False gives one epoch, in order.
        seed: Any integer.
        order: The record numbers that make up an epoch, by default each once. Repeat a number to see
            that record more often. It also takes the result of `vg.by_scene` or `vg.repeat_factors`.
    """
    return Stream(source, steps, train=train, seed=seed, order=order)


class Stream(grain.MapDataset[Any]):
    def __init__(
        self, source: Any, steps: Sequence[Step], *, train: bool, seed: int, order: npt.ArrayLike | Order | None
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
        self._takes_arrays, self.takes_pictures = _takes_columns(self.steps)
        self._reader = source
        self.has_partners = any(isinstance(step, FromSource | PerBatch) for step in self.steps)
        """Whether an element may read other records than its own."""
        names = None
        if self.steps and type(first := self.steps[0]) is Select:
            names = {*first.fields, *first.optional}
            names |= {"index"} if OWN_INDEX in names else set()
            self._reader = self._reader.only(names) if isinstance(source, Source) else self._reader
        usual = functools.partial(Usual, self._reader, None if self.has_partners else names)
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
        if is_watched():  # This run is part of a search for a bad record.
            return drawn(self._chain(read_numbered(self._reader, record), position, self._generator))
        try:
            sample = self.row(position, record)
            return drawn(sample) if self._chain.defers else sample
        except Exception as error:

            def run() -> None:
                self.element(position, record)

            if blame.may_be_a_records_fault(error) and (
                found := blame.odd_record(run, [self.usual], has_failed=True, has_partners=self.has_partners)
            ):
                raise found from error
            raise

    def row(self, position: int, record: int) -> Any:
        """Returns the element, whose pictures may still be `Undrawn`."""
        return self._chain(self.read_record(record), position, self._generator)

    def columns(self, positions: Array, records: Array) -> Columns | None:
        """Reads these records as columns of arrays, and applies the leading steps that take columns.

        Returns None if the source or the steps do not support that.
        """
        if not (self._takes_arrays and isinstance(self.records, Source)):
            return None
        if (fields := self._reader.read_rows(records)) is None:
            return None
        columns = self._apply_to_columns(View.of(fields | index_fields(fields, records)), positions.tolist())
        # A source's columns need not have the types of its rows until they are rendered.
        return None if columns.steps_done < len(self.steps) and isinstance(columns.fields, View) else columns

    def pictures(
        self, positions: Array, records: Array, most_bytes: int, read: Callable[[int], Any] | None = None
    ) -> _Pictures:
        """Reads records up to about `most_bytes` of encoded pictures, and applies the steps that take columns.

        `read` stands in for `read_record`, where the records have been fetched ahead.
        """
        views: list[View] = []
        name, held_bytes = "", 0
        try:
            for record in records.tolist():
                view = retrying(read or self.read_record, record)
                name = name or picture_name(view)
                if not name:
                    return _Pictures(len(records), None)
                if type(view) is not View or type(image := view.fields.get(name)) is not Image:
                    return _Pictures(len(views) + 1, None)
                data = retrying(image.stored.data)
                views.append(view)
                if (held_bytes := held_bytes + (len(data) if isinstance(data, bytes) else data.nbytes)) > most_bytes:
                    break
            if (columns := gathered(views, name)) is None:
                return _Pictures(len(views), None)
            return _Pictures(len(views), self._apply_to_columns(columns, positions[: len(views)].tolist()))
        except FAULTS_OF_A_ROW:
            return _Pictures(min(len(views) + 1, len(records)), None)

    def _apply_to_columns(self, fields: View, positions: list[int]) -> Columns:
        return Columns(*self._chain.columns(fields, positions, self._generator))

    def finish_row(self, columns: Columns, position: int, row: int) -> Any:
        """Like `row`, but applies only the steps that `columns` has not been through."""
        return self._chain(row_of(columns.fields, row), position, self._generator, columns.steps_done)

    def holds_the_gil(self, position: int) -> bool:
        """Returns whether a step declares so, or there are many records with no picture or a tiny one.

        Nothing is assumed of the user's own sources and steps, and they are not run to find out.
        """
        if any(declared(step, "holds_the_gil") for step in self.steps):
            return True
        is_ours = all(type(step).__module__.startswith("viewgrain.") for step in self.steps)
        if is_ours and is_built_in(self.records) and len(self.records) > _FEW_RECORDS:
            with contextlib.suppress(DataError, OSError):  # It is raised by the batch that needs it.
                view = self.records[self.record_numbers(np.array([position])).item()]
                pictures = (field for field in view.fields.values() if isinstance(field, Image))
                return sum(math.prod(picture.size) for picture in pictures) <= _FEW_PIXELS
        return False

    def followed_by(self, step: Step) -> Stream:
        longer = copy.copy(self)
        longer._use([*self.steps, step])
        return longer

    def in_order(self, order: Order) -> Stream:
        """Returns this stream in an order that was made from its own."""
        other = copy.copy(self)
        other.order, other.epoch_length = order, order.epoch_length(len(self.records))
        return other

    def _generator(self, position: int, step: int) -> np.random.Generator:
        return randomness.generator(self.random_seed, position, self._draw_names[step])


class Columns(NamedTuple):
    """Fields with a leading axis of rows, and the number of steps that they have been through."""

    fields: Mapping[str, Any]
    steps_done: int


class _Pictures(NamedTuple):
    """A number of records, and their columns. None means row by row: one is bad, or they are not all alike."""

    rows: int
    columns: Columns | None


def _takes_columns(steps: Sequence[Step]) -> tuple[bool, bool]:
    """Returns whether the steps up to `Render` take columns of arrays, and whether they warp columns of pictures."""
    leading = list(itertools.takewhile(lambda step: not isinstance(step, Render), steps))
    moving = [step for step in leading if not declared(step, "takes_columns")]
    renders = len(leading) < len(steps) and bool(declared(steps[len(leading)], "takes_columns"))
    takes_pictures = renders and bool(moving) and all(declared(step, "canvas_warp") for step in moving)
    return not moving and (renders or len(leading) == len(steps)), takes_pictures


def _draw_names(steps: Sequence[Step]) -> list[str]:
    """Checks the steps, and returns the name that seeds each one's generator: its class and its count in that class."""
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
        name = type(step).__name__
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
