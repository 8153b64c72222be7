"""Which rows of the global batch this host loads, and how they reach its devices."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from viewgrain.core.arrays import Array

# One sharding for all arrays, or a dict of them by key, which may be nested.
Shardings = Sharding | Mapping[str, Any]


def resolved(shardings: Shardings | PartitionSpec | None) -> Shardings | None:
    """Puts each bare `PartitionSpec` on the mesh that is set now. Call it first, and in the user's thread."""
    if isinstance(shardings, Mapping):
        return {key: resolved(value) for key, value in shardings.items()}
    if not isinstance(shardings, PartitionSpec):
        return shardings
    if (mesh := jax.sharding.get_mesh()).empty:
        raise ValueError(
            f"sharding={shardings} names no mesh, and none is set. Make this call under jax.set_mesh(mesh), or pass "
            "jax.NamedSharding(mesh, spec)."
        )
    return NamedSharding(mesh, shardings)


def resolve_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    """Returns the checked (index, count). None stands for this JAX process."""
    index, count = (jax.process_index(), jax.process_count()) if shard is None else map(operator.index, shard)
    if not 0 <= index < count:
        raise ValueError(f"shard must be (index, count) with 0 <= index < count; got {shard!r}.")
    return index, count


def rows_of_block(batch_size: int, shard: tuple[int, int] | None, microbatches: int) -> Array:
    """Returns the rows of this shard: its contiguous block of each microbatch."""
    index, count = resolve_shard(shard)
    _require_divisible(batch_size, count, "hosts", microbatches)
    return np.arange(batch_size).reshape(microbatches, count, -1)[:, index].ravel()


def rows_of_shardings(batch_size: int, shardings: Shardings, microbatches: int) -> Array:
    """Returns the rows on this process's devices. The process index is not enough: hosts may share or swap rows."""
    wanted = np.zeros((microbatches, batch_size // microbatches), bool)
    for sharding in _each(shardings):
        by_row = _for_rank(sharding, 1)
        devices = len(sharding.device_set)
        parts = devices // by_row.shard_shape((devices,))[0]
        _require_divisible(batch_size, parts, "devices along its first axis", microbatches)
        for index in by_row.addressable_devices_indices_map(wanted.shape[1:]).values():
            wanted.T[index] = True
    if not wanted.any():
        raise ValueError("The sharding has no device of this process.")
    return np.flatnonzero(wanted)


def span_all_hosts(shardings: Shardings) -> bool:
    devices: set[Any] = set().union(*(sharding.device_set for sharding in _each(shardings)))
    return bool(len({device.process_index for device in devices}) == jax.process_count())


def are_local(shardings: Shardings) -> bool:
    return all(sharding.is_fully_addressable for sharding in _each(shardings))


def _each(shardings: Shardings) -> list[Sharding]:
    """Returns all the shardings in a nested dict, as a flat list."""
    if isinstance(shardings, Mapping) and shardings:
        return [sharding for value in shardings.values() for sharding in _each(value)]
    if not isinstance(shardings, Sharding):
        raise TypeError(f"sharding must be a Sharding, a PartitionSpec, or a dict of them by key; got {shardings!r}.")
    return [shardings]


def _require_divisible(batch_size: int, parts: int, what: str, microbatches: int) -> None:
    if batch_size % (count := parts * microbatches):
        what += f" times {microbatches} microbatches" if microbatches > 1 else ""
        above = batch_size + -batch_size % count
        nearest = f"{above - count} or {above}" if above > count else above
        raise ValueError(f"A global batch size of {batch_size} is not divisible by the {parts} {what}. Use {nearest}.")


def _for_rank(sharding: Sharding, rank: int) -> Sharding:
    """Truncates the partition spec for an array with fewer axes, such as the labels beside sharded pictures."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
        return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:rank]))
    return sharding


def _stacked(sharding: Sharding) -> Sharding:
    """Returns `sharding` with an unsharded axis added in front."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec(None, *sharding.spec))
    return sharding


def stack(batches: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Stacks batches along a new first axis. Arrays on devices stay there, with the same sharding."""

    def stacked(*arrays: Any) -> Any:
        if not isinstance(arrays[0], jax.Array):
            return np.stack(arrays)
        sharding = arrays[0].sharding
        mesh = getattr(sharding, "mesh", None)  # The caller may have set another, on which JAX would refuse them.
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            return jax.jit(jax.numpy.stack, out_shardings=_stacked(sharding))(arrays)

    together: dict[str, Any] = jax.tree.map(stacked, *batches)
    return together


def to_devices(
    batch: dict[str, Any], rows: Array, batch_size: int, shardings: Shardings, microbatches: int | None
) -> dict[str, Any]:
    """Builds global arrays from this host's `rows`. A key with no sharding is split by row like the first key.

    With `microbatches`, the arrays already have that axis first.
    """
    leading, size = ((), batch_size) if microbatches is None else ((microbatches,), batch_size // microbatches)
    axis = len(leading)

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
            start, stop, _ = index[axis].indices(size)
            first = rows.searchsorted(start)
            return value[*index[:axis], first : first + stop - start, *index[axis + 1 :]]

        sharding = _for_rank(chosen, value.ndim - axis)
        try:
            shape = (*leading, size, *value.shape[axis + 1 :])
            return jax.make_array_from_callback(shape, _stacked(sharding) if leading else sharding, part)
        except ValueError as error:
            error.add_note(f"This is {key}. To shard keys differently, pass a dict as sharding.")
            raise

    with jax.transfer_guard("allow"):  # The user asked for this transfer. The setting holds for this thread alone.
        placed: dict[str, Any] = place("the batch", batch, shardings)
    return placed
