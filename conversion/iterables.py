"""Records that come only one after another. Conversion keeps them in a temporary file, and reads that."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sized
from typing import Any

from tqdm import tqdm

from viewgrain.core.limits import ENDLESS
from viewgrain.core.view import View
from viewgrain.grain_sources.records import encoding, spool
from viewgrain.grain_sources.records.tfrecord import TfRecordFile
from viewgrain.grain_sources.source import CatalogSource
from viewgrain.grain_sources.wrappers import as_record


def has_numbers(records: Any) -> bool:
    return hasattr(records, "__len__") and hasattr(records, "__getitem__")


def is_endless(records: Any) -> bool:
    """As far as can be told without taking a record."""
    if isinstance(records, itertools.repeat):
        return operator.length_hint(records, ENDLESS) >= ENDLESS
    if isinstance(records, Sized):
        try:
            return len(records) >= ENDLESS
        except TypeError:  # Our batches say it so; and other libraries, that they do not know.
            return type(records).__module__.startswith("viewgrain.")
    if type(records).__module__.startswith("grain.") and "Limit" not in type(records).__name__:
        repeats_for_ever = "Repeat" in type(records).__name__ and vars(records).get("_num_epochs") is None
        parents = getattr(records, "parents", ())
        return repeats_for_ever or (bool(parents) and all(map(is_endless, parents)))
    return isinstance(records, itertools.cycle | itertools.count)


def kept(records: Iterable[Any], limit: int | None, folder: str, progress: bool) -> CatalogSource:
    with tqdm(itertools.islice(records, limit), "Reading", limit, unit=" records", disable=not progress) as bar:
        packed = (encoding.pack(as_record(record, number), str(number)) for number, record in enumerate(bar))
        return _Kept(spool.written(packed, folder))


class _Kept(CatalogSource):
    def __init__(self, file: TfRecordFile) -> None:
        self._file = file

    def __len__(self) -> int:
        return len(self._file)

    def read(self, index: int) -> View:
        return encoding.unpack(self._file.read(index), f"record {index}", is_proved=False)[0]
