"""Describes what a stream of batches depends on, so that a saved state is never applied to a different stream."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np
import xxhash

from viewgrain.grain_sources.source import Source
from viewgrain.pipeline.order.mixture import Mixture
from viewgrain.pipeline.order.stream import Stream

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TRANSFORMS = grain.transforms.Map, grain.transforms.RandomMap, grain.transforms.MapWithIndex
# The attributes that determine the elements of Grain's own datasets.
_GRAIN_SETTINGS = (
    *("_seed", "_seed_rng_seed", "_num_epochs", "_reseed_each_epoch", "_proportions"),
    *("_start", "_stop", "_step", "start", "stop", "step", "_source", "_map_fn"),
)


def fingerprint(dataset: grain.MapDataset[Any], batch_size: int) -> dict[str, Any]:
    return _describe_dataset(dataset) | {"batch_size": batch_size}


def change(key: str, old: Any, new: Any) -> str:
    """Says how one entry of a fingerprint changed. A long one is quoted from its first difference, and cut short."""
    if len(f"{old}{new}") > 400:
        old, new = str(old).split(), str(new).split()
        first = next((n for n, pair in enumerate(itertools.zip_longest(old, new)) if pair[0] != pair[1]), 0)
        start = max(0, first - 1)
        old, new = (textwrap.shorten(" ".join(words[start:]), 100, placeholder=" ...") for words in (old, new))
        old, new = (f"... {text}" if start else text for text in (old, new))
    return f"{key} was {old} and is {new}"


def _describe_dataset(dataset: grain.MapDataset[Any]) -> dict[str, Any]:
    if isinstance(dataset, Stream):
        return {
            "data": f"{len(dataset.records)} records, {_describe_data(dataset.records)}",
            "steps": ", ".join(map(_describe, dataset.steps)),
            "order": ("shuffled " if dataset.train else "fixed ") + _describe(dataset.order),
            "seed": str(dataset.random_seed),  # As text, since JSON readers round large numbers.
        }
    if isinstance(dataset, Mixture):
        mixing = f"weights {':'.join(map(str, dataset.shares))}, block {dataset.block}, seed {dataset.random_seed}"
        return {"mixture": mixing} | {
            f"dataset {number}'s {key}": value
            for number, parent in enumerate(dataset.parents)
            for key, value in _describe_dataset(parent).items()
        }
    settings = [
        f"{name.lstrip('_')}={_describe_data(value) if name == '_source' else _describe(value)}"
        for name in _GRAIN_SETTINGS
        if (value := vars(dataset).get(name)) is not None
    ]
    length = "endless" if len(dataset) == sys.maxsize else len(dataset)
    parts = [*map(_describe, dataset.parents), *settings, f"length={length}"]
    return {"data": f"{type(dataset).__name__}({', '.join(parts)})"}


def _describe_data(records: Any) -> str:
    if isinstance(records, Source):
        return records.fingerprint
    if isinstance(records, list | tuple) and len(records) > 64:
        records = records[:: len(records) // 32]
    plain = isinstance(records, list | tuple | np.ndarray | grain.MapDataset) or dataclasses.is_dataclass(records)
    return _digest((_describe(records) if plain else _ADDRESS.sub("", repr(records))).encode(errors="replace"))


def _digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _short(text: str) -> str:
    """Hashes long text, since a table such as an evaluation index does not belong in every checkpoint."""
    return text if len(text) < 400 else _digest(text.encode(errors="replace"))


def _describe(value: Any) -> str:
    """Returns text that is the same in every process for equal settings."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str | range):
        return repr(value)
    if isinstance(value, Source):
        return value.fingerprint
    if isinstance(value, grain.MapDataset):
        return " ".join(_describe_dataset(value).values())
    if isinstance(value, bytes) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        return _digest(value if isinstance(value, bytes) else np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, set | frozenset):
        return _short("{" + ", ".join(sorted(map(_describe, value))) + "}")
    if isinstance(value, Mapping):
        return _short("{" + ", ".join(sorted(f"{key}: {_describe(item)}" for key, item in value.items())) + "}")
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, value.keywords))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Defaults are left out, so that a release can add an option without refusing older states.
        given = [field.name for field in dataclasses.fields(value) if not _is_default(value, field)]
        return f"{type(value).__name__}({', '.join(f'{n}={_describe(getattr(value, n))}' for n in given)})"
    if isinstance(value, _TRANSFORMS):  # Not a dataclass: its plain public attributes are taken for its settings.
        settings = {k: v for k, v in vars(value).items() if k[0] != "_" and isinstance(v, int | float | str | tuple)}
        return type(value).__name__ + _describe(settings)
    if dataclasses.is_dataclass(owner := getattr(value, "__self__", None)) or isinstance(owner, _TRANSFORMS):
        return _describe(owner)
    return str(getattr(value, "__name__", type(value).__name__))


def _is_default(instance: Any, field: dataclasses.Field[Any]) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return default is not dataclasses.MISSING and _describe(getattr(instance, field.name)) == _describe(default)
