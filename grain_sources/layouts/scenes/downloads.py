"""Helpers for downloads of many scenes: joining their archives, and reading their lists of splits."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from typing import TypeAlias

from viewgrain.core.splits import WORDS
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.splits import mentioned_splits
from viewgrain.grain_sources.stores.store import FilesStore, Store, shared_folder
from viewgrain.grain_sources.stores.union import UnionStore

Gather: TypeAlias = Callable[[Sequence[Store]], Store | None]

_LISTS = Marker(r"(?:[^/]+/){0,3}([^/]*(?:train|val|test)[^/]*)\.txt", ".txt")
_SHORT = {"training": "train", "validation": "val", "testing": "test"}
_ARCHIVES_EXAMINED = 8


def own_name(store: Store, folder: str) -> str:
    """Returns the last part of a folder's path. For the top folder, that is the name of the store itself."""
    return posixpath.basename(folder.rstrip("/") or store.path.rpartition(": ")[2])


def listed_splits(reader: Reader) -> dict[str, str]:
    """Returns the split of each scene that is named in a file such as `scannetv2_val.txt` or `training_list.txt`.

    Where lists disagree, the last in name order wins, so v2 overrides v1.
    """
    splits: dict[str, str] = {}
    for match in reader.matching(_LISTS):
        if (split := mentioned_splits(match[1]) or "") in WORDS:  # A list such as `train_val.txt` divides nothing.
            splits |= dict.fromkeys(reader.lines(match[0]), _SHORT.get(split, split))
    return splits


def _are_parts(stores: Sequence[Store], is_part: Callable[[Store], bool]) -> bool:
    return all(store.kind in ("zip", "tar") for store in stores) and any(map(is_part, stores[:_ARCHIVES_EXAMINED]))


def overlaid(is_part: Callable[[Store], bool]) -> Gather:
    """Returns a `Layout.gather` for archives that are all meant to be extracted into one folder."""
    return lambda stores: UnionStore(stores) if _are_parts(stores, is_part) else None


def in_place(is_part: Callable[[Store], bool], side_files: Sequence[str] = ()) -> Gather:
    """Returns a `Layout.gather` for one archive per scene. Any `side_files` beside the archives are included."""

    def gather(stores: Sequence[Store]) -> Store | None:
        if not _are_parts(stores, is_part):
            return None
        parts, paths = list(stores), [_folder_of(store) for store in stores]
        beside = dict.fromkeys(store.beside(name) for store in stores for name in side_files)
        for file in (file for file in beside if file.is_file()):
            parts.append(FilesStore([file]))
            paths.append(posixpath.dirname(file))
        top = shared_folder(store.origin for store in stores)
        return UnionStore(parts, [path[len(top) :] for path in paths])

    return gather


def _folder_of(archive: Store) -> str:
    """Returns where to mount an archive: in a folder of its name, unless it already wraps its files in one."""
    folder, name = posixpath.split(archive.origin)
    stem = name.partition(".")[0]
    return folder if len(archive.names.under(stem)) == len(archive.names) else f"{folder}/{stem}"
