"""Inputs without random access. Conversion copies them to a temporary file, and reads that."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import PIL.Image
from tqdm import tqdm

from viewgrain.core import grain_internals, kinds
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.codecs.pillow import pillow_file
from viewgrain.core.fields.image import Image
from viewgrain.core.limits import ENDLESS
from viewgrain.core.view import View
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.records import encoding, spool
from viewgrain.grain_sources.records.tfrecord import TfRecordFile
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import as_record


def is_indexable(records: Any) -> bool:
    return hasattr(records, "__len__") and hasattr(records, "__getitem__")


def is_endless(records: Any) -> bool:
    """Returns whether `records` is endless, as far as can be told without taking a record."""
    if isinstance(records, itertools.repeat):
        return operator.length_hint(records, ENDLESS) >= ENDLESS
    if isinstance(records, Sized):
        try:
            return len(records) >= ENDLESS
        except TypeError:  # From vg.batches this means endless; from other libraries, an unknown length.
            return _is_grain_dataset(records)
    if _is_grain_dataset(records) and "Limit" not in type(records).__name__:
        held = (each for value in vars(records).values() for each in (value if type(value) is tuple else [value]))
        parents = list(filter(_is_grain_dataset, held))
        return grain_internals.repeats_for_ever(records) or (bool(parents) and all(map(is_endless, parents)))
    return isinstance(records, itertools.cycle | itertools.count)


def _is_grain_dataset(value: object) -> bool:
    """Checks by class name, so that conversion need not import Grain."""
    return any(kind.__name__ in ("MapDataset", "IterDataset", "DatasetIterator") for kind in type(value).__mro__)


def _typed(name: str, value: Any) -> Any:
    """Converts pictures and labels from the types that other libraries use."""
    if isinstance(value, PIL.Image.Image):
        return values.raster_type(name)(pillow_file(value))
    if name == "image" and (values.is_pixels(value) or (isinstance(value, bytes) and is_encoded_picture(value))):
        return Image(value)
    is_number = name == "label" and getattr(value, "shape", None) == () and np.asarray(value).dtype.kind in "iu"
    return np.asarray(value)[()] if is_number else value


def _record(item: object, number: int) -> View:
    if isinstance(item, View) or not isinstance(item, Mapping):
        return as_record(item, number)
    return View({name: _typed(name, value) for name, value in item.items()})


def spooled(records: Iterable[Any], limit: int | None, folder: str, progress: bool) -> Source:
    """Copies up to `limit` records to a temporary file in `folder`, and returns a source that reads it."""
    with tqdm(itertools.islice(records, limit), "Reading", limit, unit=" records", disable=not progress) as bar:
        packed = (encoding.pack(_record(record, number), str(number)) for number, record in enumerate(bar))
        return _Kept(spool.written(packed, folder))


class _Kept(Source):
    def __init__(self, file: TfRecordFile) -> None:
        self._file, self._field_classes = file, kinds.for_other_processes()

    def __len__(self) -> int:
        return len(self._file)

    def read(self, index: int) -> View:
        return encoding.unpack(self._file.read(index), f"record {index}", is_proved=False)[0]
