"""Finds the file of annotations that has a picture's stem."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Callable, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.layouts.annotations.finder import meaning
from viewgrain.grain_sources.layouts.pictures import folders, roles
from viewgrain.grain_sources.stores.store import Store

ABSENT = -1


def _by_folder(store: Store, positions: Array) -> dict[str, list[tuple[str, int]]]:
    """Returns the stem of each file, and its place in `positions`."""
    found = collections.defaultdict(list)
    for place, name in enumerate(map(store.names.__getitem__, positions.tolist())):
        folder, _, file = name.rpartition("/")
        found[folder].append((roles.stem(file) or file, place))
    return found


def _without_roles(folder: str) -> str:
    """Returns a folder's path without words such as `images` and `Annotations`."""
    return "/".join(rest for name in folder.split("/") if (rest := roles.part(name).rest) not in ("", "xml", "xmls"))


def paired(store: Store, pictures: Array, files: Array, *first: Callable[[str], str], anywhere: bool = False) -> Array:
    """Returns the position of each picture's file, or `ABSENT`.

    It lies where `first` maps both folders to one key, or beside the picture, or in a folder that corresponds. A folder
    keeps to the first way that pairs any of its own. With `anywhere`, those left are paired by stems that only one has.
    """
    found, (unpaired, unused) = np.full(len(pictures), ABSENT), (_by_folder(store, each) for each in (pictures, files))
    for way in (*first, str, _without_roles, *[None] * anywhere):
        keyed = collections.defaultdict[tuple[str, str], tuple[list[tuple[str, int]], ...]](lambda: ([], []))
        for side, by_folder in enumerate((unpaired, unused)):
            for folder, members in by_folder.items():
                key = way(folder) if way else ""
                for stem, place in members:
                    keyed[key, stem][side].append((folder, place))
        for own, others in keyed.values():
            if len(others) == len(dict(own)) == 1 and (way or _may_pair(own[0][0], others[0][0])):
                found[[place for _, place in own]] = files[others[0][1]]
                unpaired.pop(own[0][0], None)
                unused.pop(others[0][0], None)
        if not (unpaired and unused):
            break
    return found


def _may_pair(*both: str) -> bool:
    return len({meaning(folders.split_of(f"{folder}/")) for folder in both} - {None}) < 2


def unread_classes(names: Sequence[str]) -> list[str]:
    """Returns a doubt if these pictures lie in what look like class folders, and not numbered scenes or days."""
    classes = {label for _, label in folders.meanings(names)}
    if len(classes) < 2 or not all(label and not re.search(r"\d", label) for label in classes):
        return []
    return [f"Folders such as {min(filter(None, classes))!r} give no label, as they do with layout='class_folders'."]


def common_folder(names: Sequence[str]) -> str:
    """Returns the folder that holds all these sorted names, with its final slash if it is not the top."""
    start = posixpath.commonprefix([names[0], names[-1]])
    return start[: start.rfind("/") + 1]
