"""Decodes a window of a PNG. libdeflate inflates twice as fast as libpng, which then unfilters only the window.

PNG's filters predict a pixel from those to its left and above it, and predict 0 from zeros. So everything right of or
below the window can be dropped, and so can the empty margins of a render.
"""

from __future__ import annotations

import struct
import zlib

import imagecodecs
import numpy as np

from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs.base import Patch

_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_HEADER_END, _SUB, _LAST_FILTER = 33, 1, 4
_END = b"\0\0\0\0IEND\xaeB`\x82"


def decode(data: bytes, region: Region) -> Patch | None:
    """Returns a patch for `region`, or None for a file that libpng must decode whole.

    Those are files with damage, interlacing, a palette, a colour key, or fewer than 8 bits per sample.
    """
    width, height, bits, colour_type, methods = struct.unpack_from(">IIBB3s", data, 16)
    if bits not in (8, 16) or colour_type not in _CHANNELS or any(methods):
        return None
    step = _CHANNELS[colour_type] * bits // 8
    lines = _inflated(data, height, 1 + width * step)
    if lines is None:
        return None
    _, top, right, bottom = region
    if colour_type > 2 and not lines[0, 1 : 1 + step].any():
        patch = _content(data, lines[:bottom, : 1 + right * step], step)
        if patch is not None:
            return patch
    independent = np.flatnonzero(lines[: top + 1, 0] <= _SUB)  # These rows do not depend on the row above.
    top = int(independent[-1]) if len(independent) else 0
    return Patch(_unfiltered(data, lines[top:bottom, : 1 + right * step], step), 0, top)


def _inflated(data: bytes, height: int, line_bytes: int) -> Array | None:
    """Returns each row as its filter type followed by its residuals, or None. The zlib checksum covers them."""
    if data[8:12] != b"\0\0\0\r" or zlib.crc32(data[12:29]).to_bytes(4) != data[29:_HEADER_END]:
        return None
    view, parts, at, name = memoryview(data), [], _HEADER_END, b""
    lines = np.empty((height, line_bytes), np.uint8)
    try:
        while name != b"IEND":
            length, name = struct.unpack_from(">I4s", data, at)
            if name == b"IDAT":
                parts.append(view[at + 8 : at + 8 + length])
            elif name == b"tRNS" or (name[:1].isupper() and name != b"IEND"):
                return None
            at += 12 + length
        filled = imagecodecs.deflate_decode(b"".join(parts), out=lines.data.cast("B"))
    except (struct.error, RuntimeError, ValueError):
        return None
    return lines if len(filled) == lines.size and lines[:, 0].max() <= _LAST_FILTER else None


def _content(data: bytes, lines: Array, step: int) -> Patch | None:
    """Decodes only the box around the nonzero residuals. Returns None if nonzero pixels continue beyond it."""
    residuals = lines[:, 1:]
    rows = np.flatnonzero(residuals.max(axis=1))
    if not len(rows):
        return Patch(_unfiltered(data, lines[:1, : 1 + step], step))
    top, bottom = int(rows[0]), int(rows[-1]) + 2
    columns = np.flatnonzero(residuals[top:bottom].max(axis=0))
    left, right = int(columns[0]) // step, int(columns[-1]) // step + 2
    window = lines[top:bottom, left * step : 1 + right * step].copy()
    window[:, 0] = lines[top:bottom, 0]
    samples = _unfiltered(data, window, step)
    runs_on = (bottom < len(lines) and samples[-1].any()) or (
        right * step < residuals.shape[1] and samples[:, -1].any()
    )
    return None if runs_on else Patch(samples, left, top)


def _unfiltered(data: bytes, lines: Array, step: int) -> Array:
    """Unfilters `lines` by wrapping them in an uncompressed PNG for libpng."""
    header = b"IHDR" + struct.pack(">II", lines.shape[1] // step - (step == 1), len(lines)) + data[24:29]
    stream = imagecodecs.deflate_encode(np.ascontiguousarray(lines).reshape(-1), level=0)  # type: ignore[arg-type]
    checksum = imagecodecs.deflate_crc32(stream, zlib.crc32(b"IDAT"))
    parts = data[:12], header, struct.pack(">II4s", zlib.crc32(header), len(stream), b"IDAT"), stream
    return imagecodecs.png_decode(b"".join([*parts, checksum.to_bytes(4), _END]))
