"""The third stage: tells folders that are splits from classes that only have such a name."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence

from viewgrain.core.splits import WORDS
from viewgrain.grain_sources.detection import choice
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.detection.wrapping import MOST_FOLDERS, top_folders
from viewgrain.grain_sources.layouts.splits import is_split_folder, mentioned_splits
from viewgrain.grain_sources.stores.store import Store

_WORD = re.compile("|".join(WORDS), re.IGNORECASE)


def found(request: Request, store: Store, outer: str | None = None) -> dict[str, str]:
    """Maps each top-level folder that holds data to its split. The result is empty unless those folders are splits.

    `outer` is the split that the tree itself is, if any.
    """
    folders = top_folders(store)
    if len(folders) > MOST_FOLDERS or not any(map(_WORD.search, folders)):
        return {}
    folders = [f for f in folders if choice.match(request.plain, store.under(f)) or request.matches(store.under(f))]
    kin, plain = _kin(folders), list(filter(is_split_folder, folders))
    named = {folder: word for folder in folders if (word := mentioned_splits(folder) or kin.get(folder))}
    deep = {folder for folder in folders if top_folders(store.under(folder))}
    are_several = len(set(named.values())) > 1
    are_half_plain = len(plain) > 1 and 2 * len(plain) >= len(folders)
    if outer:  # `train/train/` is a wrapper, and `val/train/` is a class.
        are_splits = 2 * len(plain) > len(folders) and (len(plain) > 1 or bool(deep) or outer in named.values())
    elif plain == folders or named.keys() == set(folders):  # But `steam_train` and `toy_train` are classes.
        are_splits = plain == folders or are_several or not merged(named)
    else:  # One class among others may be called `train` or `test_tube`. A split differs from them by its subfolders.
        are_deeper = bool(deep) and deep <= named.keys() and 3 * len(named) >= len(folders)
        are_splits = bool(kin) or are_deeper or are_half_plain
    names = {} if plain == folders or are_half_plain else named
    return {folder: names.get(folder, folder) for folder in folders} if are_splits else {}


def _kin(folders: Sequence[str]) -> dict[str, str]:
    """Returns the split of each folder that differs from another in that word alone, as `seg_test` and `seg_train`."""
    alike = collections.defaultdict[str, dict[str, str]](dict)
    for folder in folders:
        if (word := _WORD.search(folder)) and (rest := re.sub(r"[\W\d_]", "", _WORD.sub("", folder, count=1))):
            alike[rest.lower()][folder] = word[0].lower()
    return {folder: each[folder] for each in alike.values() if len(set(each.values())) > 1 for folder in each}


def merged(splits: Mapping[str, str]) -> list[str]:
    """Returns a doubt if folders that differ in more than a number, such as `trainA` and `trainB`, are one split."""
    for split in dict.fromkeys(splits.values()):
        folders = [folder for folder in splits if splits[folder] == split]
        if len({re.sub(r"[-_\d]", "", folder) for folder in folders}) > 1:
            return [f"The folders {folders} are all read as the split {split!r}. root= opens one folder."]
    return []
