"""Parses a text or CSV file of labels, whichever editor or spreadsheet saved it."""

from __future__ import annotations

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.annotations import label_cells
from viewgrain.grain_sources.layouts.annotations.label_cells import NUMBER, as_integer
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.layouts.text import decode_text

FILES = Marker(r"(?i)[^/]*\.(txt|csv|tsv)", ".txt", ".csv", ".tsv")

_TEXT_TITLE = re.compile(r"(?i)text|caption|prompt|descri|sentence|transcri|comment|remark|^notes$|question|answer")
LABEL_TITLES = ("label", "labels", "class", "class_id", "class_index", "target", "category", "y")
SPLIT_TITLES = ("split", "set", "subset", "partition")
_ID_TITLE = re.compile(r"^(img|image|picture|file)?[ _]?(id|name|number)?$(?<=.)")
Column: TypeAlias = int | str | Sequence[str] | None


class _Row(NamedTuple):
    line: int
    cells: list[str]


class LabelTable(NamedTuple):
    labels: list[Any] | None
    """Class numbers (-1 for none), or a list of 0 and 1 for each row."""
    class_names: list[str]
    names: list[str] | None
    """The picture that each label is for, if the file says. Otherwise the lines are in the pictures' order."""
    skipped_line: int | None
    """The number of a line that was skipped as blank or as a title, but could have been meant as a label."""
    fields: Mapping[str, list[Any]] = MappingProxyType({})
    """Other columns that are read, by title. An empty cell is None."""
    doubts: Sequence[str] = ()
    splits: list[str] | None = None
    """Each row's split, if a column says."""


def are_splits(cells: Iterable[str]) -> bool:
    return all(split_in(cell) for cell in set(cells) if cell)


def split_column(columns: Mapping[str, list[str]]) -> list[str] | None:
    titled = (cells for title, cells in columns.items() if title.lower() in SPLIT_TITLES)
    return next(filter(are_splits, titled), None)


def rows(data: bytes, where: str) -> list[_Row]:
    lines = re.split(r"\r*\n|\r", decode_text(data).rstrip("\x1a"))
    if stated := re.fullmatch(r'(?i)"?sep=(.)"?', lines[0]):  # For Excel.
        lines[0] = ""
    if not (delimiter := stated[1] if stated else _delimiter(lines)):
        lines = [" ".join(line.split()) for line in lines]
    # A quoted cell may span lines. An unclosed quote swallows the extra empty line, which is how it is detected.
    reader = csv.reader([f"{line}\n" for line in (*lines, "")], delimiter=delimiter or " ", skipinitialspace=True)
    table, start = [], 1
    try:
        for cells in reader:
            if reader.line_num > len(lines) and cells:
                raise csv.Error("a quotation mark is never closed")
            if any(cell.strip().strip(',;"') for cell in cells):
                table.append(_Row(start, [cell.strip() for cell in cells]))
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{where}: line {start}", str(error), "Correct the line.") from None
    return table


def _delimiter(lines: list[str]) -> str | None:
    sample = list(itertools.islice((line for line in lines if line.strip().strip(',;"')), 50))
    found = [each for each in "\t;," if 2 * sum(each in line for line in sample) > len(sample)]
    # Text may hold any of them, and a line of titles only the right one.
    if titled := [each for line in sample[:8] if "file_name" in line for each in "\t;," if each in line]:
        return titled[0]
    found.sort(key=lambda each: each not in sample[0])
    if found and all(re.fullmatch(r" *\d+ +[^.\s][^.]*", line.partition(found[0])[0]) for line in sample):
        return None  # As in `0 tench, Tinca tinca`: it is part of a class's description.
    return next(iter(found), None)


def or_none(cells: Iterable[str]) -> list[str | None]:
    return [cell or None for cell in cells]


def is_free_text(title: str, cells: Sequence[str]) -> bool:
    is_varied = 2 * len(set(cells)) > len(cells) and 2 * sum(len(cell.split()) > 2 for cell in cells) > len(cells)
    return is_varied or (_TEXT_TITLE.search(title) is not None and "label" not in title.lower())


def read(data: bytes, where: str, is_picture: Callable[[str], bool], count: int, column: Column) -> LabelTable:
    """Finds the labels in a table, and the pictures that they belong to.

    Args:
        is_picture: Whether a cell names one of the dataset's pictures, if only by its number.
        count: How many pictures there are.
        column: The labels' column by title or from 0, or the titles of columns of 0 and 1, if the user chose.
    """
    table = rows(data, where)
    # CelebA's lists start with their length, and give the pictures' column no title.
    is_counted = len(table) > 2 and len(table[0].cells) == 1 and as_integer(table[0].cells[0]) is not None
    if is_counted and len(table[1].cells) + 1 == len(table[2].cells) > 2 and is_picture(table[2].cells[0]):
        table[:2] = [_Row(table[1].line, ["image", *table[1].cells])]
    # Titles and notes above the data hold no number and no picture's name.
    holds_data = (any(NUMBER.fullmatch(cell) or is_picture(cell) for cell in row.cells) for row in table)
    start = next((i for i, holds in enumerate(holds_data) if holds and not table[i].cells[0].startswith("#")), None)
    if start is None:
        raise DataError(where, "no line holds a label", 'Correct it, or pass layout="pictures" to go without labels.')
    above, table = table[start - 1] if start else None, [r for r in table[start:] if not r.cells[0].startswith("# ")]
    titles = [title.lower() for title in above.cells] if above and len(above.cells) == len(table[0].cells) else []
    skipped = [above.line] if above and not set(titles) & {*LABEL_TITLES, str(column).lower()} else []
    skipped += [row.line + 1 for row, after in itertools.pairwise(table) if after.line > row.line + 1]
    columns = {i: [row.cells[i] if i < len(row.cells) else "" for row in table] for i in range(len(table[0].cells))}
    columns = {i: cells for i, cells in columns.items() if any(cells)}

    def identifies(i: int) -> bool:
        """Returns whether column `i` names the pictures. Numbers do if they list each once, or have an id's title."""
        cells = columns[i]
        if as_integer(cells[0]) is None:
            return is_picture(cells[0])
        is_complete = len(set(cells)) == len(cells) == count > 1 and all(map(is_picture, cells))
        return is_complete or (bool(titles) and _ID_TITLE.search(titles[i]) is not None and is_picture(cells[0]))

    named = sorted(filter(identifies, columns), key=lambda i: as_integer(columns[i][0]) is not None) if titles else []
    others = {
        above.cells[i]: cells for i, cells in columns.items() if above and titles and titles[i] and i not in named
    }
    listed, lines = columns[named[0]] if named else None, [row.line for row in table]
    result = functools.partial(LabelTable, splits=split_column(others))
    if not isinstance(column, int | str | None):
        flags = label_cells.chosen_flags(others, column, lines, where)
        return result(*flags, listed, min(skipped[1:], default=None))
    if column is None and not set(titles) & set(LABEL_TITLES):
        texts = {title: or_none(cells) for title, cells in others.items() if is_free_text(title, cells)}
        rest = {title: cells for title, cells in others.items() if title not in texts}
        if len(rest) > 1 and all(map(label_cells.are_mostly_flags, rest.values())):
            flags = label_cells.from_flags(rest, lines, where)
            return result(*flags, listed, min(skipped[1:], default=None), texts)
        if listed and texts and not rest:
            return result(None, [], listed, None, texts)

    chosen = _label_column(columns, titles, column, identifies, where)
    # Without titles, a column of numbers after the label is unlikely to hold the pictures' ids.
    names = [
        i
        for i in columns
        if i != chosen and identifies(i) and (titles or i < chosen or as_integer(columns[i][0]) is None)
    ]
    names.sort(key=lambda i: (as_integer(columns[i][0]) is not None, not (titles and _ID_TITLE.search(titles[i]))))
    if names and column is None and not titles and is_free_text("", columns[chosen]):
        return result(None, [], columns[names[0]], None, {"text": or_none(columns[chosen])})
    labels, class_names = label_cells.numbered(columns[chosen], lines, where, bool(titles or names), bool(names))
    return result(labels, class_names, columns[names[0]] if names else None, min(skipped, default=None))


def _label_column(
    columns: dict[int, list[str]],
    titles: list[str],
    column: int | str | None,
    identifies: Callable[[int], bool],
    where: str,
) -> int:
    wanted = LABEL_TITLES if column is None else [str(column).lower()]
    titled = [column] if isinstance(column, int) else [titles.index(title) for title in wanted if title in titles]
    if titled or column is not None:
        if not titled or titled[0] not in columns:
            raise DataError(where, "the column of labels is absent or empty", "Check the file, and label_column=.")
        return titled[0]

    numbers = {i: list(map(as_integer, cells)) for i, cells in columns.items()}
    ids = [i for i in columns if identifies(i) or numbers[i] == list(range(max(len(columns[i]), 2)))]
    named = [i for i in ids if numbers[i][0] is None]
    others = [i for i in columns if i not in (ids if titles and len(ids) < len(columns) else named)]
    if len(others) == 1:
        return others[0]
    if others and not titles:  # SURF's rule is the first field, unless the second is as likely.
        first, second = others[:2]
        varies = 1 < len(set(columns[second])) < len(columns[second])
        if not ((None not in numbers[second] and (named or first in ids)) or (first in ids and varies)):
            return first
    found = titles or [cells[0] for cells in columns.values()]
    remedy = "Pass label_column=, a title or from 0, or a list of the titles of columns of 0 and 1."
    raise DataError(where, f"it is unclear which column of {found} is the label", remedy)
