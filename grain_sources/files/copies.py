"""A size-limited cache, shared by processes, of the remote objects that a library can only read as local files.

Every change to the folder is made under one lock. A download holds an exclusive lock on its `.part` file, which has its
full size from the start, and a copy that is being opened holds a shared lock. Neither can be evicted. Locks end with
their process, so a killed download leaves only a file to remove. An open copy stays readable after eviction, and its
holder closes it within seconds.

Beside each copy is a receipt with its size, modification time and checksum. The receipt's own modification time is the
copy's last use.

Locked files are opened for reading and writing, since NFS refuses a lock that does not match the access mode.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.retries import Unreachable

T = TypeVar("T")
R = TypeVar("R")

_log = logging.getLogger("viewgrain")

_VARIABLE = "VIEWGRAIN_CACHE_SIZE"
_SWEEP_SECONDS, _TRUST_SECONDS, _ANNOUNCED_SECONDS = 2.0, 60.0, 10.0
_FEW_USES, _WASTED_FETCHES = 4, 16


class Remote(NamedTuple):
    """Remote bytes to copy. `stamp` names the copy, and `download` writes them to a file."""

    where: str
    size: int
    stamp: str
    download: Callable[[IO[bytes]], None]


def _folder() -> Path:
    folder = index_cache.folder() / "copies"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _entries(folder: Path) -> list[tuple[int, int, Path]]:
    """Returns the time of last use, size and path of each copy, least recently used first."""
    entries = []
    for path in (*folder.glob("*.copy"), *folder.glob("*.part")):
        with contextlib.suppress(FileNotFoundError):
            receipt = path.with_suffix("")
            entries.append((receipt.stat().st_mtime_ns if receipt.exists() else 0, path.stat().st_size, path))
    return sorted(entries)


def capacity() -> int:
    """Returns the cache's limit in bytes: `VIEWGRAIN_CACHE_SIZE`, or half of the free space plus what it holds."""
    if (stated := size_from(_VARIABLE)) is not None:
        return stated
    return (shutil.disk_usage(_folder()).free + sum(size for _, size, _ in _entries(_folder()))) // 2


def size_from(variable: str) -> int | None:
    """Parses a size such as 200G from an environment variable. Returns bytes, or None if it is not set."""
    if not (text := os.environ.get(variable)):
        return None
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)B?", text.strip().upper())):
        raise ValueError(f"{variable} must be a size such as 200G; got {text!r}.")
    return int(float(size[1]) * 1000 ** " KMGT".index(size[2] or " "))


def _lock(file: IO[bytes], *, shared: bool = False, wait: bool = True) -> bool:
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _changing(folder: Path) -> Iterator[None]:
    """Holds the lock under which the folder is changed."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a+b") as file:
        _lock(file)
        yield


def _remove(path: Path) -> bool:
    """Removes a copy and its receipt. Returns False, and leaves them, if it is being downloaded or opened."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        if not _lock(file, wait=False):
            return False
        path.unlink()
        path.with_suffix("").unlink()
    return True


def _make_room(folder: Path, remote: Remote) -> bool:
    """Evicts copies until `remote` fits, and returns whether it does."""
    needed, most = remote.size, capacity()
    if needed > most:
        raise Unreachable(
            f"{remote.where}: its {needed:,} bytes need a local copy, and the cache holds {most:,}. Set {_VARIABLE}."
        )
    entries = [entry for entry in _entries(folder) if not (entry[2].suffix == ".part" and _remove(entry[2]))]
    excess = needed + sum(size for _, size, _ in entries) - most
    for _, size, path in entries:
        if excess > 0 and _remove(path):
            excess -= size
    return excess <= 0


def _touch(path: str | Path) -> None:
    now = time.time_ns()  # This is finer than the file system's own clock.
    os.utime(path, ns=(now, now))


def _size_and_time(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} "


def _matches_receipt(path: Path, thoroughly: bool = False) -> bool:
    """Returns whether a copy matches its receipt in size and time, and with `thoroughly` also in checksum."""
    try:
        checksum = LocalFile(path).checksum() if thoroughly else ""
        return path.with_suffix("").read_bytes().startswith((_size_and_time(path) + checksum).encode())
    except (FileNotFoundError, DataError):
        return False


@contextlib.contextmanager
def _local_copy(remote: Remote) -> Iterator[Path]:
    """Yields the path of a complete copy, downloading it if needed. It cannot be evicted inside the block."""
    folder = _folder()
    path, part = folder / f"{remote.stamp}.copy", folder / f"{remote.stamp}.part"
    while True:
        with contextlib.ExitStack() as stack:
            with _changing(folder):
                is_cached = _matches_receipt(path)
                is_claimed = not is_cached and _remove(part) and _remove(path) and _make_room(folder, remote)
                if is_cached or is_claimed:
                    file = stack.enter_context(open(path if is_cached else part, "r+b" if is_cached else "w+b"))
                    _lock(file, shared=is_cached)
                if is_claimed:
                    file.truncate(remote.size)
            if is_claimed:
                _sweep()
                try:
                    remote.download(file)
                    file.flush()
                    os.fsync(file.fileno())
                    receipt = _size_and_time(part) + LocalFile(part).checksum()
                    with _changing(folder):
                        part.replace(path)
                        path.with_suffix("").write_text(receipt)
                        _lock(file, shared=True)
                except BaseException:
                    with _changing(folder):
                        is_lost = not part.exists()
                        part.unlink(missing_ok=True)
                    if is_lost and isinstance(sys.exception(), FileNotFoundError | DataError):  # The cache was deleted.
                        continue
                    raise
            if is_cached or is_claimed:
                _touch(path.with_suffix(""))
                yield path
                return
        time.sleep(0.01)  # Another thread or process is downloading it, or other downloads fill the cache.


class Copy(Handle[T]):
    """A handle that holds `opener(local_copy, *arguments)` for as long as the copy is in the cache."""

    _path, _inode, _uses, _trusted_until = "", 0, 0, 0.0
    _wasted, _announced = 0, -math.inf

    def __init__(self, opener: Callable[..., T], remote: Remote, *arguments: Any) -> None:
        super().__init__(opener, remote, *arguments)
        self._remote, self._opening = remote, threading.Lock()

    def get(self) -> T:
        if self._resource is not None:
            try:
                _touch(self._path.removesuffix(".copy"))
            except FileNotFoundError:
                self.drop()
        with self._opening:
            resource = super().get()
        self._uses += 1
        return resource

    def use(self, action: Callable[..., R], *arguments: Any) -> R:
        """Runs `action`, and once more after a `DataError`. If the copy was damaged, it is downloaded again first."""
        try:
            return super().use(action, *arguments)
        except DataError:
            self._discard_if_damaged()
        try:
            return super().use(action, *arguments)
        except DataError as error:
            where = error.where.replace(self._path, self._remote.where) if self._path else error.where
            raise DataError(where, error.cause, error.remedy) from None

    def _discard_if_damaged(self) -> None:
        with self._opening:
            if self._path and time.monotonic() > self._trusted_until:
                self.drop()
                if _matches_receipt(path := Path(self._path), thoroughly=True):
                    self._trusted_until = time.monotonic() + _TRUST_SECONDS
                else:
                    with _changing(path.parent):
                        path.with_suffix("").unlink(missing_ok=True)

    def _open(self) -> T:
        if self._path and self._uses <= _FEW_USES and not os.path.exists(self._path):
            Copy._wasted += 1
            if Copy._wasted == _WASTED_FETCHES:
                _log.warning("Shards are fetched again and again. Use vg.shard_local, or raise %s.", _VARIABLE)
        with _local_copy(self._remote) as path:
            self._path, self._inode, self._uses = str(path), path.stat().st_ino, 0
            _watch(self)
            return self._opener(LocalFile(path), *self._arguments[1:])

    def fetch_ahead(self, with_others: int) -> None:
        if time.monotonic() > self._announced + _ANNOUNCED_SECONDS:
            self._announced = time.monotonic()
            threading.Thread(target=self._fetch, args=[with_others], name="viewgrain-ahead", daemon=True).start()

    def _fetch(self, with_others: int) -> None:
        # Errors are ignored here, since the batch that needs the shard will raise them.
        with _fetching_ahead, contextlib.suppress(Exception):
            if self._remote.size * (with_others + 1) <= capacity():
                with _local_copy(self._remote):
                    pass


_fetching_ahead = threading.Semaphore(2)
_held: weakref.WeakSet[Copy[Any]] = weakref.WeakSet()
_held_lock = threading.Lock()
_sweeper: threading.Thread | None = None


def _watch(copy: Copy[Any]) -> None:
    global _sweeper
    with _held_lock:
        _held.add(copy)
        if _sweeper is None or not _sweeper.is_alive():
            _sweeper = threading.Thread(target=_keep_sweeping, name="viewgrain-copies", daemon=True)
            _sweeper.start()


def _keep_sweeping() -> None:
    while True:
        time.sleep(_SWEEP_SECONDS)
        _sweep()


def _sweep() -> None:
    """Closes evicted copies, whose disk space is not freed while they are open."""
    with _held_lock:
        copies = [copy for copy in _held if copy._resource is not None]
    for copy in copies:
        with contextlib.suppress(OSError):
            if os.stat(copy._path).st_ino == copy._inode:
                continue
        copy.drop()
