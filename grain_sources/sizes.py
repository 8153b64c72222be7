"""Finds the canvas of each record from its picture's header, reading as little of the file as will do."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.heads import header_in
from viewgrain.core.errors import DataError
from viewgrain.core.fields.raster import read_path
from viewgrain.core.records import view_of
from viewgrain.grain_sources.files.file import Changed
from viewgrain.grain_sources.files.overlap import overlapped_if_slow
from viewgrain.grain_sources.files.retries import PERMANENT_ERRORS, retrying
from viewgrain.grain_sources.stores.store import Store

UNREADABLE = -1
"""Stands for both sides until `Source.sizes` gives 0, so that a cache can tell a bad record from one with no canvas."""

_QUIET_SECONDS = 2


def scanned(read: Callable[[int], Mapping[str, Any]], rows: Array) -> Array:
    """Returns `size_of(read(row))` for each of `rows`. No record is read twice.

    A transient failure is retried and then raised, since every host must get the same sizes.
    """

    def size_at(row: int) -> Size:
        try:
            return size_of(read(row))
        except Changed:
            raise
        except DataError:
            return UNREADABLE, UNREADABLE

    distinct, places = np.unique(rows, return_inverse=True)
    with contextlib.closing(overlapped_if_slow(functools.partial(retrying, size_at), distinct.data)) as found:
        shown: Any = found
        if sys.stderr and sys.stderr.isatty():
            shown = tqdm(found, "Reading sizes", len(distinct), leave=False, unit=" records", delay=_QUIET_SECONDS)
        return np.fromiter(shown, (np.int32, 2))[places]


def size_of(record: Mapping[str, Any]) -> Size:
    """Returns a record's canvas, or (0, 0) if it has none. Unlike `View.size`, it leaves no file in the record."""
    view = view_of(record)
    if (raster := view.main_raster) is None or view.known_size:
        try:
            return view.size
        except ValueError:
            return 0, 0
    if raster.pending or raster.stored.parsed:
        return raster.size
    stored = copy.copy(raster.stored)
    if head := _head_of(stored.given):
        stored.parsed = header_in(head)
    raster.decoding(stored.picture)  # A layout may refuse a size here, as `CalibratedPicture` does.
    return raster.replace(stored=stored).size


def _head_of(data: Any) -> Callable[[int], bytes] | None:
    """Returns a reader of the first bytes of a raster's data, if that is a path or `partial(store.read_at, n)`."""
    if type(data) is not functools.partial:
        return None
    if isinstance(store := getattr(data.func, "__self__", None), Store) and data.func == store.read_at:
        return functools.partial(store.head, *data.args, *data.keywords.values())
    return functools.partial(_head_at, *data.args) if data.func is read_path else None


def _head_at(path: str, count: int) -> bytes:
    if os.path.isfile(path):
        with contextlib.suppress(*PERMANENT_ERRORS), open(path, "rb", buffering=0) as file:
            return file.read(count)
    return b""
