"""Finds masks under names of no known meaning, such as `1st_manual/`, from the first files of the first folders."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts import masks
from viewgrain.grain_sources.layouts.pictures import folders, pairing
from viewgrain.grain_sources.stores.store import Store

_MOST_FOLDERS, _MOST_SIBLINGS, _MOST_ENTRIES, _MOST_WORDS, _SAMPLES = 24, 8, 24, 12, 8
_IMAGES = re.compile("ima?g|rgb", re.IGNORECASE)
_WORD = re.compile(r"[\da-f]{16,}|[^\W\d]{2,}|\b[^\W\d]\b")


def words(store: Store) -> set[str]:
    """Returns words in the paths of files that correspond to pictures, and are drawn as masks are."""
    return set(unpack_text(store.cached_from_files("masks by their pixels", lambda: _build(store))["words"]))


def words_of(file: pairing.File) -> list[str]:
    return _WORD.findall("".join((*file.folder.words, file.stem.rest)).replace("_", " "))


def may_be_classes(photo: str, drawing: str) -> bool:
    """Returns whether these files may be of two classes, as in `photo/` and `sketch/`. No class is called `images`."""
    return folders.class_of(photo) != folders.class_of(drawing) and not _IMAGES.search(photo.rpartition("/")[0])


def decoded(store: Store, member: int) -> Array | None:
    """Returns a file's values, or None if it cannot be read, which is reported where a batch needs it."""
    with contextlib.suppress(DataError, Undecodable):
        return codecs.parse(store.read_at(member)).decode_labels()
    return None


def _first_pictures(store: Store) -> Iterator[str]:
    waiting, count = [""], 0
    while waiting and (count := count + 1) <= _MOST_FOLDERS:
        folder = waiting.pop()
        names = store.names.under(folder[:-1]) if folder else store.names
        children = [folder + child for child in itertools.islice(names.children(), _MOST_ENTRIES)]
        yield from filter(is_picture, children)
        inner = sorted((child for child in children if child.endswith("/")), key=lambda name: not _IMAGES.search(name))
        waiting += inner[:_MOST_SIBLINGS][::-1]


def _build(store: Store) -> dict[str, Array]:
    files = [pairing.parsed(store.position(name), name) for name in _first_pictures(store)]
    files = [file for file in files if file.mark == pairing.Mark.PLAIN]
    # JPEGs are candidates only beside a folder of images, so that ordinary classes of photos are not decoded.
    has_images = any(_IMAGES.search(file.name.rpartition("/")[0]) for file in files)
    said = {f: words_of(f) if has_images or not f.name.lower().endswith((".jpg", ".jpeg")) else [] for f in files}
    found, read = [], list[int]()

    def look(file: pairing.File) -> Array | None:
        read.append(file.member)
        return decoded(store, file.member)

    def are_masks(pairs: Sequence[Any]) -> bool:
        """Classes may number their files alike, but seldom is one drawn, and another photos of the same size."""
        is_confirmed = False
        for partner, _, pictures in pairs:
            if (mask := look(partner)) is None or not masks.looks_drawn(mask, 1):
                return False
            is_sketch = np.median(mask) == 255 and may_be_classes(pictures[0][0].name, partner.name)
            if not (is_confirmed or is_sketch) and np.ptp(mask, axis=(0, 1)).any():  # An empty mask shows nothing.
                photos = (each for picture, _ in pictures if (each := look(picture)) is not None)
                is_confirmed = any(p.shape[:2] == mask.shape[:2] and not masks.looks_drawn(p, 1) for p in photos)
        return is_confirmed

    for word, _ in collections.Counter(itertools.chain(*map(dict.fromkeys, said.values()))).most_common(_MOST_WORDS):
        ours, others = [f for f in files if word in said[f]], [f for f in files if word not in said[f]]
        tried = (list(pairing.candidates(ours, others, way)) for way in pairing.WAYS if others and ours[1:])
        if len(pairs := max(tried, key=len, default=[])) > 1 and are_masks(pairs[:_SAMPLES]):
            found.append(word)
            files = others
    return {"words": pack_text(found), "files": np.unique(read)}
