"""Looks for signs that a tree's folders are not classes, since nearly any tree fits that layout."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence

from viewgrain.core import codecs
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.stores.store import Store

_MOST_FOLDERS, _NAMES_A_FOLDER, _NAMESAKES = 12, 300, 3
_FIRST = re.compile(r"(.*\D)?0*[01]\)?")


def of_classes(store: Store, classes: Sequence[str]) -> tuple[list[str], list[str]]:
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
            (notes if are_numbered and (are_many or any(differ)) else doubts).append(
                f"The files of {one!r} and {other!r} share their stems, such as {stems[0]!r}, so they may be pairs "
                "and not classes. masks= names a folder of masks, and root= opens one folder."
            )
            break
    splits = {split: folder for folder in classes[:_MOST_FOLDERS] if (split := split_in(folder))}
    if len(splits) > 1 and 2 * len(splits) > len(classes):
        doubts.append(f"The folders {sorted(splits.values())} may be splits, not classes. root= opens one folder.")
    if inner := next((name for names in pictures.values() for name in names.values() if name.count("/") > 1), None):
        notes.append(f"Folders inside a class, such as {inner.rpartition('/')[0]!r}, give no labels.")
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
