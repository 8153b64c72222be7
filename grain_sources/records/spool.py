"""A compressed TAR or TFRecord has no random access. Conversion streams it into a plain one, and reads that."""

from __future__ import annotations

import array
import contextlib
import contextvars
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import xxhash
from tqdm import tqdm

from viewgrain.core.decompressing import Decompressing
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.records import tfrecord
from viewgrain.grain_sources.stores.tar import TarStore

T = TypeVar("T")


@dataclass
class _Spool:
    folder: str
    wanted: int | None
    progress: bool


_spool: contextvars.ContextVar[_Spool | None] = contextvars.ContextVar("spool", default=None)


@contextlib.contextmanager
def spooling_into(folder: str, wanted: int | None, progress: bool) -> Iterator[None]:
    """Lets compressed files open inside this block, as plain copies in `folder` that the caller must remove.

    Reading TFRecords stops after `wanted` records, counted over all files.
    """
    token = _spool.set(_Spool(folder, wanted, progress))
    try:
        yield
    finally:
        _spool.reset(token)


def has_enough() -> bool:
    """Returns whether reading stopped because no more records were wanted."""
    spool = _spool.get()
    return spool is not None and spool.wanted == 0


def each(opener: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Applies `opener` to each file. Remote files open concurrently, unless only the first records are wanted."""
    spool = _spool.get()
    in_turn = len(files) < 2 or (spool is not None and spool.wanted is not None)
    return list(map(opener, files) if in_turn else files[0].overlapped(opener, files))


def _current(path: File, kind: str) -> _Spool:
    if (spool := _spool.get()) is None:
        remedy = "Run `viewgrain convert` on it first, or decompress it."
        raise DataError(path, f"a compressed {kind} has no random access", remedy)
    return spool


def unpacked_tar(path: File) -> TarStore:
    """Decompresses `path` to a plain file and opens it."""
    plain = os.path.join(_current(path, "tar").folder, f"{xxhash.xxh3_64_hexdigest(os.fsencode(path))}.tar.tmp")
    try:
        with path.stream() as stream, open(plain, "wb") as output:
            output.writelines(Decompressing(stream.read))
    except (EOFError, Undecodable) as error:
        raise truncated(path, str(error)) from None
    return TarStore(LocalFile(plain), path)


def spooled(path: File, change: Callable[[bytes, int], bytes] | None = None) -> tfrecord.TfRecordFile:
    """Copies the records of `path` to a plain file and opens it. `change(record, index)` may rewrite each one."""
    spool = _current(path, "TFRecord")
    records = itertools.islice(tfrecord.stream(path), spool.wanted)
    title = f"Reading {os.path.basename(path)}"
    with tqdm(records, title, spool.wanted, leave=False, unit=" records", disable=not spool.progress) as bar:
        plain = written(
            (change(record, number) if change else record for number, record in enumerate(bar)), spool.folder
        )
    if spool.wanted is not None:
        spool.wanted -= len(plain)
    return plain


def written(records: Iterable[bytes], folder: str) -> tfrecord.TfRecordFile:
    """Writes `records` to a new temporary TFRecord file in `folder`, and opens it."""
    path, offsets = os.path.join(folder, f"{uuid.uuid4().hex}.tmp"), array.array("q", [0])
    with open(path, "wb") as output:
        for record in records:
            offsets.append(offsets[-1] + output.write(tfrecord.framed(record)))
    return tfrecord.TfRecordFile(LocalFile(path), np.asarray(offsets))
