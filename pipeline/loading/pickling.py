"""Pickles datasets for workers, and copies them so that a user's steps can be tried without side effects."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
import sys
import types
from typing import Any

import cloudpickle
import numpy as np

from viewgrain.grain_sources.source import Source, is_built_in

_LIBRARIES = {"viewgrain", "grain", "numpy", "cloudpickle", *sys.stdlib_module_names} - {"__main__"}
# Anything larger counts as data, which a copy of a dataset shares with the original.
_MOST_ITEMS, _MOST_ARRAY_BYTES = 1024, 2**20
_MOST_COPIED_BYTES = 2**24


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


class _Sharing(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles code and small values, and collects sources and other data in `shared`."""

    def __init__(self) -> None:
        super().__init__(file := _BoundedBuffer(_MOST_COPIED_BYTES))
        self.file, self.shared, self.packages = file, list[Any](), set[str]()

    def persistent_id(self, value: Any) -> int | None:
        self.packages.add(_package(value if isinstance(value, type | types.FunctionType) else type(value)))
        if not _is_shared(value):
            return None
        self.shared.append(value)
        return len(self.shared) - 1


def sources_in(dataset: Any) -> list[Source]:
    """Returns the built-in sources that a dataset holds, also inside the user's own sources and steps."""
    with contextlib.suppress(Exception):  # Any `__reduce__` may raise anything.
        (pickler := _Sharing()).dump(dataset)
    return [value for value in pickler.shared if isinstance(value, Source)]


def copy_of_user_code(dataset: Any) -> Any:
    """Returns a copy whose steps have their own closures and attributes, so running them does not affect the program.

    Returns None if the dataset has no user code, or cannot be copied.
    """
    pickler = _Sharing()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return _protected(pickler.shared[number])

    try:
        pickler.dump(dataset)
        pickler.file.seek(0)
        return None if pickler.packages <= _LIBRARIES else Unpickler(pickler.file).load()
    except Exception:  # noqa: BLE001 (Any `__reduce__` may raise anything.)
        return None
    finally:
        pickler.shared.clear()
        pickler.clear_memo()


def _protected(data: Any) -> Any:
    """Wraps shared data so that a step which works in place cannot change the original."""
    if isinstance(data, np.ndarray):
        data = data.view()
        data.flags.writeable = False
        return data
    if type(data) not in (list, tuple, dict):
        return data

    class Copying(type(data)):  # type: ignore[misc]
        def __getitem__(self, key: Any) -> Any:
            return copy.deepcopy(super().__getitem__(key))

    return Copying(data)


def _is_shared(value: Any) -> bool:
    if isinstance(value, list | tuple | dict | set | bytes):
        return len(value) > _MOST_ITEMS
    if isinstance(value, np.ndarray):
        return value.nbytes > _MOST_ARRAY_BYTES
    package = _package(type(value))
    return (
        isinstance(value, type)  # Unpickling a script's class would replace the original's methods.
        or is_built_in(value)
        or package in ("jax", "jaxlib")  # A copy would take device memory, or be compiled again.
        or hasattr(type(value), "__del__")  # A copy's finalizer would release what the original still needs.
    )


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]
