"""Reads a CSV file, a list or JSON lines into columns, whichever editor or spreadsheet saved it."""

from __future__ import annotations

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from viewgrain.core.errors import DataError
from viewgrain.core.text import parse_json

NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_SAMPLE = 50
_MOST_CELLS = 8  # For each character, so that one very wide line cannot fill the memory with empty cells.
_SEPARATORS = "\t;,|"


class Table(NamedTuple):
    where: str
    titles: list[str]
    """Empty if the table has no header."""
    columns: list[Sequence[str]]
    lines: Sequence[int]
    """The line on which each row starts."""
    header: int | None = None
    """The number of the line above the first row, if there is one."""
    short: int | None = None
    """The first line that has fewer cells than there are titles."""
    separator: str = ""
    damage: DataError | None = None
    """The first fault. It is not raised, since the file may be no table of the dataset's."""
    values: list[list[Any]] | None = None
    """The columns with their own types, if the table is JSON."""


def read(
    text: str,
    where: str,
    is_title: Callable[[str], bool],
    is_name: Callable[[str], bool],
    with_whole_name: Callable[[list[str]], list[str]],
) -> Table:
    """Parses a table.

    Args:
        is_title: Whether a cell is a usual title, which marks the header.
        is_name: Whether a cell names a picture, which marks a row of data, as a number does.
        with_whole_name: Joins the words of a picture's name, in a list that has no other separator.
    """
    lines = re.split(r"\r*\n|\r", text.rstrip("\x1a"))
    if where.lower().endswith(".jsonl"):
        return _from_json(lines, where)
    if stated := re.fullmatch(r'(?i)"?sep=(.)"?', lines[0]):  # For Excel.
        lines[0] = ""
    if (separator := stated[1] if stated else _separator(lines)) == " ":
        lines = [" ".join(line.split()) for line in lines]
    rows, faults = dict[int, list[str]](), list[DataError]()
    try:
        rows.update(_rows(lines, separator, where))
    except DataError as error:
        faults.append(error)
    if separator == " ":
        rows = {line: with_whole_name(cells) for line, cells in rows.items()}
    header, titles = _take_header(rows, is_title, is_name)
    if not titles and separator == " " and len(set(map(len, rows.values()))) > 1:  # As in `7.jpg Boeing 707`.
        rows = {line: [cells[0], " ".join(cells[1:])] for line, cells in rows.items()}
    width = min(len(titles or next(iter(rows.values()), ())), _MOST_CELLS * len(text) // max(len(rows), 1))
    odd = {line: cells for line, cells in rows.items() if len(cells) != width}
    if long := next((line for line, cells in odd.items() if titles and any(cells[width:])), None):
        cause = f"it has {len(rows[long])} cells for {width} titles"
        faults.append(DataError(f"{where}: line {long}", cause, "Quote text that has the separator in it."))
    if repeated := [title for title, count in collections.Counter(titles).items() if title and count > 1]:
        faults.append(DataError(where, f"two columns have the title {repeated[0][:40]!r}", "Rename one."))
    rows |= {line: (cells + [""] * width)[:width] for line, cells in odd.items()}
    short = next((line for line, cells in odd.items() if any(titles[len(cells) :])), None)
    columns: list[Sequence[str]] = list(zip(*rows.values(), strict=True))
    return Table(where, titles[:width], columns, list(rows), header, short, separator, next(iter(faults), None))


def _rows(lines: list[str], separator: str, where: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is neither blank nor a comment, with the number of its first line."""
    # A quoted cell may span lines. An unclosed quote swallows the extra empty line, which is how it is detected.
    start = 1
    try:
        reader = csv.reader((f"{line}\n" for line in (*lines, "")), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            if reader.line_num > len(lines) and cells:
                raise csv.Error("a quotation mark is never closed")
            if "".join(cells).strip(' \t\n\xa0,;"') and not lines[start - 1].startswith("# "):
                yield start, list(map(str.strip, cells))
            start = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise DataError(f"{where}: line {start}", str(error), "Correct the line.") from None


def _separator(lines: list[str]) -> str:
    """Returns the separator that divides the most of the first rows alike, or else a space."""
    sample = list(itertools.islice((line for line in lines if line.strip().strip(',;"')), _SAMPLE))
    scores = {}
    for each in _SEPARATORS:
        widths: list[int] = []
        with contextlib.suppress(DataError):  # The sample may end inside a quoted cell.
            widths.extend(len(cells) for _, cells in _rows(sample, each, ""))
        divided = [width for width in widths if width > 1]
        if 2 * len(divided) > len(widths) or min(widths[-2:], default=0) > 1:
            scores[each] = len(divided), max(collections.Counter(divided).values())
    best = max(scores, key=scores.__getitem__, default=" ")
    # In `0 tench, Tinca tinca` and `7.jpg a cat, asleep`, the comma is part of the text.
    is_text = all(re.fullmatch(r" *(\d+|\S+\.[a-zA-Z]{3,4}) +[^.\s][^.]*", line.partition(best)[0]) for line in sample)
    return " " if is_text else best


def _take_header(
    rows: dict[int, list[str]], is_title: Callable[[str], bool], is_name: Callable[[str], bool]
) -> tuple[int | None, list[str]]:
    """Removes the rows above the data. Returns the number of the last one, and its cells if they are titles."""
    lines = list(itertools.islice(rows, _SAMPLE))
    top = [rows[line] for line in lines]
    # Looking a bare word up indexes all the pictures' stems, which a usual header is not worth.
    words = (cells if not is_title(cells[0]) else [x for x in cells if "." in x] for cells in top)
    is_named = (any(is_name(cell) for cell in cells if not NUMBER.fullmatch(cell)) for cells in words)
    above = top[: next(itertools.compress(itertools.count(), is_named), None)]
    counts = [0 if NUMBER.fullmatch(cells[0]) else sum(map(is_title, cells)) for cells in above]
    if any(counts):  # A note such as `Image labels` may be above the header.
        start = 1 + max(range(len(counts)), key=lambda i: (len(top[i]) >= len(top[-1]), counts[i], i))
    else:  # A narrower line with a number in it is a note, or the count that CelebA's lists start with.
        width = len(top[len(above)]) if len(above) < len(top) else 0
        is_data = (len(cells) >= width and any(map(NUMBER.fullmatch, cells)) for cells in above)
        start = next(itertools.compress(itertools.count(), is_data), len(above) % _SAMPLE)
    for line in lines[:start]:
        del rows[line]
    if not (start and rows):
        return None, []
    titles, first = top[start - 1], next(iter(rows.values()))
    if len(titles) + 1 == len(first) > 2 and is_name(first[0]) and not is_title(titles[0]):  # Names have no title.
        titles = ["", *titles]
    is_header = len(titles) == len(first) or (len(titles) > 1 and any(map(is_title, titles)))
    return lines[start - 1], titles if is_header else []


def _from_json(lines: list[str], where: str) -> Table:
    rows, damage = {}, None
    try:
        for number, line in enumerate(lines, 1):
            if line.strip():
                if not isinstance(row := parse_json(line.encode(), at := f"{where}: line {number}"), dict):
                    raise DataError(at, "it is not a JSON object", "Write one object on each line.")
                rows[number] = row
    except DataError as error:
        damage = error
    titles = list(dict.fromkeys(title for row in rows.values() for title in row))
    if len(titles) * len(rows) > _MOST_CELLS * sum(map(len, lines)):
        return Table(where, [], [], [], damage=DataError(where, "its lines share few keys", "Give all the same keys."))
    values = [[row.get(title) for row in rows.values()] for title in titles]
    texts: list[Sequence[str]] = [["" if cell is None else str(cell).strip() for cell in cells] for cells in values]
    return Table(where, titles, texts, list(rows), damage=damage, values=values)
