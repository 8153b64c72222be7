"""Parses `split=`: names of splits, and slices of them as TFDS and Hugging Face write them, such as `train[:99%]`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from viewgrain.core.errors import DataError, warn
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.selection import subset
from viewgrain.grain_sources.source import CatalogSource

_BOUND = r"\s*(-?\d+|-?\d+(?:\.\d+)?%)?\s*"
_SLICE = re.compile(rf"([^][]*)\[{_BOUND}:{_BOUND}\]")


class _Wanted(NamedTuple):
    text: str
    name: str
    """Empty for the whole dataset."""
    bounds: tuple[str | None, str | None] | None = None


def _parsed(split: str | Sequence[str], known: Collection[str] = ()) -> list[_Wanted]:
    """Parses `split` into names and bounds. A name in `known` is taken literally, even if it has `+` or brackets."""
    wanted = []
    for text in dict.fromkeys([split] if isinstance(split, str) else split):
        parts = [part.strip() for part in text.split("+")]
        is_sum = text not in known and ("[" in text or all(map(is_split_folder, parts)))
        for part in parts if is_sum else [text]:
            match = _SLICE.fullmatch(part) if is_sum else None
            wanted.append(_Wanted(part, match[1], (match[2], match[3])) if match else _Wanted(part, part))
    return wanted


def names(split: str | Sequence[str]) -> list[str] | None:
    """Returns the names of the splits that must be opened, or None for all."""
    wanted = _parsed(split)
    is_of_all = any(each.bounds and not each.name for each in wanted)
    return None if is_of_all else list(dict.fromkeys(each.name for each in wanted))


def chosen(source: CatalogSource, split: str | Sequence[str], where: str) -> CatalogSource:
    """Returns the subset of `source` that `split` selects."""
    known, spans = source.splits, dict[object, Sequence[range]]()
    for text, name, bounds in _parsed(split, known) or [_Wanted("", "")]:
        name = name.lower() if name not in known and name.lower() in known else name
        if name not in known and (name or not bounds):
            remedy = (
                f"Choose from {list(known)}."
                if known
                else f"It has no splits: leave {'the name' if bounds else 'split='} out."
            )
            if not known and "poses" in source.catalog.columns:
                remedy += " holdout=8 makes every eighth view the test split."
            remedy += " A part is written as 'train[:90%]' or 'train[1000:]'." if "[" in name else ""
            raise DataError(where, f"it has no split {name!r}", remedy)
        whole = known[name] if name in known else [range(len(source))]
        spans[name, bounds] = _part(whole, bounds, text, where) if bounds else whole
        if bounds:
            _warn_of_missing_classes(source, whole, spans[name, bounds], text, where)
    return subset(source, [span for each in spans.values() for span in each])


def _part(spans: Sequence[range], bounds: Sequence[str | None], text: str, where: str) -> list[range]:
    length = sum(map(len, spans))
    kept, part = range(length)[slice(*(_position(bound, length) for bound in bounds))], []
    if not kept:
        raise DataError(where, f"{text!r} has none of its {length:,} records", "Take a larger part.")
    start, stop = kept.start, kept.stop
    for span in spans:
        part.append(span[max(start, 0) : max(stop, 0)])
        start, stop = start - len(span), stop - len(span)
    return list(filter(None, part))


def _position(bound: str | None, length: int) -> int | None:
    if bound is None or not bound.endswith("%"):
        return None if bound is None else int(bound)
    if abs(percent := Fraction(bound[:-1])) > 100:
        raise ValueError(f"A part of a split goes from -100% to 100%; got {bound}.")
    position = round(percent * length / 100)
    return position + length if percent < 0 else position


def _warn_of_missing_classes(
    source: CatalogSource, whole: Sequence[range], part: Sequence[range], text: str, where: str
) -> None:
    """Warns if a slice lacks classes because the records are sorted by class.

    Users expect a fair sample, because TFDS shuffles what it writes. Class folders are not shuffled.
    """
    labels, own = (
        source.catalog.column("labels", np.concatenate([np.arange(span.start, span.stop) for span in spans]))
        for spans in (whole, part)
    )
    if labels is None or own is None or (classes := len(np.unique(labels))) == (found := len(np.unique(own))):
        return
    if np.count_nonzero(np.diff(labels)) < classes < len(labels):
        warn(
            where,
            f"its records are sorted by class, so {text!r} has only {found:,} of {classes:,} classes. For a random "
            "part, index the source with a part of np.random.default_rng(0).permutation(len(source)).",
        )
