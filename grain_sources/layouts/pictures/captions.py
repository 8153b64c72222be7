"""Pictures with a caption each, in a file of the same stem: img2dataset's folders, or `captions/` beside `images/`."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.text import decode_text, parse_json
from viewgrain.core.view import View
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, picture_members
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_FIELDS = {"txt": (".txt", ".caption", ".TXT"), "json": (".json",)}
_ABSENT = -1


def _caption_folders(store: Store) -> list[str]:
    return [
        name for name in ("captions", "caption", "texts", "text", "prompts") if store.names.starting_with(f"{name}/")
    ]


def _beside(store: Store, picture: str, endings: tuple[str, ...], others: list[str]) -> Iterator[int]:
    """Yields the positions of the files with a picture's stem and one of `endings`, in its folder or in `others`."""
    stem = picture.rpartition(".")[0]
    stems = [stem, picture, *(f"{folder}/{stem.partition('/')[2] or stem}" for folder in others)]
    found = (store.names.find(stem + ending) for stem in stems for ending in endings)
    return (member for member in found if member is not None)


def detect(store: Store) -> bool:
    names = [*store.names.sample(16), *store.names.spaced(16)]
    pictures, others = list(filter(is_picture, names)), _caption_folders(store)
    if not (pictures and (others or any(name.endswith((".txt", ".caption", ".json")) for name in names))):
        return False
    classes = set(filter(None, map(folders.class_of, pictures)))
    is_sharded = folders.are_shards(pictures) or any(name.endswith("_stats.json") for name in names)
    if len(classes) > 1 and not is_sharded:
        return False
    endings = _FIELDS["txt"] + _FIELDS["json"] * is_sharded
    return 2 * sum(bool(list(_beside(store, name, endings, others))) for name in pictures) >= len(pictures)


def offers(store: Store, name: str) -> list[dict[str, Any]]:
    return [{}] if name.endswith((*_FIELDS["txt"], *_FIELDS["json"])) else []


def open(store: Store) -> Source:
    return _Captioned(store, store.cached("captions and splits", lambda: _build(store)))


def _build(store: Store) -> dict[str, Array]:
    members, others = picture_members(store), _caption_folders(store)
    names = [store.names[member] for member in members.tolist()]
    index, warnings = {"members": members, "also_read": members[:0]}, []
    for field, endings in _FIELDS.items():
        found = np.array([next(_beside(store, name, endings, others), _ABSENT) for name in names], np.int64)
        lacking = np.flatnonzero(found == _ABSENT)
        if len(lacking) < len(names) * (1 if field == "txt" else 0.5):
            index |= {field: found, "also_read": np.append(index["also_read"], np.delete(found, lacking))}
            warnings += [
                f"{len(lacking):,} picture(s) have no {endings[0]} file, and so no {field!r}, such as {names[first]!r}."
                for first in lacking[:1]
            ]
    if not index.keys() & _FIELDS.keys():
        raise DataError(store.path, "no picture has a .txt file of the same stem", "Name them as 7.jpg and 7.txt.")
    is_sharded = folders.are_shards(names) or store.names.ending_with(["_stats.json"]).any()
    labels = {} if is_sharded else folders.labels(names)
    splits = folders.splits(split for split, _ in folders.meanings(names))
    return index | labels | splits | {"warnings": pack_text(warnings)}


class _Captioned(PictureFiles):
    _wanted = tuple(_FIELDS)

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._wanted = tuple(field for field in self._wanted if field in fields)
        return narrow

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        for field, members in self._index.some(*self._wanted).items():
            if (member := members.item(index)) != _ABSENT:
                file = self.store.read_at(member), self.store.where(self.store.names[member]), self.store.encoding
                fields[field] = decode_text(*file).strip() if field == "txt" else parse_json(*file)
        return super().read(index).replace(fields)


LAYOUT = Layout(
    "captions",
    detect,
    open,
    sign="its pictures have captions of the same stems",
    refines=("label_file",),
    offers=offers,
    splits_come_first=True,
    evidence=Evidence.NAMES,
)
