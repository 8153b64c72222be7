"""A text or CSV file of labels, however an editor or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import contextlib
import csv
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from viewgrain.core.errors import DataError

_LABEL_TITLES = ("label", "labels", "class", "class_id", "class_index", "target", "category", "y")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


class LabelTable(NamedTuple):
    labels: list[int]
    class_names: list[str]
    names: list[str] | None
    """The picture that each label is for, if the file says. Otherwise the lines are in the pictures' order."""
    skipped_line: int | None
    """A line that was passed over as blank or as a title, but could have been meant as a label."""


def as_integer(cell: str) -> int | None:
    """Also `3.0`, and the `3.000e+00` that `np.savetxt` writes."""
    with contextlib.suppress(ValueError):
        if _NUMBER.fullmatch(cell) and (value := float(cell)).is_integer() and 0 <= value < 2**31:
            return int(value)
    return None


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    return data.decode("cp1252", errors="replace")


def rows(data: bytes, where: str) -> list[Row]:
    numbered = enumerate(re.split(r"\r*\n|\r", decode(data).rstrip("\x1a")), 1)
    lines = [(number, line) for number, line in numbered if line.strip().strip(',;"')]
    sample = [line for _, line in lines[:50]]
    delimiter = next((d for d in "\t;," if 2 * sum(d in line for line in sample) > len(sample)), None)
    if delimiter and all(re.fullmatch(r" *\d+ +[^.\s][^.]*", line.partition(delimiter)[0]) for line in sample):
        delimiter = None  # As in `0 tench, Tinca tinca`: it is part of a class's description.
    table = []
    for number, line in lines:
        try:
            text = line if delimiter else " ".join(line.split())
            cells = next(csv.reader([text], delimiter=delimiter or " ", skipinitialspace=True))
        except csv.Error as error:
            raise DataError(f"{where}: line {number}", str(error), "Correct the line.") from None
        table.append(Row(number, [cell.strip() for cell in cells]))
    return table


def read(
    data: bytes, where: str, is_picture: Callable[[str], bool], numbers: range, column: int | str | None
) -> LabelTable:
    """Finds the labels.

    Args:
        is_picture: Whether a cell names one of the dataset's pictures.
        numbers: The pictures' own numbers, to recognise a column that only repeats them.
        column: The labels' column by title or from 0, if the user chose it.
    """
    table = rows(data, where)
    # Titles and notes above the data hold no number and no picture's name.
    holds_data = (any(_NUMBER.fullmatch(cell) or is_picture(cell) for cell in row.cells) for row in table)
    start = next((i for i, holds in enumerate(holds_data) if holds and not table[i].cells[0].startswith("#")), None)
    if start is None:
        raise DataError(where, "no line holds a label", 'Correct it, or pass layout="pictures" to go without labels.')
    titles = [title.lower() for title in table[start - 1].cells] if start else []
    skipped = [table[start - 1].line] if start and not set(titles) & {*_LABEL_TITLES, str(column).lower()} else []
    table = [row for row in table[start:] if not row.cells[0].startswith("# ")]
    skipped += [row.line + 1 for row, after in itertools.pairwise(table) if after.line > row.line + 1]
    columns = [i for i, cell in enumerate(table[0].cells) if cell]

    def cells(position: int) -> list[str]:
        return [row.cells[position] if position < len(row.cells) else "" for row in table]

    name_column = next(
        (i for i in columns if as_integer(table[0].cells[i]) is None and is_picture(table[0].cells[i])), None
    )
    titled = [
        titles.index(title)
        for title in ([column.lower()] if isinstance(column, str) else _LABEL_TITLES)
        if title in titles
    ]
    others = [i for i in columns if i != name_column]
    if isinstance(column, int):
        chosen = column
    elif titled:
        chosen = titled[0]
    elif column is not None or not others:
        raise DataError(where, f"it has no column of labels among {titles or table[0].cells}", "Check label_column=.")
    else:
        chosen = others[0]
        counts = list(map(as_integer, cells(chosen))) in (list(numbers), list(range(len(table))))
        if counts and len(others) > 1 and len(table) > 1 and None not in map(as_integer, cells(others[1])):
            raise DataError(
                where,
                f"column {chosen} only counts the lines, so it may not be the label",
                "Pass label_column=, from 0.",
            )
    if name_column is None:  # A titled column of picture numbers says which picture each line is for.
        ids = [titles.index(title) for title in ("id", "image_id", "file", "filename", "image") if title in titles]
        name_column = next((i for i in ids if i != chosen and all(map(is_picture, cells(i)))), None)
    labels, class_names = _labels(cells(chosen), table, where, named=bool(titled) or name_column is not None)
    return LabelTable(
        labels, class_names, None if name_column is None else cells(name_column), min(skipped, default=None)
    )


def _labels(cells: list[str], table: list[Row], where: str, named: bool) -> tuple[list[int], list[str]]:
    if named and all(cell and not _NUMBER.fullmatch(cell) for cell in cells):
        class_names = sorted(set(cells))
        numbers = {name: number for number, name in enumerate(class_names)}
        return [numbers[cell] for cell in cells], class_names
    labels = []
    for cell, row in zip(cells, table, strict=True):
        if (label := as_integer(cell)) is None:
            raise DataError(
                f"{where}: line {row.line}", f"{cell[:40]!r} is not a label", "Labels are whole numbers from 0."
            )
        labels.append(label)
    return labels, []
