"""The unit of work: this host's rows of one step."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.pipeline import collate, randomness
from viewgrain.pipeline.collate import Batch
from viewgrain.pipeline.stream import Stream

_log = logging.getLogger("viewgrain")

# So many bad records in a row, or in all, mean a broken dataset and not a few bad files.
_MOST_TRIES = 20
_MOST_BAD_RECORDS = 1000
# A dataset at least this long is endless: Grain's `repeat()`, or a slice of it.
_ENDLESS = 2**48
# Errors leave a worker as values, in the order of the steps, until `Loader.report` takes them off.
_ERRORS, _FAILURE = "\0errors", "\0failure"


class Loader:
    """Row r of the global batch at step n is element n * batch_size + r."""

    def __init__(self, dataset: grain.MapDataset[Any], batch_size: int, rows: Array, *, replace: bool) -> None:
        self.dataset, self.batch_size, self.rows, self._replace = dataset, batch_size, rows, replace
        self.steps = -(-len(dataset) // batch_size)
        self._reported: set[str] = set()

    def __call__(self, step: int) -> Batch:
        start = step * self.batch_size
        positions = start + self.rows[self.rows < len(self.dataset) - start]
        valid = np.zeros(len(self.rows), bool)
        errors: list[DataError] = []
        try:
            batch = self._load(positions, valid, errors)
        except DataError as error:
            return {_FAILURE: error}
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError(f"A transform raised StopIteration at step {step}.") from error
        own = batch.get("valid")
        if own is not None and not (isinstance(own, np.ndarray) and own.dtype == bool and own.ndim == 1):
            raise ValueError("'valid' marks a batch's real rows, so a sample's must be one bool. Rename it.")
        batch["valid"] = valid if own is None else valid & own
        return batch | {_ERRORS: errors} if errors else batch

    def _load(self, positions: Array, valid: Array, errors: list[DataError]) -> Batch:
        dataset = self.dataset
        records = []
        if isinstance(dataset, Stream):
            numbers = dataset.record_numbers(positions)
            # A bad record, like a short last batch, is dealt with row by row below.
            with contextlib.suppress(DataError):
                if len(numbers) == len(self.rows) and (columns := dataset.columns(numbers)) is not None:
                    valid[:] = True
                    return collate.from_columns(columns)
            records = numbers.tolist()
        batch = None
        for row, position in enumerate(positions.tolist()):
            try:
                sample = dataset.element(position, records[row]) if isinstance(dataset, Stream) else dataset[position]
            except DataError as error:
                if not self._replace:
                    raise
                errors.append(error)
                if len(dataset) < _ENDLESS:
                    continue
                sample = self._stand_in(position, errors)
            fields = collate.as_fields(sample)
            batch = batch or collate.allocate(fields, len(self.rows))
            collate.put(batch, row, fields)
            valid[row] = True
        if batch is None or not valid.all():
            # A real sample, since zeros can make a masked loss NaN; and the same one on every host.
            filler, padding = self.template(), np.flatnonzero(~valid)
            batch = batch or collate.allocate(filler, len(self.rows))
            for row in padding.tolist():
                collate.put(batch, row, filler)
            collate.mark_as_padding(batch, padding)
        return batch

    def _stand_in(self, position: int, errors: list[DataError]) -> Any:
        """A good element in place of the one at `position`: the same one on every host."""
        rng = randomness.generator(getattr(self.dataset, "random_seed", 0), position, "replacement")
        for _ in range(_MOST_TRIES):
            try:
                return self.dataset[int(rng.random() * min(len(self.dataset), _ENDLESS))]
            except DataError as error:
                errors.append(error)
        raise _too_many(errors[-1], f"{_MOST_TRIES} records in a row")

    def template(self) -> Mapping[str, Any]:
        """The first good element. A bad one is reported at the step that needs it."""
        for position in range(min(len(self.dataset), _MOST_TRIES) - 1):
            with contextlib.suppress(DataError):
                return collate.as_fields(self.dataset[position])
        return collate.as_fields(self.dataset[min(len(self.dataset), _MOST_TRIES) - 1])

    def report(self, batch: Batch) -> None:
        """Raises the step's error, or logs each bad record once. Runs in the main process, which sees them all."""
        if _FAILURE in batch:
            raise batch[_FAILURE]
        for error in batch.pop(_ERRORS, ()):
            if error.where not in self._reported:
                self._reported.add(error.where)
                _log.warning("Skipped a bad record (%d so far). %s", len(self._reported), error)
            if len(self._reported) > _MOST_BAD_RECORDS:
                raise _too_many(error, f"over {_MOST_BAD_RECORDS} records")


def _too_many(last: DataError, count: str) -> DataError:
    return DataError(last.where, f"{last.cause}, and {count} are bad", "Repair the dataset.")
