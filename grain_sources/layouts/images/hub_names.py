"""The splits and configurations of a Hugging Face dataset, from the names of its files."""

from __future__ import annotations

import collections
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

from viewgrain.grain_sources.layouts.splits import split_in

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(-[0-9a-f]+)?\.\w+")
_NUMBER = re.compile(r"(-\d+-of-\d+(-[0-9a-f]+)?|(^|[-_.])\d+)?(\.snappy)?\.\w+$")


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def places(names: Sequence[str], has_split_folders: bool = False) -> list[tuple[str, str | None]]:
    """Each file's configuration, which is a folder, and its split. Beside `train`, any name is a split's."""
    folders, bases = [posixpath.dirname(n) for n in names], [_NUMBER.sub("", posixpath.basename(n)) for n in names]
    parents = list(map(posixpath.basename, folders))
    if not has_split_folders and any(map(split_in, bases)):
        return list(zip(folders, _splits(bases), strict=True))
    if has_split_folders or any(map(split_in, parents)):
        return list(
            zip(map(posixpath.dirname, folders), parents if has_split_folders else _splits(parents), strict=True)
        )
    return [("", None)] * len(names)


def _splits(titles: Sequence[str]) -> list[str | None]:
    """Without the dataset's name, where all begin with that."""
    if len(set(titles)) == 1:
        return [split_in(titles[0])] * len(titles)
    prefix = re.sub(r"[^-_.]*$", "", os.path.commonprefix(titles))  # noqa: RUF071 (These are no paths.)
    return [title.removeprefix("" if split_in(prefix) else prefix) or None for title in titles]


def missing_shards(names: Sequence[str]) -> Iterator[str]:
    matches = filter(None, map(_SHARD.fullmatch, names))
    for (title, stated), count in collections.Counter((match[1], int(match[3])) for match in matches).items():
        if count < stated:
            yield f"Only {count:,} of the {stated:,} files of {title!r} are there."
