"""From a batch and what a function made of it, to the records that `vg.precompute` stores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array, is_float, is_real
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.fields.image import Image
from viewgrain.core.view import View, missing_field
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.selection import undoubled
from viewgrain.grain_sources.source import label_field
from viewgrain.grain_sources.wrappers import as_source
from viewgrain.pipeline.loading.collate import Batch
from viewgrain.pipeline.loading.progress import warn_once
from viewgrain.pipeline.order import graph
from viewgrain.transforms.values import ChannelsFirst, Normalize, to_levels


def arrays_of(result: Any, rows: int, prefix: str = "") -> dict[str, Array]:
    """On the host, by field. A lone array is `latent`."""
    arrays: dict[str, Array] = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("latent", result)]:
        if isinstance(value, Mapping):
            arrays |= arrays_of(value, rows, f"{prefix}{name}/")
            continue
        array = arrays[f"{prefix}{name}"] = np.asarray(None if isinstance(value, tuple) else value)
        if not is_real(array.dtype) or array.shape[:1] != (rows,):
            got = f"{array.dtype} {array.shape}" if hasattr(value, "shape") else type(value).__name__
            raise TypeError(f"The function must return an array of {rows} rows, or a dict of them; {name!r} is {got}.")
    return arrays


class Records:
    """It knows the source behind `ds`, if that is a recipe's result or a stream."""

    def __init__(self, ds: Any, keep: Sequence[str]) -> None:
        stream, numbers = graph.origin(ds) or (None, np.arange(len(ds)))
        self._numbers: Array = numbers
        self._source = as_source(stream.records) if stream else None
        self._steps, self._keep = stream.steps if stream else (), keep
        self.inputs = self._source.catalog.inputs if self._source else ()

    def columns(self, batch: Batch, results: Mapping[str, Array]) -> dict[str, Array]:
        """The results, beside what is kept of the batch."""
        kept = {name: np.asarray(batch[name]) for name in ("label", *self._keep) if name in batch}
        if "image" in kept:
            kept["image"] = self._as_pixels(kept["image"])
        return kept | {name: array for name, array in results.items() if name not in ("index", "valid")}

    def _as_pixels(self, images: Array) -> Array:
        for step in reversed(self._steps):
            if isinstance(step, ChannelsFirst) and "image" in (*step.fields, *step.optional):
                images = np.moveaxis(images, -3, -1)
            elif isinstance(step, Normalize) and "image" in step.fields:
                return to_levels(images.astype(np.float32), step.statistics)
        return images

    def rows(self, first: int, valid: Array, columns: Mapping[str, Array]) -> Iterator[tuple[int, View | None, str]]:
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
            yield first + row, View.of(fields | self._from_the_source(number, fields)), name

    def _from_the_source(self, number: int, present: Mapping[str, Any]) -> dict[str, Any]:
        source, wanted = self._source, [name for name in self._keep if name not in present]
        record = source[number] if source and wanted else View()
        if missing := [name for name in wanted if name not in record]:
            raise missing_field(missing[0], {**present, **record.fields})
        labels = source.labels if source and "label" not in present else None
        return {name: record[name] for name in wanted} | ({} if labels is None else label_field(labels[number]))

    def catalog(self, skipped: Sequence[int]) -> tuple[Catalog, bool]:
        """Of the stored records; and whether their second half is the mirror of the first."""
        numbers = np.delete(self._numbers, np.array(skipped, np.intp))
        if self._source is None:
            return Catalog(len(numbers)), False
        known, plain, half = (
            self._source.catalog.take(len(numbers), numbers.take),
            undoubled(self._source),
            len(numbers) // 2,
        )
        is_mirrored = plain is not None and np.array_equal(numbers[:half] + len(plain), numbers[half:])
        catalog = Catalog(
            len(numbers),
            class_names=known.class_names,
            group_names=plain.group_names if plain and is_mirrored else known.group_names,
            columns={name: column for name, column in known.columns.items() if name in ("groups", "frames")},
            splits=known.splits,
        )
        return catalog, is_mirrored
