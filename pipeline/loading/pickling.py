"""Pickles datasets for workers, and looks into them by the same means."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import cloudpickle
import numpy as np

from viewgrain.grain_sources.source import Source, is_built_in

# Anything larger counts as data, and is not looked into.
_MOST_ITEMS, _MOST_ARRAY_BYTES, _MOST_SEARCHED_BYTES = 1024, 2**20, 2**24


class Unpicklable(Exception):
    pass


class _BoundedBuffer(io.BytesIO):
    """Raises at `most_bytes`, so that in-memory data is not duplicated just to find that it is too large."""

    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most_bytes:
            raise ValueError(f"it holds over {self._most_bytes:,} bytes")
        return super().write(data)


def pickled(value: Any, most_bytes: float) -> bytes:
    try:
        cloudpickle.dump(value, file := _BoundedBuffer(most_bytes))
    except Exception as error:  # Any `__reduce__` may raise anything.
        raise Unpicklable(error) from error
    return file.getvalue()


def sources_in(dataset: Any) -> list[Source]:
    """Returns the built-in sources that a dataset holds, also inside the user's own sources and steps."""
    found: list[Source] = []

    class Searching(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if is_built_in(value):
                found.append(value)
                return 0
            return 0 if _is_data(value) else None

    with contextlib.suppress(Exception):  # Any `__reduce__` may raise anything.
        Searching(_BoundedBuffer(_MOST_SEARCHED_BYTES)).dump(dataset)
    return found


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict | set | bytes):
        return len(value) > _MOST_ITEMS
    if isinstance(value, np.ndarray):
        return value.nbytes > _MOST_ARRAY_BYTES
    return isinstance(value, type) or str(type(value).__module__).partition(".")[0] in ("jax", "jaxlib")
