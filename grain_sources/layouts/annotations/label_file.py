"""One folder of pictures with one file of labels: a line for each numbered picture, or names beside labels."""

from __future__ import annotations

import itertools
import json
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import is_picture, pack_names
from viewgrain.grain_sources.layouts.annotations import label_cells, label_table, metadata
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.pictures.pictures import (
    PictureFiles,
    has_pictures,
    incomplete,
    picture_members,
    unlabelled,
)
from viewgrain.grain_sources.layouts.splits import is_split_folder, split_in
from viewgrain.grain_sources.layouts.text import decode_text
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_NUMBERED = re.compile(r"(.*?)(\d{1,18})\.\w+", re.ASCII)
_WITHOUT_LABELS = 'or pass layout="pictures" to go without labels'


def _metadata_files(store: Store) -> list[str]:
    """Returns the Hugging Face metadata files, and not other tables that happen to be called `metadata.csv`.

    An empty file is included, so that reading it raises an error.
    """
    texts = {name: decode_text(store.read(name)[:4096]) for name in metadata.FILES if name in store.names}
    return [n for n, text in texts.items() if metadata.KEY in text.lower() or "\n" not in text.strip()]


def detect(store: Store) -> bool:
    if _metadata_files(store) and has_pictures(store):
        return True
    pictures = list(filter(is_picture, store.names[:: 1 + len(store.names) // 1000]))
    parents = {name.rpartition("/")[0] for name in pictures}
    if len(parents) != 1 or not (files := label_table.FILES.first(store)):
        return False
    prefixes = {match and match[1] for match in map(_NUMBERED.fullmatch, pictures)}
    if parents == {""} and len(prefixes) == 1 and None not in prefixes:
        return True
    # Otherwise a file must name the pictures, with something beside each name.
    stems = "|".join(re.escape(name.rpartition("/")[2].rpartition(".")[0]) for name in pictures[:8])
    name = rf"(?<![\w.])({stems})(\.[a-zA-Z]+)?"
    listing = re.compile(rf'{name}"?[ \t,;]+"?\w|\w"?[ \t,;]+"?{name}"?\s*$', re.MULTILINE)
    texts = (decode_text(store.read(file)) for file in files)
    return any(2 * len(listing.findall(text)) >= min(len(pictures), 8) for text in texts)


def open(
    store: Store, *, label_file: str | os.PathLike[str] | None = None, label_column: label_table.Column = None
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        label_file: Which file holds the labels: its name in the dataset, or a path or address outside it.
        label_column: The column of labels, by title or by index from 0, if it is ambiguous. Or a list of the titles
            of several columns of 0 and 1, one for each class.
    """
    files = [os.fspath(label_file)] if label_file else _metadata_files(store)[:1] or label_table.FILES.first(store)
    if len(files) != 1:
        raise DataError(
            store.path, f"one file of labels is needed, and it has {files}", f"Pass label_file=, {_WITHOUT_LABELS}."
        )
    file = files[0]
    if holder := store.holding(file):
        data, where, own = holder.read(file), holder.where(file), holder.in_top([holder.position(file)])
    else:
        path = paths.given(file)
        if not path.is_file():
            raise DataError(store.where(file), "no such file in the dataset, or outside it", "Check label_file=.")
        data, where, file = paths.read_file(path), str(path), str(path)
        inside = store.top.names.find(path.removeprefix(f"{store.top.path}/"))
        own = np.array([] if inside is None else [inside], np.int64)

    def build() -> dict[str, Array]:
        index = _build(store, file, where, data, label_column, bool(label_file))
        return index | {"also_read": np.append(index["also_read"], own - store.in_top([0]))}

    return PictureFiles(
        store,
        store.cached("label_file", build, f"{xxhash.xxh3_64_hexdigest(data)} {file} {label_column!r} {not label_file}"),
    )


def _build(
    store: Store, file: str, where: str, data: bytes, column: label_table.Column, is_chosen: bool
) -> dict[str, Array]:
    by_name = {store.names[member]: member for member in picture_members(store).tolist()}
    matches = [(match, member) for name, member in by_name.items() if (match := _NUMBERED.fullmatch(name))]
    numbered = sorted((int(match[2]), member) for match, member in matches)
    numbers = range(numbered[0][0], numbered[0][0] + len(numbered)) if numbered else range(0)
    spellings: dict[str | int, int | None] = {}
    # `train.csv` refers to the files in `train/`, though `test/` may have the same names.
    split = split_in(os.path.basename(file))
    for name, member in [
        (n, m) for n, m in by_name.items() if split and folders.split_of(n) == split
    ] or by_name.items():
        file_name = name.rpartition("/")[2]
        for spelling in {file_name, file_name.rpartition(".")[0]}:
            spellings[spelling] = None if spelling in spellings else member  # None marks an ambiguous spelling.
    if len(dict(numbered)) == len(by_name):
        spellings |= dict(numbered)

    composed = {unicodedata.normalize("NFC", name): member for name, member in by_name.items() if not name.isascii()}

    def member_of(cell: str) -> int | None:
        path, number = _as_path(cell), label_cells.as_integer(cell)
        member = by_name.get(path, composed.get(unicodedata.normalize("NFC", path)))
        if member is None:
            member = spellings.get(path.rpartition("/")[2], spellings.get(-1 if number is None else number))
        return member

    is_json = file.lower().endswith(".jsonl")
    if is_json or (os.path.basename(file) in metadata.FILES and metadata.KEY in decode_text(data[:4096]).lower()):
        has_classes = not is_chosen and bool(folders.labels(list(by_name))) and not folders.are_shards(by_name)
        table = metadata.read(data, where, is_json, column, has_classes)
    else:
        table = label_table.read(
            data, where, lambda cell: is_picture(cell) or member_of(cell) is not None, len(by_name), column
        )
    warnings, labels = [], table.labels or []
    if table.names is not None:
        rows_of: dict[int | None, list[int]] = {}
        listed = list(map(member_of, table.names))
        agrees = [m is not None and _folders_agree(n, store.names[m]) for n, m in zip(table.names, listed, strict=True)]
        taken = set(itertools.compress(listed, agrees))
        for row, name in enumerate(table.names):
            # The row of an absent `test/1.jpg` says nothing of `train/1.jpg`.
            member = listed[row] if agrees[row] or listed[row] not in taken else None
            rows_of.setdefault(member, []).append(row)
            if labels and member is not None and labels[rows_of[member][0]] != labels[row]:
                raise DataError(where, f"it gives {name} two labels", "Remove one.")
        if absent := rows_of.get(None):
            example = table.names[absent[0]]
            if len(absent) == len(table.names):
                raise DataError(where, f"none of its pictures is here, such as {example!r}", "Check their paths.")
            warnings.append(f"{len(absent)} picture(s) listed in {file} are absent, such as {example!r}.")
        order = _in_order(by_name, numbered, bool(table.fields) and not labels)
        # A picture with several captions is several records.
        pairs = [(m, row) for m in order for row in rows_of.get(m, [])[: 1 if labels else None]]
        members, rows = [member for member, _ in pairs], [row for _, row in pairs]
    else:
        members, rows = [member for _, member in numbered[: len(labels)]], list(range(len(labels)))
        if len(labels) < len(numbered) and table.skipped_line:
            raise DataError(
                f"{where}: line {table.skipped_line}",
                f"it holds no label, and there are {len(labels)} for {len(numbered)} pictures",
                "Give every picture a label, so that none shifts.",
            )
        expected = range(numbers.start, numbers.start + len(labels))
        if len({match[1] for match, _ in matches}) != 1 or [n for n, _ in numbered[: len(labels)]] != list(expected):
            raise DataError(
                where,
                f"its {len(labels)} labels need pictures numbered {expected.start} to {expected.stop - 1}, each once, "
                f"and the folder's {len(by_name)} are not",
                f"Restore the missing pictures, {_WITHOUT_LABELS}.",
            )
    index, others = _fields(table, rows, member_of, where)
    if left_out := sorted({*by_name.values()} - {*members, *others}):
        warnings.append(f"{len(left_out)} picture(s) have no line in {file}, and are left out.")
    names = [store.names[member] for member in members]
    splits = list(map(folders.split_of, names))
    covered = set(splits) - ({None} if split else set())  # The table of one split says nothing of other pictures.
    lacking = [member for member in left_out if folders.split_of(store.names[member]) in covered]
    index |= incomplete(lacking, len(members), f"line in {file}")
    if table.splits and not any(splits) and not _is_a_split(store):
        stated: list[str | None] = [table.splits[row].lower() for row in rows]
        splits = stated if len(set(filter(None, stated))) > 1 else splits
    if labels:
        values = np.array(labels)[rows]
        warnings += unlabelled(store, np.array(members)[values < 0] if values.ndim == 1 else [], file)
        index |= {"labels": values.astype(np.int32)} if values.ndim == 1 else {"vectors": np.float32(values).ravel()}
        index["class_names"] = pack_text(table.class_names)
    elif "label" not in table.fields and not folders.are_shards(names):
        index |= folders.labels(names)
    return index | {
        "members": np.array(members, np.uint32),
        "also_read": np.array(others, np.int64),
        "left_out": np.array(left_out, np.uint32),
        "warnings": pack_text(warnings),
        "doubts": pack_text([*label_cells.lookalikes(table.class_names), *table.doubts]),
        **folders.splits(splits),
    }


def _is_a_split(store: Store) -> bool:
    """Returns whether the store's own name makes it one split of a dataset, which no column then overrides."""
    top, inside = os.path.basename(store.top.path), store.path.removeprefix(store.top.path)
    return bool(split_in(inside) or (is_split_folder(top) if store.kind == "directory" else split_in(top)))


def _as_path(cell: str) -> str:
    return cell.strip().replace("\\", "/").removeprefix("./")


def _folders_agree(listed: str, name: str) -> bool:
    one, other = (_as_path(path).split("/")[-2::-1] for path in (listed, name))
    return all(a == b for a, b in zip(one, other, strict=False))


def _in_order(by_name: Mapping[str, int], numbered: Sequence[tuple[int, int]], as_classes: bool) -> list[int]:
    if as_classes and any("/" in name for name in by_name) and len({n.rpartition("/")[0] for n in by_name}) > 1:
        return [by_name[n] for n in sorted(by_name, key=lambda n: (n.partition("/")[0], n.rpartition("/")))]
    return [member for _, member in numbered] if len(numbered) == len(by_name) else list(by_name.values())


def _fields(
    table: label_table.LabelTable, rows: Sequence[int], member_of: Callable[[str], int | None], where: str
) -> tuple[dict[str, Array], list[int]]:
    """Returns the index entries for the table's other columns, and the positions of the pictures that they name."""
    columns, rasters = {}, []
    for title, cells in table.fields.items():
        name, cells = title.removesuffix(f"_{metadata.KEY}"), [cells[row] for row in rows]
        name = f"{name}_column" if name in ("image", "index") or (name == "label" and table.labels) else name
        if title.endswith(f"_{metadata.KEY}"):
            found = [None if cell is None else member_of(str(cell)) for cell in cells]
            if any(cells) and found.count(None) == len(found):
                raise DataError(where, f"its {title} {next(filter(None, cells))!r} is absent", "Check these paths.")
            cells = found
            rasters.append(name)
        columns[name] = cells
    records = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    texts = [json.dumps({name: cell for name, cell in record if cell is not None}).encode() for record in records]
    index = pack_names(texts, prefix="fields") | {"rasters": pack_text(rasters)} if columns else {}
    return index, [member for name in rasters for member in columns[name] if member is not None]


LAYOUT = Layout(
    "label_file", detect, open, sign="a table lists its pictures", implied_by="label_file", evidence=Evidence.DECLARED
)
