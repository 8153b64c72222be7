"""Reads many small pieces of a byte range. On remote storage each would cost a request, so the range is copied."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import IO, TypeAlias

from viewgrain.grain_sources.files.copies import Copy, Remote
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.window import Window

Pieces: TypeAlias = Callable[[Sequence[int], int], bytes]
"""Takes offsets and the size of a piece, and returns the pieces joined."""

_REQUEST_BYTES = 2**23


def pieces_of(window: Window) -> Pieces:
    if isinstance(holder := window.holder, bytes) or holder.is_local:
        return functools.partial(_joined, window)

    def download(output: IO[bytes]) -> None:
        starts = range(0, window.size, _REQUEST_BYTES)
        output.writelines(holder.overlapped(lambda at: window.read(at, min(_REQUEST_BYTES, window.size - at)), starts))

    stamp = f"{holder.stamp}-{window.start}-{window.size}"
    local = Copy(copy.copy, Remote(window.where, window.size, stamp, download))
    try:
        local.get()
    except OSError:  # The cache is too small or read-only. A fault of the storage shows again in the reads.
        return lambda offsets, size: b"".join(holder.overlapped(lambda at: window.read(at, size), offsets))
    return functools.partial(local.use, _joined)


def _joined(file: Window | LocalFile, offsets: Sequence[int], size: int) -> bytes:
    return b"".join(file.read(offset, size) for offset in offsets)
