"""The third stage: tells folders that are splits from classes that only have such a name."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Mapping, Sequence

from viewgrain.core.splits import WORDS, for_evaluation, for_training
from viewgrain.grain_sources.catalog import splits_of
from viewgrain.grain_sources.detection import choice
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.detection.wrapping import MOST_FOLDERS, top_folders, unwrapped
from viewgrain.grain_sources.layouts.splits import is_split_folder, mentioned_splits, spelled_out
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_WORD = re.compile("|".join(WORDS), re.IGNORECASE)
_NO_CLASS = re.compile(r"(unlabell?ed|extra|holdout|predict(ions?)?)(\d{4})?(\..*)?", re.IGNORECASE)
"""Beside a split's name, these are splits too. Nothing else tells `train` and `unlabeled` from `train` and `bus`."""
_MOST_AROUND, _FEW_NAMES, _MANY_NAMES = 4, 16, 1000


def found(request: Request, store: Store, outer: str | None = None) -> dict[str, str]:
    """Maps each top-level folder that holds data to its split. The result is empty unless those folders are splits.

    `outer` is the split that the tree itself is, if any.
    """
    folders = top_folders(store)
    if len(folders) > MOST_FOLDERS or not any(map(_WORD.search, spelled_out(folders).values())):
        return {}
    folders = _with_data(request, store, folders)
    kin, plain = _kin(folders), list(filter(is_split_folder, folders))
    named = {f: word for f, text in spelled_out(folders).items() if (word := mentioned_splits(text) or kin.get(f))}
    deep = {folder for folder in folders if top_folders(store.under(folder))}
    others, are_several = [folder for folder in folders if folder not in named], len(set(named.values())) > 1
    are_half_plain = len(plain) > 1 and 2 * len(plain) >= len(folders)
    if outer:  # `train/train/` is a wrapper, and `val/train/` is a class.
        are_splits = 2 * len(plain) > len(folders) and (len(plain) > 1 or bool(deep) or outer in named.values())
    elif plain == folders or not others:  # But `steam_train` and `toy_train` are classes.
        are_splits = plain == folders or are_several or not merged(named)
    else:  # One class among others may be called `train` or `test_tube`, so it takes a second sign.
        are_most = are_several and len(named) > len(others)
        # A class that has subfolders like the others may be `train`, but hardly `eval15`.
        held_out = {folder for folder in deep if for_evaluation([folder])}
        are_deeper = bool(deep) and bool(deep <= named.keys() or held_out) and 2 * len(named) >= len(others)
        are_no_classes = bool(named) and all(map(_NO_CLASS.fullmatch, others))
        are_splits = bool(kin) or are_half_plain or are_most or are_deeper or are_no_classes
    names = {} if are_half_plain or named.keys() <= set(plain) else named
    return {folder: names.get(folder, folder) for folder in folders} if are_splits else {}


def around_splits(request: Request, store: Store) -> dict[str, str]:
    """Like `found`, if one of a few folders holds splits and the others hold none, as `data/` beside `samples/`.

    That folder keeps its own splits, and each of the others becomes one. Classes would all be divided, or none.
    """
    if len(folders := top_folders(store)) > _MOST_AROUND:
        return {}
    stores = (unwrapped(request, store.under(folder)) for folder in folders if not mentioned_splits(folder))
    inner = [splits for each in stores if (splits := found(request, each))]
    if len(inner) != 1 or len(set(inner[0].values())) < 2:
        return {}
    return {folder: mentioned_splits(folder) or folder for folder in _with_data(request, store, folders)}


def of_paths(paths: Sequence[str]) -> list[str | None]:
    """Returns the split of each container, if these paths name splits. One scene among others may be called `train`."""
    splits = list(map(mentioned_splits, paths))
    others = [path for path, split in zip(paths, splits, strict=True) if not split]
    is_held_out = for_evaluation(filter(is_split_folder, (path.partition(".")[0] for path in paths)))
    are_splits = is_held_out or len(set(splits) - {None}) > 1 or all(map(_NO_CLASS.fullmatch, others))
    return splits if are_splits else [None] * len(paths)


def of_records(source: Source) -> dict[str, list[range]]:
    """Returns the splits that the records' own names state, in a folder at any depth or else as `train_7.jpg` does.

    Most names must state one, so that a few classes such as `train` and `test_tube` decide nothing.
    """
    for part in (posixpath.dirname, posixpath.basename):
        # Most datasets are ruled out by their first few names.
        for count in (_FEW_NAMES, _MANY_NAMES, max(len(source), _MANY_NAMES)):
            splits = [mentioned_splits(part(source.name(index))) for index in spread(len(source), count)]
            names = set(filter(None, splits))
            is_divided = count == _FEW_NAMES or (for_training(names) and for_evaluation(names))
            if 4 * splits.count(None) > len(splits) or not is_divided:
                break
        else:
            return splits_of(splits)
    return {}


def doubts_of_classes(names: Sequence[str]) -> list[str]:
    """Returns a doubt if one of a few classes is named as a held-out split, or one of only two as any."""
    splits = list(filter(is_split_folder, names)) if len(names) <= MOST_FOLDERS else []
    splits = splits if len(names) == 2 else for_evaluation(splits)
    return [f"The folder {name!r} may be a split, and not a class. root= opens one folder." for name in splits]


def _with_data(request: Request, store: Store, folders: Sequence[str]) -> list[str]:
    return [f for f in folders if choice.match(request.plain, store.under(f)) or request.matches(store.under(f))]


def _kin(folders: Sequence[str]) -> dict[str, str]:
    """Returns the split of each folder that differs from another in that word alone, as `seg_test` and `seg_train`."""
    alike = collections.defaultdict[str, dict[str, str]](dict)
    for folder in folders:
        if (word := _WORD.search(folder)) and (rest := re.sub(r"[\W\d_]", "", _WORD.sub("", folder, count=1))):
            alike[rest.lower()][folder] = word[0].lower()
    return {folder: each[folder] for each in alike.values() if len(set(each.values())) > 1 for folder in each}


def merged(splits: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns each split's folders, if they differ in more than a number, as `trainA` and `trainB` do."""
    folders = {split: [folder for folder in splits if splits[folder] == split] for split in splits.values()}
    return {split: each for split, each in folders.items() if len({re.sub(r"[-_\d]", "", f) for f in each}) > 1}
