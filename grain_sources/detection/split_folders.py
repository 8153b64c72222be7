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


def found(request: Request, store: Store, needs_two: bool = False) -> dict[str, str]:
    """Maps each top-level folder that holds data to its split. The result is empty unless those folders are splits.

    With `needs_two`, a word within longer names counts only if the folders have more than one such word.
    """
    folders = top_folders(store)
    if len(folders) > MOST_FOLDERS or not any(map(_WORD.search, folders)):
        return {}
    folders = [f for f in folders if choice.match(request.plain, store.under(f)) or request.matches(store.under(f))]
    plain = list(filter(is_split_folder, folders))
    if len(plain) == len(folders) or (len(plain) > 1 and 2 * len(plain) >= len(folders)):
        return {folder: folder for folder in folders}
    kin = _kin(folders)
    named = {folder: word for folder in folders if (word := mentioned_splits(folder) or kin.get(folder))}
    are_several = len(set(named.values())) > 1
    # One class among others may be called `train` or `test_tube`, and two may be `steam_train` and `toy_train`.
    if len(named) == len(folders):
        are_splits = are_several or not (needs_two or merged(named))
    else:
        are_most = are_several and 2 * len(named) > len(folders)
        are_splits = bool(kin) or (are_most and any(top_folders(store.under(folder)) for folder in named))
    return {folder: named.get(folder, folder) for folder in folders} if are_splits else {}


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
