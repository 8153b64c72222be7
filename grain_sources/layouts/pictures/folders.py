"""Tells whether the folders above a picture name a split, a class or a shard."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.catalog import splits_of
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.splits import is_split_folder, spelled_out, split_in

_SHARD = re.compile(r"(.*[-_ ])?(shard|part|chunk|batch|images)[-_ ]?\d+", re.IGNORECASE | re.ASCII)


def are_shards(names: Iterable[str]) -> bool:
    """Returns whether these pictures' folders are shards. In a numbered class, files would be numbered afresh."""

    def is_shard(name: str) -> bool:
        folder = class_of(name) or ""
        if not folder.isdecimal():
            return _SHARD.fullmatch(folder) is not None
        return len(folder) > 2 and roles.stem(name).isdecimal() and roles.stem(name).startswith(folder)

    return all(is_shard(name) or is_in_a_shard(name) for name in names)


def is_in_a_shard(name: str) -> bool:
    """Returns whether a file's number continues its folder's, as img2dataset and FFHQ number them."""
    folder, stem = name.partition("/")[0], roles.stem(name)
    if not (len(folder) == 5 and (folder + stem).isdecimal()):
        return False
    return stem.startswith(folder) if len(stem) > 7 else len(stem) == 5 and int(stem) // 1000 * 1000 == int(folder)


@functools.lru_cache(maxsize=1024)
def _meaning(path: str, by_affix: bool = False) -> tuple[str | None, str | None]:
    """Returns the split and the class that a folder's path names."""
    split = label = None
    for name in path.split("/"):
        rest = roles.part(name).rest
        said = next(filter(is_split_folder, (name, rest)), split_in(name) if by_affix else None)
        split, label = split or said, label or (name if rest and not said else None)
    return split, label


def split_of(name: str) -> str | None:
    return _meaning(name.rpartition("/")[0])[0]


def class_of(name: str) -> str | None:
    """Returns the first folder in the path that names neither a split nor a kind of file, such as `images`."""
    return _meaning(name.rpartition("/")[0])[1]


def meanings(names: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Returns each file's split and class.

    `ready_train` is a split too, if most folders are named so. One class among many may be `bullet_train`, or `train`.
    """
    paths = [name.rpartition("/")[0] for name in names]
    written = spelled_out(set(paths))
    plain = {path: _meaning(written[path])[0] for path in written}
    others = [path for path in plain if not plain[path]]
    by_affix = 2 * sum(bool(split_in(written[path])) for path in others) > len(others)
    found = {path: _meaning(written[path], by_affix and not plain[path]) for path in plain}
    if 2 * len(others) > len(plain) and {split for split, _ in found.values()} == {None, "train"}:
        found = {path: (None, label or split) for path, (split, label) in found.items()}
    return list(map(found.__getitem__, paths))


def splits(names: Iterable[str | None]) -> dict[str, Array]:
    """Returns the `splits` entry for an index of `PictureFiles`, given each record's split."""
    return {"splits": pack_text(splits_of(names))}


def labels(names: Sequence[str]) -> dict[str, Array]:
    """Returns `labels` and `class_names` for such an index, if every picture is in one of several class folders."""
    meant = meanings(names)
    found = [label or "" for _, label in meant]
    # Among other classes, `photo` or `text` is one too. But a split with no class at all has none.
    if not all(found) and {split for split, label in meant if label} == {split for split, _ in meant}:
        found = [next((f for f in name.split("/")[:-1] if not is_split_folder(f)), "") for name in names]
    numbers = {name: number for number, name in enumerate(sorted(set(found)))}
    if len(numbers) < 2 or "" in numbers:
        return {}
    return {"labels": np.array([numbers[name] for name in found], np.int32), "class_names": pack_text(list(numbers))}
