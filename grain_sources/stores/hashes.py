"""A catalog's columns of hashes, for the fingerprint of a source that reads a store."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import Column
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.stores.store import Store

_FEW_RECORDS = 2**14  # They are hashed sooner than a cached file is found.


def column(store: Store, index: Index, name: str, count: int, hashes: Callable[[Array], Array]) -> Column:
    """Returns `hashes`, a function of record numbers. For many records it runs once, and the result is cached."""
    if count < _FEW_RECORDS:
        return hashes

    @functools.cache
    def cached() -> Index:
        pieces = map(hashes, digests.batches_of_rows(count))
        return store.cached(name, lambda: {name: np.concatenate(list(pieces))}, index.content)

    return lambda rows: cached()[name][rows]


def of_names(store: Store, positions: Array) -> Array:
    """Returns a uint64 hash of the name at each position."""
    names = store.names.raw_many(positions.astype(np.int64))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(positions))
