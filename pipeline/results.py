"""Turns batches and a function's results into the records that `vg.precompute` stores."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from viewgrain.core.arrays import Array, is_float, is_real
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.numbering import read_numbered
from viewgrain.core.serialising import serialise
from viewgrain.core.view import View, missing_field
from viewgrain.grain_sources import tracing
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.grain_sources.layouts import precomputed
from viewgrain.grain_sources.selection import originals
from viewgrain.grain_sources.source import Source, label_field, label_of, spread
from viewgrain.grain_sources.wrappers import as_source
from viewgrain.pipeline.kept import Follower, as_pixels
from viewgrain.pipeline.loading.progress import warn_once
from viewgrain.pipeline.order import buckets, graph
from viewgrain.pipeline.order.schedule import schedule_of
from viewgrain.transforms.buckets import CONDITIONS

_NOT_STORED = "index", "valid"
_SAMPLED_RECORDS = 256


def _arrays(result: Any, rows: int, prefix: str = "") -> dict[str, Array]:
    """Returns the result as a flat dict of NumPy arrays. A result that is one array is named `latent`."""
    arrays: dict[str, Array] = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("latent", result)]:
        if isinstance(value, Mapping):
            arrays |= _arrays(value, rows, f"{prefix}{name}/")
        elif prefix or name not in _NOT_STORED:
            array = arrays[f"{prefix}{name}"] = np.asarray(None if isinstance(value, tuple) else jax.device_get(value))
            if not is_real(array.dtype) or array.shape[:1] != (rows,):
                got = f"{array.dtype} {array.shape}" if hasattr(value, "shape") else type(value).__name__
                raise TypeError(
                    f"The function must return an array of {rows} rows, or a dict of them; {name!r} is {got}."
                )
    return arrays


class Input(NamedTuple):
    """A batch, and what the source adds to its records."""

    first: int
    """The rank of its first row: how many rows the earlier batches have, padding aside."""
    batch: dict[str, Any]
    rows: dict[int, tuple[str, dict[str, Any]]]
    """For each good row, its record's name and the fields from the source."""
    bad: list[int]
    """The ranks of the other rows, except for padding."""
    errors: list[DataError]
    """Why rows that loaded are bad."""
    digest: int


class PendingBatch(NamedTuple):
    """A batch on which the function has been called. A JAX result may still be being computed."""

    input: Input
    size: int
    kept: dict[str, Array]
    result: Any

    def results(self) -> dict[str, Array]:
        return _arrays(self.result, self.size)

    def records(self, rows: Sequence[int]) -> Iterator[tuple[View, str]]:
        """Yields the records of these rows, each with its name."""
        columns = self.kept | self.results()
        for name, array in columns.items():
            if is_float(array.dtype) and not np.isfinite(array[list(rows)]).all():
                warn_once(f"vg.precompute is storing NaN or infinity in {name!r}.")
        for row in rows:
            name, from_source = self.input.rows[row]
            fields: dict[str, Any] = {key: array[row] for key, array in columns.items()}
            if (pixels := fields.get("image")) is not None and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
                fields["image"] = Image(Zstd.encode(pixels))
            yield View.of(fields | {key: value for key, value in from_source.items() if key not in fields}), name


class RecordMaker:
    """Makes the records to store. If `ds` is a recipe's result or a stream, it adds what its source knows.

    They are stored by rank, in the order of the batches. Only buckets make that differ from the order of `ds`.

    Attributes:
        starts: The first rank of each batch, and then the number of records.
        buckets: Each batch's bucket, or None.
    """

    def __init__(self, ds: Any, batch_size: int, keep: Sequence[str], skips: bool) -> None:
        stream, numbers = graph.origin(ds) or (None, np.arange(len(ds)))
        self.length, schedule = len(numbers), schedule_of(ds, batch_size)
        plans = [schedule.plan(step) for step in range(schedule.steps(self.length))]
        batches = [
            np.arange(p.start, min(p.start + batch_size, self.length)) if p.members is None else p.members
            for p in plans
        ]
        self.starts: list[int] = [0, *itertools.accumulate(map(len, batches))]
        self.buckets = [plan.info.bucket for plan in plans]
        self._positions = np.concatenate(batches)
        self._numbers: Array = numbers[self._positions]
        self._source = as_source(stream.records) if stream else None
        self._follower = Follower(ds, stream, keep) if stream else None
        self._steps, self._keep, self._skips = graph.steps_of(ds), keep, skips
        self.inputs = self._source.catalog.inputs if self._source else ()
        self._traced = tracing.traced(ds)
        if self._steps and not stream:
            warn_once("Names, classes and splits will not carry over: only maps and slices of a recipe keep them.")

    def input(self, step: int, batch: dict[str, Any]) -> Input:
        """Adds what the source knows to a batch, and hashes both."""
        arrays, digest, (first, end) = jax.device_get(batch), xxhash.xxh3_64(), self.starts[step : step + 2]
        for path, array in jax.tree_util.tree_leaves_with_path(arrays):
            digest.update(f"{first} {[each.key for each in path]} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        wanted = [name for name in self._keep if name not in batch]
        rows, bad, errors, valid = {}, [], [], arrays["valid"].tolist()
        for row, number in enumerate(self._numbers[first:end].tolist()):
            try:
                if valid[row]:
                    place = self._positions.item(first + row), number
                    rows[row] = retrying(self._from_the_source, place, wanted, arrays, row)
                    continue
            except DataError as error:
                if not self._skips:
                    raise
                errors.append(error)
            bad.append(first + row)
        digest.update(serialise([sorted(self._keep), list(rows), *map(list, rows.values())]))
        return Input(first, batch, rows, bad, errors, digest.intdigest())

    def _from_the_source(
        self, place: tuple[int, int], wanted: list[str], batch: dict[str, Any], row: int
    ) -> tuple[str, dict[str, Any]]:
        source, number, fields = self._source, place[1], {}
        if source is None or self._follower is None:
            if wanted:
                raise missing_field(wanted[0], batch)
            return str(number), {}
        if wanted:
            record = read_numbered(source, number)
            if lacking := next((name for name in wanted if name not in record), None):
                if lacking not in self._known_fields:  # It is mistyped, and no record is to blame.
                    raise missing_field(lacking, {**batch, **record.fields})
                where = f"record {number} ({source.name(number)})"
                raise DataError(where, f"it lacks {lacking!r}, which other records have", "Repair or remove it.")
            image = batch["image"][row] if isinstance(batch.get("image"), np.ndarray) else None
            fields = self._follower.fields(record, wanted, place, image)
        if "label" not in batch:
            fields = label_field(self._label(number)) | fields
        return source.name(number), fields

    @functools.cached_property
    def _known_fields(self) -> set[str]:
        assert self._source is not None
        known: set[str] = set()
        for number in self._numbers[spread(self.length, _SAMPLED_RECORDS)].tolist():
            with contextlib.suppress(DataError):
                known.update(read_numbered(self._source, number))
        return known

    @functools.cached_property
    def _label(self) -> Callable[[int], Any]:
        source = self._source
        assert source is not None
        try:
            labels = source.labels
        except DataError:  # They are inside the records, and one of those is bad.
            return lambda number: label_of(source[number])
        return (lambda number: -1) if labels is None else labels.__getitem__

    def kept(self, batch: dict[str, Any]) -> dict[str, Array]:
        """Returns a copy of the batch's columns to store."""
        wanted = {name: batch[name] for name in ("label", *CONDITIONS, *self._keep) if name in batch}
        kept = {name: array.copy() for name, array in _arrays(wanted, len(batch["valid"])).items()}
        if "image" in kept:
            if (pixels := as_pixels(kept["image"], self._steps)) is None:
                raise ValueError(
                    "keep='image' cannot recover the pixels, since a step changed them after Normalize. Move that "
                    "step into the function."
                )
            kept["image"] = pixels
        return kept

    def start(self, function: Callable[[dict[str, Any]], Any], input: Input) -> PendingBatch:
        """Calls the function. The fields to keep are copied first, since it may modify or donate its input."""
        size, kept = len(input.batch["valid"]), self.kept(input.batch)
        return PendingBatch(input._replace(batch={}), size, kept, function(input.batch))

    def unpaired(self, bad: Sequence[int]) -> set[int]:
        """Returns the ranks of good records whose mirror image is bad. The halves must stay in step."""
        ranks = np.argsort(self._positions) if bad else None
        if ranks is None or self._source is None or originals(self._source, self._numbers[ranks]) is None:
            return set()
        return set(ranks[(self._positions[list(bad)] + self.length // 2) % self.length].tolist()) - set(bad)

    def catalog(self, skipped: Sequence[int]) -> tuple[Catalog, bool]:
        """Returns the catalog of the stored records, and whether the second half of `ds` mirrors the first."""
        ranks = np.delete(np.arange(self.length), np.array(skipped, np.intp))
        positions, numbers = self._positions[ranks], self._numbers[ranks]
        traced = as_source(self._traced).catalog if isinstance(self._traced, Source) else Catalog(self.length)
        splits = traced.take(len(positions), positions.take).splits
        if self._source is None:
            return Catalog(len(numbers), splits=splits), False
        order = np.argsort(positions)
        known, plain = self._source.catalog.take(len(numbers), numbers.take), originals(self._source, numbers[order])
        catalog = Catalog(
            len(numbers),
            class_names=known.class_names,
            group_names=(known if plain is None else plain).group_names,
            columns={name: column for name, column in known.columns.items() if name in ("groups", "frames")},
            splits=splits,
        )
        if self.buckets[0] is not None:
            column = np.repeat(self.buckets, np.diff(self.starts), axis=0)[ranks]
            catalog = catalog.amended(columns={buckets.COLUMN: column}, tables=lambda: precomputed.order_table(order))
        return catalog, plain is not None
