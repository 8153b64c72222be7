"""WebDataset shards, MaskDiT's latent shards among them.

Files form a record when their names agree up to the first dot after the last slash.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels, channels_last
from viewgrain.core.decompressing import decompressed
from viewgrain.core.errors import DataError
from viewgrain.core.fields.raster import Raster
from viewgrain.core.inference import typed_view
from viewgrain.core.text import decode_text, parse_json
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.diagnostics import Diagnostics
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.files.names import PICTURES, is_picture
from viewgrain.grain_sources.layouts import masks, values
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_PICKLES = ("pyd", "pickle", "pkl")
_INTEGERS = ("cls", "cls2", "class", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")
_GZIP = ".gz"
_SIDE_FILES = ("_stats", "classes")
_KNOWN = (*_PICKLES, *_INTEGERS, *_TEXTS, "json", "npy", "latent")


def _split(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, _, extension = file.partition(".")
    return folder + slash + stem, extension.lower()


def _main_field(extension: str) -> str | None:
    kind = extension.removesuffix(_GZIP)
    return "image" if is_picture(f".{kind}") and "." not in kind else {"cls": "label", "latent": "moments"}.get(kind)


def detect(store: Store) -> bool | Fit:
    records: dict[str, list[str]] = {}
    for key, extension in map(_split, store.names.sample()):
        records.setdefault(key, []).append(extension)
    grouped = [kinds for kinds in records.values() if len(kinds) > 1 and not any(k[:1].isdigit() for k in kinds)]
    if 2 * len(grouped) < len(records) or not grouped:
        return any(kinds == ["latent"] for kinds in records.values())
    extensions = {extension.removesuffix(_GZIP) for kinds in grouped for extension in kinds}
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
    fits = bool(extensions & set(_KNOWN) or (is_regular and any("." in extension for extension in extensions)))
    return fits and Fit(Evidence.NAMES, LAYOUT.sign)


def _offers(store: Store, name: str) -> list[dict[str, Any]]:
    key, extension = _split(name)
    return [{}] if extension == "npy" or (extension in _KNOWN and len(store.names.starting_with(f"{key}.")) > 1) else []


def open(store: Store, *, channels: Channels = None) -> Source:
    """Takes this option of `vg.open`.

    Args:
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
    """
    return _Records(store, channels)


def _build(store: Store) -> dict[str, Array]:
    parts = ((*_split(name), member) for member, name in enumerate(store.names) if not is_paperwork(name))
    files = _without_side_files(sorted((part for part in parts if part[1]), key=operator.itemgetter(0)))
    starts = [i for i, (key, _, _) in enumerate(files) if i == 0 or key != files[i - 1][0]]
    counts = collections.Counter(map(operator.itemgetter(1), files))
    images = sum(count for extension, count in counts.items() if _main_field(extension) == "image")
    of_masks = {f"mask{ending}" for ending in PICTURES}
    mask_files = np.array([member for _, extension, member in files if extension in of_masks], np.int64)
    of_captions = {extension for extension in counts if f".{extension}".endswith(".txt")}
    captioned = {key for key, extension, _ in files if extension in of_captions}
    bare = {key for key, _, _ in files} - captioned if len(starts) <= 2 * len(captioned) else set()
    doubts = [f"{len(bare):,} record(s) have no .txt file, as others do, such as {min(bare)!r}."] if bare else []
    return {
        "has_images": np.array([2 * images > len(starts)]),
        "doubts": pack_text(doubts),
        "form": np.array(masks.survey(store, mask_files, 32)),
        "members": np.array([member for _, _, member in files], np.uint32),
        "starts": np.array([*starts, len(files)], np.uint32),
    }


class _Records(values.GroupedFiles):
    def __init__(self, store: Store, channels: Channels) -> None:
        super().__init__(store, store.cached("webdataset records", lambda: _build(store)))
        self._channels = channels

    def describe(self) -> Catalog:
        return super().describe().amended(diagnostics=Diagnostics(tuple(unpack_text(self._index["doubts"]))))

    def name(self, index: int) -> str:
        return _split(super().name(index))[0]

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        files = {member: self._store.names[member] for member in self._members(index)}
        if self.wanted is not None and "txt" not in self.wanted and len(files) > 1:  # It may cost a request.
            files = {member: file for member, file in files.items() if _split(file)[1] != "txt"}
        entries = [(file, *self._field(member, file)) for member, file in files.items()]
        names = [name for _, name, _ in entries]
        for file, name, value in entries:
            if names.count(name) > 1 and not isinstance(value, Raster):  # `left.json` beside `left.jpg` is not `left`.
                name = _split(file)[1].removesuffix(_GZIP)
            if name in fields:
                raise DataError(self._store.where(file), f"its record has another file for {name!r}", "Rename one.")
            fields[name] = value
        if not self._index["has_images"].item():  # Otherwise no other picture may stand in for a missing one.
            fields = values.with_main_image(fields)
        return typed_view(fields, self._store.where(entries[0][0]), self.wanted)

    def _field(self, member: int, file: str) -> tuple[str, Any]:
        where, extension = self._store.where(file), _split(file)[1]
        load: Callable[[], Any] = functools.partial(self._store.read_at, member)
        if extension.endswith(_GZIP):
            extension, load = extension.removesuffix(_GZIP), functools.partial(_gunzipped, load, where)
        name, _, kind = extension.rpartition(".")
        if is_picture(f".{kind}"):
            name = name or "image"
            if name == "mask":
                load = functools.partial(masks.conformed, load, masks.Form(*self._index["form"].tolist()), where)
            return name, values.raster(name, load, where)
        data = load()
        if kind == "latent":
            moments = values.unpickled(data, where)
            if getattr(moments, "ndim", 0) != 3:
                raise DataError(where, "it is not an array of shape (C, H, W)", "Write the shard again.")
            return name or "moments", np.moveaxis(moments, 0, -1)
        value = _decoded(kind, data, where, self._store.encoding)
        if kind in ("npy", *_PICKLES):
            value = channels_last(name, value, where, self._channels)
        return name or ("label" if kind == "cls" else kind), value


def _without_side_files(files: list[tuple[str, str, int]]) -> list[tuple[str, str, int]]:
    """Drops files that are alone in their record and are of another kind or folder, if most files are grouped."""
    sizes = collections.Counter(map(operator.itemgetter(0), files))
    lone = [file for file in files if sizes[file[0]] == 1]
    if not lone or 2 * len(lone) > len(files):
        return files
    grouped = {(key.rpartition("/")[0], extension) for key, extension, _ in files if sizes[key] > 1}
    folders, extensions = map(set, zip(*grouped, strict=True))
    beside = {
        member
        for key, extension, member in lone
        if not _main_field(extension)
        and (key.rpartition("/")[0] not in folders or extension not in extensions or key.endswith(_SIDE_FILES))
    }
    return [file for file in files if file[2] not in beside]


def _gunzipped(load: Callable[[], bytes], where: str) -> bytes:
    return decompressed(load(), where)


def _decoded(kind: str, data: bytes, where: str, encoding: str | None) -> Any:
    if kind in _INTEGERS:
        return values.integer(decode_text(data, where, encoding).encode(), where)
    if kind in _PICKLES:
        return values.unpickled(data, where)
    if kind == "npy":
        return values.npy(data, where)
    if kind == "json":
        return parse_json(data, where, encoding)
    return decode_text(data, where, encoding) if kind in _TEXTS else data


LAYOUT = Layout(
    "webdataset",
    detect,
    open,
    sign="its files come in groups of one stem",
    splits_come_first=True,
    refines=("captions", "pairs", "label_file", "record_files"),
    offers=_offers,
)
