"""Choosing and naming the fields of a view or a dict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from grain.transforms import Map

from viewgrain.core.view import View, missing_field
from viewgrain.transforms.arguments import as_names, settle


def _rekeyed(sample: Mapping[str, Any], old_by_new: Mapping[str, str]) -> Mapping[str, Any]:
    fields = {new: sample[old] for new, old in old_by_new.items()}
    return View.of(fields, sample.known_size) if isinstance(sample, View) else fields


def _require(sample: Mapping[str, Any], names: Sequence[str] | Mapping[str, str]) -> None:
    for name in names:
        if name not in sample:
            raise missing_field(name, sample)


@dataclass(frozen=True)
class Select(Map):
    """Keeps only the named fields of a view or a dict.

    Attributes:
        fields: The names to keep. A missing one is an error.
        optional: More names, which are kept if the sample has them.
    """

    fields: str | Sequence[str]
    _: KW_ONLY
    optional: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        settle(self, fields=as_names(self.fields), optional=as_names(self.optional))

    def map(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        _require(sample, self.fields)
        return _rekeyed(sample, {name: name for name in (*self.fields, *self.optional) if name in sample})

    def takes_columns(self, columns: Mapping[str, Any]) -> bool:
        return True


@dataclass(frozen=True)
class Rename(Map):
    """Renames the fields of a view or a dict by `names`, `{old: new}`. Overwriting a field is an error."""

    names: Mapping[str, str] = field(hash=False)

    def __post_init__(self) -> None:
        settle(self, names=dict(self.names))

    def map(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        _require(sample, self.names)
        old_by_new = {self.names.get(old, old): old for old in sample}
        if len(old_by_new) < len(sample):
            raise ValueError(f"{self} would overwrite one of {list(sample)}. Drop that field with Select first.")
        return _rekeyed(sample, old_by_new)

    deferred = map

    def takes_columns(self, columns: Mapping[str, Any]) -> bool:
        return True
