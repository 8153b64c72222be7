"""Decodes a region of an ordinary PNG: libdeflate inflates, and our kernel unfilters only what the region needs."""

from __future__ import annotations

import struct
import zlib

import imagecodecs
import numpy as np

from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs.base import Patch
from viewgrain.core.native import rasters

_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_HEADER_END = 33
_CHUNK = struct.Struct(">I4s").unpack_from


def decode(data: bytes, region: Region) -> Patch | None:
    """Returns a patch for `region`, or None for a file that libpng must decode whole.

    Those are files with damage, interlacing, a palette, a colour key, or fewer than 8 bits per sample.
    """
    width, height, bits, colour_type, methods = struct.unpack_from(">IIBB3s", data, 16)
    if bits not in (8, 16) or colour_type not in _CHANNELS or any(methods):
        return None
    channels, size = _CHANNELS[colour_type], bits // 8
    step = channels * size
    stride = 1 + width * step
    lines = _inflated(data, height * stride)
    if lines is None or (box := rasters.unfilter(lines, (height, width), step, size, region)) is None:
        return None
    left, top, right, bottom = box
    shape, start = (bottom - top, right - left, channels), top * stride + 1 + left * step
    samples: Array = np.ndarray(shape, np.uint8 if size == 1 else np.uint16, lines, start, (stride, step, size))
    return Patch(samples[..., 0] if channels == 1 else samples, left, top)


def _inflated(data: bytes, length: int) -> Array | None:
    """Returns each row as its filter's number and its residuals, or None. The zlib checksum covers them."""
    if data[8:12] != b"\0\0\0\r" or zlib.crc32(data[12:29]).to_bytes(4) != data[29:_HEADER_END]:
        return None
    view, parts, at, name = memoryview(data), [], _HEADER_END, b""
    lines = np.empty(length + rasters.SPARE_BYTES, np.uint8)
    try:
        while name != b"IEND":
            size, name = _CHUNK(data, at)
            if name == b"IDAT":
                parts.append(view[at + 8 : at + 8 + size])
            elif name == b"tRNS" or (name[:1].isupper() and name != b"IEND"):
                return None
            at += 12 + size
        filled = imagecodecs.deflate_decode(b"".join(parts), out=lines.data[:length])
    except (struct.error, RuntimeError, ValueError):
        return None
    return lines if len(filled) == length else None
