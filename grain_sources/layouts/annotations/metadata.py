"""Hugging Face's `metadata.csv` and `metadata.jsonl`: a row for each `file_name`, whose columns become fields."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
import unicodedata
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.annotations import label_cells, label_table
from viewgrain.grain_sources.layouts.annotations.label_cells import MISSING
from viewgrain.grain_sources.layouts.annotations.label_table import Column, LabelTable
from viewgrain.grain_sources.layouts.text import decode_text

FILES = ("metadata.jsonl", "metadata.csv")
KEY = "file_name"
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})", re.ASCII)  # A number with leading zeros stays text.
_REAL = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d*)?(e[-+]?\d+)?|-?inf", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([,.' ]\d{3})+([.,]\d+)?|[-+\u2212]?\d+,\d+|[+\u2212]\d{1,6}(\.\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def read(data: bytes, where: str, is_json: bool, label_column: Column, has_classes: bool) -> LabelTable:
    """Parses a metadata file. With `has_classes` (the folders are classes), labels need a title or `label_column`."""
    lines, columns = (_json_columns if is_json else _csv_columns)(data, where)
    if not lines or KEY not in columns:
        cause = f"it has no {f'column {KEY}' if lines else 'rows'}"
        raise DataError(where, cause, 'Correct it, or pass layout="pictures" to go without it.')
    titles = list(columns)
    for line, name in zip(lines, names := columns.pop(KEY), strict=True):
        if not (isinstance(name, str) and name):
            raise DataError(f"{where}: line {line}", f"it has no {KEY}", "Correct or remove the line.")
    texts = {title: ["" if cell is None else str(cell) for cell in cells] for title, cells in columns.items()}
    fields = {title: _typed(title, cells, is_json) for title, cells in columns.items()}
    has_semicolons = not is_json and re.search(f'(?i){KEY}"?;|;"?{KEY}', decode_text(data[:4096])) is not None
    doubts = [
        f"Line {lines[row]} of {where.rpartition('/')[2]} has {texts[title][row][:40]!r} under {title!r}, "
        f"so that column is read as {kind}. Write its numbers like 1500 or 1.5."
        for title in columns
        for row, kind in _odd_numbers(title, texts[title], fields[title], has_semicolons)[:1]
    ]
    result = functools.partial(LabelTable, splits=label_table.split_column(texts))
    if not isinstance(label_column, int | str | None):
        return result(*label_cells.chosen_flags(texts, label_column, lines, where), names, None, fields, doubts)
    if label_column is not None:
        chosen = [t for i, t in enumerate(titles) if label_column in (i, t, t.lower()) and t in columns]
        if not chosen:
            raise DataError(where, "the column of labels is absent or empty", "Check the file, and label_column=.")
    else:
        chosen = [title for wanted in label_table.LABEL_TITLES for title in columns if title.lower() == wanted]
        lone = list(columns) if len(columns) == 1 and not has_classes else []
        chosen = [title for title in chosen or lone if _are_classes(title, texts[title], fields[title])]
    if chosen:
        labels = label_cells.numbered(texts[chosen[0]], lines, where, named=True, may_lack=True)
        others = {title: cells for title, cells in fields.items() if title.lower() != "label" or title != chosen[0]}
        return result(*labels, names, None, others, doubts)
    if len(columns) > 1 and not has_classes:
        with contextlib.suppress(DataError):  # Columns that are not all 0 and 1 are only fields.
            return result(*label_cells.from_flags(texts, lines, where), names, None, fields)
    return result(None, [], names, None, fields, doubts)


def _are_classes(title: str, texts: list[str], typed: list[Any]) -> bool:
    if all(isinstance(cell, str | None) for cell in typed):
        return any(texts) and not (title.endswith(KEY) or label_table.is_free_text(title, texts))
    return all(label_cells.as_integer(text) is not None for text in texts if not MISSING.fullmatch(text))


def _typed(title: str, cells: list[Any], is_json: bool) -> list[Any]:
    """Gives a column's cells one type, so that they can be batched. A missing number becomes NaN, and text None."""
    if is_json:
        kinds = {type(cell) for cell in cells}
        are_reals = len(kinds) > 1 and kinds <= {int, float, type(None)}
        return [math.nan if cell is None else float(cell) for cell in cells] if are_reals else cells
    if not label_table.is_free_text(title, cells):
        if all(map(_INTEGER.fullmatch, cells)):
            return list(map(int, cells))
        given = [cell for cell in cells if not MISSING.fullmatch(cell)]
        if given and all(map(_REAL.fullmatch, given)):
            return [math.nan if MISSING.fullmatch(cell) else float(cell) for cell in cells]
    return label_table.or_none(cells)


def _odd_numbers(title: str, texts: list[str], typed: list[Any], has_semicolons: bool) -> list[tuple[int, str]]:
    """Returns the rows that make a column of numbers parse wrongly, each with what the column is read as."""
    kinds = {type(cell) for cell in typed if cell is not None}
    if kinds == {float}:  # In a CSV file with semicolons, a point is often the thousands separator.
        pointed = [row for row, text in enumerate(texts) if has_semicolons and "." in text]
        return [(row, "fractions") for row in pointed] if all(_THOUSANDS.fullmatch(texts[r]) for r in pointed) else []
    if str in kinds and kinds & {int, float}:
        return [(row, "text and numbers") for row, cell in enumerate(typed) if isinstance(cell, str)]
    if kinds != {str} or label_table.is_free_text(title, texts):
        return []
    given = [row for row, text in enumerate(texts) if not MISSING.fullmatch(text)]
    odd = {row: unicodedata.normalize("NFKC", texts[row]) for row in given if not _REAL.fullmatch(texts[row])}
    words = [text for text in odd.values() if not (_GROUPED.fullmatch(text) or _REAL.fullmatch(text))]
    are_numbers = 3 * len(words) < len(given) and not any(text.isdecimal() for text in words)
    return [(row, "text") for row in odd] if are_numbers else []


def _csv_columns(data: bytes, where: str) -> tuple[list[int], dict[str, list[Any]]]:
    table = label_table.rows(data, where)
    start = next((i for i, row in enumerate(table) if KEY in map(str.lower, row.cells)), 0)
    titles, table = table[start].cells if table else [], table[start + 1 :]
    titles = [KEY if title.lower() == KEY else title for title in titles]
    if repeated := [title for title in titles if title and titles.count(title) > 1]:
        raise DataError(where, f"two columns have the title {repeated[0]!r}", "Rename one.")
    while titles and not titles[-1]:
        titles.pop()
    for line, cells in table:
        if len(cells) < len(titles) or any(cells[len(titles) :]):
            cause = f"it has {len(cells)} cell(s) for {len(titles)} titles"
            raise DataError(f"{where}: line {line}", cause, "Complete the line, and quote text that has the separator.")
    return [row.line for row in table], {t: [row.cells[i] for row in table] for i, t in enumerate(titles) if t}


def _json_columns(data: bytes, where: str) -> tuple[list[int], dict[str, list[Any]]]:
    rows = {}
    for number, line in enumerate(re.split(r"\r*\n|\r", decode_text(data)), 1):
        try:
            if line.strip():
                rows[number] = dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError) as error:
            cause = f"it is not a JSON object ({error})"
            raise DataError(f"{where}: line {number}", cause, "Write one object on each line.") from None
    titles = dict.fromkeys(title for row in rows.values() for title in row)
    return list(rows), {title: [row.get(title) for row in rows.values()] for title in titles}
