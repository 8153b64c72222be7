"""An LMDB as a store, with its keys as the file names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, met_in
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File, too_large, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.names import Names, decode, is_litter, pack_names
from viewgrain.grain_sources.stores.lmdb_file import LmdbFile, structural_damage
from viewgrain.grain_sources.stores.store import Store

DATA_FILE = "data.mdb"
COUNT_KEYS = ("length", "num-samples", "num_samples", "__len__")
METADATA_KEYS = (*COUNT_KEYS, "__keys__")
_FILE_PATH = re.compile(rb"[/\\][^/\\]*\.[A-Za-z]{3,4}$")
_BINARY = re.compile(rb"[\0-\x08]")


def _is_littered(path: str) -> bool:
    """Applies `is_litter` to the last folder and the name only, since the root may be `../` or in `.cache/`."""
    return is_litter("/".join(part for part in path.split("/")[-2:] if part not in (".", ".."))) or "__MACOSX/" in path


class LmdbStore(Store):
    kind = "lmdb"
    handle: Handle[LmdbFile]

    def __init__(self, path: File) -> None:
        file = inner if (inner := path.child(DATA_FILE)).is_file() else path
        self.path, self.origin, self.handle = str(path), path, file.handle(LmdbFile)
        index = index_cache.cached(f"lmdb {file}", file.stamp, self._build)
        self.names = Names(index)
        self._keys = Names(index, prefix="key") if "key_text" in index else self.names

    def _build(self) -> dict[str, Array]:
        keys = self.handle.use(LmdbFile.keys)
        # Among many hashes or binary numbers, one may end like a path.
        if not any(map(_FILE_PATH.search, keys)) or any(map(_BINARY.search, keys)):
            return pack_names(keys)
        # The keys are file paths. They may have Windows backslashes, and include hidden and system files.
        pairs = ((key.replace(b"\\", b"/"), key) for key in keys)
        kept = sorted(pair for pair in pairs if not _is_littered(decode(pair[0])))
        names, keys = [name for name, _ in kept], [key for _, key in kept]
        return pack_names(names) | ({} if names == keys else pack_names(keys, prefix="key"))

    def where(self, name: str) -> str:
        return f"{self.path}: {name}"

    def read_at(self, position: int) -> bytes:
        try:
            value = self.handle.use(LmdbFile.get, self._keys.raw(position))
        except DataError as error:
            met_in(position, error)
            raise
        if value is None:
            raise met_in(position, truncated(self.path, f"the key {self.names[position]} is gone"))
        if len(value) > MAX_MEMBER_BYTES:
            raise too_large(self.where(self.names[position]), len(value))
        return value

    def read_rows(self, positions: Array, rows: Array) -> bool:
        return self.handle.use(LmdbFile.rows, list(self._keys.raw_many(positions)), rows)

    def damage(self) -> Iterable[DataError]:
        return structural_damage(self.handle, self.path)
