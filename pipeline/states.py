"""The saved state of an iterator: a step, and the fingerprint of its stream."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import grain

from viewgrain.pipeline.fingerprint import Fingerprint, change
from viewgrain.pipeline.loading.loader import Loader
from viewgrain.pipeline.order import graph
from viewgrain.pipeline.order.orders import Order

VERSION = 2
UNCHECKED = "Only its length, seed, order and batch size could be checked, not the records' contents or the transforms."
"""What a fingerprint of version 1 leaves open."""

_STREAM = re.compile(r"(\d+) records, .*? ((?:shuffled|fixed) (?:None|[0-9a-f]{16}|[A-Z]\w+\(.*?\))) (-?\d+)\b")
_MIXTURE = re.compile(r"weights [\d/:]+, block \d+, seed -?\d+")
_OPERATION = re.compile(r"Dataset\(((?:\w+=[-\w]+(?:, |(?=\))))+)")  # The plain settings, which come first.
_NUMBER = re.compile(r"\b(?:length|seed|seed_rng_seed|start|stop|step)=[-\w]+")
_ARRAY = re.compile(r"\w+\[[\d, ]*\]:")
_ORDER_OF_KEYS = "mixture", "data", "steps", "order", "seed", "batch_size"


def differences(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    pairs = {key: (saved.get(key), present.get(key)) for key in {**present, **saved}}
    # A state of release 0.2 lacks the proportions of Grain's own mix.
    unknown = {key for key in present.keys() - saved.keys() if key.endswith("proportions")}
    return [change(key, old, new) for key, (old, new) in pairs.items() if old != new and key not in unknown]


def refusal(state: Mapping[str, Any], changes: Sequence[str], loader: Loader) -> ValueError:
    """Returns the error for a state of another stream, which says where to continue anyway."""
    order = getattr(loader.leaves[0], "order", None)
    sizes = loader.batch_size, state["fingerprint"].get("batch_size", loader.batch_size)
    size, old_size = map(order.records_per_batch, sizes) if isinstance(order, Order) else sizes
    seen = state["step"] * old_size
    skipped = f" It skips {-seen % size} samples, to replay none." if seen % size else ""
    upgrade = ""
    if state["version"] == 1 and any(stream.leaves_records_out for stream in graph.streams(loader.dataset)):
        upgrade = "That run drew from held-out records too. To resume it as it was, pass split='all' to vg.open. "
    elif state["version"] == 1:
        upgrade = "If the program is unchanged, CHANGELOG.md has the upgrade step. "
    return ValueError(
        f"The state is of another stream: {'; '.join(changes)}. {upgrade}"
        f"To continue anyway, pass start_step={-(-seen // size)} to vg.batches.{skipped}"
    )


def changes_since_version_1(saved: Mapping[str, Any], ds: grain.MapDataset[Any], batch_size: int) -> list[str]:
    """The migration. Version 1 hashed data and named steps in other ways, so those two are not compared."""

    def rank(key: str) -> tuple[list[int], int]:
        return list(map(int, re.findall(r"\d+", key))), _ORDER_OF_KEYS.index(key.rpartition(" ")[2])

    # Behind one of Grain's operations, version 1 joined all entries into one text. So that is how all are read.
    text = " ".join(str(saved[key]) for key in sorted(saved.keys() - {"batch_size"}, key=rank))
    streams = _STREAM.findall(re.sub(r"ByScene\(source=\w+", "ByScene(source=the source", text))
    old = {name: [stream[place] for stream in streams] for place, name in enumerate(("records", "order", "seed"))}
    old |= {"mixture": _MIXTURE.findall(text), "batch_size": [saved.get("batch_size")]}
    present = Fingerprint(ds, batch_size).entries

    def entries(name: str) -> list[Any]:
        """Version 1 gave an array as its bare hash."""
        return [_ARRAY.sub("", str(value)) for key, value in present.items() if key.rpartition(" ")[2] == name]

    found = differences({name: _listed(old[name]) for name in old}, {name: _listed(entries(name)) for name in old})
    operations = ", ".join(entries("operations"))
    kinds = [{"the operations": _listed(sorted(re.findall(r"\w+Dataset(?=\()", each)))} for each in (text, operations)]
    settings = (each for inside in _OPERATION.findall(operations) for each in _NUMBER.findall(inside))
    said = _NUMBER.findall(text)
    found += differences(*kinds) or [f"{each} is new" for each in settings if each not in said]
    if not found and any(stream.leaves_records_out for stream in graph.streams(ds)):
        return ["training leaves out held-out records"]
    return found


def _listed(values: Sequence[Any]) -> str | None:
    return ", ".join(map(str, values)) or None
