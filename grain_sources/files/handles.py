"""Open files: made on first use in each process, never pickled, and bounded in number."""

from __future__ import annotations

import collections
import contextlib
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import reading as remote
from viewgrain.grain_sources.files.urls import Url

T = TypeVar("T")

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
                        oldest._resource = None
        return resource

    def _open(self) -> T:
        return self._opener(*self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._opener, *self._arguments)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Reports a lasting failure to reach `path` as bad data. A passing I/O error stays an `OSError`."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise unreachable(path, error) from None


def unreachable(path: str, error: OSError) -> DataError:
    if isinstance(error, PermissionError):
        return DataError(path, "permission denied", "Give this user read access.")
    if isinstance(error, IsADirectoryError):
        return DataError(path, "a folder is where a file should be", "Check the path.")
    return DataError(path, "no such file or folder", "Check the path, or restore the file.")


class OpenFile:
    """A descriptor for positional reads, which threads share without a lock. The path may be a `Url`."""

    def __new__(cls, path: str) -> OpenFile:
        return super().__new__(_OpenObject if isinstance(path, Url) else cls)

    def __init__(self, path: str) -> None:
        self.path = path
        with reading(path):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(path, "this is not a regular file", "Give a file that can be read at any offset.")
        self.size = status.st_size

    def read(self, offset: int, count: int) -> bytes:
        data = os.pread(self._descriptor, count, offset) if 0 <= offset <= offset + count <= self.size else b""
        if len(data) != count:
            raise truncated(self.path)
        return data

    def around(self, offset: int, count: int) -> OpenFile:
        """The file, for several reads that will probably fall in this range."""
        return self


class _OpenObject(OpenFile):
    def __init__(self, path: Url) -> None:
        self.path, self._url, self.size = path, path, path.facts.size
        self._start, self._fetched = 0, b""

    def read(self, offset: int, count: int) -> bytes:
        if not 0 <= offset <= offset + count <= self.size:
            raise truncated(self.path)
        if 0 <= (at := offset - self._start) <= len(self._fetched) - count:
            return self._fetched[at : at + count]
        return remote.read(self._url, offset, count)

    def around(self, offset: int, count: int) -> OpenFile:
        near = _OpenObject(self._url)
        near._start, near._fetched = offset, self.read(offset, min(count, self.size - offset))
        return near


def truncated(path: str, detail: str = "") -> DataError:
    return DataError(
        path, "the file is truncated or damaged" + (detail and f" ({detail})"), "Copy or download it again."
    )
