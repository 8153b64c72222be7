"""An LMDB whose keys are the names."""

from __future__ import annotations

import re

from viewgrain.core.arrays import Array
from viewgrain.grain_sources import paths
from viewgrain.grain_sources.files import copies, index_cache
from viewgrain.grain_sources.files.handles import truncated
from viewgrain.grain_sources.files.names import Names, decode, is_litter, pack_names
from viewgrain.grain_sources.stores.lmdb_file import LmdbFile
from viewgrain.grain_sources.stores.store import Store

DATA_FILE = "data.mdb"
COUNT_KEYS = ("length", "num-samples", "num_samples", "__len__")
METADATA_KEYS = (*COUNT_KEYS, "__keys__")
_FILE_PATH = re.compile(rb"[/\\][^/\\]*\.[A-Za-z]{3,4}$")


def _is_littered(path: str) -> bool:
    """Only its last folder and its name count: the dataset's own root may well be `../` or in `.cache/`."""
    return is_litter("/".join(part for part in path.split("/")[-2:] if part not in (".", ".."))) or "__MACOSX/" in path


class LmdbStore(Store):
    _kind = "lmdb"

    def __init__(self, path: str) -> None:
        self.path = path
        file = inner if paths.is_file(inner := paths.join(path, DATA_FILE)) else path
        self._file = copies.handle(LmdbFile, file)
        index = index_cache.cached(f"lmdb {file}", paths.stamp(file), self._build)
        self.names = Names(index)
        self._keys = Names(index, prefix="key") if "key_text" in index else self.names

    def _build(self) -> dict[str, Array]:
        keys = self._file.get().keys()
        if not any(map(_FILE_PATH.search, keys)):
            return pack_names(keys)
        # Paths: Windows writes them with backslashes, and a tree's litter is copied in with the rest.
        pairs = ((key.replace(b"\\", b"/"), key) for key in keys)
        kept = sorted(pair for pair in pairs if not _is_littered(decode(pair[0])))
        names, keys = [name for name, _ in kept], [key for _, key in kept]
        return pack_names(names) | ({} if names == keys else pack_names(keys, prefix="key"))

    def where(self, name: str) -> str:
        return f"{self.path}: {name}"

    def read_at(self, position: int) -> bytes:
        value = self._file.get().get(self._keys.raw(position))
        if value is None:
            raise truncated(self.path, f"the key {self.names[position]} is gone")
        self._check_size(position, len(value))
        return value

    def _read_rows(self, positions: Array, row_bytes: int) -> Array | None:
        return self._file.get().rows(self._keys.raw_many(positions), row_bytes)
