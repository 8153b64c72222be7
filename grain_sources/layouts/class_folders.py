"""`<class>/.../<picture>`, numbered and ordered as torchvision's ImageFolder does."""

from __future__ import annotations

import array
import logging

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import plain_text
from viewgrain.grain_sources.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts.pictures import PictureFiles, is_picture
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_log = logging.getLogger("viewgrain")


def detect(store: Store) -> bool:
    return any("/" in name and is_picture(name) for name in store.names)


def open(store: Store) -> Source:
    index = store._cached("class_folders", lambda: _build(store))
    for warning in unpack_text(index["warnings"]):
        _log.warning("%s", plain_text(f"{store.path}: {warning}"))
    return PictureFiles(store, index)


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
    return {
        "members": np.asarray(members, np.uint32),
        "labels": np.repeat(np.arange(len(classes), dtype=np.int32), counts),
        "class_names": pack_text(classes),
        "warnings": pack_text(warnings),
    }
