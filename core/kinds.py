"""The field class of each `KIND`, by which stored records name it. A user's own kind has a dot, and ours have none."""

from __future__ import annotations

import contextlib
import importlib
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle

from viewgrain.core.errors import DataError

_CLASSES: dict[str, Any] = {}
_RECEIVED: dict[str, bytes] = {}
"""The user's classes as another process pickled them. Loading one may import anything, so it waits until needed."""


class UnknownKind(ValueError):
    """Stored data holds a user's field whose class is not defined in this process."""

    def at(self, where: object) -> DataError:
        cause = f"it holds a field of the kind {self.args[0]!r}, whose class has not been imported"
        return DataError(where, cause, "Import or define the vg.Field with that KIND before you open the dataset.")


def is_users(kind: object) -> bool:
    return isinstance(kind, str) and "." in kind


def register(cls: Any) -> None:
    """A class replaces an earlier one of the same name, as when a notebook's cell is run again."""
    if not (is_users(cls.KIND) or cls.__module__.startswith("viewgrain.")):
        raise TypeError(f"{cls.__name__}.KIND must be text with a dot, such as 'my_project.lines'; got {cls.KIND!r}.")
    if (other := _CLASSES.get(cls.KIND, cls).__name__) != cls.__name__:
        raise TypeError(f"{cls.__name__}.KIND is {cls.KIND!r}, which {other} has already. Choose another.")
    _CLASSES[cls.KIND] = cls


def field_class(kind: str) -> Any:
    if kind not in _CLASSES:
        if kind in _RECEIVED:
            register(pickle.loads(_RECEIVED[kind]))
        elif is_users(kind):
            raise UnknownKind(kind)
        elif str(kind).isidentifier():
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(f"{__package__}.fields.{kind}")
    return _CLASSES[kind]


def require_classes(type_names: Iterable[str], where: object) -> None:
    """Raises a `DataError` if any of a manifest's types is a user's field whose class is missing."""
    try:
        for kind in filter(is_users, type_names):
            field_class(kind)
    except UnknownKind as error:
        raise error.at(where) from None


def for_other_processes() -> dict[str, Any]:
    """Returns what a source of stored records is pickled with, since a worker ran none of the user's imports."""
    return {"_field_classes": _CARRIER} if _RECEIVED or any(map(is_users, list(_CLASSES))) else {}


class _Carrier:
    def __reduce__(self) -> tuple[Any, ...]:
        pickles = dict(_RECEIVED)
        for kind in filter(is_users, list(_CLASSES)):
            with contextlib.suppress(Exception):  # Any `__reduce__` may raise anything, and the class may be unused.
                pickles[kind] = cloudpickle.dumps(_CLASSES[kind])
        return _receive, (pickles,)


_CARRIER = _Carrier()


def _receive(pickles: dict[str, bytes]) -> None:
    _RECEIVED.update(pickles)
