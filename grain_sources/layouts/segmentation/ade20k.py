"""ADE20K: the benchmark of 150 classes, and the full release, which numbers its classes differently."""

from __future__ import annotations

import contextlib
import functools
import re

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.mask import Mask
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.layouts.annotations import table
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.segmentation import named
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_STEM = r"(ADE_[a-z]+_\d+)"
_BENCHMARK, _FULL = rf"annotations/(?:[^/]+/)?{_STEM}\.png", rf"{_STEM}_seg\.png"
_CLASSES, _FILL, _WIDE_FILL = 150, 255, 65535
_MOST_CLASSES = (255 // 10 + 1) * 256
_TABLE = np.array([_FILL, *range(_CLASSES)], np.uint8)


def detect(store: Store) -> bool:
    return any(re.search(_STEM, name) for name in store.names.spaced(64)) and bool(len(_index(store)["also_read"]))


def open(store: Store) -> Source:
    index = _index(store)
    if "both" in index:
        cause = "it holds ADE20K's benchmark and its full release, which number their classes differently"
        roots = " or ".join(f"root={folder!r}" for folder in unpack_text(index["both"]))
        raise DataError(store.path, cause, f"Pass {roots}.")
    if not len(index["also_read"]):
        raise DataError(store.path, "no ADE_<split>_<number>.jpg has a mask", "Check the path and layout=.")
    is_full = store.names[index["also_read"].item(0)].endswith("_seg.png")
    # The full release's names take a pass over its JSON files, so those are not checked for changes.
    names = store.cached("ade20k names", lambda: _names_in_json(store)) if is_full else _names_in_table(store)
    arrays = {name: index[name] for name in sorted(index.names)} | {"class_names": names["class_names"]}
    arrays["also_read"] = np.append(index["also_read"], names["files"].astype(np.uint32))
    return (_Full if is_full else _Benchmark)(store, Index(arrays))


def _index(store: Store) -> Index:
    def build() -> dict[str, Array]:
        benchmark, full = named.by_key(store, _BENCHMARK), named.by_key(store, _FULL)
        index = named.paired(store, named.by_key(store, rf"{_STEM}\.jpg"), benchmark | full)
        if benchmark and full:
            tops = [store.names[min(each.values())].partition("/")[0] for each in (benchmark, full)]
            index["both"] = pack_text(tops)
        return index

    return store.cached("ade20k", build)


def _names_in_table(store: Store) -> dict[str, Array]:
    """The names are the classes' numbers, where `objectInfo150.txt` is missing."""
    names, files = list(map(str, range(_CLASSES))), named.by_key(store, r"objectInfo150\.(txt|csv)")
    for member in [files[ending] for ending in ("txt", "csv") if ending in files][:1]:
        where = store.where(name := store.names[member])
        found = table.read(store.text(name), where, lambda cell: cell.lower() in ("idx", "name"), lambda _: False, list)
        columns = dict(zip(map(str.lower, found.titles), found.columns, strict=False))
        by_number = dict(zip(columns.get("idx", ()), columns.get("name", ()), strict=False))
        names = [re.sub(r"\s*;\s*", ", ", by_number.get(str(number + 1), "")) for number in range(_CLASSES)]
        if found.damage or not all(names):
            raise found.damage or DataError(where, "it does not give a Name for each Idx from 1 to 150", "Restore it.")
    return {"class_names": pack_text(names), "files": np.array(list(files.values()))}


def _names_in_json(store: Store) -> dict[str, Array]:
    """A class that no JSON file names has its number for a name."""

    def read(member: int) -> dict[int, str]:
        with contextlib.suppress(DataError, LookupError, TypeError, ValueError, OverflowError):
            objects = store.json(store.names[member])["annotation"]["object"]
            return {int(each["name_ndx"]): str(each["name"]) for each in objects}
        return {}  # The classes do not depend on it, and other files have its names.

    files, names = list(named.by_key(store, rf"{_STEM}\.json").values()), dict[int, str]()
    for each in store.origin.overlapped(read, files):
        names |= each
    count = max((number + 1 for number in names if number < _MOST_CLASSES), default=_MOST_CLASSES)
    return {"class_names": pack_text([names.get(i, str(i)) for i in range(count)]), "files": np.array(files)}


class _Benchmark(named.NamedMasks):
    def mask(self, member: int, where: str) -> Mask:
        return Mask(self.picture(member), fill=_FILL, table=_TABLE, origin=where)


class _Full(named.NamedMasks):
    def mask(self, member: int, where: str) -> Mask:
        colours = Mask(self.picture(member), origin=where)
        return Mask(functools.partial(_classes, colours), fill=_WIDE_FILL, origin=where).unpacked()


def _classes(file: Mask) -> Array:
    colours = file.decoding(file.picture().decode)
    if colours.dtype != np.uint8 or colours.shape[2:] not in ((3,), (4,)):
        raise file.error(f"it is {colours.dtype} {colours.shape}, and not RGB", "Restore it.")
    classes: Array = (colours[..., 0] // 10).astype(np.uint16) << 8 | colours[..., 1]
    classes[classes == 0] = _WIDE_FILL
    return classes


LAYOUT = Layout(
    "ade20k",
    detect,
    open,
    sign="its pictures and masks have ADE20K's names",
    passes_over={
        "masks of parts and of objects": r".*_parts_\d+\.png|.*instance_\d+_ADE_\w+\.png|(.*/)?annotations_\w+/.*",
        "scenes and attributes": r".*_atr\.txt|(.*/)?(sceneCategories\.txt|objects\.txt|index_ade20k\.\w+)",
    },
)
