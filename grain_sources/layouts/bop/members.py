"""The files that a BOP index refers to by number: those of its store, then those inside its shards."""

from __future__ import annotations

import array
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.rle import decode_rle
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.text import decode_text, parse_json
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.bop.tables import ABSENT, InstanceFile
from viewgrain.grain_sources.stores.store import Store

_COLUMNS = ("inner_shards", "inner_starts", "inner_sizes", "inner_name_ends")
# COCO's RLE strings have no quotes or braces, so this finds each entry, and only the wanted one is parsed.
_ENTRY = re.compile(r'"(\d{1,9})"\s*:\s*(?=\{)', re.ASCII)
_REMEDY = "Copy or write it again."


class Members:
    """Stores the offsets of files inside shards, so that later opens and workers need not list any shard."""

    def __init__(self, store: Store, shards: Mapping[int, File], index: Index | None = None) -> None:
        """Starts empty if there is no `index`, for `add` to fill."""
        self.store, self.shards, self._first_inner = store, shards, len(store.names)
        self._tables: Any = index or {name: array.array("q") for name in _COLUMNS} | {"inner_names": bytearray()}

    def add(self, shard: int, inside: Store, position: int) -> int:
        """Adds a file of the shard `inside`, whose own store position is `shard`, and returns the file's number."""
        if (window := inside.window(position)) is None:
            inside.read_at(position)  # It is a broken link, so this raises an error that names it.
        assert window is not None
        self._tables["inner_names"] += window.where.removeprefix(self.shards[shard]).encode(errors="replace")
        row = shard, window.start, window.size, len(self._tables["inner_names"])
        for name, value in zip(_COLUMNS, row, strict=True):
            self._tables[name].append(value)
        return self._first_inner + len(self._tables["inner_shards"]) - 1

    def arrays(self) -> dict[str, Array]:
        return {name: np.asarray(table) for name, table in self._tables.items()}

    def is_in_store(self, members: Array) -> Array:
        """Returns which of `members` are the store's own files, and neither absent nor inside a shard."""
        return np.asarray((members != ABSENT) & (members < self._first_inner))

    def shard_numbers(self, members: Array) -> Array:
        """Returns each member's shard, as its store position plus 1, or 0 for the store's own files."""
        inner = self._tables["inner_shards"][np.maximum(members - self._first_inner, 0)]
        return np.where(self.is_in_store(members), 0, inner + 1)

    def file(self, member: int) -> tuple[Callable[[], bytes], str]:
        """Returns a function that reads the member, and its path for messages."""
        if (row := member - self._first_inner) < 0:
            return functools.partial(self.store.read_at, member), self.store.where(self.store.names[member])
        shard, start, size, name_end = (int(self._tables[name][row]) for name in _COLUMNS)
        name = bytes(self._tables["inner_names"][self._tables["inner_name_ends"][row - 1] if row else 0 : name_end])
        return functools.partial(self.shards[shard].read, start, size), self.shards[shard] + name.decode()

    def image(self, member: int) -> Image:
        read, where = self.file(member)
        return Image(read, exif=False, origin=where)

    def of_instance(self, member: int, place: int, count: int, image: Image) -> InstanceFile | None:
        """Returns the file of instance `place` of the `count` in `image`. A JSON file holds all their masks."""
        if member == ABSENT:
            return None
        read, where = self.file(member)
        if where.endswith(".json"):
            return functools.partial(_listed_mask, read, where, place, count, image), where
        return read, where


def _listed_mask(read: Callable[[], bytes], where: str, place: int, count: int, image: Image) -> Array:
    """Decodes the mask of instance `place` of `count`, as 0 or 255, from a file of `{"<instance>": COCO RLE}`."""
    text = decode_text(data := read(), where)
    starts = {int(match[1]): match.end() for match in _ENTRY.finditer(text)}
    # If one is missing, the others may have been renumbered, so none can be trusted.
    if missing := set(range(count)) - starts.keys():
        parse_json(data, where)
        raise DataError(where, f"it has no mask for instance {min(missing)} of the {count} in gt.json", _REMEDY)
    with blaming(where, f"the mask of instance {place} is not COCO RLE", _REMEDY):
        is_set = decode_rle(parse_json(text[starts[place] : text.find("}", starts[place]) + 1 or None].encode(), where))
    if is_set.shape != image.size:
        cause = f"the mask of instance {place} has the size {list(is_set.shape)}, and its picture {list(image.size)}"
        raise DataError(where, cause, "Write it again, with the picture's height and width.")
    return is_set * np.uint8(255)
