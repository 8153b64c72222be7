"""LMDB environments, opened once per file in each process and read without locks."""

from __future__ import annotations

import collections
import contextlib
import marshal
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import lmdb
import lmdb.verify
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, UnsafeToRead
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.retries import raise_if_io_error

# The library refuses to open a file twice in one process, by whatever path.
_environments: dict[tuple[int, int], lmdb.Environment] = {}
_users: collections.Counter[tuple[int, int]] = collections.Counter()
_lock = threading.RLock()  # Garbage collection may release one file while another is being opened.

_LMDB_ERROR = 3
_SCAN = f"""
import marshal, os, sys
sys.path[:] = sys.argv[2:]
import lmdb, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
try:
    cursor = lmdb.open(sys.argv[1], subdir=False, readonly=True, lock=False, readahead=False).begin().cursor()
    keys = list(cursor.iternext(values=False))
    keys = list(filter(cursor.set_key, keys))
except lmdb.Error as error:
    os.write(2, str(error).encode(errors="replace"))
    os._exit({_LMDB_ERROR})
sys.stdout.buffer.write(marshal.dumps(keys, 2))
sys.stdout.buffer.flush()
os._exit(0)
"""


def _shared_environment(path: File, user: object) -> lmdb.Environment:
    """It is closed under the lock. Left to itself, it would close while another thread opens it, and be refused."""
    status = os.stat(path)
    with _lock:
        _users[identity := (status.st_dev, status.st_ino)] += 1
        weakref.finalize(user, _release, identity).atexit = False
        if identity not in _environments:
            _environments[identity] = lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False)
        return _environments[identity]


def _release(identity: tuple[int, int]) -> None:
    with _lock:
        _users[identity] -= 1
        if not _users[identity]:
            del _users[identity]
            if (environment := _environments.pop(identity, None)) is not None:
                environment.close()


class LmdbFile:
    """The main database in an LMDB data file. `read` takes its keys for 8-byte big-endian record indices."""

    def __init__(self, path: File) -> None:
        self._path = path
        with self._reporting():
            self._environment = environment = _shared_environment(path, self)
            # A truncated file opens, and then kills the process with SIGBUS on the first page past its end. An
            # unfinished download that was preallocated ends in zeros, and kills it with SIGABRT. But a sound file
            # also ends in either way, if its last pages were freed before they were written.
            page, file = environment.stat()["psize"], path.at(path)
            last_page = environment.info()["last_pgno"] * page
            if last_page + page > file.size or not any(file.read(last_page, page)):
                index_cache.cached(f"sound lmdb {file}", file.stamp, self._verified)

    def _verified(self) -> dict[str, Array]:
        if fault := self.first_fault():
            raise truncated(self._path, fault)
        return {}

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except lmdb.Error as error:
            if "already open" in str(error):
                raise DataError(
                    self._path,
                    "other code in this process has this LMDB open",
                    "Close that environment first.",
                ) from None
            raise self._failure(str(error)) from None

    def _failure(self, message: str) -> DataError:
        raise_if_io_error(message)
        return truncated(self._path, message.rpartition(f"{self._path}: ")[2])

    def first_fault(self) -> str | None:
        """Checks every page in Python, and returns the first problem, or None."""
        try:
            return next(iter(lmdb.verify.verify(str(self._path), subdir=False)), None)
        except lmdb.verify.VerifyError as error:
            return str(error)

    def __len__(self) -> int:
        return int(self._environment.stat()["entries"])

    def get(self, key: bytes) -> bytes | None:
        with self._reporting(), self._environment.begin() as transaction:
            return transaction.get(key)

    def keys(self) -> list[bytes]:
        """Lists the keys in a subprocess, since the library trusts its pages and crashes on a damaged one."""
        scan = subprocess.run([sys.executable, "-ISc", _SCAN, self._path, *sys.path], capture_output=True, check=False)
        if -scan.returncode in (signal.SIGBUS, signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE):
            raise truncated(self._path, "a page of its tree is not valid")
        if scan.returncode == _LMDB_ERROR:
            raise self._failure(scan.stderr.decode(errors="replace"))
        if scan.returncode:
            raise OSError(f"{self._path}: the process that lists its keys ended with status {scan.returncode}.")
        keys: list[bytes] = marshal.loads(scan.stdout)
        if len(keys) != len(self):
            raise truncated(self._path, f"it lists {len(keys):,} of its {len(self):,} keys")
        return keys

    def rows(self, keys: Sequence[memoryview], rows: Array) -> bool:
        """Copies values into the rows of a uint8 array, in one transaction. Returns False if any has another size."""
        with self._reporting(), self._environment.begin(buffers=True) as transaction:
            values: list[Any] = list(map(transaction.get, keys))
            if not all(values) or set(map(len, values)) != {rows.shape[1]}:
                return False
            # OpenCV releases the GIL once for all the rows, and NumPy once for each.
            cv2.vconcat([np.ndarray((1, rows.shape[1]), np.uint8, value) for value in values], rows)
            return True

    def read(self, index: int) -> bytes:
        record = self.get(index.to_bytes(8))
        if record is None:
            raise truncated(self._path, f"record {index} is missing")
        return record


def structural_damage(handle: Handle[Any], where: str) -> Iterator[DataError]:
    try:
        if fault := handle.use(LmdbFile.first_fault):
            yield UnsafeToRead(*truncated(where, fault).args)
    except DataError as error:  # It does not open, so no read can crash.
        yield error
