"""The one interface to a file or folder, on a disk or at an address."""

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
    """As text it is the path, fit for messages.

    It remembers the version that it first met, also when pickled, and reads no other.
    """

    is_local: ClassVar[bool]
    expected_checksum: str | None = None
    """If it is set, a file with this content is the same file, whatever its version."""

    @abc.abstractmethod
    def at(self, path: str) -> Self:
        """Another path on the same storage, or this one as it is now."""

    def child(self, name: str) -> Self:
        return self.at(posixpath.join(self, name))

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def children(self) -> list[str]:
        """The names in a folder."""

    @abc.abstractmethod
    def matches(self) -> list[Self]:
        """What this stands for, if it is a glob; or else itself."""

    @abc.abstractmethod
    def listing(self) -> Listing: ...

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @property
    @abc.abstractmethod
    def stamp(self) -> str:
        """Differs for every version of the file."""

    @abc.abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """Exactly these bytes. Threads may read at once."""

    @abc.abstractmethod
    def handle(self, opener: Callable[..., T], *arguments: Any) -> Handle[T]:
        """Holds `opener(a file on a disk, *arguments)`, for a library that must have one."""

    def read_each(self, offsets: Sequence[int], counts: Sequence[int]) -> list[bytes]:
        return list(map(self.read, offsets, counts))

    def mapped(self) -> memoryview:
        """All of it, in pages that processes share if they can."""
        return memoryview(self.read(0, self.size))

    def fits_on_disk(self) -> bool:
        return True

    def around(self, offset: int, count: int) -> Callable[[int, int], bytes]:
        """`read`, for several reads that will probably fall in this range."""
        return self.read

    def onwards(self) -> Callable[[int, int], bytes]:
        """`read`, for one thread that mostly moves on through the file."""
        return self.read

    def overlapped(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """`map` of a function that reads from this storage."""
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


class Readable(Protocol):
    @property
    def size(self) -> int: ...

    def onwards(self) -> Callable[[int, int], bytes]: ...


@contextlib.contextmanager
def streamed(file: Readable, buffered: Callable[[Any], IO[bytes]] = io.BufferedReader) -> Iterator[IO[bytes]]:
    """For a library. A failure of the storage is raised as it was, whatever the library has made of it."""
    raw = Cursor(file)
    try:
        with buffered(raw) as stream:
            yield stream
    finally:
        raw.raise_failure()


class Cursor(io.RawIOBase):
    """A `File` as a file object. It keeps its last failure, since `zipfile` and others take any error for damage."""

    def __init__(self, file: Readable) -> None:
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
    """The files below a folder, each read whole."""

    names: Names

    @abc.abstractmethod
    def read_at(self, position: int) -> bytes: ...

    @abc.abstractmethod
    def _stamps(self, positions: list[int]) -> Iterable[str]: ...

    def _note(self, session: Session, position: int, stamp: str) -> None:
        """Keeps the version that was read first, so that an index is stale if a file changes while it is built."""
        if (noted := session.found.get(self)) is None:
            noted = session.found.setdefault(self, np.zeros(len(self.names), np.uint64))
        noted[position] = noted[position] or xxhash.xxh3_64_intdigest(stamp.encode())

    def stamp(self, positions: Array) -> str:
        """Changes when one of these files does."""
        session = current_session()
        noted = session.found.get(self) if session else None
        stamps = np.zeros(len(positions), np.uint64) if noted is None else noted[positions]
        unread = self._stamps(positions[stamps == 0].tolist())
        stamps[stamps == 0] = np.fromiter((xxhash.xxh3_64_intdigest(each.encode()) for each in unread), np.uint64)
        return xxhash.xxh3_64_hexdigest(stamps.data)


def missing(path: str) -> DataError:
    return DataError(path, "no such file or folder", "Check the path, or restore the file.")


def changed(path: str) -> DataError:
    return DataError(path, "it has changed since it was opened", "Open the dataset again.")


def truncated(path: str, detail: str = "") -> DataError:
    return DataError(
        path, "the file is truncated or damaged" + (detail and f" ({detail})"), "Copy or download it again."
    )


def too_large(path: str, size: int) -> DataError:
    cause = f"it holds {size:,} bytes, and the limit for one file is {MAX_MEMBER_BYTES:,}"
    return DataError(path, cause, "Remove it from the dataset.")
