"""Which rows of the global batch this host loads, and how they reach its devices."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from viewgrain.core.arrays import Array
from viewgrain.pipeline.loading.collate import Batch

# One for all arrays, or one for each key, at any depth.
Shardings = Sharding | Mapping[str, Any]


def rows_of_block(batch_size: int, shard: tuple[int, int] | None) -> Array:
    index, count = (jax.process_index(), jax.process_count()) if shard is None else map(operator.index, shard)
    if not 0 <= index < count:
        raise ValueError(f"shard must be (index, count) with 0 <= index < count; got {shard!r}.")
    _require_divisible(batch_size, count, "hosts")
    return np.arange(batch_size // count) + index * (batch_size // count)


def rows_of_shardings(batch_size: int, shardings: Shardings) -> Array:
    """The rows on this process's devices. The process index does not tell: hosts may share or swap rows."""
    wanted = np.zeros(batch_size, bool)
    for sharding in _each(shardings):
        by_row = _for_rank(sharding, 1)
        devices = len(sharding.device_set)
        _require_divisible(batch_size, devices // by_row.shard_shape((devices,))[0], "devices along its first axis")
        for index in by_row.addressable_devices_indices_map((batch_size,)).values():
            wanted[index] = True
    if not wanted.any():
        raise ValueError("The sharding has no device of this process.")
    return np.flatnonzero(wanted)


def span_all_hosts(shardings: Shardings) -> bool:
    devices: set[Any] = set().union(*(sharding.device_set for sharding in _each(shardings)))
    return bool(len({device.process_index for device in devices}) == jax.process_count())


def _each(shardings: Shardings) -> list[Sharding]:
    if isinstance(shardings, Mapping) and shardings:
        return [sharding for value in shardings.values() for sharding in _each(value)]
    if not isinstance(shardings, Sharding):
        raise TypeError(f"sharding must be a jax.sharding.Sharding, or a dict of them by key; got {shardings!r}.")
    return [shardings]


def _require_divisible(batch_size: int, count: int, what: str) -> None:
    if batch_size % count:
        above = batch_size + -batch_size % count
        nearest = f"{above - count} or {above}" if above > count else above
        raise ValueError(f"A global batch size of {batch_size} is not divisible by the {count} {what}. Use {nearest}.")


def _for_rank(sharding: Sharding, rank: int) -> Sharding:
    """`sharding` for an array with few axes, such as the labels beside sharded pictures."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
        return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:rank]))
    return sharding


def to_devices(batch: Batch, rows: Array, batch_size: int, shardings: Shardings) -> Batch:
    """Global arrays from this host's `rows`. A key with no sharding has its rows split as the first sharding's."""

    def place(key: str, value: Any, chosen: Shardings) -> Any:
        if isinstance(chosen, Mapping):
            present = value if isinstance(value, dict) else {}
            if unknown := [name for name in chosen if name not in present]:
                raise ValueError(f"sharding names {unknown}, but {key} has the keys {sorted(present)}.")
            by_row = _for_rank(_each(chosen)[0], 1)
            return {name: place(repr(name), item, chosen.get(name, by_row)) for name, item in value.items()}
        if isinstance(value, dict):
            return {name: place(repr(name), item, chosen) for name, item in value.items()}

        def part(index: Any) -> Any:
            start, stop, _ = index[0].indices(batch_size)
            first = rows.searchsorted(start)
            return value[first : first + stop - start, *index[1:]]

        try:
            return jax.make_array_from_callback((batch_size, *value.shape[1:]), _for_rank(chosen, value.ndim), part)
        except ValueError as error:
            error.add_note(f"This is {key}. To shard keys differently, pass a dict as sharding.")
            raise

    placed: Batch = place("the batch", batch, shardings)
    return placed
