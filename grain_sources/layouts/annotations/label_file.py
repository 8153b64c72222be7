"""Pictures with tables that label or describe them: by name, or with a line for each numbered picture."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.splits import for_evaluation
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.annotations import label_table, listing, records, split_lists
from viewgrain.grain_sources.layouts.annotations.finder import NUMBERED, meaning
from viewgrain.grain_sources.layouts.annotations.label_table import METADATA, Column, Contents, is_metadata
from viewgrain.grain_sources.layouts.annotations.records import WITHOUT_LABELS
from viewgrain.grain_sources.layouts.annotations.tree import Tree
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, has_pictures, with_common_vectors
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_IN_A_FOLDER = Marker(r"(?i)[^/]+/(?![^/]*submission)[^/]*\.(csv|tsv|txt)", ".csv", ".tsv", ".txt")
_WEAK = Fit(Evidence.NAMES, "a table is beside its pictures")


class _Worth(enum.IntEnum):
    """What a table says of its pictures. Those that say the most are read."""

    NOTHING = 0
    ODD_LABELS = 1
    CANDIDATES = 2
    """Several columns, any of which may be the label."""
    TEXT = 3
    LABELS = 4


def detect(store: Store) -> bool | Fit:
    if not (any(_candidates(store)) and has_pictures(store)):
        return False
    try:
        index = _detected(store, None)
    except DataError as error:  # `open` raises it again, so a damaged table is not passed over.
        return any(error.where.startswith(store.where(name)) for name in METADATA) or _WEAK
    return "members" in index and (bool(index["is_declared"][0]) or _WEAK)


def gives_labels(store: Store) -> bool:
    """Returns whether a table gives one label for each picture, unlike a list of boxes."""
    with contextlib.suppress(DataError):
        if (
            any(_candidates(store))
            and has_pictures(store)
            and (index := _detected(store, None)).some("labels", "vectors")
        ):
            return len(np.unique(index["members"])) == len(index["members"])
    return False


def open(store: Store, *, label_file: str | os.PathLike[str] | None = None, label_column: Column = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        label_file: Which file holds the labels: its name in the dataset, or a path or address outside it.
        label_column: The column of labels, by title or by index from 0, if it is ambiguous. Or a list of the titles
            of several columns of 0 and 1, one for each class.
    """
    if not label_file:
        if "members" in (index := _detected(store, label_column)):
            return PictureFiles(store, index)
        if len(files := next(filter(None, _candidates(store)), [])) != 1:
            raise _not_one(store, files)
        label_file = files[0]
    if holder := store.holding(file := os.fspath(label_file)):
        data, where, own = holder.read(file), holder.where(file), holder.in_top([holder.position(file)])
    else:
        path = paths.given(file)
        if not path.is_file():
            raise DataError(store.where(file), "no such file in the dataset, or outside it", "Check label_file=.")
        data, where, file = paths.read_file(path), str(path), str(path)
        inside = store.top.names.find(path.removeprefix(f"{store.top.path}/"))
        own = np.array([] if inside is None else [inside], np.int64)

    def build() -> dict[str, Array]:
        tree = Tree(store, label_column)
        listed = listing.read(file, data, where, store.encoding, tree.finder, label_column)
        contents = tree.contents(listed, is_chosen=True)
        if contents.candidates and (tree.is_one_folder or not contents.fields):
            raise _unclear(contents)
        index = records.index(tree, [contents])
        return index | {"also_read": np.append(index["also_read"], own - store.in_top([0]))}

    stamp = f"{xxhash.xxh3_64_hexdigest(data)} {label_column!r}"
    return PictureFiles(store, store.cached(f"table {file}", build, stamp))


def offers(store: Store, name: str) -> Iterator[dict[str, str]]:
    if name.lower().endswith((".csv", ".tsv", ".txt", ".jsonl")) and "submission" not in name.lower():
        yield {"label_file": name}


def _unclear(contents: Contents) -> DataError:
    table = contents.listing.table
    return table.damage or DataError(table.where, contents.unclear, label_table.CHOOSE)


def _not_one(store: Store, files: Sequence[str]) -> DataError:
    cause = f"one file of labels is needed, and it has {files}"
    return DataError(store.path, cause, f"Pass label_file=, {WITHOUT_LABELS}.")


def _candidates(store: Store) -> tuple[list[str], list[str]]:
    """Returns the tables at the top, and those in top folders that have no pictures."""

    def is_caption(file: str) -> bool:
        namesakes = store.names.starting_with(f"{file.rpartition('.')[0]}.")[:8]
        return file.endswith(".txt") and (is_picture(file[:-4]) or any(is_picture(store.names[i]) for i in namesakes))

    metadata = filter(store.names.__contains__, METADATA)
    top = dict.fromkeys([*metadata, *listing.TABLES.first(store), *listing.TEXTS.first(store)])
    inner = [file for file in _IN_A_FOLDER.first(store) if not has_pictures(store.under(file.partition("/")[0]))]
    return [file for file in top if not is_caption(file)], inner


def _detected(store: Store, column: Column) -> Index:
    def build() -> dict[str, Array]:
        tree, (top, inner) = Tree(store, column), _candidates(store)
        tables = _metadata(tree, top) or _by_name(tree, top) or _by_place(tree, top) or _by_name(tree, inner)
        files = {"files": np.array(list(map(store.position, [*top, *inner])), np.int64)}
        if not tables:
            return files
        index, first = records.index(tree, tables), tables[0]
        is_declared = first.listing.key is not None and bool(first.labels or first.has_text)
        # The pictures that a table leaves out may be masks, and so may the namesakes of rows that match no single one.
        found, kept = first.listing.found, len(set(index["members"].tolist()))
        is_complete = 2 * len(index["left_out"]) < kept and 8 * found.count(None) < len(found)
        is_declared &= is_metadata(first.listing) or is_complete
        return index | files | {"is_declared": np.array([is_declared], np.uint8)}

    return store.cached_from_files(f"tables {column!r}", build)


def _metadata(tree: Tree, files: Sequence[str]) -> list[Contents]:
    """Reads Hugging Face's metadata, and not another table of its name. An empty or damaged one is an error."""
    for file in filter(METADATA.__contains__, files):
        head = tree.store.read(file)[:4096].replace(b"\0", b"").lower()
        if listing.KEY.encode() in head.replace(b" ", b"_") or b"\n" not in head.strip():
            if not is_metadata(listed := tree.listed(file)):
                cause = f"it has no column {listing.KEY}" if listed.table.lines else "it has no rows"
                raise listed.table.damage or DataError(listed.table.where, cause, f"Correct it, {WITHOUT_LABELS}.")
            return [tree.contents(listed)]
    return []


def _by_name(tree: Tree, files: Sequence[str]) -> list[Contents]:
    """Returns the tables that say the most of the pictures that they name, or none if they only list them."""
    tables = []
    for listed in map(tree.listed, filter(tree.may_describe, files)):
        if listed.key is None or len(listed.table.columns) < 2:
            continue
        if listed.table.damage and None in listed.found and not tree.has_classes(listed):
            raise listed.table.damage
        with contextlib.suppress(label_table.AbsentColumn):
            tables += [tree.contents(listed)] if listed.finds_any else []
    # With one folder of pictures, nothing else says what they are, so a table in doubt is refused and not passed over.
    is_alone = bool(tables) and tree.is_one_folder and "/" not in files[0]
    worths = [_worth(tree, each, is_alone) for each in tables]
    # A held-out split's table often lacks the labels, and what remains of its columns must not stand in for them.
    leading = [worth for worth, x in zip(worths, tables, strict=True) if not for_evaluation([x.listing.split or ""])]
    best = max(leading, default=0) or max(worths, default=0)
    chosen = [each for each, worth in zip(tables, worths, strict=True) if worth == best != _Worth.NOTHING]
    if split_lists.are_folds([each.listing for each in chosen]):
        chosen = [each for each in chosen if not each.listing.split or split_lists.is_plain(each.listing.file)]
    if is_alone and chosen and best == _Worth.CANDIDATES:
        raise _unclear(chosen[0])
    if (are_rivals := _are_rivals(chosen)) and is_alone:
        raise _not_one(tree.store, [each.listing.file for each in chosen])
    return chosen if chosen and not are_rivals and _cover(tree, chosen) else []


def _worth(tree: Tree, contents: Contents, is_alone: bool) -> _Worth:
    found, labels = contents.listing.found, contents.labels
    pairs = {(i, label) for i, label in zip(found, labels or range(len(found)), strict=True) if i is not None}
    is_one_each = 0.9 * len(pairs) <= len(of_picture := dict(pairs))  # A list of boxes has several rows a picture.
    # One label for all test pictures is a placeholder, as in a sample submission.
    is_varied = len(set(labels) - {None}) > (meaning(contents.listing.split) in (None, "test"))
    if is_varied and is_one_each and not tree.repeats_folders(of_picture):
        return _Worth.LABELS
    if contents.has_text:
        return _Worth.TEXT
    kinds = (set(contents.listing.table.columns[i]) for i in contents.candidates)  # Sizes alone give no choice.
    has_categories = any(len(each) > 1 and not any(map(str.isdecimal, each - {"0", "1"})) for each in kinds)
    if contents.candidates and (is_alone or (has_categories and contents.fields and is_one_each)):
        return _Worth.CANDIDATES
    return _Worth.ODD_LABELS if labels and is_alone else _Worth.NOTHING


def _are_rivals(tables: Sequence[Contents]) -> bool:
    """Returns whether two tables say different things of one picture, or one has names and another numbers."""
    said: dict[int | None, object] = {}
    for each in tables if len(tables) > 1 else ():
        own = dict(zip(each.listing.found, each.labels or [each.listing.file] * len(each.listing.found), strict=True))
        if any(said.setdefault(i, label) != label for i, label in own.items() if i is not None):
            return True
    return len({isinstance(label, int) for label in said.values() if label is not None}) > 1


def _cover(tree: Tree, tables: Sequence[Contents]) -> bool:
    """Returns whether these are the dataset's tables, and not notes on a few pictures, or at odds with its classes."""
    listings = [each.listing for each in tables]
    found, lacking = {i for each in listings for i in each.found}, set(records.unlisted(tree, listings))
    given = {label for each in tables for label in set(each.labels)} - {None}
    if tree.classes.keys() - found - lacking and not records.of_folders(tree, given):
        return False
    is_titled = any(listing.plain(title) in listing.LABEL_TITLES for title in listings[0].table.titles)
    if not tree.has_classes(listings[0]):
        return is_titled or len(lacking) < len(found)
    return len(lacking) < (len(found) if is_titled and given else 1)  # Notes on some are no reason to lose the others.


def _by_place(tree: Tree, files: Sequence[str]) -> list[Contents]:
    """Reads a file whose lines are in the order of the numbered pictures beside it."""
    matches = [match for match in map(NUMBERED.fullmatch, tree.sample) if match and "/" not in match[0]]
    if not files or len({match[1] for match in matches}) != 1 or len({m[2] for m in matches}) < len(tree.sample):
        return []
    if len(files) > 1:  # The others may be lists of splits.
        files = [x.file for x in map(tree.listed, files) if x.key is None or not (x.split or x.stated)]
    if len(files) > 1:
        raise _not_one(tree.store, files)
    tables = [tree.contents(tree.listed(file)) for file in files]
    if tables and tables[0].candidates:
        raise _unclear(tables[0])
    return [each for each in tables if each.listing.key is None or each.labels]


LAYOUT = Layout(
    "label_file",
    detect,
    open,
    sign="a table lists its pictures",
    evidence=Evidence.DECLARED,
    offers=offers,
    check_parts=with_common_vectors,
)
