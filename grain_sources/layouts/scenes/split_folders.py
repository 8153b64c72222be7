"""Tells the folders that are splits from those that only have such a name, like Tanks and Temples' scene `train`."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

from viewgrain.core.splits import WORDS, for_training, snake_case
from viewgrain.grain_sources.layouts.splits import is_split_folder, mentioned_splits

_Tree: TypeAlias = dict[str, "_Tree"]
"""The folders in a folder, by name. It has the key `_VIEWS` if it has views of its own."""

_VIEWS = ""
_ITSELF = frozenset([()])
_HINT = re.compile("|".join(WORDS), re.IGNORECASE)
_WORD = re.compile(rf"(?<![a-z])(?:{_HINT.pattern})(?![a-z])")


def scenes_and_splits(folders: Collection[str]) -> dict[str, tuple[str, str]]:
    """Returns the scene and the split of each folder of views that is a split or lies in one.

    A folder that is itself a split, as NeRF++'s `<scene>/train/` is, is a part of the scene above it.
    """
    if not any(map(_HINT.search, folders)):
        return {}
    top: _Tree = {}
    for folder in folders:
        tree = top
        for name in filter(None, folder.split("/")):
            tree = tree.setdefault(name, {})
        tree[_VIEWS] = {}
    parents = {parent for parent, name in map(posixpath.split, folders) if is_split_folder(name)}
    return dict(_walk(top, "", None, len(parents) > 1))


def apart_from_captures(
    by_folder: Mapping[str, tuple[str, str]], sizes: Mapping[str, object]
) -> dict[str, tuple[str, str]]:
    """Makes scenes of the folders `train` and `test` beside another scene, if their cameras all differ in size."""
    beside = {posixpath.dirname(folder) for folder in sizes if folder and folder not in by_folder}
    parts = {folder: scene for folder, (scene, _) in by_folder.items() if scene != folder and scene in beside}
    counts = collections.Counter((scene, sizes[folder]) for folder, scene in parts.items())
    whole = {scene for (scene, _), count in counts.items() if count > 1}
    return {folder: place for folder, place in by_folder.items() if folder not in parts or parts[folder] in whole}


def with_own_splits(
    places: Iterable[tuple[str, str | None]], by_folder: Mapping[str, tuple[str, str]]
) -> Iterator[tuple[str, str | None]]:
    """Yields the scene and split of each folder, given any split that the dataset's own files put its views in.

    That split counts, except for the training views of a scene that is held out from a folder of training scenes.
    """
    splits = {split for _, split in by_folder.values()}
    held_out = splits.difference(training) if (training := for_training(splits)) else ()
    for folder, own in places:
        scene, split = by_folder.get(folder, (folder, None))
        is_overruled = own is None or (split in held_out and scene == folder and for_training([own]))
        yield (scene, split) if is_overruled else (folder, own)


def _walk(tree: _Tree, path: str, outer: str | None, recur: bool) -> Iterator[tuple[str, tuple[str, str]]]:
    splits = _splits(tree, recur)
    for name, inner in tree.items():
        folder, own = posixpath.join(path, name), splits.get(name)
        is_part = own is not None and _is_part(name, inner)
        # The innermost split counts, except that nothing in a held-out one is for training.
        split = outer if own is None or (outer and for_training([own])) else name if is_part else own
        if split and is_part:
            yield folder, (path, split)
        elif name != _VIEWS:
            yield from _walk(inner, folder, split, recur)
        elif outer:
            yield path, (path, outer)


def _is_part(name: str, tree: _Tree) -> bool:
    return tree.keys() == {_VIEWS} and is_split_folder(name)


def _splits(tree: _Tree, recur: bool) -> dict[str, str]:
    """Returns the split of each folder in `tree` that is one. `recur` says if several scenes have folders like it."""
    named = {name: split for name in tree if _HINT.search(name) and (split := mentioned_splits(name))}
    if not named:
        return {}
    others = [name for name in tree if name not in named and name != _VIEWS]
    shapes = {_scenes(tree[name], recur) for name in others}
    depths = {len(scene) for shape in shapes for scene in shape}
    kin = collections.defaultdict(set)
    for name, split in named.items():
        kin[_stem(name)].add(split)

    def is_split(name: str) -> bool:
        has_kin, scenes = len(kin[_stem(name)]) > 1, _scenes(tree[name], recur)
        if has_kin and len(named) > len(others):
            return True
        if scenes == _ITSELF:
            return not others and _is_part(name, tree[name]) and (recur or _VIEWS in tree)
        if _stem(name) in others:  # As ScanNet's `scans_test` is to `scans`.
            return True
        is_like_others = scenes in shapes or (len(scenes) == 1 and len(min(scenes)) in depths)
        is_a_category = len(others) > 1 and not has_kin and for_training([named[name]])
        return not (is_like_others or is_a_category)

    return {name: split for name, split in named.items() if is_split(name)}


def _scenes(tree: _Tree, recur: bool) -> frozenset[tuple[str, ...]]:
    """Returns the paths of the scenes in a folder."""
    parts = {name for name, inner in tree.items() if name == _VIEWS or _is_part(name, inner)}
    if parts == tree.keys() and (parts == {_VIEWS} or _splits(tree, recur)):
        return _ITSELF
    return frozenset((name, *path) for name, inner in tree.items() for path in _scenes(inner, recur) or _ITSELF)


def _stem(name: str) -> str:
    return _WORD.sub("", snake_case(name).lower()).strip("_-. 0123456789")
