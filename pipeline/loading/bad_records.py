"""Finds the bad records among a loader's rows, and the good elements that stand in for them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from viewgrain.core.batch import Batch
from viewgrain.core.errors import DataError
from viewgrain.core.limits import ENDLESS
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.pipeline.loading import collate
from viewgrain.pipeline.order import blame, graph

# This many bad records in a row mean that the dataset is broken, not just a few files.
MOST_TRIES = 20


class Judge:
    """Raises a `DataError` for an element that fails, or does not fit the others, because its record is odd.

    The verdict rests on what the source's records usually hold, and never on the other rows of a batch. `part` is a
    dataset or a part of a mixture, and `position` is the element's position in that.
    """

    def __init__(self, batch_size: int) -> None:
        self._with_shapes = batch_size > 1  # Batches of one row may each have their own.
        self._accepted = set[tuple[int, Hashable]]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_accepted": set()}  # It knows datasets by their ids.

    def vet(self, part: Any, position: int, form: collate.Form) -> None:
        """Judges a loaded element. Each form that a dataset gives is looked into only until it is accepted."""
        if (key := (id(graph.dataset_at(part, position)), self._judged(form))) not in self._accepted:
            if found := self._odd_record(part, position, has_failed=False):
                raise found
            self._accepted.add(key)

    def _judged(self, form: collate.Form) -> Hashable:
        return form if self._with_shapes else tuple((path, len(shape), dtype) for path, shape, dtype in form)

    def explain(self, part: Any, position: int, error: Exception) -> None:
        """Judges an element that raised `error`."""
        if blame.may_be_a_records_fault(error) and (found := self._odd_record(part, position, has_failed=True)):
            raise found from error

    def load(self, part: Any, position: int) -> Mapping[str, Any]:
        try:
            batch = collate.as_batch([retrying(part.__getitem__, position)])
            form = _form(batch)
        except Exception as error:
            self.explain(part, position, error)
            raise
        self.vet(part, position, form)
        sample: Mapping[str, Any] = batch.parts[0][0]
        return sample

    def _odd_record(self, part: Any, position: int, has_failed: bool) -> DataError | None:
        if not (streams := list(graph.streams(graph.dataset_at(part, position)))):
            return None
        return blame.odd_record(
            lambda: self._judged(_form(collate.as_batch([part[position]]))),
            [stream.usual if has_failed else stream.usually_drawn for stream in streams],
            has_failed=has_failed,
            has_partners=any(stream.has_partners for stream in streams),
        )

    def first_good(self, part: Any, positions: Iterable[int]) -> Mapping[str, Any]:
        """Returns the first element at `positions` that loads. A bad one is reported by its own batch."""
        errors = []
        for position in positions:
            try:
                return self.load(part, position)
            except DataError as error:
                errors = [error]
        raise too_many(errors[0], "all the other records that were tried")

    def replacement(self, part: Any, positions: Iterable[int], bad_records: list[DataError]) -> Mapping[str, Any]:
        """Returns the first element at `positions` that loads, and adds those before it to `bad_records`."""
        tries = 0
        for tries, other in enumerate(itertools.islice(positions, MOST_TRIES), 1):  # noqa: B007
            try:
                return self.load(part, other)
            except DataError as error:
                bad_records.append(error)
        raise too_many(bad_records[-1], f"{tries} records in a row")


def of_the_same_dataset(part: Any, position: int, rng: np.random.Generator) -> Iterator[int]:
    """Yields random positions in the dataset that gives this one. Behind a map, a mixture takes only its own."""
    own = graph.dataset_at(part, position)
    while True:
        if graph.dataset_at(part, other := int(rng.random() * ENDLESS)) is own:
            yield other


class Filler:
    """Remembers how far the search for a dataset's first good element has come, for all batches and iterators."""

    _known: ClassVar[dict[int, Filler]] = {}  # By id, since datasets need not be hashable.
    _start = 0

    @classmethod
    def of(cls, dataset: Any) -> Filler:
        if id(dataset) not in cls._known:
            weakref.finalize(dataset, cls._known.pop, id(dataset), None)
        return cls._known.setdefault(id(dataset), cls())

    def positions(self, length: int, check: Callable[[], None]) -> Iterator[int]:
        for position in range(self._start, length):
            check()
            self._start = position
            yield position
        self._start = 0  # The data may yet be repaired.


def _form(batch: Batch) -> collate.Form:
    return collate.form_of(collate.columns_of(batch))


def too_many(last: DataError, count: str, remedy: str = "Repair the dataset.") -> DataError:
    return DataError(last.where, f"{last.cause}, and {count} are bad", remedy)
