"""What the downloads of many scenes have in common: several archives, and lists of the scenes in each split."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence

from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.union import UnionStore

_LISTS = Marker(r"(?:[^/]+/){0,3}([^/]*(?:train|val|test)[^/]*)\.txt", ".txt")
_SHORT = {"training": "train", "validation": "val", "testing": "test"}
_ARCHIVES_EXAMINED = 8


def own_name(store: Store, folder: str) -> str:
    """The last part of a folder's name, also where that folder is what was opened."""
    return posixpath.basename(folder.rstrip("/") or store.path.rpartition(": ")[2])


def listed_splits(reader: Reader) -> dict[str, str]:
    """The split of each scene that is named in a file such as `scannetv2_val.txt` or `training_list.txt`."""
    splits: dict[str, str] = {}
    for match in reader.matching(_LISTS):
        if split := split_in(match[1]):
            splits = dict.fromkeys(reader.lines(match[0]), _SHORT.get(split, split)) | splits
    return splits


def gather_if(detect: Callable[[Store], bool]) -> Callable[[Sequence[Store]], Store | None]:
    """A layout's `gather`, where one scene's files lie in several archives."""

    def gather(stores: Sequence[Store]) -> Store | None:
        are_archives = all(store.kind in ("zip", "tar") for store in stores)
        return UnionStore(stores) if are_archives and any(map(detect, stores[:_ARCHIVES_EXAMINED])) else None

    return gather
