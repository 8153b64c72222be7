"""Choosing and naming the fields of a view or a dict."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from viewgrain.core.batch import Batch
from viewgrain.core.view import missing_field
from viewgrain.transforms.arguments import as_names, settle
from viewgrain.transforms.steps import BatchMap


def _require(present: Collection[str], names: Iterable[str]) -> None:
    for name in names:
        if name not in present:
            raise missing_field(name, dict.fromkeys(present))


@dataclass(frozen=True)
class Select(BatchMap):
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

    def map_batch(self, batch: Batch) -> Batch:
        return batch.rekeyed(self._chosen)

    def _chosen(self, present: Collection[str]) -> dict[str, str]:
        _require(present, self.fields)
        return {name: name for name in (*self.fields, *self.optional) if name in present}


@dataclass(frozen=True)
class Rename(BatchMap):
    """Renames the fields of a view or a dict by `names`, `{old: new}`. Overwriting a field is an error."""

    names: Mapping[str, str] = field(hash=False)

    def __post_init__(self) -> None:
        settle(self, names=dict(self.names))

    def map_batch(self, batch: Batch) -> Batch:
        return batch.rekeyed(self._chosen)

    def _chosen(self, present: Collection[str]) -> dict[str, str]:
        _require(present, self.names)
        old_by_new = {self.names.get(old, old): old for old in present}
        if len(old_by_new) < len(present):
            raise ValueError(f"{self} would overwrite one of {list(present)}. Drop that field with Select first.")
        return old_by_new
