"""Records that a user's `decode=` makes from their stored bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from viewgrain.core.errors import DataError
from viewgrain.core.records import view_of
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.source import Source

Decode: TypeAlias = Callable[[bytes], Mapping[str, Any]]


class Encoded(Protocol):
    @property
    def catalog(self) -> Catalog: ...
    def __len__(self) -> int: ...
    def name(self, index: int) -> str: ...
    def record(self, index: int) -> tuple[bytes, str]:
        """Returns a record's bytes, and its location for error messages."""


class Decoded(Source):
    """The fields of `beside` are added to each record, unless `decode` gives one of the same name."""

    def __init__(self, stored: Encoded, decode: Decode, beside: Source | None = None) -> None:
        if not callable(decode):
            raise TypeError(f"decode must be a function from a record's bytes to a dict; got {decode!r}.")
        self._stored, self._decode, self._beside = stored, decode, beside

    def describe(self) -> Catalog:
        return self._stored.catalog.amended(is_foreign=True)

    def __len__(self) -> int:
        return len(self._stored)

    def name(self, index: int) -> str:
        return self._stored.name(index)

    def read(self, index: int) -> View:
        data, where = self._stored.record(index)
        others = {} if self._beside is None else self._beside.read(index).fields
        try:
            record: object = self._decode(data)
        except MemoryError:  # It says nothing of the record.
            raise
        except Exception as error:
            cause = f"decode raised {type(error).__name__}: {str(error)[:200]}"
            raise DataError(where, cause, "Correct the record, or decode.") from error
        if not isinstance(record, Mapping):
            raise DataError(where, f"decode returned a {type(record).__name__}", "It must return a dict or a vg.View.")
        if isinstance(record, View) and not others:
            return view_of(record, where)
        fields = {**others, **(record.fields if isinstance(record, View) else record)}
        if "label" in fields:
            fields["label"] = values.narrowed("label", fields["label"])
        try:
            return view_of(fields, where)
        except (TypeError, ValueError) as error:
            raise DataError(where, f"what decode returned cannot be typed ({error})", "Correct decode.") from error
