"""Hugging Face's `metadata.csv` and `metadata.jsonl`: a row for each `file_name`, whose columns become fields."""

from __future__ import annotations

import json
import re
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.images import label_table
from viewgrain.grain_sources.layouts.images.label_table import LabelTable

FILES = ("metadata.jsonl", "metadata.csv")
KEY = "file_name"
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})", re.ASCII)  # With leading zeros it is a name.
_REAL = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d*)?(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


def read(data: bytes, where: str, is_json: bool, label_column: int | str | None) -> LabelTable:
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
    if label_column is not None:
        chosen = [t for i, t in enumerate(titles) if label_column in (i, t, t.lower()) and t in columns]
        if not chosen:
            raise DataError(where, "the column of labels is absent or empty", "Check the file, and label_column=.")
    else:
        chosen = [title for wanted in label_table.LABEL_TITLES for title in columns if title.lower() == wanted]
        chosen = [title for title in chosen or list(columns)[: len(columns) == 1] if _are_classes(title, fields[title])]
    if chosen:
        labels = label_table.numbered(texts[chosen[0]], lines, where, named=True)
        return LabelTable(
            *labels, names, None, {k: v for k, v in fields.items() if k.lower() != "label" or k != chosen[0]}
        )
    flags: tuple[Any, list[str]] = label_table.from_flags(texts) or (None, [])
    return LabelTable(*flags, names, None, fields)


def _are_classes(title: str, cells: list[Any]) -> bool:
    if all(isinstance(cell, str) for cell in cells):
        return not (title.endswith(KEY) or label_table.is_free_text(title, cells))
    return all(label_table.as_integer(str(cell)) is not None for cell in cells if cell is not None)


def _typed(title: str, cells: list[Any], is_json: bool) -> list[Any]:
    """One type for a column of numbers, so that its rows batch."""
    if is_json:
        return list(map(float, cells)) if {type(cell) for cell in cells} == {int, float} else cells
    if not label_table.is_free_text(title, cells):
        if all(map(_INTEGER.fullmatch, cells)):
            return list(map(int, cells))
        if all(map(_REAL.fullmatch, cells)):
            return list(map(float, cells))
    return cells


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
    for number, line in enumerate(re.split(r"\r*\n|\r", label_table.decode(data)), 1):
        try:
            if line.strip():
                rows[number] = dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError) as error:
            cause = f"it is not a JSON object ({error})"
            raise DataError(f"{where}: line {number}", cause, "Write one object on each line.") from None
    titles = dict.fromkeys(title for row in rows.values() for title in row)
    return list(rows), {title: [row.get(title) for row in rows.values()] for title in titles}
