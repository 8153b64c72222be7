"""A fast reader for one channel of a ZIP scanline EXR, the kind that renderers write.

OpenEXR reconstructs every channel, which takes three times as long as inflating them. Unusual or damaged files are left
to OpenEXR.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from viewgrain.core.arrays import Size
from viewgrain.core.codecs.base import Patch
from viewgrain.core.native import rasters

_PLAIN_SCANLINES = (b"\2\0\0\0", b"\2\4\0\0")  # The second allows long names.
_ZIP = b"\3"
_DTYPES = (np.dtype("<u4"), np.dtype("<f2"), np.dtype("<f4"))
_MOST_BYTES = 2**30
_CHUNK = struct.Struct("<iI").unpack_from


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


def channel(data: bytes, lines: Lines, size: Size, first_line: int, name: str) -> Patch | None:
    """Returns the nonzero part of a channel, or None if the file is unusual. `size` is the data window's."""
    (height, width), offsets, used = size, [], 0
    line_bytes, tops = width * lines.pixel_bytes, range(0, height, rasters.EXR_LINES)
    if name not in lines.channels or height * line_bytes > _MOST_BYTES:
        return None
    inflated, known = np.empty(height * line_bytes, np.uint8), dict[tuple[bytes, int], int]()
    memory = inflated.data
    try:
        for top, offset in zip(tops, struct.unpack_from(f"<{len(tops)}Q", data, lines.table), strict=True):
            (line, length), wanted = _CHUNK(data, offset), min(rasters.EXR_LINES, height - top) * line_bytes
            if line != first_line + top or length >= wanted:  # Incompressible chunks are stored raw.
                return None
            packed = data[offset + 8 : offset + 8 + length]
            offsets.append(known.setdefault((packed, wanted), used))  # A render's empty chunks are all the same.
            if offsets[-1] == used:
                if len(imagecodecs.deflate_decode(packed, out=memory[used : used + wanted])) != wanted:
                    return None
                used += wanted
    except (ValueError, RuntimeError, OverflowError, struct.error):
        return None
    start, dtype = lines.channels[name]
    plane = np.empty(size, dtype)
    left, top, right, bottom = rasters.exr_channel(inflated, offsets, line_bytes, start * width, plane)
    return Patch(plane[top:bottom, left:right], left, top)
