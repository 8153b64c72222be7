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
    "eval": "eval",
    "dev": "dev",
}
"""The words that name splits, each with its shortest synonym."""

_WORD = "|".join(WORDS)
_PLAIN = re.compile(rf"({_WORD})(\d{{4}})?", re.IGNORECASE)
_RUN = re.compile(rf"(?<![a-z])(?:{_WORD})+(?![a-z])")


class Catalogued:
    """Marks a source whose `catalog` is a `grain_sources.Catalog`, not a user's attribute of that name."""


def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name)


def plain_word(name: str) -> str | None:
    """Returns "train" for `train`, `Training` or `train2017`, and so on. A name that says more gives None."""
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


def _words(name: str) -> set[str]:
    """Returns the split words in a name: one for `train_pbr`, two for `trainval`, and none for `extra`."""
    return {WORDS[word] for run in _RUN.findall(snake_case(name).lower()) for word in re.findall(_WORD, run)}


def for_training(names: Iterable[str]) -> list[str]:
    """Returns the splits that are for training alone, so not `trainval`."""
    return [name for name in names if _words(name) == {"train"}]


def for_evaluation(names: Iterable[str]) -> list[str]:
    """Returns the splits whose names say that they are held out."""
    return [name for name in names if (words := _words(name)) and "train" not in words]


def inside(splits: Splits, names: Iterable[str], length: int) -> Array:
    """Returns whether each record is in any of these splits."""
    is_inside = np.zeros(length, bool)
    for span in (span for name in names for span in splits[name]):
        is_inside[span.start : span.stop : span.step] = True
    return is_inside


def training_records(source: Any) -> Array | None:
    """Returns whether training may use each record, or None if it may use all.

    That is so if the user named a split, or unless the source has both training and held-out records. Whatever is in no
    training split is held out. Without a training split, training gets what the held-out splits leave.
    """
    if isinstance(source, Catalogued) and source.catalog.split_was_named:  # type: ignore[attr-defined]
        return None
    splits = getattr(source, "splits", None)
    if not (isinstance(splits, Mapping) and splits and all(map(_are_ranges, splits.values()))):
        return None
    if training := for_training(splits):
        is_training = inside(splits, training, len(source))
    else:
        is_training = ~inside(splits, for_evaluation(splits) or splits, len(source))
    return is_training if is_training.any() and not is_training.all() else None


def _are_ranges(spans: object) -> bool:
    """Whether this is a split as a `Source` lists it. Another object's attribute of that name could mean anything."""
    return isinstance(spans, Sequence) and all(isinstance(span, range) for span in spans[:1])
