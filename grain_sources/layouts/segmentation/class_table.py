"""Reads the tables that say which class each colour or value of a mask is."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.core.fields.mask import ignored_among
from viewgrain.grain_sources.layouts.annotations import table

_MOST_ROWS = 30_000
_VOID = re.compile(r"void|unlabell?ed|ignored?", re.IGNORECASE)
_TITLES = {
    "name": r"((class|label|category) ?)?names?|class(es)?|labels?|category",
    "value": r"(pixel|gr[ae]y) ?(value)?|value|((class|label) ?)?(id|index|idx)",
    "red": r"r|red",
    "green": r"g|green",
    "blue": r"b|blue",
    "colour": r"(rgb|hex|colou?r)( ?(rgb|hex|code|values?))?",
}
_RGB = r"(?P<colour>\d+[\s,;]+\d+[\s,;]+\d+)"
_LINES = (
    re.compile(rf"(?P<name>.+?)\s*:\s*{_RGB}\s*(:.*)?"),  # CVAT's labelmap.txt.
    re.compile(rf"{_RGB}[\s,;]+(?P<name>[^\s,;].*?)[\s,;]*"),  # CamVid's label_colors.txt.
    re.compile(rf"(?P<name>.+?)[\s,;]+{_RGB}[\s,;]*"),
)


class Row(NamedTuple):
    name: str
    value: int
    """What a mask of numbers holds for it: the stated value, or else the row's number."""
    colour: tuple[int, ...] | None


class ClassTable(NamedTuple):
    """The rows with one name are one class. Classes are numbered in the order of the rows, and void is ignored."""

    rows: tuple[Row, ...]

    @property
    def class_names(self) -> tuple[str, ...]:
        """A void row keeps its place unless it comes last, so that the rows after it keep their numbers."""
        names = list(dict.fromkeys(row.name for row in self.rows))
        while names and _is_void(names[-1]):
            names.pop()
        return tuple(names)

    @property
    def has_colours(self) -> bool:
        return self.rows[0].colour is not None

    @property
    def fill(self) -> int:
        return ignored_among(len(self.class_names))

    @property
    def classes(self) -> list[int]:
        """Each row's class."""
        numbers, fill = {name: n for n, name in enumerate(self.class_names) if not _is_void(name)}, self.fill
        return [numbers.get(row.name, fill) for row in self.rows]

    def clash(self, by_colour: bool) -> str | None:
        """Says which two classes a mask could not tell apart, if any."""
        seen: dict[object, tuple[str, int]] = {}
        for row, number in zip(self.rows, self.classes, strict=True):
            key = row.colour if by_colour else row.value
            if (first := seen.setdefault(key, (row.name, number)))[1] != number:
                return f"{first[0]!r} and {row.name!r} both have {key}"
        return None


def _is_void(name: str) -> bool:
    return bool(_VOID.fullmatch(name.strip("_")))


def parsed(text: str, where: str, may_be_names: bool = False) -> ClassTable | None:
    """Returns the table in a file, or None if no line gives a class a colour or a value, or may be just its name."""
    rows, lines = list[Row](), _cells(text, where)
    for line, cells in lines:
        try:
            if not cells.get("name") or len(rows) == _MOST_ROWS:
                raise ValueError(
                    "it has too many rows" if cells.get("name") else "it is not a name with a colour or a value"
                )
            colour = _colour(cells["colour"]) if "colour" in cells else None
            rows.append(Row(cells["name"], _number(cells.get("value", len(rows)), 65535), colour))
        except ValueError as error:
            raise DataError(f"{where}: line {line}", str(error), "Correct it, or pass layout='pairs'.") from None
    if not rows and may_be_names and not re.search(r"\d|\n\s*\n", text.strip()):  # A number may be a value.
        rows = [Row(name.strip(), value, None) for value, name in enumerate(text.strip().splitlines()[:_MOST_ROWS])]
    return ClassTable(tuple(rows)) if rows else None


def _title(cell: str) -> str | None:
    words = " ".join(re.findall(r"[a-z]+", cell.lower()))
    return next((title for title, pattern in _TITLES.items() if re.fullmatch(pattern, words)), None)


def _cells(text: str, where: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line, and its `name` with its `colour`, its `value` or both."""
    found = table.read(text, where, lambda cell: _title(cell) is not None, lambda _: False, list)
    columns: dict[Any, Sequence[str]] = {}
    for title, column in zip(map(_title, found.titles), found.columns, strict=False):
        are_numbers = all(map(table.NUMBER.fullmatch, column))
        columns.setdefault("value" if title == "name" and are_numbers and "name" in columns else title, column)
        if title == "name" and not are_numbers and all(map(table.NUMBER.fullmatch, columns["name"])):
            columns = {"value": columns["name"]} | columns | {"name": column}  # As in `label,name`.
    if {"red", "green", "blue"} <= columns.keys():
        columns["colour"] = list(map(" ".join, zip(columns["red"], columns["green"], columns["blue"], strict=True)))
    if "name" in columns and columns.keys() & {"colour", "value"}:
        if found.damage:
            raise found.damage
        for row, line in enumerate(found.lines):
            yield line, {title: column[row] for title, column in columns.items()}
        return
    lines = {number: line.strip().replace('"', "") for number, line in enumerate(text.splitlines(), 1)}
    lines = {number: line for number, line in lines.items() if line.strip(",;\x1a") and not line.startswith("#")}
    form = max(_LINES, key=lambda each: sum(map(bool, map(each.fullmatch, lines.values()))))
    matches = {number: form.fullmatch(line) for number, line in lines.items()}
    if first := next((number for number, match in matches.items() if match), None):
        for number, match in matches.items():
            if number >= first or re.search(r"\d\D+\d", lines[number]):  # A title may be above the rows.
                yield number, match.groupdict() if match else {}


def _number(cell: Any, most: int) -> int:
    if not re.fullmatch(r"\+?\d{1,9}([.,]0*)?", text := str(cell)) or (number := int(re.split("[.,]", text)[0])) > most:
        raise ValueError(f"{cell!r} is not a whole number from 0 to {most}")
    return number


def _colour(given: Any) -> tuple[int, ...]:
    if isinstance(given, str) and re.fullmatch(r"#?[\da-fA-F]{6}", given):
        return tuple(bytes.fromhex(given[-6:]))
    parts = re.findall(r"[^\s,;()\[\]]+", given) if isinstance(given, str) else np.ravel(given).tolist()
    if len(parts) != 3:
        raise ValueError(f"{given!r} is not red, green and blue")
    return tuple(_number(part, 255) for part in parts)


def given(classes: Mapping[str, Any] | Iterable[Any]) -> ClassTable:
    """Returns the table for a dict of colours or values by name, a list of colours, or a list of names."""

    def row(number: int, name: Any, key: Any) -> Row:
        if not isinstance(name, str):
            raise ValueError(f"{name!r} is not a name")
        if isinstance(key, int | np.integer):
            return Row(name, _number(key, 65535), None)
        return Row(name, number, _colour(key))

    try:
        if isinstance(classes, Mapping):
            items = list(classes.items())
        else:
            items = [(x, i) if isinstance(x, str) and x[:1] != "#" else (str(i), x) for i, x in enumerate(classes)]
        rows = tuple(row(number, *item) for number, item in enumerate(items))
        if len({each.colour is None for each in rows}) != 1 or len(rows) > _MOST_ROWS:
            raise ValueError("it is empty or too long, or mixes colours and values")
    except (ValueError, TypeError) as error:
        forms = "a file, a list of colours or of names, or a dict such as {'road': (128, 64, 128)}"
        raise ValueError(f"class_table must be {forms}, but {error}.") from None
    return ClassTable(rows)
