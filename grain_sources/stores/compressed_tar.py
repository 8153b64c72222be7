"""A compressed TAR has no random access. Conversion streams it into a plain one, and reads that."""

from __future__ import annotations

import bz2
import contextlib
import contextvars
import gzip
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.retries import is_storage_failure
from viewgrain.grain_sources.stores.tar import TarStore

OPENERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}

_folder: contextvars.ContextVar[str | None] = contextvars.ContextVar("folder", default=None)


@contextlib.contextmanager
def unpacking_into(folder: str) -> Iterator[None]:
    """Lets compressed tars open inside this block, as plain copies in `folder` that the caller must remove."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def unpack(path: File) -> TarStore:
    folder = _folder.get()
    if folder is None:
        raise DataError(
            path, "a compressed tar has no random access", "Run `viewgrain convert` on it, or decompress it."
        )
    head = path.head(6)
    opener = next(opener for signature, opener in OPENERS.items() if head.startswith(signature))
    plain = os.path.join(folder, f"{xxhash.xxh3_64_hexdigest(os.fsencode(path))}.tar.tmp")
    try:
        with path.stream() as stream, opener(stream) as packed, open(plain, "wb") as output:
            shutil.copyfileobj(packed, output, 2**20)
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if is_storage_failure(error):
            raise
        raise truncated(path, str(error)) from None
    return TarStore(LocalFile(plain), path)
