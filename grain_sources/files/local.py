"""A file or folder on a file system."""

from __future__ import annotations

import errno
import functools
import glob
import mmap
import os
import stat
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File, Listing, changed, missing, too_large, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import Names, encode, is_litter, pack_names
from viewgrain.grain_sources.files.overlap import overlapped_if_slow
from viewgrain.grain_sources.files.retries import PERMANENT_ERRORS
from viewgrain.grain_sources.files.session import current_session

T = TypeVar("T")

_SAMPLE_BYTES = 4096
_MOST_WATCHED_FILES = 10_000
_LEAST_MAPPED_BYTES = 2**20  # Smaller files are read instead, since each map holds a file descriptor.


def _as_data_error(path: str, error: OSError) -> DataError:
    """Returns the `DataError` for a permanent failure to reach `path`. Transient I/O errors stay `OSError`s."""
    if isinstance(error, PermissionError):
        return DataError(path, "permission denied", "Give this user read access.")
    if isinstance(error, IsADirectoryError):
        return DataError(path, "a folder is where a file should be", "Check the path.")
    return missing(path)


def _status(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except PERMANENT_ERRORS as error:
        raise _as_data_error(path, error) from None


def _stamp(status: os.stat_result) -> str:
    """Returns a string that changes whenever a file's content, or a folder's list of names, does."""
    # A second change in the same clock tick would leave no trace, so a file that just changed gets a random stamp.
    tick = 2.0 if status.st_ctime_ns % 10**9 == 0 else 0.02
    unsettled = os.urandom(8).hex() if abs(time.time() - status.st_ctime) < tick else ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}{unsettled}"


class _Descriptor:
    def __init__(self, path: str) -> None:
        try:  # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except PERMANENT_ERRORS as error:
            raise _as_data_error(path, error) from None
        weakref.finalize(self, os.close, self.number).atexit = False
        if not stat.S_ISREG(os.fstat(self.number).st_mode):
            raise DataError(path, "this is not a regular file", "Give a file that can be read at any offset.")

    def sample(self, size: int) -> int:
        """Returns a hash of four blocks spread over the file."""
        starts = {max(0, size - _SAMPLE_BYTES) * part // 3 for part in range(4)}
        return xxhash.xxh3_64_intdigest(b"".join(os.pread(self.number, _SAMPLE_BYTES, at) for at in sorted(starts)))


class _Version(NamedTuple):
    size: int
    modified: int
    inode: int
    touched: int
    stamp: str
    sample: int | None


class LocalFile(File):
    is_local = True
    _version: _Version | None = None

    def at(self, path: str) -> Self:
        return type(self)(path)

    def _mode(self) -> int:
        try:
            return os.stat(self).st_mode
        except (*PERMANENT_ERRORS, ValueError):
            return 0
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
                return 0
            raise

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def is_folder(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def children(self) -> list[str]:
        return os.listdir(self)

    def matches(self) -> list[Self]:
        return [self] if os.path.lexists(self) else list(map(self.at, glob.glob(self, recursive=True)))

    def listing(self) -> Listing:
        return _Tree(str(self))

    def _check(self, descriptor: _Descriptor | None = None) -> _Version:
        """Returns the file's version, and raises if the file has changed since it was first seen.

        A new inode or a new change time alone proves nothing: some network mounts renumber inodes, and `chmod` moves
        the change time. A few sampled blocks then decide, since some tools give every file the same modification time.
        """
        now, known = os.fstat(descriptor.number) if descriptor else _status(self), self._version
        seen = now.st_size, now.st_mtime_ns, now.st_ino, now.st_ctime_ns
        if known is not None and known[:4] == seen:
            return known
        sample = None if self.expected_checksum else (descriptor or _Descriptor(self)).sample(now.st_size)
        if known is not None:
            is_same = known[:2] == seen[:2] and (known.inode == seen[2] or known.touched == seen[3])
            if not ((is_same and sample == known.sample) or self._has_its_checksum()):
                raise changed(self)
        self._version = _Version(*seen, known.stamp if known else _stamp(now), sample)
        return self._version

    def _has_its_checksum(self) -> bool:
        return self.expected_checksum is not None and self.at(self).checksum() == self.expected_checksum

    @property
    def size(self) -> int:
        return (self._version or self._check()).size

    @property
    def stamp(self) -> str:
        return (self._version or self._check()).stamp

    @functools.cached_property
    def _descriptor(self) -> Handle[_Descriptor]:
        return Handle(_Descriptor, str(self))

    def read(self, offset: int, count: int) -> bytes:
        descriptor, size = self._descriptor.get(), self.size
        try:
            data = os.pread(descriptor.number, count, offset) if 0 <= offset <= size - count <= size else b""
            self._check(descriptor)
        except (OSError, DataError):
            self._descriptor.drop()
            raise
        if len(data) != count:
            raise truncated(self)
        return data

    def read_each(self, offsets: Sequence[int], counts: Sequence[int]) -> list[bytes]:
        descriptor, size, pieces = self._descriptor.get(), self.size, []
        try:
            for offset, count in zip(offsets, counts, strict=True):
                pieces.append(
                    os.pread(descriptor.number, count, offset) if 0 <= offset <= size - count <= size else b""
                )
            self._check(descriptor)  # `cp` overwrites in place, so even an open file can change.
        except (OSError, DataError):
            self._descriptor.drop()
            raise
        if sum(map(len, pieces)) != sum(counts):
            raise truncated(self)
        return pieces

    def mapped(self) -> memoryview:
        descriptor = _Descriptor(self)
        if (size := self._check(descriptor).size) < _LEAST_MAPPED_BYTES:
            return memoryview(os.pread(descriptor.number, size, 0))
        return memoryview(mmap.mmap(descriptor.number, size, access=mmap.ACCESS_READ))

    def handle(self, opener: Callable[..., T], *arguments: Any) -> Handle[T]:
        return Handle(self._opened, opener, *arguments)

    def _opened(self, opener: Callable[..., T], *arguments: Any) -> T:
        self._check(_Descriptor(self))
        resource = opener(self, *arguments)
        self._check()
        return resource


class _Tree(Listing):
    """Lists the tree once, following symbolic links. Later opens only check each folder's time stamp."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.names = Names(index_cache.cached(f"directory {path}", self._is_current, self._scan))

    def _is_current(self, index: Index) -> bool:
        folders, dangling = unpack_text(index["stamps"])
        try:
            is_same = all(_stamp(os.stat(f"{self._path}/{folder}")) == stamp for folder, stamp in folders.items())
        except OSError:
            return False
        return is_same and not any(os.path.exists(f"{self._path}/{link}") for link in dangling)

    def _scan(self) -> dict[str, Array]:
        names: list[bytes] = []
        stamps: dict[str, str] = {}
        dangling: list[str] = []
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
        while pending:
            folder, ancestors = pending.pop()
            status = _status(path := f"{self._path}/{folder}")
            identity = status.st_dev, status.st_ino
            if identity in ancestors:  # A link back up the tree.
                continue
            stamps[folder], found = _stamp(status), len(names) + len(pending)
            try:
                with os.scandir(path) as entries:
                    for entry in entries:
                        if is_litter(entry.name):
                            continue
                        if entry.is_dir():
                            pending.append((f"{folder}{entry.name}/", ancestors | {identity}))
                        elif entry.is_file():
                            names.append(encode(folder + entry.name))
                        elif not os.path.exists(entry):  # A broken link fails when read.
                            names.append(encode(folder + entry.name))
                            dangling.append(folder + entry.name)
            except PERMANENT_ERRORS as error:
                raise _as_data_error(path, error) from None
            if folder and found == len(names) + len(pending):
                names.append(encode(folder))
        return pack_names(sorted(names)) | {"stamps": pack_text([stamps, dangling])}

    def _stamps(self, positions: list[int]) -> Iterable[str]:
        return (_stamp(_status(f"{self._path}/{self.names[position]}")) for position in positions)

    def version(self) -> str:
        def stamp(position: int) -> str:
            try:
                return _stamp(os.stat(f"{self._path}/{self.names[position]}"))
            except PERMANENT_ERRORS:
                return ""

        watched = range(0, len(self.names), len(self.names) // _MOST_WATCHED_FILES + 1)
        return xxhash.xxh3_128_hexdigest(" ".join([self.names.digest, *overlapped_if_slow(stamp, watched)]).encode())

    def head(self, position: int, count: int) -> bytes:
        return self.read_at(position, count)

    def read_at(self, position: int, most: int | None = None) -> bytes:
        path = f"{self._path}/{self.names[position]}"
        try:
            descriptor = os.open(path, os.O_RDONLY)  # A file object makes twice the system calls.
            try:
                status = os.fstat(descriptor)
                if status.st_size > MAX_MEMBER_BYTES:
                    raise too_large(path, status.st_size)
                if session := current_session():
                    self._note(session, position, _stamp(status))
                if most is not None:
                    return os.read(descriptor, most)
                data = os.read(descriptor, status.st_size + 1)
                while len(data) != status.st_size and (more := os.read(descriptor, 2**20)):
                    data += more
                return data
            finally:
                os.close(descriptor)
        except PERMANENT_ERRORS as error:
            raise _as_data_error(path, error) from None
