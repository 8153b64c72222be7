"""An LMDB whose keys are the names."""

from __future__ import annotations

import os

from viewgrain.core.arrays import Array
from viewgrain.grain_sources import index_cache
from viewgrain.grain_sources.handles import Handle, reading, truncated
from viewgrain.grain_sources.records.lmdb_file import LmdbFile
from viewgrain.grain_sources.stores.names import Names, pack_names
from viewgrain.grain_sources.stores.store import Store

DATA_FILE = "data.mdb"
COUNT_KEYS = ("length", "num-samples", "num_samples", "__len__")
METADATA_KEYS = (*COUNT_KEYS, "__keys__")


class LmdbStore(Store):
    _kind = "lmdb"

    def __init__(self, path: str) -> None:
        self.path = path
        file = os.path.join(path, DATA_FILE) if os.path.isdir(path) else path
        self._file = Handle(LmdbFile, file)
        with reading(file):
            stamp = index_cache.file_stamp(os.stat(file))
        self.names = Names(index_cache.cached(f"lmdb {file}", stamp, lambda: pack_names(self._file.get().keys())))

    def where(self, name: str) -> str:
        return f"{self.path}: {name}"

    def read_at(self, position: int) -> bytes:
        value = self._file.get().get(self.names.raw(position))
        if value is None:
            raise truncated(self.path, f"the key {self.names[position]} is gone")
        self._check_size(position, len(value))
        return value

    def _read_rows(self, positions: Array, row_bytes: int) -> Array | None:
        return self._file.get().rows(list(map(self.names.raw, positions.tolist())), row_bytes)
