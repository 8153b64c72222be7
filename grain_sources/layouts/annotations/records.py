"""Turns what tables say of a tree's pictures into the index of `PictureFiles`."""

from __future__ import annotations

import functools
import itertools
import json
import os
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import pack_names
from viewgrain.grain_sources.layouts.annotations import cells, listing, split_lists
from viewgrain.grain_sources.layouts.annotations.cells import Label
from viewgrain.grain_sources.layouts.annotations.finder import NUMBERED, meaning
from viewgrain.grain_sources.layouts.annotations.label_table import CHOOSE, Contents, is_metadata
from viewgrain.grain_sources.layouts.annotations.listing import KEY, Listing
from viewgrain.grain_sources.layouts.annotations.tree import Tree
from viewgrain.grain_sources.layouts.pictures.pictures import incomplete, unlabelled

WITHOUT_LABELS = 'or pass layout="pictures" to go without labels'


class _Record(NamedTuple):
    picture: int
    label: Label
    fields: dict[str, Any]


def index(tree: Tree, tables: Sequence[Contents]) -> dict[str, Array]:
    """Returns the index for these tables. A split that none of them covers keeps all its pictures."""
    tables = [_placed(tree, each) for each in tables]
    listings, files = [each.listing for each in tables], [each.listing.file for each in tables]
    given = {label for each in tables for label in each.labels} - {None}
    has_classes = tree.has_classes(listings[0]) and "label" not in tables[0].fields
    by_folder = of_folders(tree, given) if given or has_classes else {}
    listed, rasters, doubts = dict[int, list[_Record]](), dict[str, set[int]](), list[str]()
    for each in tables:
        labels = each.labels or (by_folder.get(i) if i is not None else None for i in each.listing.found)
        for i, label, fields in zip(each.listing.found, labels, _fields(tree, each, rasters, doubts), strict=False):
            if i is not None and not (each.labels and i in listed):  # Several captions are several records.
                listed.setdefault(i, []).append(_Record(i, label, fields))
            elif i is not None and listed[i][0].label != label:
                remedy = f"Remove one, {WITHOUT_LABELS}."
                raise DataError(each.listing.table.where, f"it gives {tree.names[i]} two labels", remedy)

    partners = set[int]().union(*rasters.values())
    lacking = [i for i in unlisted(tree, listings) if i not in partners]
    skipped = {*lacking, *(partners - listed.keys())}
    order = [i for i in _order(tree, tables) if i not in skipped]
    records = [record for i in order for record in listed.get(i) or [_Record(i, by_folder.get(i), {})]]
    pictures, where = [record.picture for record in records], " and ".join(files)

    warnings = [warning for each in listings for warning in each.warnings(tree.finder)]
    for first in lacking[:1]:
        warnings.append(
            f"{len(lacking):,} picture(s) have no line in {where}, and are left out, such as {tree.names[first]!r}."
        )
    blank = [i for i, each in listed.items() if each[0].label is None and given]
    warnings += unlabelled(tree.store, tree.members[blank], where)
    entries = _labels([record.label for record in records], given, [each.flags for each in tables if each.flags])
    doubts += cells.lookalikes(sorted(label for label in given if isinstance(label, str)))
    doubts += [f"In {x.listing.file}, {x.unclear}, so all are fields. {CHOOSE}" for x in tables[:1] if x.candidates]
    if any(each.fields for each in tables):
        texts = (x.fields | {k: tree.members.item(x.fields[k]) for k in rasters if k in x.fields} for x in records)
        entries |= pack_names([json.dumps(each).encode() for each in texts], prefix="fields")
    if any(tree.finder.splits) or not listings[0].split:  # One split's table says nothing of the other pictures.
        entries |= incomplete(tree.members[lacking], len(records), f"line in {where}")
    splits = functools.reduce(split_lists.merged, (split_lists.splits_in([each]) for each in listings), tree.splits())
    read = filter(tree.listings.__contains__, files)
    return entries | {
        "members": tree.members[pictures],
        "also_read": np.array([*tree.members[sorted(partners)], *map(tree.store.position, read)], np.int64),
        "left_out": tree.members[lacking],
        "rasters": pack_text(list(rasters)),
        "warnings": pack_text(warnings),
        "doubts": pack_text(doubts),
        **split_lists.packed(splits, pictures),
    }


def unlisted(tree: Tree, listings: Sequence[Listing]) -> list[int]:
    """Returns the pictures that these tables leave out, other than those of a split that none of them is for."""
    found = {i for each in listings for i in each.found if i is not None}
    covered = {None, *map(tree.finder.splits.__getitem__, found)}
    own = {meaning(each.split) for each in listings}
    for each in () if None in own else tree.listings.values():  # `test.csv` may list pictures of the same folder.
        found |= set() if meaning(each.split) in {None, *own} else {i for i in each.found if i is not None}
    return [i for i, split in enumerate(tree.finder.splits) if split in covered and i not in found]


def of_folders(tree: Tree, given: set[Label]) -> dict[int, Label]:
    """Returns the labels that class folders give, if they are of the same classes as those `given` by tables."""
    are_numbers = any(isinstance(label, int) for label in given)
    labels: dict[str, Label] = {
        name: cells.as_integer(name) if are_numbers else unicodedata.normalize("NFC", name) if given else name
        for name in set(tree.classes.values())
    }
    return {i: labels[name] for i, name in tree.classes.items()} if not given or given & {*labels.values()} else {}


def _placed(tree: Tree, contents: Contents) -> Contents:
    """Checks a table. One without names gets the pictures of its split, in the order of their numbers."""
    listed, table = contents.listing, contents.listing.table
    if table.damage:
        raise table.damage
    if listed.key is not None:
        if is_metadata(listed) and "" in (names := table.columns[listed.key]):
            where = f"{table.where}: line {table.lines[names.index('')]}"
            raise DataError(where, f"it has no {KEY}", "Correct or remove the line.")
        if is_metadata(listed) and table.short:
            raise DataError(f"{table.where}: line {table.short}", "it has fewer cells than titles", "Complete it.")
        if not listed.finds_any:
            raise DataError(table.where, listed.warnings(tree.finder)[0].rstrip("."), "Check their paths.")
        return contents
    if not contents.labels:
        raise DataError(table.where, "no line holds a label", f"Correct it, {WITHOUT_LABELS}.")
    pictures, count = tree.finder.of_split(meaning(listed.split)), len(contents.labels)
    matches = {i: match for i in pictures if (match := NUMBERED.fullmatch(tree.names[i]))}
    order = sorted(matches, key=lambda i: int(matches[i][2]))[:count]
    # A line that was skipped as a title or as blank may have been meant as a label.
    is_titled = any(listing.plain(title) in (*listing.LABEL_TITLES, str(tree.column).lower()) for title in table.titles)
    skipped = [table.header] if table.header and not (is_titled or contents.flags) else []
    skipped += [line + 1 for line, after in itertools.pairwise(table.lines) if after > line + 1]
    if count < len(matches) and skipped:
        cause = f"it holds no label, and there are {count} for {len(matches)} pictures"
        raise DataError(f"{table.where}: line {skipped[0]}", cause, "Give every picture a label, so that none shifts.")
    numbers = [int(matches[i][2]) for i in order]
    first = min(numbers, default=0)
    if len({match[1] for match in matches.values()}) != 1 or numbers != list(range(first, first + count)):
        raise DataError(
            table.where,
            f"its {count} labels need pictures numbered {first} to {first + count - 1}, each once, "
            f"and the folder's {len(pictures)} are not",
            f"Restore the missing pictures, {WITHOUT_LABELS}.",
        )
    return contents._replace(listing=listed._replace(found=list(order)))


def _fields(tree: Tree, contents: Contents, rasters: dict[str, set[int]], doubts: list[str]) -> list[dict[str, Any]]:
    """Returns each row's fields. The pictures that a column such as `mask_file_name` names are added to `rasters`."""
    listed, table, columns = contents.listing, contents.listing.table, dict[str, list[Any]]()
    for title, i in contents.fields.items():
        name, column = title.removesuffix(f"_{KEY}"), table.columns[i]
        name = f"{name}_column" if name in ("image", "index") or (name == "label" and contents.labels) else name
        if title.endswith(f"_{KEY}"):
            columns[name] = [tree.finder.find(cell, meaning(listed.split)) if cell else None for cell in column]
            rasters.setdefault(name, set()).update(found := set(columns[name]) - {None})
            if any(column) and not found:
                cause = tree.finder.unmatched(title, list(filter(None, column)), None).rstrip(".")
                raise DataError(table.where, cause, "Check these paths.")
        else:
            columns[name] = cells.typed(title, column, table.values[i] if table.values else None)
            doubts += [
                f"Line {table.lines[row]} of {os.path.basename(listed.file)} has {column[row][:40]!r} under {title!r}, "
                f"so that column is read as {kind}. Write its numbers like 1500 or 1.5."
                for row, kind in cells.odd_numbers(title, column, columns[name], table.separator == ";")[:1]
            ]
    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    return [{name: cell for name, cell in row if cell is not None} for row in rows] or [{}] * len(table.lines)


def _order(tree: Tree, tables: Sequence[Contents]) -> list[int]:
    """Returns the pictures as class folders order them, or by number if they have one, or else by name."""
    order, first = list(range(len(tree.names))), tables[0].listing
    if not (tree.is_one_folder or tables[0].labels):
        return sorted(order, key=lambda i: (tree.names[i].partition("/")[0], tree.names[i].rpartition("/")))
    numbers = [int(match[2]) if (match := NUMBERED.fullmatch(name)) else -1 for name in tree.names]
    if -1 not in numbers or first.key is None:
        splits = [""] * len(order) if is_metadata(first) else [split or "" for split in tree.finder.splits]
        order.sort(key=lambda i: (splits[i], numbers[i]))
    return order


def _labels(labels: list[Label], given: set[Label], flags: Sequence[list[str]]) -> dict[str, Array]:
    """Returns the entries for the records' labels, with one numbering of the classes of all tables."""
    if not (known := {*given, *labels} - {None}):
        return {}
    if all(isinstance(label, int) for label in known):
        return {"labels": np.array([-1 if label is None else label for label in labels], np.int32)}
    classes = {label: label if isinstance(label, tuple) else (str(label),) for label in known}
    names = sorted(set[str]().union(*flags, *classes.values()))
    names = flags[0] if flags and len(flags[0]) == len(names) else names
    number = {name: i for i, name in enumerate(names)}
    places: dict[Label, Any] = {label: [number[name] for name in each] for label, each in classes.items()}
    if all(len(each) == 1 for each in places.values()) and (len(names) > 1 or not flags):
        entries: dict[str, Array] = {"labels": np.array([places.get(label, [-1])[0] for label in labels], np.int32)}
    else:
        vectors = np.zeros((len(labels), len(names)), np.float32)
        for vector, label in zip(vectors, labels, strict=True):
            vector[places.get(label, slice(None))] = np.nan if label is None else 1
        entries = {"vectors": vectors.ravel()}
    return entries | {"class_names": pack_text(names)}
