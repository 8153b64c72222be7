"""Checks that a finished dataset holds what a call of `vg.precompute` would write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.image import Image
from viewgrain.core.serialising import serialise
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import precomputed
from viewgrain.grain_sources.records.converted import ConvertedSource, open_converted
from viewgrain.pipeline.computation import Computation
from viewgrain.pipeline.results import Input


def made_by(computation: Computation, input: int) -> dict[str, Any]:
    """Returns what the manifest says of the run, given the sum of its batches' hashes."""
    return {"input": f"{input % 2**64:016x}", "results": sorted(computation.probe.results)}


def require_same(target: File, computation: Computation, format: str) -> None:
    """Loads every batch, and raises unless the dataset at `target` was made from those by the same function."""
    stored = open_converted(target)
    about = stored.manifest.about
    if precomputed.MADE_BY not in about or stored.layout != format:
        raise _refusal(target, "it is of another kind")
    has_hash, total, bad = "input" in about[precomputed.MADE_BY], 0, []
    with contextlib.closing(computation.inputs(computation.steps, "Checking")) as inputs:
        for each in inputs if has_hash else _compared(inputs, stored, computation):
            total += each.digest
            bad += each.bad
    skipped = sorted({*bad, *computation.records.unpaired(bad)})
    catalog, is_mirrored = computation.records.catalog(skipped)
    if (has_hash and about[precomputed.MADE_BY] != made_by(computation, total)) or catalog.length != len(stored):
        raise _refusal(target, "the records, the steps, keep, the batch size or the results' names differ")
    if is_mirrored != about.get(precomputed.MIRRORS) or _facts(catalog) != _facts(stored.catalog):
        raise _refusal(target, "the classes, splits or groups differ")

    are_stored = ~np.isin(computation.probed, skipped)
    positions = computation.probed[are_stored]
    records = [stored[number] for number in (positions - np.searchsorted(skipped, positions)).tolist()]
    names = [name for name in {*about[precomputed.NAME], *computation.probe.results} if records and name in records[0]]
    earlier = {name: np.stack([_plain(record[name]) for record in records]) for name in sorted(names)}
    if name := computation.probe.of_rows(are_stored).differing(earlier):
        raise _refusal(target, f"the function gives another {name!r}")
    if not has_hash:
        warn(target, "it has no hash of its input, so a changed image is noticed only if it was kept or probed.")


def _compared(inputs: Iterator[Input], stored: ConvertedSource, computation: Computation) -> Iterator[Input]:
    """For a dataset without a hash of its input: compares all that each record holds besides the function's results."""
    numbers, results = iter(range(len(stored))), {*stored.manifest.about[precomputed.NAME], *computation.probe.results}
    for each in inputs:
        kept = computation.records.kept(each.batch)
        for (row, (name, fields)), number in zip(each.rows.items(), numbers, strict=False):
            ours, theirs = fields | {key: array[row] for key, array in kept.items()}, stored[number].fields
            if stored.name(number) != name:
                raise _refusal(stored.folder, f"its record {number} is not {name}")
            for key in sorted({*ours, *theirs} - results):
                if serialise(_plain(ours.get(key))) != serialise(_plain(theirs.get(key))):
                    raise _refusal(stored.folder, f"its {key!r} differs for {name}")
        yield each


def _plain(value: Any) -> Any:
    return value.whole() if isinstance(value, Image) else value


def _facts(catalog: Any) -> list[Any]:
    columns = [None if (values := catalog.column(name)) is None else values.tolist() for name in ("groups", "frames")]
    splits = {name: list(spans) for name, spans in catalog.splits.items()}
    return [tuple(catalog.class_names), tuple(catalog.group_names), splits, *columns]


def _refusal(target: File, how: str) -> DataError:
    cause = f"a dataset is already here, from other data, settings or results: {how}"
    return DataError(target, cause, "Choose another folder, or pass overwrite=True to replace it.")
