"""The interface to a file or folder, on a disk or at a URL."""

from __future__ import annotations

import abc
import contextlib
import io
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.names import Names
from viewgrain.grain_sources.files.session import Session, current_session

T = TypeVar("T")

_CHECKSUM_BYTES = 2**20


class File(str, metaclass=abc.ABCMeta):
    """A local or remote path. Its string value holds no secrets, so it is safe to print.

    It remembers the version of the file that it first saw, also when pickled, and refuses to read any other.
    """

    is_local: ClassVar[bool]
    expected_checksum: str | None = None
    """If set, a local file with this checksum counts as unchanged, whatever its version."""

    @abc.abstractmethod
    def at(self, path: str) -> Self:
        """Returns `path` on the same storage. The result remembers no version, even if the path is the same."""

    def child(self, name: str) -> Self:
        return self.at(posixpath.join(self, name))

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def children(self) -> list[str]:
        """Returns the names in this folder."""

    @abc.abstractmethod
    def matches(self) -> list[Self]:
        """Returns the paths that match this glob pattern, or this path itself if it is not one."""

    @abc.abstractmethod
    def listing(self) -> Listing:
        """Lists every file below this folder."""

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @property
    @abc.abstractmethod
    def stamp(self) -> str:
        """A string that differs for every version of the file."""

    @abc.abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """Returns exactly `count` bytes from `offset`. Several threads may read at once."""

    @abc.abstractmethod
    def handle(self, opener: Callable[..., T], *arguments: Any) -> Handle[T]:
        """Returns a handle to `opener(local_file, *arguments)`, for a library that needs a file on a disk."""

    def read_each(self, offsets: Sequence[int], counts: Sequence[int]) -> list[bytes]:
        return list(map(self.read, offsets, counts))

    def mapped(self) -> memoryview:
        """Returns the whole content, memory-mapped where possible so that processes share it."""
        return memoryview(self.read(0, self.size))

    def fits_on_disk(self) -> bool:
        return True

    def around(self, offset: int, count: int) -> Callable[[int, int], bytes]:
        """Returns a function like `read`, for several reads that will probably fall in this byte range."""
        return self.read

    def onwards(self) -> Callable[[int, int], bytes]:
        """Returns a function like `read`, for one thread that reads mostly sequentially."""
        return self.read

    def overlapped(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """Maps a function that reads from this storage over `items`, concurrently if the storage is remote."""
        return map(function, items)

    def head(self, most: int) -> bytes:
        return self.read(0, min(self.size, most))

    def checksum(self) -> str:
        digest, read = xxhash.xxh3_64(), self.onwards()
        for offset in range(0, self.size, _CHECKSUM_BYTES):
            digest.update(read(offset, min(_CHECKSUM_BYTES, self.size - offset)))
        return digest.hexdigest()

    def stream(self, buffered: Callable[[Any], IO[bytes]] = io.BufferedReader) -> AbstractContextManager[IO[bytes]]:
        return streamed(self, buffered)


class _Readable(Protocol):
    @property
    def size(self) -> int: ...

    def onwards(self) -> Callable[[int, int], bytes]: ...


@contextlib.contextmanager
def streamed(file: _Readable, buffered: Callable[[Any], IO[bytes]] = io.BufferedReader) -> Iterator[IO[bytes]]:
    """Yields a file object for a library to read. A storage error is re-raised even if the library hides it."""
    raw = Cursor(file)
    try:
        with buffered(raw) as stream:
            yield stream
    finally:
        raw.raise_failure()


class Cursor(io.RawIOBase):
    """A `File` as a file object. It saves its last error, since `zipfile` and others report any error as corruption."""

    def __init__(self, file: _Readable) -> None:
        self._read, self._size, self._position = file.onwards(), file.size, 0
        self._failure: Exception | None = None

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("The position is before the start.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.next_bytes(len(target))
        target[: len(data)] = data
        return len(data)

    def next_bytes(self, most: int) -> bytes:
        count = max(0, min(most, self._size - self._position))
        try:
            data = self._read(self._position, count) if count else b""
        except (OSError, DataError) as error:
            self._failure = error
            raise
        self._position += count
        return data


class Listing(abc.ABC):
    """The files below a folder, which are read whole by their position in `names`."""

    names: Names

    @abc.abstractmethod
    def read_at(self, position: int) -> bytes: ...

    @abc.abstractmethod
    def head(self, position: int, count: int) -> bytes:
        """As `Store.head`."""

    @abc.abstractmethod
    def _stamps(self, positions: list[int]) -> Iterable[str]: ...

    @abc.abstractmethod
    def version(self) -> str:
        """Returns a string that changes with the names, and with the content of as many files as is cheap to check."""

    def _note(self, session: Session, position: int, stamp: str) -> None:
        """Records the version of a file when first read, so that an index is stale if the file changes mid-build."""
        if (noted := session.found.get(self)) is None:
            noted = session.found.setdefault(self, np.zeros(len(self.names), np.uint64))
        noted[position] = noted[position] or xxhash.xxh3_64_intdigest(stamp.encode())

    def stamp(self, positions: Array) -> str:
        """Returns a string that changes when any of these files does."""
        session = current_session()
        noted = session.found.get(self) if session else None
        stamps = np.zeros(len(positions), np.uint64) if noted is None else noted[positions]
        unread = self._stamps(positions[stamps == 0].tolist())
        stamps[stamps == 0] = np.fromiter((xxhash.xxh3_64_intdigest(each.encode()) for each in unread), np.uint64)
        return xxhash.xxh3_64_hexdigest(stamps.data)


class Changed(DataError):
    """A file is no longer the one that was opened. That says nothing about the records in it."""


def missing(path: str) -> DataError:
    return DataError(path, "no such file or folder", "Check the path, or restore the file.")


def changed(path: str) -> DataError:
    return Changed(path, "it has changed since it was opened", "Open the dataset again.")


def truncated(path: str, detail: str = "") -> DataError:
    return DataError(
        path, "the file is truncated or damaged" + (detail and f" ({detail})"), "Copy or download it again."
    )


def too_large(path: str, size: int) -> DataError:
    cause = f"it holds {size:,} bytes, and the limit for one file is {MAX_MEMBER_BYTES:,}"
    return DataError(path, cause, "Remove it from the dataset.")
