"""Handles to open files. They open on first use in each process, pickle unopened, and are limited in number."""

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
    """Opens `opener(*arguments)` on first use, and holds it until too many other handles are open.

    The resource must close itself when its last reference goes. Eviction then only drops this reference, and cannot
    close a file that another thread is reading.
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
        """Returns `action(resource, *arguments)`. After an `OSError`, the next use reopens the resource."""
        try:
            return action(self.get(), *arguments)
        except OSError:
            self.drop()
            raise

    def drop(self) -> None:
        self._resource = None

    def fetch_ahead(self, with_others: int) -> None:
        """Hints that the resource will soon be needed, together with `with_others` more of a similar size."""

    def _open(self) -> T:
        return self._opener(*self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._opener, *self._arguments)
