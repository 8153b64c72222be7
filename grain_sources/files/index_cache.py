"""Indexes as packed arrays, kept in the user's cache folder so that a dataset is scanned once."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import platformdirs
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.session import current_session

_log = logging.getLogger("viewgrain")

# Increase this whenever any store or layout changes what it puts in an index.
_VERSION = 11
# From this size an index is mapped, not read, and workers map the same pages instead of getting a copy.
_SHARED_BYTES = 2**24
_PREFIX_BYTES = 24  # The checksum in hexadecimal, then the header's length.


class Index:
    """Named one-dimensional arrays. Those whose names begin with "stamp" only serve to check that it is current.

    Attributes:
        content: A hash of the arrays that are not stamps.
        digest: A hash of all the arrays.
        file: Its file in the cache, if it has one.
        rebuild: A function that opens the dataset again, for a worker that finds the file gone.
    """

    file: Path | None = None
    rebuild: Callable[[], Any] | None = None

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = dict(arrays)

    def _digest(self, of_stamps: bool) -> str:
        digest = xxhash.xxh3_64()
        for name, array in self._arrays.items():
            if name.startswith("stamp") == of_stamps:
                digest.update(ascii((name, array.dtype.str, len(array))).encode())
                digest.update(array.view(np.uint8).data)
        return digest.hexdigest()

    @functools.cached_property
    def content(self) -> str:
        return self._digest(False)

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest((self.content + self._digest(True)).encode())

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def get(self, name: str) -> Array | None:
        return self._arrays.get(name)

    @property
    def names(self) -> set[str]:
        return set(self._arrays)

    def some(self, *names: str) -> dict[str, Array]:
        """Returns those of the named arrays that exist."""
        return {name: self._arrays[name] for name in names if name in self._arrays}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __reduce__(self) -> tuple[Any, ...]:
        is_large = sum(array.nbytes for array in self._arrays.values()) >= _SHARED_BYTES
        if is_large and self.file and self.rebuild:
            with contextlib.suppress(Exception):  # Any option's `__reduce__` may raise anything.
                return _load_again, (self.file, self.content, cloudpickle.dumps(self.rebuild))
        return Index, (self._arrays,)


def folder() -> Path:
    return Path(os.environ.get("VIEWGRAIN_CACHE") or platformdirs.user_cache_dir("viewgrain")).expanduser().absolute()


def cached(
    key: str, stamp: str | Callable[[Index], bool], build: Callable[[], Mapping[str, Array]], replace: bool = False
) -> Index:
    """Returns the index called `key`: from the cache if it is intact and current, or else from `build`.

    `stamp` is a string that changes whenever the index would, or a function that tells whether a cached one is current.
    With `replace`, it is built and stored in any case.
    """
    file = folder() / f"{xxhash.xxh3_128_hexdigest(os.fsencode(f'{_VERSION} {key}'))}.index"
    stamped = pack_text(stamp if isinstance(stamp, str) else "")
    index, session = None if replace else _load(file), current_session()
    is_trial = session and session.is_trial
    if not (index and np.array_equal(index["stamp"], stamped) and (isinstance(stamp, str) or stamp(index))):
        arrays = {name: np.ascontiguousarray(array) for name, array in build().items()} | {"stamp": stamped}
        index = Index(arrays)
        try:
            if not is_trial:
                _save(file, index.digest, arrays)
                index.file = file
        except OSError as error:
            _log.info("The index is not cached (%s). Set VIEWGRAIN_CACHE to a writable folder.", error)
    if session and not is_trial:
        session.found[file.name], index.rebuild = index, session.repeat
    return index


def _save(file: Path, digest: str, arrays: Mapping[str, Array]) -> None:
    header = json.dumps([[name, array.dtype.str, len(array)] for name, array in arrays.items()]).encode()
    header += b" " * (-len(header) % 8)
    parts: list[Any] = [digest.encode(), len(header).to_bytes(8, "little"), header]
    for array in arrays.values():
        parts += [array.view(np.uint8), bytes(-array.nbytes % 8)]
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
        at = _PREFIX_BYTES + int.from_bytes(data[16:_PREFIX_BYTES], "little")
        arrays = {}
        for name, dtype, length in json.loads(bytes(data[_PREFIX_BYTES:at])):
            arrays[name] = array = np.frombuffer(data, dtype, length, at)
            at += array.nbytes + -array.nbytes % 8
        index = Index(arrays)
        index.file = file
        return index if data[:16] == index.digest.encode() else None
    except (OSError, ValueError, TypeError, SyntaxError):
        return None


def _load_again(file: Path, content: str, rebuild: bytes) -> Index:
    """Loads a large index in a worker. If the cache has lost it, the dataset is opened again to rebuild it."""
    index = _load(file)
    if index is None or index.content != content:
        index = pickle.loads(rebuild)()[1].get(file.name)
    if index is None or index.content != content:
        raise DataError(file, "the dataset has changed since it was opened", "Open it again.")
    return index


def pack_text(value: Any) -> Array:
    """Encodes a small JSON value as a uint8 array, to be stored in an index. A range becomes its start and stop."""
    return np.frombuffer(json.dumps(value, default=lambda span: (span.start, span.stop)).encode(), np.uint8)


def unpack_text(array: Array) -> Any:
    return json.loads(array.tobytes())
