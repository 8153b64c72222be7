"""Which files make up a Hugging Face dataset, and what their names say of splits, configurations and partitions."""

from __future__ import annotations

import collections
import contextlib
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts.splits import is_split_folder, split_in
from viewgrain.grain_sources.stores.store import Store

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(-[0-9a-f]+)?\.\w+")
_ENDING = re.compile(r"(-\d+-of-\d+(-[0-9a-f]+)?)?(\.snappy)?\.\w+$")
_NUMBER = re.compile(r"[-_.]*(part|shard|chunk)?[-_.]*(?<![\dv])(?!(19|20)\d\d(?!\d))\d.*")  # No year or version.
_PARTITION = re.compile(r"(?<![^/])(?!split=)(\w+)=([^/]*)(?=/)")
_CACHE = re.compile(r"(.*/)?cache-[^/]*\.arrow")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_MOST_YEARS = 50
STATE, SPLITS = "state.json", "dataset_dict.json"


def counted(store: Store, tables: Sequence[str]) -> list[str]:
    """Returns the files that hold the records. `save_to_disk` lists them, and leaves those of earlier saves behind."""
    if SPLITS in store.names:
        splits = _listed(store, SPLITS, lambda content: content["splits"])
        return [name for folder in sorted(splits, key=natural_order) for name in _saved(store, folder)]
    folders = dict.fromkeys(posixpath.dirname(name) for name in tables if name.endswith(".arrow"))
    saved = {folder: _saved(store, folder) for folder in folders if posixpath.join(folder, STATE) in store.names}
    loose = [name for name in tables if posixpath.dirname(name) not in saved and not _CACHE.fullmatch(name)]
    return [*(name for names in saved.values() for name in names), *loose]


def _saved(store: Store, folder: str) -> list[str]:
    state = posixpath.join(folder, STATE)
    if _listed(store, state, lambda content: [each["filename"] for each in content.get("_indices_data_files") or ()]):
        raise DataError(
            store.where(state), "it keeps only some rows, by an index", "Save it again after flatten_indices()."
        )
    files = _listed(store, state, lambda content: [each["filename"] for each in content["_data_files"]])
    names = [posixpath.join(folder, file) for file in files]
    if absent := [name for name in names if name not in store.names]:
        raise DataError(
            store.where(absent[0]), f"{STATE} lists this file, and it is absent", "Copy or save the dataset again."
        )
    return names


def _listed(store: Store, name: str, look_up: Callable[[Any], Any]) -> list[str]:
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        if isinstance(names := look_up(store.json(name)), list) and all(isinstance(each, str) for each in names):
            return list(dict.fromkeys(names))
    raise DataError(store.where(name), "it is not as save_to_disk writes it", "Copy or save the dataset again.")


def partitions(names: Sequence[str]) -> list[dict[str, str | int | None]]:
    """Returns the columns that each file's folders state, as `label=cat/` does."""
    found = [{key: urllib.parse.unquote(value) for key, value in _PARTITION.findall(name)} for name in names]
    texts = {
        key for each in found for key, value in each.items() if not re.fullmatch(rf"0|-?[1-9]\d{{0,17}}|{_NULL}", value)
    }
    return [{k: None if v == _NULL else v if k in texts else int(v) for k, v in each.items()} for each in found]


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
    if all(map(split_in, titles := list(map(posixpath.basename, folders)))):
        return list(zip(map(posixpath.dirname, folders), _shortened(_unnumbered(titles)), strict=True))
    return [(folder if is_shard(name) else "", None) for folder, name in zip(folders, names, strict=True)]


def _splits_in_names(names: Sequence[str]) -> list[str] | None:
    titles = [_ENDING.sub("", posixpath.basename(name)) for name in names]
    is_from_the_hub = all(is_shard(name) and name.endswith(".parquet") for name in names)
    unnumbered = titles if is_from_the_hub else _unnumbered(titles)
    for each in (titles, unnumbered) if names[0].endswith(".arrow") else (unnumbered,):
        datasets, _, endings = zip(*(title.rpartition("-") for title in each), strict=True)
        if len(set(datasets)) == 1 and datasets[0] and any(map(split_in, endings)):  # As in the cache: `mnist-train`.
            return list(endings)
    if any(map(split_in, titles)):
        words = _shortened(unnumbered)
        return [t if is_from_the_hub and t.startswith(word) else word for t, word in zip(titles, words, strict=True)]
    return titles if is_from_the_hub and len(set(titles)) > 1 else None


def _unnumbered(titles: Sequence[str]) -> list[str]:
    """Removes a shard's number from each title, with whatever follows it."""
    starts = [title.lower().find(split_in(title) or "") for title in titles]
    cut = [title[:at] + _NUMBER.sub("", title[at:]) for title, at in zip(titles, starts, strict=True)]
    return cut if len(set(cut)) < _MOST_YEARS else [title.rstrip("-_.0123456789") for title in cut]


def _shortened(titles: Sequence[str]) -> list[str]:
    """Returns each title's split word, unless that would merge two, such as `test_2014` and `test_2017`."""
    words = [split_in(title) or title for title in titles]
    return words if len(set(words)) == len(set(titles)) else list(titles)


def doubts(names: Sequence[str]) -> Iterator[str]:
    """Yields warnings of missing shards, and of duplicate sets of shards."""
    counts = collections.Counter((match[1], int(match[3])) for match in map(_SHARD.fullmatch, names) if match)
    for (title, stated), count in counts.items():
        if count < stated:
            yield f"Only {count:,} of the {stated:,} files of {title!r} are there."
    for title, sets in collections.Counter(title for title, _ in counts).items():
        if sets > 1:
            yield f"{title!r} is there {sets} times, in different numbers of files, and all are read."
