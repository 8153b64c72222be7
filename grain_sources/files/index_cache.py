"""Indexes as packed arrays, kept in the user's cache folder so that a dataset is scanned once."""

from __future__ import annotations

import contextlib
import json
import logging
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError

_log = logging.getLogger("viewgrain")

# Raise this whenever any store or layout changes what it puts in an index.
_VERSION = 2
# From this size an index is mapped, not read, and workers map the same pages instead of getting a copy.
_SHARED_BYTES = 2**24
_PREFIX_BYTES = 24  # The checksum in hexadecimal, then the header's length.


class Index:
    """Named one-dimensional arrays, with a digest of their content."""

    def __init__(self, arrays: Mapping[str, Array], digest: str, file: Path | None = None) -> None:
        self._arrays, self.digest, self._file = dict(arrays), digest, file

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def get(self, name: str) -> Array | None:
        return self._arrays.get(name)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def __reduce__(self) -> tuple[Any, ...]:
        if self._file and self.nbytes >= _SHARED_BYTES and _digest_on_disk(self._file) == self.digest:
            return _load_again, (self._file, self.digest)
        return Index, (self._arrays, self.digest)


def folder() -> Path:
    return Path(os.environ.get("VIEWGRAIN_CACHE") or platformdirs.user_cache_dir("viewgrain")).expanduser().absolute()


def cached(key: str, stamp: str | Callable[[Index], bool], build: Callable[[], Mapping[str, Array]]) -> Index:
    """The index called `key`, from the cache if it is whole and current, or else from `build`.

    `stamp` is text that changes whenever the index would, or a test of whether a cached one is current.
    """
    file = folder() / f"{xxhash.xxh3_128_hexdigest(os.fsencode(f'{_VERSION} {key}'))}.index"
    stamped = pack_text(stamp if isinstance(stamp, str) else "")
    index = _load(file)
    if index and np.array_equal(index["stamp"], stamped) and (isinstance(stamp, str) or stamp(index)):
        return index

    arrays = {name: np.ascontiguousarray(array) for name, array in build().items()} | {"stamp": stamped}
    header = json.dumps([[name, array.dtype.str, len(array)] for name, array in arrays.items()]).encode()
    header += b" " * (-len(header) % 8)
    parts: list[Any] = [len(header).to_bytes(8, "little"), header]
    for array in arrays.values():
        parts += [array.view(np.uint8), bytes(-array.nbytes % 8)]
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    index = Index(arrays, checksum.hexdigest(), file)
    try:
        _save(file, [index.digest.encode(), *parts])
    except OSError as error:
        _log.info("The index is not cached (%s). Set VIEWGRAIN_CACHE to a writable folder.", error)
    return index


def _save(file: Path, parts: list[Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=file.parent, suffix=".tmp")
    try:
        with open(descriptor, "wb") as output:
            output.writelines(parts)
        os.replace(temporary, file)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _load(file: Path) -> Index | None:
    try:
        with file.open("rb") as opened:
            large = os.fstat(opened.fileno()).st_size >= _SHARED_BYTES
            data = memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) if large else opened.read())
    except OSError:
        return None
    digest = xxhash.xxh3_64_hexdigest(data[16:])
    if data[:16] != digest.encode():
        return None
    at = _PREFIX_BYTES + int.from_bytes(data[16:_PREFIX_BYTES], "little")
    arrays = {}
    for name, dtype, length in json.loads(bytes(data[_PREFIX_BYTES:at])):
        arrays[name] = array = np.frombuffer(data, dtype, length, at)
        at += array.nbytes + -array.nbytes % 8
    return Index(arrays, digest, file)


def _digest_on_disk(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            return opened.read(16).decode("latin1")
    except OSError:
        return ""


def _load_again(file: Path, digest: str) -> Index:
    index = _load(file)
    if index is None or index.digest != digest:
        raise DataError(
            file,
            "the dataset's index changed or is out of this process's reach",
            "Open the dataset again. Across machines, set VIEWGRAIN_CACHE to a shared folder.",
        )
    return index


def file_stamp(status: os.stat_result) -> str:
    """Changes whenever a file's content, or a folder's list of names, does."""
    # A change within the clock tick of the last one would leave no trace, so a fresh stamp matches nothing.
    tick = 2.0 if status.st_ctime_ns % 10**9 == 0 else 0.02
    unsettled = os.urandom(8).hex() if abs(time.time() - status.st_ctime) < tick else ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}{unsettled}"


def pack_text(value: Any) -> Array:
    """A small JSON value as an array, to sit in an index."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpack_text(array: Array) -> Any:
    return json.loads(array.tobytes())
