"""Open files: made on first use in each process, never pickled, and bounded in number."""

from __future__ import annotations

import collections
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_lock = threading.RLock()
_open_handles: collections.OrderedDict[int, weakref.ref[Handle[Any]]] = collections.OrderedDict()


def _capacity() -> int:
    if sys.platform == "win32":
        return 128
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # A third, because an LMDB takes two descriptors, and the program needs some too.
    return 4096 if limit < 0 else max(1, min(limit // 3, 4096))


class Handle(Generic[T]):
    """Holds `opener(*arguments)` until too many others are open, or this object goes.

    What it holds must close itself when the last reference goes. Eviction then only drops ours, and cannot
    pull a file from under a thread that is reading it.
    """

    def __init__(self, opener: Callable[..., T], *arguments: Any) -> None:
        self._opener, self._arguments = opener, arguments
        self._resource: T | None = None

    def get(self) -> T:
        resource = self._resource
        if resource is None:
            resource = self._open()
            with _lock:
                self._resource = resource
                _open_handles[id(self)] = weakref.ref(self)
                while len(_open_handles) > _capacity():
                    if oldest := _open_handles.popitem(last=False)[1]():
                        oldest.drop()
        return resource

    def use(self, action: Callable[..., R], *arguments: Any) -> R:
        """`action` of what it holds. After a failure of the storage, the next use opens that afresh."""
        try:
            return action(self.get(), *arguments)
        except OSError:
            self.drop()
            raise

    def drop(self) -> None:
        self._resource = None

    def fetch_ahead(self, with_others: int) -> None:
        """Says that it will soon be needed, while so many others like it are."""

    def _open(self) -> T:
        return self._opener(*self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._opener, *self._arguments)
