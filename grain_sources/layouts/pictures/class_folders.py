"""`<class>/.../<picture>`, numbered and ordered as torchvision's ImageFolder does."""

from __future__ import annotations

import array
import contextlib
import itertools
import os
import re
from collections.abc import Sequence

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures import folders, unnamed
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, picture_members
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.union import UnionStore

_MOST_FOLDERS, _NAMES_A_FOLDER, _NAMESAKES = 12, 300, 3
_FIRST = re.compile(r"(.*\D)?0*[01]\)?")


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
    classes = sorted(child[:-1] for child in store.names.children() if child.endswith("/"))
    members, counts = array.array("q"), []
    for folder in classes:
        span = store.names.starting_with(folder + "/")
        named = zip(store.names[span.start : span.stop], span, strict=True)
        pictures = sorted((name.rpartition("/"), member) for name, member in named if is_picture(name))
        members.extend(member for _, member in pictures)
        counts.append(len(pictures))

    found, notes = _doubts(store, classes)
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


def _doubts(store: Store, classes: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the doubts that these folders are classes, and notes on signs that are too weak for a warning."""
    doubts, notes, pictures = list[str](), list[str](), {}
    for folder in classes[:_MOST_FOLDERS]:
        names = filter(is_picture, store.names.under(folder)[:_NAMES_A_FOLDER])
        pictures[folder] = {name.rpartition(".")[0]: f"{folder}/{name}" for name in names}
    firsts = [name for names in pictures.values() for name in itertools.islice(names.values(), 1)]
    are_numbered = all(any(map(_FIRST.fullmatch, stems)) for stems in pictures.values())
    are_many = len(classes) > 2 and len({name.rpartition(".")[2] for name in firsts}) == 1
    for one, other in itertools.combinations(pictures, 2):
        stems = sorted(pictures[one].keys() & pictures[other].keys())
        if stems and len(stems) >= 0.8 * min(len(pictures[one]), len(pictures[other])):
            # Many datasets number each class's files afresh. Pairs are two folders, and their shapes agree.
            differ = (_shapes_differ(store, pictures[one][stem], pictures[other][stem]) for stem in stems[:_NAMESAKES])
            are_classes = are_numbered and (are_many or any(differ)) and not unnamed.words(store)
            (notes if are_classes else doubts).append(
                f"The files of {one!r} and {other!r} share their stems, such as {stems[0]!r}, so they may be pairs "
                "and not classes. masks= names a folder of masks, and root= opens one folder."
            )
            break
    if inner := next((name for names in pictures.values() for name in names.values() if name.count("/") > 1), None):
        # With classes inside splits inside them, the top folders are more likely several datasets.
        is_nested = inner.count("/") > 2 and is_split_folder(inner.split("/")[1])
        (doubts if is_nested else notes).append(
            f"Folders inside a class, such as {inner.rpartition('/')[0]!r}, give no labels. root= opens one folder."
        )
    if deep := next((name for name in firsts if _has_over_8_bits(store, name)), None):
        doubts.append(f"{deep!r} has 16 bits or more, as depth does. As a picture it keeps only the high 8.")
    return doubts, notes


def _shapes_differ(store: Store, *names: str) -> bool:
    with contextlib.suppress(DataError, Undecodable):
        return not shows_one_frame(*(codecs.parse(store.read(name)).size for name in names))
    return False


def _has_over_8_bits(store: Store, name: str) -> bool:
    with contextlib.suppress(DataError, Undecodable):
        is_jpeg = name.lower().endswith((".jpg", ".jpeg"))
        return not is_jpeg and codecs.parse(store.read(name)).mode.startswith(("I", "F", "RGB;16"))
    return False


LAYOUT = Layout(
    "class_folders",
    detect,
    open,
    sign="most of its pictures lie in folders",
    gather=gather,
    evidence=Evidence.ANY_TREE,
)
