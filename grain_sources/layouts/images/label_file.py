"""One folder of pictures with one file of labels: a line for each numbered picture, or names beside labels."""

from __future__ import annotations

import re

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.images import label_table
from viewgrain.grain_sources.layouts.images.pictures import PictureFiles, picture_members
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_NUMBERED = re.compile(r"(.*?)(\d{1,18})\.\w+", re.ASCII)
_WITHOUT_LABELS = 'or pass layout="pictures" to go without labels'


def detect(store: Store) -> bool:
    pictures = list(filter(is_picture, store.names[:: 1 + len(store.names) // 1000]))
    folders = {name.rpartition("/")[0] for name in pictures}
    if len(folders) != 1 or not (files := label_table.FILES.first(store)):
        return False
    prefixes = {match and match[1] for match in map(_NUMBERED.fullmatch, pictures)}
    if folders == {""} and len(prefixes) == 1 and None not in prefixes:
        return True
    # Otherwise a file must name the pictures, with something beside each name.
    stems = "|".join(re.escape(name.rpartition("/")[2].rpartition(".")[0]) for name in pictures[:8])
    name = rf"(?<![\w.])({stems})(\.[a-zA-Z]+)?"
    listing = re.compile(rf'{name}"?[ \t,;]+"?\w|\w"?[ \t,;]+"?{name}"?\s*$', re.MULTILINE)
    texts = (label_table.decode(store.read(file)) for file in files)
    return any(2 * len(listing.findall(text)) >= min(len(pictures), 8) for text in texts)


def open(store: Store, *, label_file: str | None = None, label_column: int | str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        label_file: Which file holds the labels, if there are several.
        label_column: Which column does, by title or from 0, if that is unclear.
    """
    files = [label_file] if label_file else label_table.FILES.first(store)
    if len(files) != 1:
        raise DataError(
            store.path, f"one file of labels is needed, and it has {files}", f"Pass label_file=, {_WITHOUT_LABELS}."
        )
    data = store.read(files[0])
    stamp = f"{xxhash.xxh3_64_hexdigest(data)} {label_column!r}"
    return PictureFiles(store, store.cached("label_file", lambda: _build(store, files[0], data, label_column), stamp))


def _build(store: Store, file: str, data: bytes, column: int | str | None) -> dict[str, Array]:
    where = store.where(file)
    by_name = {store.names[member]: member for member in picture_members(store).tolist()}
    matches = [(match, member) for name, member in by_name.items() if (match := _NUMBERED.fullmatch(name))]
    numbered = sorted((int(match[2]), member) for match, member in matches)
    numbers = range(numbered[0][0], numbered[0][0] + len(numbered)) if numbered else range(0)
    spellings: dict[str | int, int | None] = {}
    for name, member in by_name.items():
        file_name = name.rpartition("/")[2]
        for spelling in {file_name, file_name.rpartition(".")[0]}:
            spellings[spelling] = None if spelling in spellings else member  # One that fits two names neither.
    if len(dict(numbered)) == len(by_name):
        spellings |= dict(numbered)

    def member_of(cell: str) -> int | None:
        path, number = cell.replace("\\", "/").removeprefix("./"), label_table.as_integer(cell)
        return by_name.get(
            path, spellings.get(path.rpartition("/")[2], spellings.get(-1 if number is None else number))
        )

    table = label_table.read(
        data, where, lambda cell: is_picture(cell) or member_of(cell) is not None, len(by_name), column
    )
    warnings = []
    if table.names is not None:
        labelled: dict[int | None, int] = {}
        for name, label in zip(table.names, table.labels, strict=True):
            if labelled.setdefault(member := member_of(name), label) != label and member is not None:
                raise DataError(where, f"it gives {name} two labels", "Remove one.")
        if absent := [name for name in table.names if member_of(name) is None]:
            warnings.append(f"{len(absent)} picture(s) listed in {file} are absent, such as {absent[0]!r}.")
        order = [m for _, m in numbered] if len(numbered) == len(by_name) else list(by_name.values())
        members = [member for member in order if member in labelled]
        labels = [labelled[member] for member in members]
    else:
        labels, members = table.labels, [member for _, member in numbered[: len(table.labels)]]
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
    if len(members) < len(by_name):
        warnings.append(f"{len(by_name) - len(members)} picture(s) have no line in {file}, and are left out.")
    return {
        "members": np.array(members, np.uint32),
        "labels": np.array(labels, np.int32),
        "class_names": pack_text(table.class_names),
        "warnings": pack_text(warnings),
    }


def _unread(store: Store) -> str | None:
    table = next((name for name in label_table.FILES.first(store) if not name.lower().endswith(".txt")), None)
    return table and f"{table} is not read. If it holds the labels, pass label_file={table!r}."


LAYOUT = Layout("label_file", detect, open, implied_by="label_file", unread=_unread)
