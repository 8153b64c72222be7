"""A fast reader for some rows of one channel of a ZIP scanline EXR, the kind that renderers write.

OpenEXR reconstructs every channel of every row, which takes three times as long as inflating them. Unusual or damaged
files are left to OpenEXR.
"""

from __future__ import annotations

import struct
from typing import Any

import cv2
import imagecodecs
import numpy as np

from viewgrain.core.arrays import Array, Size

_PLAIN_SCANLINES = (b"\2\0\0\0", b"\2\4\0\0")  # The second allows long names.
_ZIP, _LINES = b"\3", 16
_DTYPES = (np.dtype("<u4"), np.dtype("<f2"), np.dtype("<f4"))
# OpenCV sums bytes in 32 bits.
_MOST_BYTES = 2**23


def channel_rows(data: bytes, size: Size, first_line: int, name: str, rows: Array) -> Array | None:
    """Returns `rows` of a channel, or None for other kinds of file. `size` and `first_line` are the data window's."""
    if data[4:8] not in _PLAIN_SCANLINES:
        return None
    try:
        attributes, table = _attributes(data)
        if attributes[b"compression"] != _ZIP:
            return None
        dtypes = _channels(attributes[b"channels"])
        dtype, sizes = dtypes[name], [each.itemsize * size[1] // 2 for each in dtypes.values()]
        if not 0 < len(rows) * size[1] * dtype.itemsize <= _MOST_BYTES or sum(sizes) > _MOST_BYTES:
            return None
        differences = _inflated(data, table, first_line, size[0], sum(sizes))
    except (ValueError, LookupError, RuntimeError, OverflowError, struct.error):
        return None
    place = list(dtypes).index(name)
    return _rebuilt(differences, rows, sum(sizes[:place]), sizes[place]).view(dtype)


def _attributes(data: bytes) -> tuple[dict[bytes, bytes], int]:
    """Returns the header's values by name, and the offset of its end."""
    attributes, at = {}, 8
    while data[at]:
        name_end = data.index(0, at)
        start = data.index(0, name_end + 1) + 5
        end = start + int.from_bytes(data[start - 4 : start], "little")
        attributes[data[at:name_end]], at = data[start:end], end
    return attributes, at + 1


def _channels(listing: bytes) -> dict[str, np.dtype[Any]]:
    dtypes, at = {}, 0
    while listing[at]:
        end = listing.index(0, at)
        kind, *sampling = struct.unpack_from("<I4xII", listing, end + 1)
        if sampling != [1, 1]:
            raise ValueError
        dtypes[listing[at:end].decode()], at = _DTYPES[kind], end + 17
    if list(dtypes) != sorted(dtypes):
        raise ValueError
    return dtypes


def _inflated(data: bytes, table: int, first_line: int, height: int, half_row: int) -> Array:
    """Returns the inflated chunks as (chunk, even or odd bytes, line, byte).

    They are still delta coded: each byte is the difference from the previous one in its chunk, plus 128.
    """
    count = -(-height // _LINES)
    chunks = np.empty((count, 2, _LINES, half_row), np.uint8)
    for number, offset in enumerate(struct.unpack_from(f"<{count}Q", data, table)):
        line, length = struct.unpack_from("<iI", data, offset)
        lines = min(_LINES, height - number * _LINES)
        target = chunks[number] if lines == _LINES else np.empty((2, lines, half_row), np.uint8)
        if line != first_line + number * _LINES or length >= target.size:  # Incompressible chunks are stored raw.
            raise ValueError
        filled = imagecodecs.deflate_decode(data[offset + 8 : offset + 8 + length], out=target.data.cast("B"))
        if len(filled) != target.size:
            raise ValueError
        if lines < _LINES:
            chunks[number, :, :lines], chunks[number, :, lines:] = target, 128
    return chunks


def _rebuilt(chunks: Array, rows: Array, start: int, length: int) -> Array:
    """Undoes the delta coding for bytes `start` to `start + length` of both halves of `rows`, and interleaves them.

    All sums are modulo 256.
    """
    half_row = chunks.shape[-1]
    lines = chunks.reshape(-1, half_row)
    sums = _row_sums(lines).reshape(len(chunks), -1) + np.uint8(half_row % 2 * 128)
    before = (sums.cumsum(axis=1, dtype=np.uint8) - sums).reshape(-1)
    even = rows + rows // _LINES * _LINES
    wanted = np.concatenate([even, even + _LINES])
    offsets = before[wanted] + np.uint8((start + 1) % 2 * 128)
    if start:
        offsets += _row_sums(lines[wanted, :start])
    differences = lines[wanted, start : start + length]
    differences[:, 0] += offsets
    differences ^= 128
    areas = cv2.integral(differences)[:, 1:].astype(np.uint8)  # Several times faster than NumPy's cumsum.
    values = areas[1:] - areas[:-1]
    return cv2.merge([values[: len(rows)], values[len(rows) :]]).reshape(len(rows), -1)


def _row_sums(lines: Array) -> Array:
    return cv2.reduce(lines, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).reshape(-1).astype(np.uint8)
