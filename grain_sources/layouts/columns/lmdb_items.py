"""An LMDB with a record under each key, of any form: a pickled or MessagePack dict, or bytes for `decode=`."""

from __future__ import annotations

import re

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels
from viewgrain.core.errors import DataError, plain_text
from viewgrain.core.inference import typed_view
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import NAMES, Catalog
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns import numbered_keys
from viewgrain.grain_sources.layouts.columns.decoded import Decode, Decoded
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores import hashes
from viewgrain.grain_sources.stores.lmdb import METADATA_KEYS
from viewgrain.grain_sources.stores.store import Store

_PROBES = 5
_PLAIN_WORDS = re.compile(r"[A-Za-z_-]+")


def detect(store: Store) -> bool:
    return store.kind == "lmdb" and _packing(store) is not None


def open(store: Store, *, channels: Channels = None, decode: Decode | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
        decode: A function from a value's bytes to a dict or a view.
    """
    if store.kind != "lmdb":
        remedy = "decode= is for ArrayRecord, TFRecord, LMDB and HDF5 files. If it has some, give them by a pattern."
        raise DataError(store.path, "it holds files, and no records of bytes", remedy)
    if decode is None:
        return _Records(store, _packing(store), channels)
    values.refuse_beside_decode(channels)
    return Decoded(_Records(store, None, None), decode)


def _packing(store: Store) -> str | None:
    def build() -> dict[str, Array]:
        keys = [key for key in store.names.spaced(2 * _PROBES) if key not in METADATA_KEYS]
        return {"packing": pack_text(values.packing_of([store.read(keys[i]) for i in spread(len(keys), _PROBES)]))}

    packing: str | None = unpack_text(store.cached("packing", build)["packing"])
    return packing


def _index(store: Store) -> Index:
    def build() -> dict[str, Array]:
        keys = {member: key for member, key in enumerate(store.names) if key not in METADATA_KEYS}
        # A plain word such as `classes` may be a record's name, unless the length key leaves it out.
        others = {member: key for member, key in keys.items() if not _PLAIN_WORDS.fullmatch(key)}
        keys = others if numbered_keys.stated_count(store, len(others)) == len(others) else keys
        if (stated := numbered_keys.stated_count(store, len(keys))) not in (None, len(keys)):
            remedy = "If a record has several keys, leave decode= and layout= out. If not, write the database again."
            raise DataError(store.path, f"it claims {stated:,} records and has {len(keys):,}", remedy)
        # Binary keys, such as big-endian numbers, are in order already.
        is_text = all(map(str.isprintable, keys.values()))
        members = sorted(keys, key=lambda member: natural_order(keys[member])) if is_text else list(keys)
        return {"members": np.array(members, np.uint32)}

    return store.cached("lmdb_items", build)


class _Records(values.Typing):
    def __init__(self, store: Store, packing: str | None, channels: Channels) -> None:
        self._store, self._index, self._packing, self._channels = store, _index(store), packing, channels

    def __len__(self) -> int:
        return len(self._index["members"])

    def name(self, index: int) -> str:
        return plain_text(self._store.names[self._index["members"].item(index)])

    def describe(self) -> Catalog:
        store, index = self._store, self._index
        names = hashes.column(store, index, NAMES, len(self), lambda r: hashes.of_names(store, index["members"][r]))
        return Catalog(len(self), columns={NAMES: names}, files=store.every_file)

    def record(self, index: int) -> tuple[bytes, str]:
        member = self._index["members"].item(index)
        return self._store.read_at(member), self._store.where(self._store.names[member])

    def read(self, index: int) -> View:
        data, where = self.record(index)
        if self._packing is None:
            return View(data=data)
        return typed_view(values.packed_fields(data, self._packing, where, self._channels), where, self.wanted)


LAYOUT = Layout("lmdb_items", detect, open, sign="its values are dicts", evidence=Evidence.NAMES)
