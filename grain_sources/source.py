"""What every opened dataset offers."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.view import View
from viewgrain.grain_sources.records import encoding

_FINGERPRINT_SAMPLES = 8


class Source(abc.ABC):
    """A Grain source of `View`s: picklable without handles, and safe in threads and processes.

    Attributes:
        layout: The name of the layout or container that it was read as.
        class_names: The name of each label, if the dataset has them.
    """

    layout: str = "custom"
    class_names: tuple[str, ...] = ()
    _paths: tuple[str, ...] = ()  # What `vg.open` was given, so that conversion never writes inside it.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> View:
        """The record at `index`, which is within range. Callers use `source[index]`."""

    def __getitem__(self, index: int) -> View:
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"Record {index} is out of range for {length} records.")
        return self.read(index % length)

    def __iter__(self) -> Iterator[View]:
        return map(self.read, range(len(self)))

    def name(self, index: int) -> str:
        """What the record is called in the original dataset. Conversion keeps it."""
        return str(index)

    @property
    def labels(self) -> Array | None:
        """Each record's integer label (-1 where it has none), without reading pixels."""
        return None

    @property
    def groups(self) -> Array | None:
        """Each record's object or scene number, without reading pixels."""
        return None

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        """The records of each split."""
        return {}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the length, labels, groups and a few whole records, whatever their path or container."""
        digest = xxhash.xxh3_64(str(len(self)).encode())
        for column in (self.labels, self.groups):
            digest.update(b"" if column is None else column.astype("<i8").tobytes())
        for index in spread(len(self), _FINGERPRINT_SAMPLES):
            try:
                digest.update(encoding.content(self.read(index)))
            except DataError:  # A bad record is reported where a batch needs it.
                digest.update(b"unreadable")
        return digest.hexdigest()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(layout={self.layout!r}, records={len(self)}, data={self.fingerprint!r})"


def spread(length: int, count: int) -> list[int]:
    """At most `count` evenly spaced record numbers, the first and last among them."""
    return sorted({(length - 1) * i // (count - 1) for i in range(count)}) if length else []


class _Adapted(Source):
    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> View:
        item = self._items[index]
        if not isinstance(item, Mapping):
            raise TypeError(f"Record {index} is a {type(item).__name__}; it must be a vg.View or a dict.")
        return item if isinstance(item, View) else View(item)


def as_source(items: Any) -> Source:
    """Any sequence of views or dicts, as a `Source`."""
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(f"A source needs len() and [i]; got a {type(items).__name__}.")
    return items if isinstance(items, Source) else _Adapted(items)


def label_field(label: Any) -> dict[str, Any]:
    """A view's `label` from an entry of `Source.labels`."""
    return {"label": np.int32(label)} if label >= 0 else {}
