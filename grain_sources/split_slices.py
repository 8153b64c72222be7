"""Parses `split=`: names of splits, and slices of them as TFDS and Hugging Face write them, such as `train[:99%]`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from viewgrain.core import splits
from viewgrain.core.errors import DataError, warn
from viewgrain.grain_sources.catalog import NAMES
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.splits import OTHER_SPLITS, is_split_folder
from viewgrain.grain_sources.selection import subset
from viewgrain.grain_sources.source import Source

_BOUND = r"\s*(-?\d+|-?\d+(?:\.\d+)?%)?\s*"
_SLICE = re.compile(rf"([^][]*)\[{_BOUND}:{_BOUND}\]")


class _Wanted(NamedTuple):
    text: str
    name: str
    """Empty for the whole dataset."""
    bounds: tuple[str | None, str | None] | None = None

    @property
    def is_of_all(self) -> bool:
        return self.name.lower() == splits.ALL or bool(self.bounds and not self.name)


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


def names(split: str | Sequence[str] | None) -> list[str] | None:
    """Returns the names of the splits that must be opened, or None for all."""
    wanted = _parsed(splits.ALL if split is None else split)
    return None if any(each.is_of_all for each in wanted) else list(dict.fromkeys(each.name for each in wanted))


def names_a_split(split: str | Sequence[str]) -> bool:
    """Returns whether the user said which records are meant. A bare slice, such as "[:10%]", does not."""
    return all(each.name for each in _parsed(split))


def divided(
    source: Source,
    split: str | Sequence[str] | None,
    ttv: Sequence[int] | None,
    among: Mapping[str, Layout],
    where: str,
) -> Source:
    """Returns `source` with the splits that its layout cuts by counts, if it has the hook `divide`."""
    if (layout := registry.owner(source.catalog.about, among)) is None or layout.divide is None:
        if ttv is not None:
            raise ValueError(f"ttv is for a dataset whose splits are cut by counts, and this is {source.layout}.")
        return source
    is_settled = split is None and ttv is None and source.catalog.split_was_named
    return source if is_settled else layout.divide(source, names(split) or [], ttv, where)


def chosen(source: Source, split: str | Sequence[str], where: str) -> Source:
    """Returns the subset of `source` that `split` selects."""
    known, spans = source.splits, dict[object, Sequence[range]]()
    for wanted in _parsed(split, known) or [_Wanted("", "")]:
        text, _, bounds = wanted
        name = None if wanted.is_of_all else splits.found(wanted.name, known)
        if name is None and not wanted.is_of_all:
            raise _unknown(source, wanted, where)
        if name is not None:
            _require_held_out(source, name, where)
        whole = [range(len(source))] if name is None else known[name]
        spans[name, bounds] = _part(whole, bounds, text, where) if bounds else whole
        if bounds:
            _warn_of_missing_classes(source, whole, spans[name, bounds], text, where)
    return subset(source, [span for each in spans.values() for span in each])


def _unknown(source: Source, wanted: _Wanted, where: str) -> DataError:
    if source.splits:
        remedy = f"Choose from {list(source.splits)}, or 'all'."
    else:
        remedy = f"It has no splits: leave {'the name' if wanted.bounds else 'split='} out."
        remedy += " holdout=8 makes every eighth view the test split." * ("poses" in source.catalog.columns)
    remedy += " A part is written as 'train[:90%]' or 'train[1000:]'." if "[" in wanted.name else ""
    return DataError(where, f"it has no split {wanted.name!r}", remedy)


def _require_held_out(source: Source, name: str, where: str) -> None:
    """Raises if `name` is a held-out split that shares records with a training split."""
    catalog = source.catalog
    training = [each for each in splits.with_training(source.splits) if not splits.overlaps_by_name(each, name)]
    if not (training and splits.for_evaluation([name])):
        return
    own, trained = (splits.inside(catalog.splits, each, len(source)) for each in ([name], training))
    shared = trained[own]
    if {NAMES, "groups"} <= catalog.columns.keys() and not catalog.slow_columns:
        # A scene's camera files for two splits may list the same picture, which then has a record in each.
        names, groups = catalog.column(NAMES), catalog.column("groups")
        if names is not None and groups is not None:
            keys = names + groups.astype(np.uint64)
            shared = np.isin(keys[own], keys[trained])
    if shared.any():
        example = source.name(int(np.flatnonzero(own)[shared.argmax()]))
        raise DataError(
            where,
            f"its split {name!r} is not held out: {shared.sum():,} of its {len(shared):,} records, such as "
            f"{example!r}, are also in {' or '.join(map(repr, training))}",
            catalog.about.get(OTHER_SPLITS, "Correct its lists, or open split='all' and index the records you want."),
        )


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
    source: Source, whole: Sequence[range], part: Sequence[range], text: str, where: str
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
