"""Unlabelled pictures in a flat folder or an LMDB, and the source class that other picture layouts share."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import Picture, is_encoded_picture
from viewgrain.core.errors import DataError, Undecodable, warn
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster, RasterData, Stored, shows_one_frame
from viewgrain.core.inference import typed_view
from viewgrain.core.splits import as_ranges
from viewgrain.core.view import View
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import DETAILS, NAMES, Catalog, Column, common_names
from viewgrain.grain_sources.diagnostics import Diagnostics
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import PICTURES, Names, is_picture, natural_order
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import LEFT_OUT, Evidence, Layout
from viewgrain.grain_sources.layouts.pictures.folders import is_in_a_shard
from viewgrain.grain_sources.source import Source, label_field
from viewgrain.grain_sources.stores import hashes
from viewgrain.grain_sources.stores.lmdb import METADATA_KEYS
from viewgrain.grain_sources.stores.store import Store

_REASONS = {"left_out": LEFT_OUT, "other masks": "masks of another kind, which masks= chooses"}
_PLAIN_WORDS = re.compile(r"[A-Za-z_-]+(\.(txt|json))?")


def detect(store: Store) -> bool:
    if store.kind == "lmdb":
        return any(is_encoded_picture(store.read(key)) for key in store.names.sample(8) if key not in METADATA_KEYS)
    return has_pictures(store)


def has_pictures(store: Store) -> bool:
    return any(map(is_picture, store.names[:8])) or bool(store.names.ending_with(PICTURES).any())


def open(store: Store) -> Source:
    def build() -> dict[str, Array]:
        if store.kind != "lmdb":
            members = picture_members(store)
            shards = [name for name in map(store.names.__getitem__, members[:1].tolist()) if is_in_a_shard(name)]
            notes = [f"Numbered folders, as of {name!r}, are classes with layout='class_folders'." for name in shards]
            return {"members": members, "notes": pack_text(notes)}
        keys = sorted((natural_order(key), k) for k, key in enumerate(store.names) if not is_metadata(store, key))
        members = np.array([member for _, member in keys], np.uint32)
        return {"members": members, "also_read": np.delete(np.arange(len(store.names)), members)}

    return PictureFiles(store, store.cached("pictures", build))


def is_metadata(store: Store, key: str) -> bool:
    """Returns whether an LMDB key is a plain word whose value is not a picture, such as `length` or `classes`."""
    return key in METADATA_KEYS or (_PLAIN_WORDS.fullmatch(key) is not None and not is_encoded_picture(store.read(key)))


def picture_members(store: Store) -> Array:
    return np.flatnonzero(store.names.ending_with(PICTURES)).astype(np.uint32)


class _BesideMask(Stored):
    _is_upright = False

    def __init__(self, data: RasterData, mask: Raster) -> None:
        self.given, self._mask = data, mask

    def picture(self) -> Picture:
        picture = super().picture()
        if picture.orientation != 1:
            self.parsed = None  # The mask may be refused.
            self._is_upright = picture.orientation > 4 and not shows_one_frame(self._mask.size, picture.size)
            self.parsed, picture.orientation = picture, picture.orientation if self._is_upright else 1
        return picture

    def keeps_exif(self) -> bool:
        with contextlib.suppress(DataError, Undecodable):  # It is reported where the pixels are needed.
            self.picture()
        return self._is_upright


def beside(image: Image, mask: Raster) -> Image:
    """Returns a picture as stored, unless its mask fits only the upright one. Neither file is read here."""
    return image.replace(stored=_BesideMask(image.stored.given, mask))


class LeftOut(DataError):
    """A picture is no record, because it lacks what the others have."""


def incomplete(members: Sequence[int] | Array, kept: int, lack: str) -> dict[str, Array]:
    """Returns index entries for pictures that are left out for want of `lack`, which `viewgrain check` lists.

    If they outnumber those `kept`, only a part was meant to be annotated, as in Pascal VOC.
    """
    return {"incomplete": np.array(members, np.uint32), "lack": pack_text(lack)} if len(members) <= kept else {}


def unlabelled(store: Store, members: Sequence[int] | Array, file: str) -> list[str]:
    """Returns a warning, if there are any of these pictures that `file` gives no label."""
    return [f"{len(members):,} picture(s) have no label in {file}, such as {store.names[m]!r}." for m in members[:1]]


class PictureFiles(Source):
    """A source with one picture file for each record.

    The index has `members`, the pictures' positions in the store. It may also have:

    - `labels`, or `vectors` (float labels, flattened), which are -1 or NaN for a record that has none;
    - the entries that `incomplete` gives;
    - `also_read`, `left_out` and `other masks`, the positions of other files that are read, or are skipped;
    - `class_names`, `splits`, `warnings`, `doubts` and `notes`, as packed text;
    - `fields_text` and `fields_ends`, each record's other fields as JSON, and `rasters`, those that are pictures.
    """

    def __init__(self, store: Store, index: Index) -> None:
        self.store, self._index = store, index
        for warning in self._text("warnings"):
            warn(store.path, warning)

    def __len__(self) -> int:
        return len(self._index["members"])

    def name(self, index: int) -> str:
        return self.store.names[int(self._index["members"].item(index))]

    def _text(self, name: str) -> Any:
        return unpack_text(self._index[name]) if name in self._index else ()

    def describe(self) -> Catalog:
        checks = (functools.partial(_incomplete, self.store, self._index),) * ("incomplete" in self._index)
        return Catalog(
            len(self),
            class_names=tuple(self._text("class_names")),
            columns=self._index.some("labels") | _hashes(self.store, self._index),
            splits=as_ranges(dict(self._text("splits"))),
            diagnostics=Diagnostics(tuple(self._text("doubts")), tuple(self._text("notes")), checks),
            files=functools.partial(_files, self.store, self._index),
        )

    def with_vectors(self, class_names: Sequence[str]) -> PictureFiles:
        """Returns a copy whose labels are vectors over `class_names`, which must include its own classes."""
        places = np.array(list(map(class_names.index, self.class_names)))
        vectors = np.zeros((len(self), len(class_names)), np.float32)
        if "labels" in self._index:
            vectors[np.arange(len(self)), places[self._index["labels"]]] = 1
            vectors[self._index["labels"] < 0] = np.nan
        else:
            vectors[:, places] = self._index["vectors"].reshape(len(self), -1)
        arrays = {name: self._index[name] for name in self._index.names - {"labels"}}
        other = self.amended()
        other._index = Index(arrays | {"vectors": vectors.ravel(), "class_names": pack_text(class_names)})
        return other

    def picture(self, member: int) -> RasterData:
        return functools.partial(self.store.read_at, member)

    def read(self, index: int) -> View:
        load = self.picture(self._index["members"].item(index))
        fields: dict[str, object] = {"image": Image(load, origin=self.store.where(self.name(index)))}
        if "labels" in self._index:
            fields |= label_field(self._index["labels"][index])
        elif "vectors" in self._index:
            vector = self._index["vectors"].reshape(len(self), -1)[index]
            fields |= {} if math.isnan(vector.item(0)) else {"label": vector.copy()}
        if "fields_text" in self._index:
            return typed_view(fields | self._other_fields(index), self.store.where(self.name(index)))
        return View.of(fields)

    def _other_fields(self, index: int) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(Names(self._index, prefix="fields")[index])
        for name in filter(fields.__contains__, self._text("rasters")):
            load, where = self.picture(fields[name]), self.store.names[fields[name]]
            fields[name] = values.raster(name, load, self.store.where(where))
        return fields


def with_common_vectors(parts: Sequence[Source], where: str = "") -> Sequence[Source]:
    """Gives all splits label vectors over the same classes, if any of them has vectors."""
    files = [part for part in parts if isinstance(part, PictureFiles) and part._index.some("labels", "vectors")]
    named = [part for part in files if part.class_names]
    if len(named) < 2 or all("labels" in part.catalog.columns for part in named):
        return parts
    union = common_names(part.catalog for part in named)
    return [part.with_vectors(union) if isinstance(part, PictureFiles) and part in named else part for part in parts]


def _hashes(store: Store, index: Index) -> dict[str, Column]:
    """Returns the columns that the fingerprint needs. Like `_files`, they must not hold the source."""

    def names(rows: Array) -> Array:
        return hashes.of_names(store, index["members"][rows])

    def details(rows: Array) -> Array:
        texts = [""] * len(rows)
        if "fields_text" in index:
            fields, rasters = Names(index, prefix="fields"), unpack_text(index["rasters"]) if "rasters" in index else ()
            records = (json.loads(fields[row]) for row in rows.tolist())
            texts = [
                repr(each | {name: store.names[each[name]] for name in rasters if name in each}) for each in records
            ]
        if "vectors" in index:
            vectors = index["vectors"].reshape(len(index["members"]), -1)[rows]
            texts = [text + vector.tobytes().hex() for text, vector in zip(texts, vectors, strict=True)]
        return digests.of_texts(texts)

    wanted = {NAMES: names} | ({DETAILS: details} if index.some("fields_text", "vectors") else {})
    return {name: hashes.column(store, index, name, len(index["members"]), each) for name, each in wanted.items()}


def _incomplete(store: Store, index: Index) -> Iterator[DataError]:
    cause = f"it has no {unpack_text(index['lack'])}, and is left out"
    for member in index["incomplete"].tolist():
        yield LeftOut(store.where(store.names[member]), cause, "Add that, or remove the picture.")


def _files(store: Store, index: Index) -> dict[str, Array]:
    """Returns a catalog's `files`.

    This is not a method, because a catalog that held its source would keep an LMDB open until the next garbage
    collection.
    """
    read = np.concatenate(list(index.some("members", "also_read").values()))
    unread = {_REASONS[name]: store.in_top(members) for name, members in index.some(*_REASONS).items()}
    return {"": store.in_top(read)} | unread


LAYOUT = Layout(
    "pictures",
    detect,
    open,
    sign="it has pictures, and nothing that labels them",
    evidence=Evidence.ANY_TREE,
)
