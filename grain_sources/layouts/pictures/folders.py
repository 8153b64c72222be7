"""Tells whether the folders above a picture name a split, a class or a shard."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.catalog import spans_of
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.splits import is_split_folder

_SHARD = re.compile(r"(shard|part|chunk|batch)[-_ ]?\d+", re.IGNORECASE | re.ASCII)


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
def _meaning(path: str) -> tuple[str | None, str | None]:
    """Returns the split and the class that a folder's path names."""
    named = list(zip(path.split("/"), roles.folders(path), strict=False))
    splits = (name if is_split_folder(name) else part.rest for name, part in named if is_split_folder(part.rest))
    others = (name for name, part in named if part.rest and not is_split_folder(part.rest))
    return next(splits, None), next(others, None)


def split_of(name: str) -> str | None:
    return _meaning(name.rpartition("/")[0])[0]


def class_of(name: str) -> str | None:
    """Returns the first folder in the path that names neither a split nor a kind of file, such as `images`."""
    return _meaning(name.rpartition("/")[0])[1]


def splits(names: Iterable[str | None]) -> dict[str, Array]:
    """Returns the `splits` entry for an index of `PictureFiles`, given each record's split."""
    found = np.array(list(names), object)
    spans = {name: spans_of(found == name) for name in dict.fromkeys(found) if name}
    return {"splits": pack_text({name: [(s.start, s.stop) for s in each] for name, each in spans.items()})}


def labels(names: Sequence[str]) -> dict[str, Array]:
    """Returns `labels` and `class_names` for such an index, if every picture is in one of several class folders."""
    found = [class_of(name) or "" for name in names]
    if any(found) and not all(found):  # Among other classes, `photo` or `text` is one too.
        found = [next((f for f in name.split("/")[:-1] if not is_split_folder(f)), "") for name in names]
    numbers = {name: number for number, name in enumerate(sorted(set(found)))}
    if len(numbers) < 2 or "" in numbers:
        return {}
    return {"labels": np.array([numbers[name] for name in found], np.int32), "class_names": pack_text(list(numbers))}
