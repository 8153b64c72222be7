"""Reads a batch's arrays on the host, whether they are NumPy's or JAX's, and however they are sharded."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array


def gathered(values: Any, tiled: bool = False) -> Array:
    """Returns every host's `values`. Like all that may call this, it must run on every host, in the same order."""
    import jax
    from jax.experimental import multihost_utils

    with jax.transfer_guard("allow"):
        return np.asarray(multihost_utils.process_allgather(values, tiled=tiled))


def whole(values: Any) -> Array:
    """Returns an array with the parts that other hosts hold."""
    if _is_spread(values):
        return gathered(values, tiled=True)
    return np.asarray(sys.modules["jax"].device_get(values) if hasattr(values, "is_fully_addressable") else values)


def _is_spread(values: Any) -> bool:
    return not getattr(values, "is_fully_addressable", True)


class HeldRows:
    """The rows of a large array, numbered through its first `axes` axes, without moving any between hosts."""

    def __init__(self, values: Any, axes: int) -> None:
        self._values: Any = values if hasattr(values, "shape") else np.asarray(values)
        self._leading, self.shape = self._values.shape[:axes], self._values.shape[axes:]
        self._numbers = np.arange(math.prod(self._leading)).reshape(self._leading)

    def shared_out(self) -> list[int]:
        """Returns this host's rows. Each row of a global array goes to one of the hosts that hold it.

        If any row is cut between hosts, all of them fetch the whole array.
        """
        if not _is_spread(values := self._values):
            return list(range(self._numbers.size))
        jax, axes = sys.modules["jax"], len(self._leading)
        blocks = {
            (device.process_index, tuple(range(side)[part] for part, side in zip(index, values.shape, strict=True)))
            for device, index in values.sharding.devices_indices_map(values.shape).items()
        }
        held = np.zeros((self._numbers.size, jax.process_count()), np.int64)
        for host, block in blocks:
            held[self._numbers[np.ix_(*block[:axes])].ravel(), host] += math.prod(map(len, block[axes:]))
        if not (is_held := held == math.prod(self.shape)).any(axis=1).all():
            self._values, is_held[:] = whole(values), True
        holders = map(np.flatnonzero, is_held)
        return [row for row, hosts in enumerate(holders) if hosts[row % len(hosts)] == jax.process_index()]

    def get(self, row: int) -> Array | None:
        """Returns a row, or None unless this host has all of it."""
        place = np.unravel_index(row, self._leading)
        if not _is_spread(self._values):
            self._values = whole(self._values)
            return np.asarray(self._values[place])
        found, sizes = np.empty(self.shape, self._values.dtype), {}
        for shard in self._values.addressable_shards:
            spans = [range(side)[part] for part, side in zip(shard.index, self._leading, strict=False)]
            if all(at in span for at, span in zip(place, spans, strict=True)):
                part = whole(shard.data)[tuple(at - span.start for at, span in zip(place, spans, strict=True))]
                found[shard.index[len(place) :]], sizes[str(shard.index)] = part, part.size
        return found if sum(sizes.values()) == found.size else None
