"""Describes what a stream of batches depends on, so that a saved state is never applied to a different stream."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from viewgrain.core import grain_internals
from viewgrain.core.limits import ENDLESS
from viewgrain.core.numbering import item_of
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.wrappers import as_source
from viewgrain.pipeline.agreement import quoted
from viewgrain.pipeline.order.mixture import Mixture
from viewgrain.pipeline.order.stream import Stream
from viewgrain.pipeline.settings import Describer, digest

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SAMPLED_ITEMS, _SAMPLED_RECORDS = 32, 8


class Fingerprint:
    """Takes note of a dataset's settings at once, since a step may count its calls, and reads data only when asked."""

    def __init__(self, dataset: grain.MapDataset[Any], batch_size: int) -> None:
        self.entries = _entries(dataset) | {"batch_size": batch_size}

    def complete(self) -> dict[str, Any]:
        """Returns the entries as JSON values."""
        return {
            key: ", ".join(map(_of_data, value)) if isinstance(value, list) else value
            for key, value in self.entries.items()
        }


def fingerprint(dataset: grain.MapDataset[Any], batch_size: int) -> dict[str, Any]:
    return Fingerprint(dataset, batch_size).complete()


def change(key: str, old: Any, new: Any) -> str:
    """Says how one entry of a fingerprint changed."""
    old, new = quoted(old, new)
    return f"{key} was {old} and is {new}"


def _entries(dataset: grain.MapDataset[Any]) -> dict[str, Any]:
    """Returns text for each setting, and for "data" the list of sources that are read."""
    if isinstance(dataset, Stream):
        describe, buckets = Describer(dataset.records), dataset.buckets
        return ({"buckets": describe((buckets.values, buckets.numbers))} if buckets else {}) | {
            "records": len(dataset.records),
            "data": [dataset.records, *dataset.settings.sources],
            "steps": dataset.settings.text,
            "order": ("shuffled " if dataset.train else "fixed ") + describe(dataset.order),
            "seed": str(dataset.random_seed),  # As text, since JSON readers round large numbers.
        }
    entries: dict[str, Any] = {}
    for number, parent in enumerate(dataset.parents):
        prefix = f"dataset {number}'s " if isinstance(dataset, Mixture) or len(dataset.parents) > 1 else ""
        entries |= {prefix + key: value for key, value in _entries(parent).items()}
    if isinstance(dataset, Mixture):
        mixing = f"weights {':'.join(map(str, dataset.shares))}, block {dataset.block}, seed {dataset.random_seed}"
        return {"mixture": mixing} | entries
    describe, settings, source = Describer(), grain_internals.settings(dataset), grain_internals.source_of(dataset)
    text = describe.call(type(dataset).__name__, {"length": len(dataset), **settings})
    text = text.replace(f"length={len(dataset)}", "length=endless") if len(dataset) >= ENDLESS else text
    entries["operations"] = f"{entries['operations']}, {text}" if "operations" in entries else text
    if isinstance(dataset, grain_internals.kinds().mixed):
        entries["proportions"] = ":".join(map(str, grain_internals.proportions(dataset)))
    if sources := [*describe.sources, *([] if source is None else [source])]:
        entries["data"] = [*entries.get("data", ()), *sources]
    return entries


def _of_data(records: Any) -> str:
    """Returns a hash of a source, which may be any sequence."""
    if isinstance(records, Source):
        return records.fingerprint
    if isinstance(records, grain.MapDataset):
        text = repr(fingerprint(records, 1))
    elif isinstance(records, list | tuple):
        text = ", ".join(_of_item(records[index]) for index in spread(len(records), _SAMPLED_ITEMS))
    elif isinstance(records, np.ndarray) or dataclasses.is_dataclass(records):
        text = Describer()(records)
    else:
        items = (_if_repeatable(records, index) for index in spread(len(records), _SAMPLED_RECORDS))
        text = ", ".join([_ADDRESS.sub("", repr(records)), *items])
    return digest(text.encode(errors="replace"))


def _if_repeatable(records: Any, index: int) -> str:
    """Another library's source may draw random numbers of its own, which say nothing of the data."""
    try:
        first, second = (_of_item(item_of(records, index)) for _ in range(2))
    except OSError:
        raise
    except Exception:  # noqa: BLE001 (It is raised by the batch that needs the record.)
        return "unreadable"
    return first if first == second else ""


def _of_item(item: Any) -> str:
    return as_source([item]).fingerprint if isinstance(item, Mapping) else Describer()(item)
