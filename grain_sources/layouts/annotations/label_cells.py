"""Turns a table's cells into labels. They may be numbers, names, or a column of 0 and 1 for each class."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from viewgrain.core.errors import DataError

NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_FLAG = re.compile(r"(?i)(?P<yes>\+?1(\.0*)?(e[-+]?0+)?|true)|(?P<no>0(\.0*)?(e[-+]?0+)?|false)|(?P<minus>-1(\.0*)?)")
MISSING = re.compile(r"(?i)|nan|null|none|#?n/?a")
_FEW_NAMES = 4
_MOST_ODD_CELLS = 0.1


def as_integer(cell: str) -> int | None:
    """Parses a label such as `3`, `3.0` or the `3.000e+00` of `np.savetxt`. Returns None for any other cell."""
    with contextlib.suppress(ValueError):
        if NUMBER.fullmatch(cell) and (value := float(cell)).is_integer() and 0 <= value < 2**31:
            return int(value)
    return None


def numbered(
    cells: list[str], lines: Sequence[int], where: str, named: bool, may_lack: bool
) -> tuple[list[int], list[str]]:
    """Returns the labels, and the class names if the cells are names. Names are allowed only if `named` is true.

    With `may_lack`, an empty cell gives -1, and so do a few that are no labels.
    """
    distinct = set(filter(None, cells))
    names = {cell for cell in distinct if not NUMBER.fullmatch(cell)}
    are_names = named and (2 * len(names) > len(distinct) or not distinct)
    if are_names:  # Among many names, one such as `747` is a name too.
        empty = {""}
        wrong = empty | (distinct - names if len(names) <= _FEW_NAMES else set())
    else:
        wrong = {cell for cell in {"", *distinct} if as_integer(cell) is None}
        empty = set(filter(MISSING.fullmatch, wrong))
    refused = wrong - empty if may_lack and distinct - wrong else wrong
    odd = [(cell, line) for cell, line in zip(cells, lines, strict=True) if cell in refused]
    if len(odd) > may_lack * _MOST_ODD_CELLS * len(cells):
        remedy = "Give every line a class's name." if are_names else "Labels are whole numbers from 0."
        raise DataError(f"{where}: line {odd[0][1]}", f"{odd[0][0][:40]!r} is not a label", remedy)
    if not are_names:
        return [-1 if cell in wrong else int(float(cell)) for cell in cells], []
    # macOS and other systems store an accent differently, and both mean the same name.
    usual = {unicodedata.normalize("NFC", name): name for name in sorted(distinct - wrong)}
    class_names = sorted(usual.values())
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(class_names)}
    return [numbers.get(unicodedata.normalize("NFC", cell), -1) for cell in cells], class_names


def lookalikes(class_names: Sequence[str]) -> list[str]:
    """Returns a doubt if two class names differ only in case or punctuation. `a` and `A` are distinct classes."""
    seen: dict[str, str] = {}
    for name in class_names:
        plain = re.sub(r"[\s_.,;\u200b\ufeff\0*-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
        if len(plain) > 1 and seen.setdefault(plain, name) != name:
            return [f"{seen[plain]!r} and {name!r} are two classes. If they are one, spell them alike."]
    return []


def _meanings(cells: Sequence[str]) -> list[str | None]:
    known = {cell: match.lastgroup if (match := _FLAG.fullmatch(cell)) else None for cell in set(cells)}
    return [known[cell] for cell in cells]


def are_mostly_flags(cells: Sequence[str]) -> bool:
    """Returns whether most cells are flags and none is an integer above 1, except the last, which may be a total."""
    return 2 * _meanings(cells).count(None) < len(cells) and not any(
        (as_integer(cell) or 0) > 1 for cell in set(cells[:-1])
    )


def from_flags(columns: Mapping[str, list[str]], lines: Sequence[int], where: str) -> tuple[list[Any], list[str]]:
    """Returns the labels and class names from a column of 0 and 1 for each class.

    The labels are class numbers if every row has exactly one 1 among several columns, and otherwise the rows
    themselves. CelebA's -1 counts as 0, unless the table also has 0.
    """
    meanings = {title: _meanings(cells) for title, cells in columns.items()}
    no = "no" if any("no" in each for each in meanings.values()) else "minus"
    for title, each in meanings.items():
        for cell, meaning, line in zip(columns[title], each, lines, strict=True):
            if meaning not in ("yes", no):
                cause = f"{cell[:40]!r} under {title!r} is neither 0 nor 1"
                raise DataError(f"{where}: line {line}", cause, "Correct it, or choose columns with label_column=.")
    flags = [[int(meaning == "yes") for meaning in row] for row in zip(*meanings.values(), strict=True)]
    is_one_class = len(columns) > 1 and all(row.count(1) == 1 for row in flags)
    return [row.index(1) for row in flags] if is_one_class else flags, list(columns)


def chosen_flags(
    columns: Mapping[str, list[str]], wanted: Sequence[str], lines: Sequence[int], where: str
) -> tuple[list[Any], list[str]]:
    titles = {title.lower(): title for title in columns}
    if not wanted or not all(str(title).lower() in titles for title in wanted):
        raise DataError(where, f"its columns are {list(columns)}", "List some of these titles as label_column=.")
    return from_flags({titles[title.lower()]: columns[titles[title.lower()]] for title in wanted}, lines, where)
