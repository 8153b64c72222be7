"""Local copies of the objects that a library must have as files, in a bounded folder that processes share.

Every change to the folder is made under one lock. A download holds an exclusive lock on its `.part` file, which
has its full size from the start, and a file being opened holds a shared one; neither is evicted. Locks end with
their process, so a killed download is just a file to remove. An open file outlives its eviction, and its holder
lets go of it within seconds.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import index_cache, urls
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.urls import Unreachable, Url

T = TypeVar("T")

_log = logging.getLogger("viewgrain")

_SIZE = "VIEWGRAIN_CACHE_SIZE"
_PART_BYTES = 2**23
_SWEEP_SECONDS = 2.0
_FEW_USES, _WASTED_FETCHES = 4, 16


def _folder() -> Path:
    folder = index_cache.folder() / "copies"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _entries(folder: Path) -> list[tuple[int, int, Path]]:
    """The time of last use, size and path of each copy, the stalest first."""
    entries = []
    for path in folder.glob("*.*"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    return sorted(entries)


def capacity() -> int:
    if not (text := os.environ.get(_SIZE)):
        return (shutil.disk_usage(_folder()).free + sum(size for _, size, _ in _entries(_folder()))) // 2
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)B?", text.strip().upper())):
        raise ValueError(f"{_SIZE} must be a size such as 200G; got {text!r}.")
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
    with (folder / "lock").open("ab") as file:
        _lock(file)
        yield


def _remove(path: Path) -> bool:
    """Unless it is being fetched or opened."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if not _lock(file, wait=False):
            return False
        path.unlink()
    return True


def _make_room(folder: Path, url: Url) -> bool:
    needed, most = url.facts.size, capacity()
    if needed > most:
        raise Unreachable(f"{url}: its {needed:,} bytes need a local copy, and the cache holds {most:,}. Set {_SIZE}.")
    entries = [entry for entry in _entries(folder) if not (entry[2].suffix == ".part" and _remove(entry[2]))]
    excess = needed + sum(size for _, size, _ in entries) - most
    for _, size, path in entries:
        if excess > 0 and _remove(path):
            excess -= size
    return excess <= 0


def _download(url: Url, file: IO[bytes]) -> None:
    def fetch(start: int) -> bytes:
        return url.read(start, min(_PART_BYTES, url.facts.size - start))

    for data in urls.overlapped(fetch, range(0, url.facts.size, _PART_BYTES), 8):
        file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _touch(path: str | Path) -> None:
    now = time.time_ns()  # Finer than the file system's own clock.
    os.utime(path, ns=(now, now))


@contextlib.contextmanager
def local(url: Url) -> Iterator[str]:
    """The path of a whole copy, which stays for the length of the block."""
    folder = _folder()
    path, part = folder / f"{url.stamp}.copy", folder / f"{url.stamp}.part"
    while True:
        with contextlib.ExitStack() as stack:
            with _changing(folder):
                is_here = path.exists() and path.stat().st_size == url.facts.size
                is_ours = not is_here and _remove(part) and _make_room(folder, url)
                if is_here or is_ours:
                    file = stack.enter_context(open(path if is_here else part, "rb" if is_here else "wb"))
                    _lock(file, shared=is_here)
                if is_ours:
                    file.truncate(url.facts.size)
            if is_ours:
                _sweep()
                try:
                    _download(url, file)
                except BaseException:
                    with _changing(folder):
                        part.unlink(missing_ok=True)
                    raise
                with _changing(folder):
                    part.replace(path)
                    _lock(file, shared=True)
            if is_here or is_ours:
                _touch(path)
                yield str(path)
                return
        time.sleep(0.01)  # Another is fetching it, or the room is taken by files on their way.


class _Copy(Handle[T]):
    """Holds `opener(the copy's path, url, *rest)` for as long as the copy is in the cache."""

    _path, _inode, _uses = "", 0, 0
    _wasted = 0

    def __init__(self, opener: Callable[..., T], url: Url, *rest: Any) -> None:
        super().__init__(opener, url, *rest)
        self._opening = threading.Lock()

    def get(self) -> T:
        if self._resource is not None:
            try:
                _touch(self._path)
            except FileNotFoundError:
                self._resource = None
        with self._opening:
            resource = super().get()
        self._uses += 1
        return resource

    def _open(self) -> T:
        url = self._arguments[0]
        if self._path and self._uses <= _FEW_USES and not os.path.exists(self._path):
            _Copy._wasted += 1
            if _Copy._wasted == _WASTED_FETCHES:
                _log.warning("Shards are fetched again and again. Use vg.shard_local, or raise %s.", _SIZE)
        with local(url) as path:
            self._path, self._inode, self._uses = path, os.stat(path).st_ino, 0
            _watch(self)
            try:
                return self._opener(path, *self._arguments)
            except DataError as error:
                raise DataError(error.where.replace(path, url), error.cause, error.remedy) from None


def handle(opener: Callable[..., T], path: str, *rest: Any) -> Handle[T]:
    """For `opener(a local path, the name for messages, *rest)`."""
    return _Copy(opener, path, *rest) if isinstance(path, Url) else Handle(opener, path, path, *rest)


_held: weakref.WeakSet[_Copy[Any]] = weakref.WeakSet()
_held_lock = threading.Lock()
_sweeper: threading.Thread | None = None


def _watch(copy: _Copy[Any]) -> None:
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
    """Closes evicted files, whose space is not free until then."""
    with _held_lock:
        copies = [copy for copy in _held if copy._resource is not None]
    for copy in copies:
        with contextlib.suppress(OSError):
            if os.stat(copy._path).st_ino == copy._inode:
                continue
        copy._resource = None
