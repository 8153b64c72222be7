"""Pictures with no labels: a flat folder, or an LMDB of them by name. Also what other picture layouts share."""

from __future__ import annotations

import functools
import re

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import warn
from viewgrain.core.fields.image import Image
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import Index, unpack_text
from viewgrain.grain_sources.files.names import is_picture, natural_order
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.source import CatalogSource, Source, label_field
from viewgrain.grain_sources.stores.lmdb import METADATA_KEYS
from viewgrain.grain_sources.stores.store import Store

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|citation|credits)((\.\w+)?\.(txt|md|rst|cff|html|pdf))?", re.IGNORECASE
)
_PLAIN_WORDS = re.compile(r"[A-Za-z_-]+(\.(txt|json))?")


def is_paperwork(name: str) -> bool:
    """Whether a file describes a dataset and is no part of it."""
    return name in METADATA_KEYS or _PAPERWORK.fullmatch(name) is not None


def detect(store: Store) -> bool:
    if store.kind == "lmdb":
        return any(is_encoded_picture(store.read(key)) for key in store.names.sample(8) if key not in METADATA_KEYS)
    return any(map(is_picture, store.names))


def open(store: Store) -> Source:
    def build() -> dict[str, Array]:
        if store.kind != "lmdb":
            return {"members": picture_members(store)}
        keys = sorted((natural_order(key), k) for k, key in enumerate(store.names) if not is_metadata(store, key))
        return {"members": np.array([member for _, member in keys], np.uint32)}

    return PictureFiles(store, store.cached("pictures", build))


def is_metadata(store: Store, key: str) -> bool:
    """An LMDB key such as `length` or `classes`: a plain word whose value is no picture."""
    return key in METADATA_KEYS or (_PLAIN_WORDS.fullmatch(key) is not None and not is_encoded_picture(store.read(key)))


def picture_members(store: Store) -> Array:
    return np.flatnonzero(np.fromiter(map(is_picture, store.names), bool, len(store.names))).astype(np.uint32)


class PictureFiles(CatalogSource):
    """One picture a record.

    The index has `members`, and optionally `labels`, `vectors` (float labels, flat), `class_names` and `warnings`.
    """

    def __init__(self, store: Store, index: Index) -> None:
        self.store, self._index = store, index
        for warning in unpack_text(index["warnings"]) if "warnings" in index else ():
            warn(store.path, warning)

    def __len__(self) -> int:
        return len(self._index["members"])

    def name(self, index: int) -> str:
        return self.store.names[int(self._index["members"].item(index))]

    def describe(self) -> Catalog:
        names = unpack_text(self._index["class_names"]) if "class_names" in self._index else ()
        return Catalog(len(self), class_names=tuple(names), columns=self._index.some("labels"))

    def picture(self, member: int) -> bytes | Array:
        return self.store.read_at(member)

    def read(self, index: int) -> View:
        load = functools.partial(self.picture, self._index["members"].item(index))
        fields: dict[str, object] = {"image": Image(load, origin=self.store.where(self.name(index)))}
        if "labels" in self._index:
            fields |= label_field(self._index["labels"][index])
        elif "vectors" in self._index:
            fields["label"] = self._index["vectors"].reshape(len(self), -1)[index].copy()
        return View.of(fields)


LAYOUT = Layout("pictures", detect, open, is_fallback=True)
