"""Turns batches and a function's results into the records that `vg.precompute` stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from viewgrain.core.arrays import Array, is_float, is_real
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.fields.image import Image
from viewgrain.core.view import View, missing_field
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.selection import originals
from viewgrain.grain_sources.source import label_field
from viewgrain.grain_sources.wrappers import as_source
from viewgrain.pipeline.loading.collate import Batch
from viewgrain.pipeline.loading.progress import warn_once
from viewgrain.pipeline.order import graph
from viewgrain.transforms.values import ChannelsFirst, Normalize, normalize, to_levels

_NOT_STORED = "index", "valid"


def _arrays(result: Any, rows: int, prefix: str = "") -> dict[str, Array]:
    """Returns the result as a flat dict of NumPy arrays. A result that is one array is named `latent`."""
    arrays: dict[str, Array] = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("latent", result)]:
        if isinstance(value, Mapping):
            arrays |= _arrays(value, rows, f"{prefix}{name}/")
        elif prefix or name not in _NOT_STORED:
            array = arrays[f"{prefix}{name}"] = np.asarray(None if isinstance(value, tuple) else value)
            if not is_real(array.dtype) or array.shape[:1] != (rows,):
                got = f"{array.dtype} {array.shape}" if hasattr(value, "shape") else type(value).__name__
                raise TypeError(
                    f"The function must return an array of {rows} rows, or a dict of them; {name!r} is {got}."
                )
    return arrays


class PendingBatch(NamedTuple):
    """A batch on which the function has been called. A JAX result may still be being computed."""

    valid: Array
    kept: dict[str, Array]
    from_source: list[str]
    """The fields to keep that the batch lacks."""
    result: Any

    def results(self) -> dict[str, Array]:
        return _arrays(self.result, len(self.valid))


class RecordMaker:
    """Makes the records to store. If `ds` is a recipe's result or a stream, it adds what its source knows."""

    def __init__(self, ds: Any, keep: Sequence[str]) -> None:
        stream, numbers = graph.origin(ds) or (None, np.arange(len(ds)))
        self._numbers: Array = numbers
        self._source = as_source(stream.records) if stream else None
        self._steps, self._keep = graph.steps_of(ds), keep
        self.inputs = self._source.catalog.inputs if self._source else ()
        if self._steps and not stream:
            warn_once("Names, classes and splits will not carry over: only maps and slices of a recipe keep them.")

    def label_digest(self) -> str:
        """Returns a hash of the source's labels, which not every fingerprint covers."""
        labels = self._source.catalog.column("labels") if self._source else None
        return "" if labels is None else xxhash.xxh3_64_hexdigest(labels.astype("<i8").tobytes())

    def start(self, function: Callable[[Batch], Any], batch: Batch) -> PendingBatch:
        """Calls the function. The fields to keep are copied first, since it may modify or donate its input."""
        valid = np.array(batch["valid"])
        wanted = {name: batch[name] for name in ("label", *self._keep) if name in batch}
        kept = {name: array.copy() for name, array in _arrays(wanted, len(valid)).items()}
        if "image" in kept:
            kept["image"] = self._as_pixels(kept["image"])
        return PendingBatch(valid, kept, [name for name in self._keep if name not in batch], function(batch))

    def probe(self, function: Callable[[Batch], Any], batches: Iterable[Batch]) -> tuple[dict[str, Array], list[str]]:
        """Returns the columns to store for these batches, concatenated, and the names of the function's outputs."""
        tables = []
        for batch in batches:
            results = (pending := self.start(function, batch)).results()
            tables.append(pending.kept | {name: array.copy() for name, array in results.items()})
        if odd := next((table for table in tables if table.keys() != tables[0].keys()), None):
            raise ValueError(
                f"Batches give different fields: {list(tables[0])} and {list(odd)}. Take one split at a time."
            )
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        return columns, [name for name in results if name != "label"]

    def _as_pixels(self, images: Array) -> Array:
        """Undoes `ChannelsFirst` and `Normalize`."""
        for step in reversed(self._steps):
            if isinstance(step, ChannelsFirst) and "image" in (*step.fields, *step.optional):
                images = np.moveaxis(images, -3, -1)
            elif isinstance(step, Normalize) and "image" in step.fields:
                pixels = to_levels(images.astype(np.float32), step.statistics)
                if not np.array_equal(normalize(pixels, step.statistics, dtype=step.dtype), images):
                    raise ValueError(
                        "keep='image' cannot recover the pixels, since a step changed them after Normalize. Move that "
                        "step into the function."
                    )
                return pixels
        return images

    def rows(self, first: int, pending: PendingBatch) -> Iterator[tuple[int, View | None, str]]:
        """Yields each row's position, its record or None if it is invalid, and its name."""
        valid, columns = pending.valid, pending.kept | pending.results()
        for name, array in columns.items():
            if is_float(array.dtype) and not np.isfinite(array[valid]).all():
                warn_once(f"vg.precompute is storing NaN or infinity in {name!r}.")
        for row, number in enumerate(self._numbers[first : first + len(valid)].tolist()):
            if not valid[row]:
                yield first + row, None, ""
                continue
            fields: dict[str, Any] = {name: array[row] for name, array in columns.items()}
            if (pixels := fields.get("image")) is not None and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
                fields["image"] = Image(Zstd.encode(pixels))
            name = self._source.name(number) if self._source else str(number)
            yield first + row, View.of(fields | self._from_the_source(number, pending.from_source, fields)), name

    def _from_the_source(self, number: int, from_source: list[str], present: Mapping[str, Any]) -> dict[str, Any]:
        source, wanted = self._source, [name for name in from_source if name not in present]
        record = source[number] if source and wanted else View()
        if missing := [name for name in wanted if name not in record]:
            raise missing_field(missing[0], {**present, **record.fields})
        labels = source.labels if source and "label" not in present else None
        return {name: record[name] for name in wanted} | ({} if labels is None else label_field(labels[number]))

    def catalog(self, skipped: Sequence[int]) -> tuple[Catalog, bool]:
        """Returns the catalog of the stored records, and whether their second half mirrors the first."""
        numbers = np.delete(self._numbers, np.array(skipped, np.intp))
        if self._source is None:
            return Catalog(len(numbers)), False
        known, plain = self._source.catalog.take(len(numbers), numbers.take), originals(self._source, numbers)
        catalog = Catalog(
            len(numbers),
            class_names=known.class_names,
            group_names=(known if plain is None else plain).group_names,
            columns={name: column for name, column in known.columns.items() if name in ("groups", "frames")},
            splits=known.splits,
        )
        return catalog, plain is not None
