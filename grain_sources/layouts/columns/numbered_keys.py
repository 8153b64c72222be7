"""An LMDB keyed by numbers: `7`, `00000007` as in SURF's, or families such as `image-007` and `label-007`."""

from __future__ import annotations

import array
import contextlib
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels, channels_last, content_of
from viewgrain.core.errors import DataError
from viewgrain.core.inference import may_be_typed, typed_view
from viewgrain.core.text import decode_text
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.pictures.pictures import is_metadata
from viewgrain.grain_sources.records import pickles
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.lmdb import COUNT_KEYS
from viewgrain.grain_sources.stores.store import Store

_KEY = re.compile(r"(|[^/]*[^\d/])(\d{1,18})([^\d/.]*)", re.ASCII)  # With an extension, a key is a file's name.
_MOST_FAMILIES = 16
_MOST_LACKING = 0.25
ABSENT = -1


def families(store: Store, keys: Iterable[str] | None = None) -> dict[str, tuple[Array, Array]] | None:
    """Groups the keys by pattern, such as `image-#`, into their sorted numbers and their positions in the store.

    Returns None if the keys are not numbered in a few such families.
    """
    found: dict[str, array.array[int]] = {}
    for member, key in enumerate(store.names if keys is None else keys):
        match = _KEY.fullmatch(key)
        if not match and is_metadata(store, key):
            continue
        if not match or len(found) > _MOST_FAMILIES:
            return None
        found.setdefault(f"{match[1]}#{match[3]}", array.array("q")).extend((int(match[2]), member))
    tables = {pattern: np.frombuffer(pairs, np.int64).reshape(-1, 2) for pattern, pairs in found.items()}
    ordered = {pattern: table[np.argsort(table[:, 0])] for pattern, table in tables.items()}
    return {pattern: (table[:, 0], table[:, 1].astype(np.uint32)) for pattern, table in ordered.items()}


def stated_count(store: Store, expected: int | None = None) -> int | None:
    """Returns what the length key says. MessagePack or binary can be told from text only if it is as `expected`."""
    for key in COUNT_KEYS:
        if key in store.names:
            data = store.read(key)
            if expected is not None and (data == msgpack.packb(expected) or _is_binary(data, expected)):
                return expected
            count = values.unpickled(data, store.where(key)) if pickles.looks_pickled(data) else data
            with contextlib.suppress(ValueError, TypeError):
                return int(count)
    return None


def _is_binary(data: bytes, number: int) -> bool:
    return len(data) in (4, 8) and number in (int.from_bytes(data, "little"), int.from_bytes(data, "big"))


def require_alike(store: Store, found: Mapping[str, tuple[Array, Array]], may_lack: float = 0.0) -> Array:
    """Returns the records' numbers. Raises unless there are as many as the length key states, and all families agree.

    A family may lack the share `may_lack` of them, if another has all. Otherwise they could be counted differently.
    """
    everyone = np.unique(np.concatenate([numbers for numbers, _ in found.values()]))
    has_all = any(np.array_equal(numbers, everyone) for numbers, _ in found.values())
    for pattern, (numbers, _) in found.items():
        missing = everyone[:0] if np.array_equal(numbers, everyone) else np.setdiff1d(everyone, numbers)
        if len(numbers) + len(missing) > len(everyone) or len(missing) > has_all * may_lack * len(everyone):
            cause = f"has no key for number {missing[0]}" if len(missing) else "spells one number in two ways"
            raise DataError(store.path, f"the family {pattern} {cause}", "Write the database again.")
    if (stated := stated_count(store, count := len(everyone))) not in (None, count):
        raise DataError(store.path, f"it claims {stated:,} records and has {count:,}", "Write the database again.")
    return everyone


def aligned(store: Store, found: Mapping[str, tuple[Array, Array]]) -> dict[str, Array]:
    """Returns each family's positions in the store by record, with `ABSENT` for a record that lacks its key."""
    everyone = require_alike(store, found, _MOST_LACKING)
    table = {pattern: np.full(len(everyone), ABSENT, np.int64) for pattern in found}
    for pattern, (numbers, members) in found.items():
        table[pattern][everyone.searchsorted(numbers)] = members
    return table


def _index(store: Store) -> Any:
    return store.cached("numbered_keys", lambda: _build(store))


def detect(store: Store) -> bool:
    return store.kind == "lmdb" and bool(families(store, store.names.sample())) and "fields" in _index(store)


def open(store: Store, *, channels: Channels = None) -> Source:
    """Takes this option of `vg.open`.

    Args:
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
    """
    if "fields" not in _index(store):
        raise DataError(store.path, "its keys are not numbered in families", 'Try layout="pictures".')
    return _Records(store, channels)


def _build(store: Store) -> dict[str, Array]:
    found = families(store)
    if not found:
        return {}
    patterns = sorted(found, key=natural_order)
    kinds = {pattern: _kind(store, found[pattern][1]) for pattern in patterns}
    # `cat_1`, `dog_1` are pictures or dicts by name, unless a count says that they are fields of one record.
    are_named = len(found) > 1 and (set(kinds.values()) == {"picture"} or _have_same_fields(store, found))
    if are_named and stated_count(store, count := len(found[patterns[0]][0])) != count:
        return {}
    table = aligned(store, found)

    names = {pattern: re.sub(r"^[\W_]+|[\W_]+$", "", pattern.replace("#", "")) or "data" for pattern in patterns}
    index = {f"members {pattern}": members for pattern, members in table.items()}
    pictures = [p for p in patterns if kinds[p] == "picture" and values.raster_type(p).KIND == "image"]

    def rank(pattern: str) -> tuple[bool, int]:
        """Ranks the candidates for `image` by their names, and then by their sizes."""
        data = store.read_at(found[pattern][1].item(0))
        area = math.prod(codecs.parse(data).size) if codecs.is_encoded_picture(data) else 0
        return values.words(pattern) <= values.IMAGE_WORDS and bool(values.words(pattern)), area

    if pictures:
        names[max(pictures, key=rank)] = "image"
    for pattern in patterns:
        if kinds[pattern] == "bytes" and values.words(pattern) & values.LABEL_WORDS and "labels" not in index:
            names[pattern], kinds[pattern] = "label", "text"
            texts = [b"" if member == ABSENT else store.read_at(member) for member in table[pattern].tolist()]
            if any(texts) and all(re.fullmatch(rb"(0|[1-9]\d{0,8})\s*|", text) for text in texts):
                kinds[pattern], index["labels"] = "label", np.array([int(text or -1) for text in texts], np.int32)
    if len(set(names.values())) < len(names):
        names = {pattern: pattern.replace("#", "") for pattern in patterns}
    return index | {"fields": pack_text([[pattern, names[pattern], kinds[pattern]] for pattern in patterns])}


def _have_same_fields(store: Store, found: Mapping[str, tuple[Array, Array]]) -> bool:
    names = set()
    for data in (store.read_at(members.item(0)) for _, members in found.values()):
        if (packing := values.packing_of([data])) is None:
            return False
        names.add(frozenset(values.as_fields(values.unpacked(data, packing, store.path))))
    return len(names) == 1


def _kind(store: Store, members: Array) -> str:
    stored = [store.read_at(members.item(i)) for i in spread(len(members), 3)]
    if any(map(codecs.is_encoded_picture, stored)):
        return "picture"
    return "pickle" if all(map(pickles.looks_pickled, stored)) else values.packing_of(stored) or "bytes"


class _Records(values.Typing):
    def __init__(self, store: Store, channels: Channels) -> None:
        self._store, self._index, self._channels = store, _index(store), channels
        self._fields: list[list[str]] = unpack_text(self._index["fields"])

    def _members(self, pattern: str) -> Array:
        members: Array = self._index[f"members {pattern}"]
        return members

    def __len__(self) -> int:
        return len(self._members(self._fields[0][0]))

    def name(self, index: int) -> str:
        members = (int(self._members(pattern)[index]) for pattern, _, _ in self._fields)
        return self._store.names[next(member for member in members if member != ABSENT)]

    def describe(self) -> Catalog:
        return Catalog(len(self), columns=self._index.some("labels"), files=self._store.every_file)

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        for pattern, name, kind in self._fields:
            if (member := self._members(pattern).item(index)) == ABSENT:
                continue
            where, load = self._store.where(self._store.names[member]), functools.partial(self._store.read_at, member)
            if kind == "picture":
                fields[name] = values.raster(name, load, where)
            elif kind == "label":
                fields |= {name: label} if (label := self._index["labels"][index]) >= 0 else {}
            elif kind in ("pickle", "msgpack") and len(self._fields) == 1:
                fields = values.packed_fields(load(), kind, where, self._channels)
            elif kind in ("pickle", "msgpack"):
                fields[name] = channels_last(name, values.unpacked(load(), kind, where), where, self._channels)
            elif kind == "text":
                fields[name] = decode_text(load(), where, self._store.encoding)
            elif may_be_typed(name) or content_of(name):
                fields[name] = channels_last(name, values.file_or_array(self._store, member), where, self._channels)
            else:
                fields[name] = load()
        return typed_view(fields, where, self.wanted)


LAYOUT = Layout("numbered_keys", detect, open, sign="its keys are numbered", refines=("webdataset",))
