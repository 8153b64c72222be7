"""Turns a column's cells into labels or typed fields. Labels are numbers, names, or a column of 0 and 1 a class."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.annotations.table import NUMBER

Label: TypeAlias = int | str | tuple[str, ...] | None
"""A class's number or name, the names of all the classes that are flagged, or None for no label."""

_FLAG = re.compile(r"(?i)(?P<yes>\+?1(\.0*)?(e[-+]?0+)?|true)|(?P<no>0(\.0*)?(e[-+]?0+)?|false)|(?P<minus>-1(\.0*)?)")
MISSING = re.compile(r"(?i)|nan|null|none|#?n/?a")
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})", re.ASCII)  # A number with leading zeros stays text.
_REAL = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d*)?(e[-+]?\d+)?|-?inf", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([,.' ]\d{3})+([.,]\d+)?|[-+\u2212]?\d+,\d+|[+\u2212]\d{1,6}(\.\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_TEXT_TITLE = re.compile(r"(?i)text|caption|prompt|descri|sentence|transcri|comment|remark|^notes$|question|answer")
_WORD = re.compile(r"(?<!\S)[^\W\d]")
_FEW_NAMES = 4
_MOST_ODD_CELLS = 0.1


def as_integer(cell: str) -> int | None:
    """Parses a label such as `3`, `3.0` or the `3.000e+00` of `np.savetxt`. Returns None for any other cell."""
    with contextlib.suppress(ValueError):
        if NUMBER.fullmatch(cell) and (value := float(cell)).is_integer() and 0 <= value < 2**31:
            return int(value)
    return None


def is_free_text(title: str, cells: Sequence[str]) -> bool:
    if _TEXT_TITLE.search(title) and "label" not in title.lower():
        return True
    some = cells[:: 1 + len(cells) // 1000]
    return 2 * sum(len(_WORD.findall(cell)) > 2 for cell in some) > len(some) and 2 * len(set(cells)) > len(cells)


def may_be_classes(title: str, cells: Sequence[str]) -> bool:
    """Returns whether a column holds whole numbers or short names, and not text, measurements, boxes or lists."""
    given = [cell for cell in cells[:: 1 + len(cells) // 1000] if not MISSING.fullmatch(cell)]
    fractions = sum(bool(NUMBER.fullmatch(cell)) and as_integer(cell) is None for cell in given)
    lists = sum(cell[0] in "[{" or sum(map(bool, map(NUMBER.fullmatch, cell.split()))) > 3 for cell in given)
    return fractions + lists <= _MOST_ODD_CELLS * len(given) and any(cells) and not is_free_text(title, cells)


def labels(cells: Sequence[str], lines: Sequence[int], where: str, named: bool, may_lack: bool) -> list[Label]:
    """Returns each cell's class. It may be a name only if `named` is true.

    With `may_lack`, an empty cell gives None, and so do a few that are no labels.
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
    # macOS and other systems store an accent differently, and both mean the same name.
    known = {cell: unicodedata.normalize("NFC", cell) if are_names else as_integer(cell) for cell in distinct - wrong}
    return list(map(known.get, cells))


def lookalikes(class_names: Sequence[str]) -> list[str]:
    """Returns a doubt if two class names differ only in case or punctuation. `a` and `A` are distinct classes."""
    seen: dict[str, str] = {}
    for name in class_names:
        plain = re.sub(r"[\s_.,;\u200b\ufeff\0*-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
        if len(plain) > 1 and seen.setdefault(plain, name) != name:
            return [f"{seen[plain]!r} and {name!r} are two classes. If they are one, spell them alike."]
    return []


def meanings(cells: Sequence[str]) -> list[str | None]:
    known = {cell: match.lastgroup if (match := _FLAG.fullmatch(cell)) else None for cell in set(cells)}
    return [known[cell] for cell in cells]


def are_mostly_flags(cells: Sequence[str]) -> bool:
    """Returns whether most cells are flags and none is an integer above 1, except the last, which may be a total."""
    return 2 * meanings(cells).count(None) < len(cells) and not any(
        (as_integer(cell) or 0) > 1 for cell in set(cells[:-1])
    )


def flagged(columns: Mapping[str, Sequence[str]], lines: Sequence[int], where: str) -> list[Label]:
    """Returns the titles under which each row has a 1. CelebA's -1 counts as 0, unless the table also has 0."""
    known = {title: meanings(cells) for title, cells in columns.items()}
    no = "no" if any("no" in each for each in known.values()) else "minus"
    for title, each in known.items():
        for cell, meaning, line in zip(columns[title], each, lines, strict=True):
            if meaning not in ("yes", no):
                cause = f"{cell[:40]!r} under {title!r} is neither 0 nor 1"
                raise DataError(f"{where}: line {line}", cause, "Correct it, or choose columns with label_column=.")
    rows = zip(*known.values(), strict=True)
    return [tuple(title for title, meaning in zip(columns, row, strict=True) if meaning == "yes") for row in rows]


def typed(title: str, cells: Sequence[str], values: list[Any] | None) -> list[Any]:
    """Gives a column's cells one type, so that they can be batched. A missing number becomes NaN, and text None.

    `values` are the cells with the types that JSON gave them.
    """
    if values is not None:
        kinds = {type(value) for value in values}
        are_reals = len(kinds) > 1 and kinds <= {int, float, type(None)}
        return [float(cell or "nan") for cell in cells] if are_reals else values
    if not is_free_text(title, cells):
        if all(map(_INTEGER.fullmatch, cells)):
            return list(map(int, cells))
        given = [cell for cell in cells if not MISSING.fullmatch(cell)]
        if given and all(map(_REAL.fullmatch, given)):
            return [math.nan if MISSING.fullmatch(cell) else float(cell) for cell in cells]
    return [cell or None for cell in cells]


def odd_numbers(title: str, texts: Sequence[str], typed: list[Any], has_semicolons: bool) -> list[tuple[int, str]]:
    """Returns the rows that make a column of numbers parse wrongly, each with what the column is read as."""
    kinds = {type(cell) for cell in typed if cell is not None}
    if kinds == {float}:  # In a CSV file with semicolons, a point is often the thousands separator.
        pointed = [row for row, text in enumerate(texts) if has_semicolons and "." in text]
        return [(row, "fractions") for row in pointed] if all(_THOUSANDS.fullmatch(texts[r]) for r in pointed) else []
    if str in kinds and kinds & {int, float}:
        return [(row, "text and numbers") for row, cell in enumerate(typed) if isinstance(cell, str)]
    if kinds != {str} or is_free_text(title, texts):
        return []
    given = [row for row, text in enumerate(texts) if not MISSING.fullmatch(text)]
    odd = {row: unicodedata.normalize("NFKC", texts[row]) for row in given if not _REAL.fullmatch(texts[row])}
    words = [text for text in odd.values() if not (_GROUPED.fullmatch(text) or _REAL.fullmatch(text))]
    are_numbers = 3 * len(words) < len(given) and not any(text.isdecimal() for text in words)
    return [(row, "text") for row in odd] if are_numbers else []
