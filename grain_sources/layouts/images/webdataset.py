"""WebDataset shards, MaskDiT's latent shards among them.

Files form a record when their names agree up to the first dot after the last slash.
"""

from __future__ import annotations

import collections
import functools
import json
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.view import View
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.images.pictures import is_paperwork
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.source import CatalogSource, Source
from viewgrain.grain_sources.stores.store import Store

_PICKLES = ("pyd", "pickle", "pkl")
_INTEGERS = ("cls", "cls2", "class", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")
_KNOWN = (*_PICKLES, *_INTEGERS, *_TEXTS, "json", "npy", "latent")


def _split(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, _, extension = file.partition(".")
    return folder + slash + stem, extension.lower()


def _main_field(name: str) -> str | None:
    extension = _split(name)[1]
    return (
        "image" if is_picture(name) and "." not in extension else {"cls": "label", "latent": "moments"}.get(extension)
    )


def detect(store: Store) -> bool:
    records: dict[str, list[str]] = {}
    for key, extension in map(_split, store.names.sample()):
        records.setdefault(key, []).append(extension)
    grouped = [kinds for kinds in records.values() if len(kinds) > 1 and not any(k[:1].isdigit() for k in kinds)]
    if 2 * len(grouped) < len(records) or not grouped:
        return any(kinds == ["latent"] for kinds in records.values())
    extensions = {extension for kinds in grouped for extension in kinds}
    if extensions & {"cls", "latent"}:
        return True
    # Class folders often keep a caption or a box beside each picture.
    folders = {key.rpartition("/")[0] for key in records} - {""}
    if folders and not any("." in folder for folder in folders) and not extensions & {"npy", *_PICKLES}:
        return False
    # Some tools put a hash between two dots. Real fields have the same names in every record.
    is_regular = (
        len(extensions) <= 2 * max(map(len, grouped)) and len(grouped) > 1 and set(grouped[0]) & set(grouped[1])
    )
    return bool(extensions & set(_KNOWN) or (is_regular and any("." in extension for extension in extensions)))


def open(store: Store) -> Source:
    return _Records(store)


class _Records(CatalogSource):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._index = store.cached("webdataset", self._build)
        self._usual = unpack_text(self._index["usual"])

    def _build(self) -> dict[str, Array]:
        parts = ((*_split(name), member) for member, name in enumerate(self._store.names) if not is_paperwork(name))
        files = sorted((key, member) for key, extension, member in parts if extension)
        starts = [i for i, (key, _) in enumerate(files) if i == 0 or key != files[i - 1][0]]
        counts = collections.Counter(_main_field(self._store.names[member]) for _, member in files)
        return {
            "usual": pack_text([field for field, count in counts.items() if field and 2 * count > len(starts)]),
            "members": np.array([member for _, member in files], np.uint32),
            "starts": np.array([*starts, len(files)], np.uint32),
        }

    def __len__(self) -> int:
        return len(self._index["starts"]) - 1

    def _members(self, index: int) -> list[int]:
        start, stop = self._index["starts"][index : index + 2]
        members: list[int] = self._index["members"][start:stop].tolist()
        return members

    def name(self, index: int) -> str:
        return _split(self._store.names[self._members(index)[0]])[0]

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        for member in self._members(index):
            file = self._store.names[member]
            name, value = self._field(member, file)
            if name in fields:
                raise DataError(self._store.where(file), f"its record has another file for {name!r}", "Rename one.")
            fields[name] = value
        if missing := [name for name in self._usual if name not in fields]:
            where = self._store.where(self.name(index))
            raise DataError(
                where, f"the record has no {missing[0]}, as the others do", "Restore it, or remove the rest."
            )
        return View(values.with_main_image(fields))

    def _field(self, member: int, file: str) -> tuple[str, Any]:
        where = self._store.where(file)
        name, _, kind = _split(file)[1].rpartition(".")
        if is_picture(file):
            name = name or "image"
            return name, values.raster(name, functools.partial(self._store.read_at, member), where)
        data = self._store.read_at(member)
        if kind == "latent":
            moments = values.unpickled(data, where)
            if getattr(moments, "ndim", 0) != 3:
                raise DataError(where, "it is not an array of shape (C, H, W)", "Write the shard again.")
            return name or "moments", np.moveaxis(moments, 0, -1)
        return name or ("label" if kind == "cls" else kind), _decoded(kind, data, where)


def _decoded(kind: str, data: bytes, where: str) -> Any:
    if kind in _INTEGERS:
        return values.integer(data, where)
    if kind in _PICKLES:
        return values.unpickled(data, where)
    if kind == "npy":
        return values.npy(data, where)
    try:
        return json.loads(data) if kind == "json" else data.decode() if kind in _TEXTS else data
    except (ValueError, RecursionError) as error:
        raise DataError(where, f"it cannot be read ({error})", "Correct or remove it.") from None


LAYOUT = Layout("webdataset", detect, open, splits_come_first=True)
