"""Which rows of the global batch this host loads, and how they reach its devices."""

from __future__ import annotations

import operator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from viewgrain.core.arrays import Array
from viewgrain.pipeline.collate import Batch


def rows_of_block(batch_size: int, shard: tuple[int, int] | None) -> Array:
    index, count = (jax.process_index(), jax.process_count()) if shard is None else map(operator.index, shard)
    if not 0 <= index < count:
        raise ValueError(f"shard must be (index, count) with 0 <= index < count; got {shard!r}.")
    _require_divisible(batch_size, count, "hosts")
    return np.arange(batch_size // count) + index * (batch_size // count)


def rows_of_sharding(batch_size: int, sharding: Sharding) -> Array:
    """The rows on this process's devices. The process index does not tell: hosts may share or swap rows."""
    if not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a jax.sharding.Sharding, not a {type(sharding).__name__}.")
    by_row = _for_rank(sharding, 1)
    devices = len(sharding.device_set)
    _require_divisible(batch_size, devices // by_row.shard_shape((devices,))[0], "devices along its first axis")
    wanted = np.zeros(batch_size, bool)
    for index in by_row.addressable_devices_indices_map((batch_size,)).values():
        wanted[index] = True
    return np.flatnonzero(wanted)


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


def to_devices(batch: Batch, batch_size: int, sharding: Sharding) -> Batch:
    def place(rows: Array) -> Any:
        # The global shape is always given: JAX infers a wrong one when another axis crosses hosts.
        shape = batch_size, *rows.shape[1:]
        return jax.make_array_from_process_local_data(_for_rank(sharding, rows.ndim), rows, shape)

    placed: Batch = jax.tree.map(place, batch)
    return placed
