"""Several archives that together hold one tree."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.names import Names, encode, pack_names
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.stores.store import Store


class UnionStore(Store):
    """The tree that extracting every part into one folder would give. With `folders`, each part gets its own."""

    def __init__(self, parts: Sequence[Store], folders: Sequence[str] | None = None) -> None:
        self._parts, self.kind, self.origin = tuple(parts), parts[0].kind, parts[0].origin
        self._prefixes = [encode(folder and f"{folder}/") for folder in folders] if folders else [b""] * len(parts)
        self.path, self.encoding = f"{parts[0].path} and {len(parts) - 1} more", parts[0].encoding
        stamp = " ".join([*(part.names.digest for part in parts), *(folders or ())])
        self._index = index_cache.cached(f"union {self.path} {bool(folders)}", stamp, self._build)
        self.names = Names(self._index)

    @property
    def has_clashes(self) -> bool:
        """Whether two parts have a file of the same name inside a folder, so that one would overwrite the other."""
        return bool(self._index["clashes"][0])

    def _build(self) -> dict[str, Array]:
        members = [
            (self._prefixes[number] + p.names.raw(k), number, k)
            for number, p in enumerate(self._parts)
            for k in range(len(p.names))
        ]
        names, parts, positions = zip(*sorted(members), strict=True)
        clashes = any(a == b and b"/" in a[:-1] and not a.endswith(b"/") for a, b in itertools.pairwise(names))
        return pack_names(names) | {
            "parts": np.array(parts, np.uint32),
            "positions": np.array(positions, np.uint32),
            "clashes": np.array([clashes]),
        }

    def _located(self, position: int) -> tuple[Store, int]:
        return self._parts[self._index["parts"].item(position)], self._index["positions"].item(position)

    def read_at(self, position: int) -> bytes:
        part, place = self._located(position)
        return part.read_at(place)

    def head(self, position: int, count: int) -> bytes:
        part, place = self._located(position)
        return part.head(place, count)

    def window(self, position: int) -> Window | None:
        part, place = self._located(position)
        return part.window(place)

    def stamp(self, positions: Array) -> str:
        parts, places = self._index["parts"][positions], self._index["positions"][positions].astype(np.int64)
        return "".join(part.stamp(places[parts == number]) for number, part in enumerate(self._parts))

    def storage_order(self, position: int) -> tuple[int, ...]:
        part, place = self._located(position)
        return self._index["parts"].item(position), *part.storage_order(place)

    def where(self, name: str) -> str:
        position = self.names.find(name)
        if position is None:
            return f"{self.path}: {name}"
        part, place = self._located(position)
        return part.where(part.names[place])
