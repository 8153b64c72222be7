"""Splits from tables: a list for each, as Food-101's `meta/train.txt`, or one with a column of them, as CelebA's."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.splits import WORDS, as_ranges, overlaps_by_name, with_training
from viewgrain.core.text import decode_text
from viewgrain.grain_sources.catalog import spans_of
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts.annotations import listing
from viewgrain.grain_sources.layouts.annotations.finder import Finder, meaning
from viewgrain.grain_sources.layouts.annotations.listing import SAMPLE, TABLES, TEXTS, Listing
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures.roles import stem
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

Splits: TypeAlias = Mapping[str, set[int]]
"""The pictures of each split."""

_WORD = "|".join([*WORDS, "split", "partition"])
_NEAR_THE_TOP = r"(([^/]+/){0,2}|.*/ImageSets/(\d+|Segmentation)/)"  # DAVIS's and CVAT's may lie deeper.
# Any table in a training folder may have a column that holds rows out.
_LISTS = Marker(
    rf"(?i){_NEAR_THE_TOP}[^/]*({_WORD}|train[^/]*/(?=[^/]*sv$))[^/]*\.(txt|csv|tsv)", ".txt", ".csv", ".tsv"
)
_WORD_AS_A_CELL = re.compile(rf"(?i)(?<![\w/\\])(is_?)?({_WORD})(set)?\d*(?![\w/\\.])")
_MOST_LISTS = 16


def read(store: Store, source: Source, taken: Callable[[], Array]) -> tuple[dict[str, list[range]], list[int]]:
    """Returns a source's splits if lists change them, and the positions of the files that say nothing else.

    `taken` returns the positions in `store.top` of the files that the source's layout has read.
    """
    if not (_LISTS.first(store) or TABLES.first(store)):
        return {}, []

    def build() -> dict[str, Array]:
        files = _candidates(store)
        positions = np.array(list(map(store.position, files)), np.int64)
        is_free = ~np.isin(store.in_top(positions), taken())
        index = _build(store, source, list(itertools.compress(files, is_free)))
        return index | {"files": np.append(positions, index["used"])}

    stamp = repr((source.layout, len(source), source.splits, list(map(source.name, spread(len(source), 16)))))
    index = store.cached_from_files("split lists", build, xxhash.xxh3_64_hexdigest(stamp.encode()))
    for warning in unpack_text(index["warnings"]):
        warn(store.path, warning)
    return as_ranges(unpack_text(index["splits"])), index["used"].tolist()


def _candidates(store: Store) -> list[str]:
    """Returns the files that may give splits. Where there are many, as in Pascal VOC, only plain names count."""
    files = [match[0] for match in _LISTS.every(store) if "submission" not in match[0].lower()]
    if len(files) > _MOST_LISTS:
        files = list(filter(is_plain, files))
    return list(dict.fromkeys([*files, *TABLES.first(store)])) if len(files) <= _MOST_LISTS else []


def is_plain(file: str) -> bool:
    return is_split_folder(stem(file))


def _build(store: Store, source: Source, files: Sequence[str]) -> dict[str, Array]:
    sample, settled = [source.name(i) for i in spread(len(source), SAMPLE)], set(map(meaning, source.splits))
    contents = {file: _by_pictures(store, file, source, sample) for file in files}
    if not (files := [file for file in files if _may_divide(file, contents[file], sample, settled)]):
        return {"warnings": pack_text([]), "used": np.arange(0), **packed({}, [])}
    outer = np.full(len(source), None)
    for name, spans in source.splits.items():
        outer[[i for span in spans for i in span]] = name
    # A picture with several captions is several records, and each split may have one of the same name.
    numbers: dict[tuple[str, str | None], int] = {}
    records = [numbers.setdefault((source.name(i), split), len(numbers)) for i, split in enumerate(outer)]
    finder = Finder([name for name, _ in numbers], [split for _, split in numbers])
    known = {name: {records[i] for span in spans for i in span} for name, spans in source.splits.items()}

    @functools.cache
    def listed(file: str) -> Listing:
        return listing.read(file, contents.get(file) or store.read(file), store.where(file), store.encoding, finder)

    lists = [_through_keys(store, each, listed) for each in map(listed, files)]
    lists = [each for each in lists if (each.stated or each.split) and each.finds_any]
    splits = merged(known, splits_in(lists))
    if (are_rivals := are_folds(lists)) or not _is_a_division(splits, known, len(numbers)):
        # A name such as `test_failures.txt` is no split's. A column may hold out any share of a training folder.
        lists = [each for each in lists if is_plain(each.file) or (each.stated and known and not are_rivals)]
        splits = merged(known, splits_in(lists))
    if error := next((x.table.damage for x in lists if x.table.damage), None):
        raise error
    # Labels after the names would go unread.
    bare = [each for each in lists if len(each.table.columns) == 1 + bool(each.stated)]
    return {
        **packed(splits if splits != known else {}, records),
        "warnings": pack_text([warning for each in lists for warning in each.warnings(finder)]),
        "used": np.array([store.position(file) for x in bare for file in (x.file, x.keys) if file], np.int64),
    }


def _by_pictures(store: Store, file: str, source: Source, sample: Sequence[str]) -> bytes:
    """Returns a file's content. A split's list of folders, such as DAVIS's of videos, becomes one of their pictures."""
    data = store.read(file)
    with contextlib.suppress(DataError):  # It is reported if the file is used.
        lines = decode_text(data, file, store.encoding).strip().splitlines() if is_plain(file) else []
        listed = {line.strip().strip("/") for line in lines}

        def is_inside(name: str) -> bool:
            return not listed.isdisjoint(name.split("/")[:-1])

        if len(listed) == len(lines) and any(map(is_inside, sample)) and listed.isdisjoint(map(stem, sample)):
            return "\n".join(filter(is_inside, map(source.name, range(len(source))))).encode(errors="replace")
    return data


def _may_divide(file: str, data: bytes, sample: Sequence[str], settled: set[str | None]) -> bool:
    """Returns whether a file is worth parsing. That of a split which is `settled` adds nothing but by a column."""
    head, split = data[:2048].replace(b"\0", b"").decode("latin-1"), meaning(listing.split_of_file(file))
    if _WORD_AS_A_CELL.search(head) or re.search("(?i)split|partition", stem(file)):
        return True
    is_bare = file.endswith("sv") and not re.search("[,;\t]", head)  # It is read all the same, to account for it.
    return split is not None and (split not in settled or is_bare) and listing.mentions(data, sample)


def _through_keys(store: Store, each: Listing, listed: Callable[[str], Listing]) -> Listing:
    """Finds a table's pictures by their ids, which a table beside it gives, as CUB's `images.txt` does."""
    if each.key is not None or not each.stated:
        return each
    folder, slash, _ = each.file.rpartition("/")
    inside = store.under(folder) if slash else store
    for file in (folder + slash + name for name in (*TEXTS.first(inside), *TABLES.first(inside))):
        if (other := listed(file)).key == 1 and len(other.table.columns) == 2:
            pictures = dict(zip(other.table.columns[0], other.found, strict=True))
            if len(pictures) == len(other.found) and pictures.keys() >= set(ids := each.table.columns[0]):
                return each._replace(key=0, found=list(map(pictures.get, ids)), keys=file)
    return each


def _is_a_division(splits: Splits, known: Splits, count: int) -> bool:
    """Returns whether several splits hold most of `count` pictures, and each `known` one keeps most of its own."""
    are_kept = all(2 * len(splits[name]) >= len(pictures) for name, pictures in known.items())
    return len(splits) > 1 and 2 * len(set[int]().union(*splits.values())) >= count and are_kept


def are_folds(listings: Sequence[Listing]) -> bool:
    """Returns whether a split has several tables, and a picture is in splits that exclude each other."""
    has_several = len({meaning(each.split) for each in listings}) < len(listings)
    pairs = itertools.combinations(splits_in(listings).items(), 2) if has_several else ()
    return any(one & other and not overlaps_by_name(a, b) for (a, one), (b, other) in pairs)


def splits_in(listings: Sequence[Listing]) -> Splits:
    """Returns the splits that tables give by their names, and by a column."""
    splits = collections.defaultdict[str, set[int]](set)
    for each in listings:
        stated = collections.defaultdict(set)
        for picture, name in zip(each.found, each.stated[1] if each.stated else (), strict=False):
            if name and picture is not None:
                stated[name].add(picture)
        own = {each.split: {i for i in each.found if i is not None}} if each.split else {}
        for name, pictures in merged(own, stated).items():
            splits[name] |= pictures
    return dict(splits)


def merged(known: Splits, listed: Splits) -> dict[str, set[int]]:
    """Adds `listed` splits to `known` ones. They can hold out a training picture, but never move a held-out one."""
    splits, spellings = dict(known), {meaning(name): name for name in known}
    for name, pictures in listed.items():
        same = spellings.get(meaning(name), name)
        for other in (other for other in known if other != same and not overlaps_by_name(other, name)):
            if other in with_training(known) and not with_training([name]):
                splits[other] = splits[other] - pictures
            else:
                pictures = pictures - known[other]
        if pictures:
            splits[same] = splits.get(same, set()) | pictures
    return splits


def packed(splits: Splits, records: Sequence[int]) -> dict[str, Array]:
    """Returns the `splits` entry of an index, given each record's picture."""
    spans = {name: spans_of(np.isin(records, list(pictures))) for name, pictures in splits.items()}
    return {"splits": pack_text({name: each for name, each in spans.items() if each})}
