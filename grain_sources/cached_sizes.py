"""Keeps the sizes of an opened dataset's pictures in the index cache, so that each header is read once."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.catalog import SIZES
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File, Listing
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.sizes import UNREADABLE
from viewgrain.grain_sources.source import Source, index_digest, sizes_at


def with_cached_sizes(source: Source, request: Request, files: Sequence[File], found: Mapping[Any, Any]) -> Source:
    """Gives what `request` made of `files` a cached column of sizes. `found` is that of its session.

    What a user's code or objects decide is not cached, since nothing shows when they change.
    """
    if SIZES in source.catalog.columns or source.catalog.is_foreign:
        return source
    try:
        asked = json.dumps([files, request.layout, request.root, request.encoding, request.options], default=os.fspath)
    except (TypeError, ValueError):
        return source
    parts = [found.get((Listing, file), file) for file in files]
    return source.amended(columns={SIZES: _Column(source, xxhash.xxh3_128_hexdigest(asked.encode()), parts)})


class _Column:
    """Scans only the rows that are asked for and not yet known. A bad record is tried again, as it may be mended."""

    def __init__(self, source: Source, request: str, parts: Sequence[File | Listing]) -> None:
        self._source, self._request, self._parts = source, request, parts

    def __call__(self, rows: Array) -> Array:
        catalog = self._source.catalog
        # `split=` may leave the other splits' files unopened, and then the rows have other numbers.
        key = f"sizes {self._request} {sorted(catalog.splits)}"
        try:
            stamp = retrying(lambda: " ".join([index_digest(catalog), *map(_version, self._parts)]))
        except DataError:  # The records may be readable all the same, as on a web server that lists no folder.
            return sizes_at(self._source, rows)
        index = index_cache.cached(key, stamp, lambda: {"rows": np.zeros(0, np.int64), "sizes": np.zeros(0, np.int32)})
        known, sizes = index["rows"], index["sizes"].reshape(-1, 2)
        if len(new := rows[~np.isin(rows, known)]):
            known, firsts = np.unique(np.append(known, new), return_index=True)
            sizes = np.concatenate([sizes, sizes_at(self._source, new)])[firsts]
            if (is_good := sizes[:, 0] != UNREADABLE).sum() > len(index["rows"]):
                arrays = {"rows": known[is_good], "sizes": sizes[is_good].ravel()}
                index_cache.cached(key, stamp, lambda: arrays, replace=True)
        return np.asarray(sizes[known.searchsorted(rows)])


def _version(part: File | Listing) -> str:
    if isinstance(part, Listing):
        return part.version()
    if part.is_file():
        return part.stamp
    # A manifest has every shard's checksum, and a web server need not list the folder.
    return part.child(manifest.FILE).stamp if manifest.is_converted(part) else part.listing().version()
