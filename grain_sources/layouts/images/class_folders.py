"""`<class>/.../<picture>`, numbered and ordered as torchvision's ImageFolder does."""

from __future__ import annotations

import array

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.images.pictures import PictureFiles
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store


def detect(store: Store) -> bool:
    """Most pictures are in folders: a flat dataset with a folder of thumbnails is still flat."""
    spaced = store.names[:: max(1, len(store.names) // 1000)]
    nested = [("/" in name) for name in spaced if is_picture(name)] or [
        ("/" in n) for n in store.names if is_picture(n)
    ]
    return 2 * sum(nested) >= max(len(nested), 1)


def open(store: Store) -> Source:
    return PictureFiles(store, store.cached("class_folders", lambda: _build(store)))


def _build(store: Store) -> dict[str, Array]:
    children = list(store.names.children())
    classes = sorted(child[:-1] for child in children if child.endswith("/"))
    members, counts = array.array("q"), []
    for folder in classes:
        span = store.names.starting_with(folder + "/")
        named = zip(store.names[span.start : span.stop], span, strict=True)
        pictures = sorted((name.rpartition("/"), member) for name, member in named if is_picture(name))
        members.extend(member for _, member in pictures)
        counts.append(len(pictures))

    warnings = []
    if empty := [folder for folder, count in zip(classes, counts, strict=True) if not count]:
        warnings.append(f"{len(empty)} class folder(s) hold no picture but take a label, such as {empty[0]!r}.")
    if loose := list(filter(is_picture, children)):
        warnings.append(f"{len(loose)} picture(s) are in no class folder and are left out, such as {loose[0]!r}.")
    if nested := [folder for folder in classes if f"{folder}/dataset.json" in store.names]:
        warnings.append(f"{nested[0]!r} is read as a class, but has its own dataset.json. Open it by itself.")
    return {
        "members": np.asarray(members, np.uint32),
        "labels": np.repeat(np.arange(len(classes), dtype=np.int32), counts),
        "class_names": pack_text(classes),
        "warnings": pack_text(warnings),
    }


LAYOUT = Layout("class_folders", detect, open, is_fallback=True, folders_are_classes=True)
