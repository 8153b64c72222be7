"""LMDB environments: one a process for each file, read without locks."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import lmdb
import lmdb.verify
import numpy as np

from viewgrain.core import memory
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.handles import OpenFile, reading, truncated

# The library refuses to open a file twice in one process, by whatever path.
_environments: weakref.WeakValueDictionary[tuple[int, int], lmdb.Environment] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class LmdbFile:
    """The main database in a data file. As numbered records, its keys are 8-byte big-endian integers."""

    def __init__(self, path: str, name: str | None = None) -> None:
        self._file, self._path = path, name or path
        with reading(path):
            status = os.stat(path)
        with _lock, self._reporting():
            identity = status.st_dev, status.st_ino
            environment = _environments.get(identity)
            if environment is None:
                environment = lmdb.open(path, subdir=False, readonly=True, lock=False, readahead=False)
                _environments[identity] = environment
            self._environment = environment
            # A truncated file opens, and then kills the process with SIGBUS on the first page past its end.
            page = environment.stat()["psize"]
            last_page = OpenFile(path).read(environment.info()["last_pgno"] * page, page)
            # So does one that a download made at full size and left with zeros at the end, with SIGABRT.
            if not any(last_page) and (faults := lmdb.verify.verify(path, subdir=False)):
                raise truncated(path, faults[0])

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
            raise truncated(self._path, str(error).rpartition(f"{self._file}: ")[2]) from None

    def __len__(self) -> int:
        return int(self._environment.stat()["entries"])

    def get(self, key: bytes) -> bytes | None:
        with self._reporting(), self._environment.begin() as transaction:
            return transaction.get(key)

    def keys(self) -> list[bytes]:
        with self._reporting(), self._environment.begin() as transaction:
            return list(transaction.cursor().iternext(values=False))

    def rows(self, keys: Sequence[memoryview], row_bytes: int) -> Array | None:
        """Values of one size, copied straight from the map in one transaction; None if one has another size."""
        with self._reporting(), self._environment.begin(buffers=True) as transaction:
            values: list[Any] = list(map(transaction.get, keys))
            if not all(values) or set(map(len, values)) != {row_bytes}:
                return None
            # OpenCV releases the GIL once for all the rows, and NumPy once for each.
            rows = [np.ndarray((1, row_bytes), np.uint8, value) for value in values]
            return cv2.vconcat(rows, memory.empty((len(rows), row_bytes), np.uint8))

    def read(self, index: int) -> bytes:
        record = self.get(index.to_bytes(8))
        if record is None:
            raise truncated(self._path, f"record {index} is missing")
        return record
