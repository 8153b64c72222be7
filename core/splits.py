"""What the names of splits mean, and which records training may use."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from viewgrain.core.arrays import Array

Splits: TypeAlias = Mapping[str, Sequence[range]]

ALL = "all"
"""The name that stands for every record."""
WORDS = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "val"),
    **dict.fromkeys(("testing", "test"), "test"),
    **dict.fromkeys(("evaluation", "eval"), "eval"),
    "dev": "dev",
}
"""The words that name splits, each with its shortest synonym."""

_WORD = "|".join(WORDS)
_PLAIN = re.compile(rf"({_WORD})(set)?(\d{{4}})?", re.IGNORECASE)
_RUN = re.compile(rf"(?<![a-z])(?:{_WORD})+(?=(?:set)?(?![a-z]))")


class Facts:
    """The base of `grain_sources.Catalog`, by which the folders below that one recognise it."""


def catalog_of(source: object) -> Any:
    """Returns the catalog of a `Source`, or None for any other sequence of records."""
    return catalog if isinstance(catalog := getattr(source, "catalog", None), Facts) else None


def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name)


def plain_word(name: str) -> str | None:
    """Returns "train" for `train`, `Training`, `trainset` or `train2017`, and so on. Any longer name gives None."""
    match = _PLAIN.fullmatch(name)
    return match and WORDS[match[1].lower()]


def found(name: str, known: Collection[str]) -> str | None:
    """Returns the split among `known` that `name` means: itself, or the only one that is another spelling of it."""
    if name in known:
        return name
    alike = [each for each in known if each.lower() == name.lower()]
    if not alike and (word := WORDS.get(name.lower())):
        alike = [each for each in known if plain_word(each) == word]
    return alike[0] if len(alike) == 1 else None


def is_wanted(split: str, wanted: Iterable[str] | None) -> bool:
    """Returns whether any of the `wanted` names may mean `split`. None wants all."""
    return wanted is None or any(found(name, [split]) for name in wanted)


def overlaps_by_name(one: str, other: str) -> bool:
    """Returns whether the names say that two splits share records, as `val` and `trainval` do."""
    return bool(_words(one) & _words(other))


def _words(name: str) -> set[str]:
    """Returns the split words in a name: one for `train_pbr`, two for `trainval`, and none for `extra`."""
    return {WORDS[word] for run in _RUN.findall(snake_case(name).lower()) for word in re.findall(_WORD, run)}


def for_training(names: Iterable[str]) -> list[str]:
    """Returns the splits that are for training alone, so not `trainval`."""
    return [name for name in names if _words(name) == {"train"}]


def with_training(names: Iterable[str]) -> list[str]:
    """Returns the splits that are for training alone, or if there is none, those such as `trainval`."""
    return for_training(names := list(names)) or [name for name in names if "train" in _words(name)]


def for_evaluation(names: Iterable[str]) -> list[str]:
    """Returns the splits whose names say that they are held out."""
    return [name for name in names if (words := _words(name)) and "train" not in words]


def as_ranges(listed: Mapping[str, Iterable[Sequence[int]]]) -> dict[str, list[range]]:
    """Returns splits that were stored with a start and a stop for each range."""
    return {name: [range(*span) for span in spans] for name, spans in listed.items()}


def inside(splits: Splits, names: Iterable[str], length: int) -> Array:
    """Returns whether each record is in any of these splits."""
    is_inside = np.zeros(length, bool)
    for span in (span for name in names for span in splits[name]):
        is_inside[span.start : span.stop : span.step] = True
    return is_inside


def roles(source: Any) -> Array | None:
    """Returns whether each record is for training, or None if the user named a split or no record is held out.

    A subset goes by the source that it was taken from, so it may be all of one kind.
    """
    if catalog := catalog_of(source):
        if catalog.split_was_named:
            return None
        if catalog.roles_in_whole and (inherited := catalog.roles_in_whole()) is not None:
            return np.asarray(inherited)
    splits = getattr(source, "splits", None)
    is_listed = isinstance(splits, Mapping) and all(map(_are_ranges, splits.values()))
    return roles_in(splits, len(source)) if is_listed and splits else None


def roles_in(splits: Splits, length: int) -> Array | None:
    """Returns whether each record is for training, or None unless there are both training and held-out records.

    Whatever is in no training split is held out. Without a training split, training gets what the held-out ones leave.
    """
    if not splits:
        return None
    if training := for_training(splits):
        return _if_mixed(inside(splits, training, length))
    return _if_mixed(~inside(splits, for_evaluation(splits) or splits, length))


def training_records(source: Any) -> Array | None:
    """Returns `roles`, if the source itself has both kinds of record."""
    return _if_mixed(roles(source))


def _if_mixed(is_training: Array | None) -> Array | None:
    return is_training if is_training is not None and is_training.any() and not is_training.all() else None


def _are_ranges(spans: object) -> bool:
    """Whether this is a split as a `Source` lists it. Another object's attribute of that name could mean anything."""
    return isinstance(spans, Sequence) and all(isinstance(span, range) for span in spans[:1])
