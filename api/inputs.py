"""Opens what `vg.check` and `vg.show` are given: a path, a source, or any sequence of records."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.core.limits import ENDLESS
from viewgrain.core.names import is_map
from viewgrain.core.records import view_of
from viewgrain.core.view import View
from viewgrain.grain_sources import opening
from viewgrain.grain_sources.detection.remedies import AT_ANY_SIZE
from viewgrain.grain_sources.layouts.columns.arrays import is_columns
from viewgrain.grain_sources.source import Source, is_built_in
from viewgrain.grain_sources.wrappers import Rewritten, as_source


class _Typed(Rewritten):
    """A user's records as transforms would type them. Whatever goes wrong with one makes it a bad record."""

    def __init__(self, records: Any) -> None:
        super().__init__(as_source(records))
        self._records = records  # `inner` would give views, and the arrays in those are not typed any more.

    def read(self, index: int) -> View:
        where = f"record {index}"
        try:
            if not isinstance(record := self._records[index], Mapping):
                raise DataError(where, f"it is a {type(record).__name__}", "Give a vg.View or a dict.")
            view = view_of(record, where)
        except DataError:
            raise
        except Exception as error:  # The user's own code reads it, and may raise anything.
            cause = f"it cannot be read ({type(error).__name__}: {str(error).rstrip('.')})"
            raise DataError(where, cause, "Correct or remove it.") from error
        for name, value in view.fields.items():
            if is_map(name) and type(value) is np.ndarray and value.ndim > 1 and view.main_raster:
                cause = f"its {name!r} has the shape {value.shape}, which does not fit a picture of {view.size}"
                raise DataError(where, cause, "Correct it, or rename it if it is no map of the picture.")
        return view


def is_path(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, str | os.PathLike)


def opened(data: Any, options: Mapping[str, Any]) -> Source:
    if is_path(data) or is_columns(data):
        return opening.open(data, **options)
    if isinstance(data, Source) and is_built_in(data) and data.catalog.inputs:  # `vg.open` has typed it.
        return opening.open(data, **options) if options else data
    if isinstance(data, Mapping):
        raise TypeError(f"Expected a path or a sequence of records, not a mapping with the keys {list(data)[:4]}.")
    if len(source := _Typed(data)) >= ENDLESS:
        raise ValueError("The dataset is endless. Pass its source, or make it with train=False.")
    return opening.open(source, **options)


def examined(data: Any, options: Mapping[str, Any]) -> Source:
    """Like `opened`, but it looks for ways to read any unread files however long that takes."""
    context = contextvars.copy_context()
    context.run(AT_ANY_SIZE.set, True)
    return context.run(opened, data, options)
