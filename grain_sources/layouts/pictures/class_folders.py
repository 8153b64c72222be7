"""`<class>/.../<picture>`, numbered and ordered as torchvision's ImageFolder does."""

from __future__ import annotations

import array
import itertools
import os
import re
from collections.abc import Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures import doubts, folders
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, picture_members
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.union import UnionStore


def detect(store: Store) -> bool:
    """Accepts a tree with most pictures in folders, so a flat dataset with a folder of thumbnails stays flat."""
    spaced = list(filter(is_picture, store.names[:: max(1, len(store.names) // 1000)]))
    pictures = spaced or [store.names[member] for member in picture_members(store).tolist()]
    nested = [name for name in pictures if "/" in name]
    return 2 * len(nested) >= max(len(pictures), 1) and not all(map(folders.is_in_a_shard, nested))


def gather(archives: Sequence[Store]) -> Store | None:
    """Joins ImageNet's archives, of which there is one for each class."""
    stems = [os.path.basename(archive.path).partition(".")[0] for archive in archives]
    is_flat = archives[0].kind in ("zip", "tar") and not any("/" in name for name in archives[0].names[:8])
    return UnionStore(archives, stems) if is_flat and all(re.fullmatch(r"n\d{8}", stem) for stem in stems) else None


def open(store: Store) -> Source:
    return PictureFiles(store, store.cached("class folders and splits", lambda: _build(store)))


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

    found, notes = doubts.of_classes(store, classes)
    if empty := [folder for folder, count in zip(classes, counts, strict=True) if not count]:
        found.append(f"{len(empty)} class folder(s) hold no picture but take a label, such as {empty[0]!r}.")
    # Splits may lie below the classes, as in `cat/train/`.
    below = (folders.split_of(store.names[member].partition("/")[2]) for member in members)
    splits = list(itertools.takewhile(bool, below))
    return (folders.splits(splits) if len(splits) == len(members) else {}) | {
        "members": np.asarray(members, np.uint32),
        "labels": np.repeat(np.arange(len(classes), dtype=np.int32), counts),
        "class_names": pack_text(classes),
        "doubts": pack_text(found),
        "notes": pack_text(notes),
    }


LAYOUT = Layout(
    "class_folders",
    detect,
    open,
    sign="most of its pictures lie in folders",
    gather=gather,
    evidence=Evidence.ANY_TREE,
)
