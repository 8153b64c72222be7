"""Extends a converted dataset with more records of the same input."""

from __future__ import annotations

import itertools

from viewgrain.conversion.recode import Recode
from viewgrain.core.errors import DataError
from viewgrain.core.serialising import content
from viewgrain.grain_sources import opening
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.records.converted import open_converted
from viewgrain.grain_sources.source import Source

LIMITED = "limited"
"""The key in a manifest's `about` that says that it was converted with a limit."""


def may_grow(destination: File) -> bool:
    """Returns whether `destination` holds a dataset that a conversion may extend without `overwrite`."""
    destination = paths.given(destination)
    if not manifest.is_converted(destination):
        return False
    about = manifest.read(destination).about
    layout = registry.owner(about, registry.layouts(registry.added()))
    # A dataset whose splits are cut by counts of records is often converted in part, and extended later.
    return LIMITED in about or (layout is not None and layout.divide is not None)


def shard_ends(destination: File) -> list[int]:
    return list(itertools.accumulate(shard.records for shard in manifest.read(paths.given(destination)).shards))


def verified_length(destination: File, records: Source, source: Source, format: str, recode: Recode) -> int:
    """Returns the number of records at `destination`, after checking that they match this conversion's.

    `source` is the stored form of `records`, in which several of them may share one picture.
    """
    present = open_converted(paths.given(destination))
    remedy = "Choose another folder, or pass overwrite=True (--overwrite) to replace it."
    if present.layout != format:
        raise DataError(destination, f"a dataset is already here, as {present.layout}", remedy)
    if present.catalog.about.get("corrections") != source.catalog.about.get("corrections"):
        raise DataError(destination, "a dataset is already here, with other corrections", remedy)
    for index in range(min(len(present), len(source))):
        view, stored = source[index], content(present[index])
        is_copied = recode == Recode() and content(view) == stored  # That needs no decoding.
        if not is_copied and content(recode.apply(view)) != stored:
            raise DataError(destination, f"a dataset is already here, and its record {index} is another", remedy)
    restored = opening.open(destination) if "layout" in present.catalog.about else present
    if len(restored) >= len(records) and _naming(restored, len(records)) != _naming(records, len(records)):
        raise DataError(destination, "a dataset is already here, with other classes or splits", remedy)
    for index in range(0 if restored is present else min(len(restored), len(records))):
        if restored.name(index) != records.name(index):
            raise DataError(destination, f"a dataset is already here, and its record {index} is another", remedy)
    return len(restored)


def _naming(source: Source, length: int) -> tuple[object, ...]:
    """Returns the class names, and the splits of the first `length` records."""
    splits = source.catalog.take(length, lambda rows: rows).splits
    return tuple(source.class_names), {name: list(spans) for name, spans in splits.items()}
