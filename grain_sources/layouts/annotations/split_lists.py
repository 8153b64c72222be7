"""Splits from tables: a list for each, as Food-101's `meta/train.txt`, or one with a column of them, as CelebA's."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import warn
from viewgrain.core.splits import WORDS, with_training
from viewgrain.grain_sources.catalog import spans_of
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts.annotations import listing
from viewgrain.grain_sources.layouts.annotations.finder import Finder, meaning
from viewgrain.grain_sources.layouts.annotations.listing import Listing, split_of_file
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_ENDINGS = (".txt", ".csv", ".tsv")
# Any table in a training folder may have a column that holds rows out.
_LISTS = Marker(
    rf"(?i)([^/]+/){{0,2}}[^/]*({'|'.join(WORDS)}|split|partition|train[^/]*/(?=[^/]*sv$))[^/]*\.(txt|csv|tsv)",
    *_ENDINGS,
)
TABLES = Marker(r"(?i)(?![^/]*submission)[^/]*\.(csv|tsv|jsonl)", ".csv", ".tsv", ".jsonl")
TEXTS = Marker(r"(?i)[^/]*\.txt", ".txt")
_HINT = re.compile("(?i)train|val|test|split|partition")  # In a name or first lines, which spares parsing the rest.
_MOST_LISTS = 16
SAMPLE = 1000
"""How many pictures' names are looked for in a file, before it is parsed."""


def read(store: Store, source: Source) -> tuple[dict[str, list[range]], list[int]]:
    """Returns the new splits if any, and the positions in `store` of the files that say nothing else.

    Where the source has splits already, a list can only hold out records of a training split.
    """
    if not (_LISTS.first(store) or TABLES.first(store)):
        return {}, []
    index = store.cached_from_files(
        "listed splits", lambda: _build(store, source), f"{source.layout} {len(source)} {list(source.splits)}"
    )
    for warning in unpack_text(index["warnings"]):
        warn(store.path, warning)
    splits = {name: [range(*span) for span in spans] for name, spans in unpack_text(index["splits"]).items()}
    return splits, index["used"].tolist()


def _build(store: Store, source: Source) -> dict[str, Array]:
    @functools.cache
    def finder() -> Finder:
        return Finder(list(map(source.name, range(len(source)))))

    def listed(file: str) -> Listing:
        return listing.read(file, store.read(file), store.where(file), store.encoding, finder())

    used = chosen(store, listed, [source.name(i) for i in spread(len(source), SAMPLE)], len(source), source.splits)
    files = {*candidates(store), *(each.keys or each.file for each in used)}
    return {
        **packed(_held_out(source, splits_in(used)), range(len(source))),
        "warnings": pack_text([warning for each in used for warning in each.warnings(finder())]),
        "used": np.array([store.position(name) for each in used for name in explained(each)], np.int64),
        "files": np.array(list(map(store.position, files)), np.int64),
    }


def _held_out(source: Source, listed: dict[str, set[int]]) -> dict[str, set[int]]:
    if not (source.splits and listed):
        return listed
    splits = {name: set[int]().union(*spans) for name, spans in source.splits.items()}
    spellings, training = {meaning(name): name for name in splits}, with_training(splits)
    for name, own in itertools.product(listed.keys() - with_training(listed), training):
        splits.setdefault(spellings.get(meaning(name), name), set()).update(splits[own] & listed[name])
        splits[own] -= listed[name]
    is_changed = any(len(splits[name]) < sum(map(len, source.splits[name])) for name in training)
    return splits if is_changed else {}


def explained(each: Listing) -> list[str]:
    """Returns the files that a list's splits account for. Labels after the names would go unread."""
    return [each.file, *filter(None, [each.keys])] if len(each.table.columns) == 1 + bool(each.stated) else []


def candidates(store: Store) -> list[str]:
    """Returns the files that may give splits. Where there are many, as in Pascal VOC, only plain names count."""
    files = [match[0] for match in _LISTS.every(store)] if _LISTS.first(store) else []
    files = [file for file in files if "submission" not in file.lower()]
    if len(files) > _MOST_LISTS:
        files = list(filter(_is_plain, files))
    return list(dict.fromkeys([*files, *TABLES.first(store)])) if len(files) <= _MOST_LISTS else []


def _is_plain(file: str) -> bool:
    return is_split_folder(file.rpartition("/")[2].rpartition(".")[0])


def chosen(
    store: Store, listed: Callable[[str], Listing], sample: Sequence[str], count: int, known: Iterable[str] = ()
) -> list[Listing]:
    """Returns the tables that divide `count` pictures. Rivals for one split, such as folds, are not used.

    Nor is a text file for one of the `known` splits, which can add nothing.
    """
    rivals, settled = collections.defaultdict(list), set(map(meaning, known))
    for file in candidates(store):
        if file.endswith(".txt") and meaning(split_of_file(file)) in settled:
            continue
        data = store.read(file)
        start = f"{file.rpartition('/')[2]} {data[:2048].replace(bytes(1), b'')!r}"
        if listing.mentions(data, sample) if split_of_file(file) else _HINT.search(start):
            each = listed(file)
            each = _through_keys(store, each, listed) if each.stated and each.key is None else each
            if (each.stated or each.split) and each.found.count(None) < len(each.found):
                rivals[meaning(each.split)].append(each)
    used = []
    for group in rivals.values():
        group = [each for each in group if _is_plain(each.file)] or group
        used += group[:1] if all(splits_in([each]) == splits_in(group[:1]) for each in group[1:]) else []
    # A name such as `test_failures.txt` is no split's, unless the lists together divide most of the pictures.
    splits = splits_in(used)
    if len(splits) < 2 or 2 * len(set().union(*splits.values())) < count:
        used = [each for each in used if _is_plain(each.file)]
    if error := next((each.error for each in used if each.error), None):
        raise error
    return used


def _through_keys(store: Store, each: Listing, listed: Callable[[str], Listing]) -> Listing:
    """Finds a table's pictures by their ids, which a table beside it gives, as CUB's `images.txt` does."""
    folder, slash, _ = each.file.rpartition("/")
    inside = store.under(folder) if slash else store
    for file in (folder + slash + name for name in (*TEXTS.first(inside), *TABLES.first(inside))):
        if (other := listed(file)).key == 1 and len(other.table.columns) == 2:
            pictures = dict(zip(other.table.columns[0], other.found, strict=True))
            if len(pictures) == len(other.found) and pictures.keys() >= set(ids := each.table.columns[0]):
                return each._replace(key=0, found=list(map(pictures.get, ids)), keys=file)
    return each


def splits_in(listings: Sequence[Listing]) -> dict[str, set[int]]:
    """Returns the pictures of each split. In a table of one split, a row may still be marked as held out."""
    splits = collections.defaultdict(set)
    for each in listings:
        stated = each.stated[1] if each.stated else [None] * len(each.found)
        known = {name: listing.stricter(each.split, name) for name in set(stated)}
        for picture, name in zip(each.found, map(known.get, stated), strict=False):
            if name and picture is not None:
                splits[name].add(picture)
    return dict(splits)


def packed(splits: Mapping[str, set[int]], records: Sequence[int]) -> dict[str, Array]:
    """Returns the `splits` entry of an index, given each record's picture."""
    spans = {name: spans_of(np.isin(records, list(pictures))) for name, pictures in splits.items()}
    return {"splits": pack_text({name: [(s.start, s.stop) for s in each] for name, each in spans.items() if each})}
