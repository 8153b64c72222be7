"""Reads a record for a stream, with its number. A stream's own record and its partners all come through here."""

from __future__ import annotations

import contextlib
import contextvars
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from viewgrain.core.errors import DataError, met_in
from viewgrain.core.view import View

Watcher = Callable[[Any, int, Any], Any]
"""Takes a source, a record's number and the record. Returns the record to use in its place."""

OWN_INDEX = "index_column"
"""Where a record's own `index` goes."""

_watcher: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)
_only_reads = contextvars.ContextVar("only reads", default=False)


class SeenEnough(BaseException):
    """Ends a watched run before its other steps, once its records are known."""


def read_numbered(source: Any, record: int) -> Any:
    """Returns a record. If it is a view or a dict, its `index` is its number."""
    try:
        sample = item_of(source, record)
    except DataError as error:
        met_in(record, error)
        raise
    if watcher := _watcher.get():
        with watched(None):
            sample = watcher(source, record, sample)
    if isinstance(sample, View):
        return sample.amended(**index_fields(sample, record))
    return {**sample, **index_fields(sample, record)} if isinstance(sample, Mapping) else sample


def item_of(source: Any, record: int) -> Any:
    """Returns `source[record]`. If the source decodes with Pillow, a damaged picture is a bad record."""
    try:
        return source[record]
    except OSError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if error.errno or not frame.f_globals.get("__name__", "").startswith("PIL."):
            raise
        cause = f"Pillow cannot decode it ({str(error).partition(' <')[0]})"
        raise DataError(f"record {record}", cause, "Replace or remove it.") from error


def index_fields(fields: Mapping[str, Any], number: Any) -> dict[str, Any]:
    """Returns the fields to add so that `index` is `number`, and the record's own is kept."""
    if "index" not in fields:
        return {"index": number}
    name = OWN_INDEX
    while name in fields:
        name += "_column"
    return {"index": number, name: fields["index"]}


@contextlib.contextmanager
def watched(watcher: Watcher | None, only_reads: bool = False) -> Iterator[None]:
    token, other = _watcher.set(watcher), _only_reads.set(only_reads)
    try:
        yield
    finally:
        _watcher.reset(token)
        _only_reads.reset(other)


def only_reads_count() -> bool:
    """Returns whether the watcher needs only to see the records, and not what the steps make of them."""
    return _only_reads.get()


def is_watched() -> bool:
    return _watcher.get() is not None
