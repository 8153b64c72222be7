"""Finds one channel of a ZIP scanline EXR, the kind that renderers write, for our kernel to decode.

OpenEXR reconstructs every channel, which takes three times as long as inflating them. Unusual or damaged files are left
to OpenEXR.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core import native
from viewgrain.core.arrays import Size

_PLAIN_SCANLINES = (b"\2\0\0\0", b"\2\4\0\0")  # The second allows long names.
_ZIP = b"\3"
_DTYPES = (np.dtype("<u4"), np.dtype("<f2"), np.dtype("<f4"))
_MOST_BYTES = 2**30


class Lines(NamedTuple):
    """Where the chunks' table starts, the bytes of a pixel, and each channel's first byte in that and its type."""

    table: int
    pixel_bytes: int
    channels: dict[str, tuple[int, np.dtype[Any]]]


def _attributes(data: bytes) -> tuple[dict[bytes, bytes], int]:
    """Returns the header's values by name, and the offset of its end. For any other kind of file it returns none."""
    found, at = dict[bytes, bytes](), 8
    try:
        while data[4:8] in _PLAIN_SCANLINES:
            if not data[at]:
                return found, at + 1
            name_end = data.index(0, at)
            start = data.index(0, name_end + 1) + 5
            end = start + int.from_bytes(data[start - 4 : start], "little")
            found[data[at:name_end]], at = data[start:end], end
    except (ValueError, IndexError):
        pass
    return {}, 0


def lines_of(data: bytes) -> Lines | None:
    """Returns how the file's lines are laid out, or None if it is of another kind."""
    (header, table), channels, at, start = _attributes(data), {}, 0, 0
    if header.get(b"compression") != _ZIP:
        return None
    try:
        while (listing := header[b"channels"])[at]:
            end = listing.index(0, at)
            kind, *sampling = struct.unpack_from("<I4xII", listing, end + 1)
            if sampling != [1, 1]:
                return None
            channels[listing[at:end].decode()] = start, _DTYPES[kind]
            at, start = end + 17, start + _DTYPES[kind].itemsize
    except (ValueError, LookupError, struct.error):
        return None
    return Lines(table, start, channels) if list(channels) == sorted(channels) else None


def channel(data: bytes, lines: Lines, size: Size, first_line: int, name: str) -> native.Source | None:
    """Returns a channel for the kernel. `size` is the data window's."""
    if name not in lines.channels or size[0] * size[1] * lines.pixel_bytes > _MOST_BYTES:
        return None
    start, dtype = lines.channels[name]
    details = lines.table, first_line, lines.pixel_bytes, start
    return native.Source(data, native.EXR, size, 1, dtype, (0, 0, size[1], size[0]), details)
