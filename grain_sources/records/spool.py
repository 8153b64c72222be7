"""A compressed TFRecord has no random access. Conversion streams it into a plain one, and reads that."""

from __future__ import annotations

import array
import contextlib
import contextvars
import itertools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.records import tfrecord

T = TypeVar("T")


@dataclass
class _Spool:
    folder: str
    wanted: int | None
    progress: bool


_spool: contextvars.ContextVar[_Spool | None] = contextvars.ContextVar("spool", default=None)


@contextlib.contextmanager
def spooling_into(folder: str, wanted: int | None, progress: bool) -> Iterator[None]:
    """Inside this block compressed TFRecords open, as copies in `folder` that the caller must remove.

    Reading stops after `wanted` records of all files together.
    """
    token = _spool.set(_Spool(folder, wanted, progress))
    try:
        yield
    finally:
        _spool.reset(token)


def has_enough() -> bool:
    """Whether reading stopped because no more records were wanted."""
    spool = _spool.get()
    return spool is not None and spool.wanted == 0


def each(opener: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Opens the files: remote ones at once, unless only the first so many records are wanted."""
    spool = _spool.get()
    in_turn = len(files) < 2 or (spool is not None and spool.wanted is not None)
    return list(map(opener, files) if in_turn else files[0].overlapped(opener, files))


def spooled(path: File, change: Callable[[bytes, int], bytes] | None = None) -> tfrecord.TfRecordFile:
    """The records of `path`, each through `change`, which also gets its number."""
    spool = _spool.get()
    if spool is None:
        raise DataError(path, "a compressed TFRecord has no random access", "Run `viewgrain convert` on it first.")
    plain, offsets = os.path.join(spool.folder, f"{uuid.uuid4().hex}.tmp"), array.array("q", [0])
    records = itertools.islice(tfrecord.stream(path), spool.wanted)
    title = f"Reading {os.path.basename(path)}"
    with (
        open(plain, "wb") as output,
        tqdm(records, title, spool.wanted, leave=False, unit=" records", disable=not spool.progress) as bar,
    ):
        for number, record in enumerate(bar):
            offsets.append(offsets[-1] + output.write(tfrecord.framed(change(record, number) if change else record)))
    if spool.wanted is not None:
        spool.wanted -= len(offsets) - 1
    return tfrecord.TfRecordFile(LocalFile(plain), np.asarray(offsets))
