"""Pictures with no labels: a flat folder, or an LMDB of them by name. Also what other picture layouts share."""

from __future__ import annotations

import functools
import logging
import re

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import plain_text
from viewgrain.core.fields.image import Image
from viewgrain.core.view import View
from viewgrain.grain_sources.files.index_cache import Index, unpack_text
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.source import Source, label_field
from viewgrain.grain_sources.stores.lmdb import METADATA_KEYS
from viewgrain.grain_sources.stores.store import Store

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|citation|credits)((\.\w+)?\.(txt|md|rst|cff|html|pdf))?", re.IGNORECASE
)
_PLAIN_WORDS = re.compile(r"[A-Za-z_-]+(\.(txt|json))?")

_log = logging.getLogger("viewgrain")


def is_picture(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_paperwork(name: str) -> bool:
    """Whether a file describes a dataset and is no part of it."""
    return name in METADATA_KEYS or _PAPERWORK.fullmatch(name) is not None


def detect(store: Store) -> bool:
    if store._kind == "lmdb":
        return any(is_encoded_picture(store.read(key)) for key in store.names.sample(8) if key not in METADATA_KEYS)
    return any(map(is_picture, store.names))


def open(store: Store) -> Source:
    def build() -> dict[str, Array]:
        if store._kind != "lmdb":
            return {"members": picture_members(store)}
        keys = sorted((natural_order(key), k) for k, key in enumerate(store.names) if not is_metadata(store, key))
        return {"members": np.array([member for _, member in keys], np.uint32)}

    return PictureFiles(store, store._cached("pictures", build))


def is_metadata(store: Store, key: str) -> bool:
    """An LMDB key such as `length` or `classes`: a plain word whose value is no picture."""
    return key in METADATA_KEYS or (_PLAIN_WORDS.fullmatch(key) is not None and not is_encoded_picture(store.read(key)))


def picture_members(store: Store) -> Array:
    return np.flatnonzero(np.fromiter(map(is_picture, store.names), bool, len(store.names))).astype(np.uint32)


def warn(where: str, warning: str) -> None:
    _log.warning("%s", plain_text(f"{where}: {warning}"))


class PictureFiles(Source):
    """One picture a record.

    The index has `members`, and optionally `labels`, `vectors` (float labels, flat), `class_names` and `warnings`.
    """

    def __init__(self, store: Store, index: Index) -> None:
        self._store, self._index = store, index
        if "class_names" in index:
            self.class_names = tuple(unpack_text(index["class_names"]))
        for warning in unpack_text(index["warnings"]) if "warnings" in index else ():
            warn(store.path, warning)

    def __len__(self) -> int:
        return len(self._index["members"])

    def name(self, index: int) -> str:
        return self._store.names[int(self._index["members"].item(index))]

    def _listed_labels(self) -> Array | None:
        return self._index.get("labels")

    def _picture(self, member: int) -> bytes | Array:
        return self._store.read_at(member)

    def read(self, index: int) -> View:
        load = functools.partial(self._picture, self._index["members"].item(index))
        fields: dict[str, object] = {"image": Image(load, origin=self._store.where(self.name(index)))}
        if "labels" in self._index:
            fields |= label_field(self._index["labels"][index])
        elif "vectors" in self._index:
            fields["label"] = self._index["vectors"].reshape(len(self), -1)[index].copy()
        return View.of(fields)
