"""The splits and configurations of a Hugging Face dataset, from the names of its files."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Iterator, Sequence

from viewgrain.grain_sources.layouts.splits import is_split_folder, split_in

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(-[0-9a-f]+)?\.\w+")
_NUMBER = re.compile(r"(-\d+-of-\d+(-[0-9a-f]+)?|(^|[-_.])\d+)?(\.snappy)?\.\w+$")
_PARTITION = re.compile(r"(?<![^/])(?!split=)\w+=[^/]*(?=/)")


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def places(names: Sequence[str], has_split_folders: bool = False) -> list[tuple[str, str | None]]:
    """Returns each file's configuration (a folder) and split. Any name is a split if a sibling is one like `train`."""
    paths = [name.split("/") for name in names]
    for depth in range(min(map(len, paths)) - 1):
        titles = [re.sub(r"^(partial-|split=)", "", path[depth]) for path in paths]
        if has_split_folders or any(map(is_split_folder, titles)):
            return [("/".join(path[:depth]), title) for path, title in zip(paths, titles, strict=True)]
    folders = list(map(posixpath.dirname, names))
    if splits := _splits_in_names(names):
        return list(zip(folders, splits, strict=True))
    if all(words := [split_in(posixpath.basename(folder)) for folder in folders]):
        return list(zip(map(posixpath.dirname, folders), words, strict=True))
    return [(folder if is_shard(name) else "", None) for folder, name in zip(folders, names, strict=True)]


def _splits_in_names(names: Sequence[str]) -> list[str] | None:
    titles = [_NUMBER.sub("", posixpath.basename(name)) for name in names]
    datasets, _, endings = zip(*(title.rpartition("-") for title in titles), strict=True)
    if len(set(datasets)) == 1 and datasets[0] and any(map(split_in, endings)):  # As in the cache: `mnist-train`.
        return list(endings)
    is_from_the_hub = all(is_shard(name) and name.endswith(".parquet") for name in names)
    if any(map(split_in, titles)):
        words = [split_in(title) or title for title in titles]
        return [t if is_from_the_hub and t.startswith(word) else word for t, word in zip(titles, words, strict=True)]
    return titles if is_from_the_hub and len(set(titles)) > 1 else None


def doubts(names: Sequence[str]) -> Iterator[str]:
    """Yields warnings of missing shards, of duplicate sets of shards, and of partition folders."""
    matches = filter(None, map(_SHARD.fullmatch, names))
    counts = collections.Counter((match[1], int(match[3])) for match in matches)
    for (title, stated), count in counts.items():
        if count < stated:
            yield f"Only {count:,} of the {stated:,} files of {title!r} are there."
    for title, sets in collections.Counter(title for title, _ in counts).items():
        if sets > 1:
            yield f"{title!r} is there {sets} times, in different numbers of files, and all are read."
    if partition := next(filter(None, map(_PARTITION.search, names)), None):
        yield f"Folders such as {partition[0]!r} hold the values of a column, which is not read."
