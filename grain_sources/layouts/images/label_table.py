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
from viewgrain.grain_sources.layouts.markers import Marker

FILES = Marker(r"(?i)[^/]*\.(txt|csv|tsv)", ".txt", ".csv", ".tsv")

_LABEL_TITLES = ("label", "labels", "class", "class_id", "class_index", "target", "category", "y")
_ID_TITLE = re.compile(r"^(img|image|picture|file)?[ _]?(id|name|number)?$(?<=.)")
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
    data: bytes, where: str, is_picture: Callable[[str], bool], count: int, column: int | str | None
) -> LabelTable:
    """Finds the labels.

    Args:
        is_picture: Whether a cell names one of the dataset's pictures, if only by its number.
        count: How many pictures there are.
        column: The labels' column by title or from 0, if the user chose it.
    """
    table = rows(data, where)
    # Titles and notes above the data hold no number and no picture's name.
    holds_data = (any(_NUMBER.fullmatch(cell) or is_picture(cell) for cell in row.cells) for row in table)
    start = next((i for i, holds in enumerate(holds_data) if holds and not table[i].cells[0].startswith("#")), None)
    if start is None:
        raise DataError(where, "no line holds a label", 'Correct it, or pass layout="pictures" to go without labels.')
    above, table = table[start - 1] if start else None, [r for r in table[start:] if not r.cells[0].startswith("# ")]
    titles = [title.lower() for title in above.cells] if above and len(above.cells) == len(table[0].cells) else []
    skipped = [above.line] if above and not set(titles) & {*_LABEL_TITLES, str(column).lower()} else []
    skipped += [row.line + 1 for row, after in itertools.pairwise(table) if after.line > row.line + 1]
    columns = {i: [row.cells[i] if i < len(row.cells) else "" for row in table] for i in range(len(table[0].cells))}
    columns = {i: cells for i, cells in columns.items() if any(cells)}

    def identifies(i: int) -> bool:
        """Numbers do if they are each picture's once, or if their title says so."""
        cells = columns[i]
        if as_integer(cells[0]) is None:
            return is_picture(cells[0])
        is_complete = len(set(cells)) == len(cells) == count > 1 and all(map(is_picture, cells))
        return is_complete or (bool(titles) and _ID_TITLE.search(titles[i]) is not None and is_picture(cells[0]))

    chosen = _label_column(columns, titles, column, identifies, where)
    # Without titles, numbers after the label are more likely anything else than the pictures' own.
    names = [
        i
        for i in columns
        if i != chosen and identifies(i) and (titles or i < chosen or as_integer(columns[i][0]) is None)
    ]
    names.sort(key=lambda i: (as_integer(columns[i][0]) is not None, not (titles and _ID_TITLE.search(titles[i]))))
    labels, class_names = _labels(columns[chosen], table, where, named=bool(titles or names))
    return LabelTable(labels, class_names, columns[names[0]] if names else None, min(skipped, default=None))


def _label_column(
    columns: dict[int, list[str]],
    titles: list[str],
    column: int | str | None,
    identifies: Callable[[int], bool],
    where: str,
) -> int:
    wanted = _LABEL_TITLES if column is None else [str(column).lower()]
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
    raise DataError(
        where, f"it is unclear which column of {found} is the label", "Pass label_column=, a title or from 0."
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
