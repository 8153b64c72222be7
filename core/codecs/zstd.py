"""Raw samples compressed with Zstandard: lossless for any dtype, and several times faster to decode than PNG.

Only the box around the nonzero samples is stored, in bands of rows, so that a crop decodes only its own bands.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import math
import struct
import zlib
from typing import Any

import imagecodecs
import numpy as np

from viewgrain.core import native
from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs.base import Patch, Picture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels

# The signature, a NumPy type string, the EXIF orientation, the height, the width, and the channels or 0.
_HEADER = struct.Struct("<4s3sBIII")
# A skippable frame: its signature and length, the box, and the rows in a band. Each band's end and a CRC follow.
_INDEX = struct.Struct("<4sI4II")
_SKIPPABLE = b"\x50\x2a\x4d\x18"
_BAND_BYTES, _MOST_BYTES = 2**16, 2**32


class Zstd(Picture):
    SIGNATURE = b"VGZ1"

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            _, dtype, self.orientation, height, width, channels = _HEADER.unpack_from(data)
            self._dtype = np.dtype(dtype)
            if self._dtype.kind not in "biuf" or not 1 <= self.orientation <= 8:
                raise ValueError
            self.size = height, width
            self._read_index()
        except (struct.error, TypeError, ValueError, SyntaxError):
            raise Undecodable("the zstd picture's header is damaged") from None
        check_pixels(height, width)
        self._channels = (channels,) if channels else ()
        self.plane_dtype = None if channels else self._dtype
        if height * width * (channels or 1) * self._dtype.itemsize > _MOST_BYTES:
            raise Undecodable(f"the picture claims shape {self.size + self._channels}, and the limit is 4 GiB")

    def _read_index(self) -> None:
        data, (height, width) = self.data, self.size
        if not data.startswith(_SKIPPABLE, _HEADER.size):
            self._box, self._band, self._edges = (0, 0, width, height), height, [_HEADER.size, len(data)]
            return
        _, length, left, top, right, bottom, self._band = _INDEX.unpack_from(data, _HEADER.size)
        if not (left < right <= width and top < bottom <= height and self._band):
            raise ValueError
        start, count = _HEADER.size + 8 + length, -(-(bottom - top) // self._band)
        *ends, checksum = struct.unpack_from(f"<{count + 1}I", data, _HEADER.size + _INDEX.size)
        if zlib.crc32(data[: start - 4]) != checksum:
            raise ValueError
        self._box, self._edges = (left, top, right, bottom), [start, *map(start.__add__, ends)]

    def decode(self) -> Array:
        return self.decode_region((0, 0, *self.size[::-1])).whole(self.size)

    def _bands(self, region: Region) -> tuple[Region, int, int]:
        """Returns the part of the picture in the bands that `region` needs, and where their frames start and end."""
        left, top, right, bottom = self._box
        count = len(self._edges) - 1
        first = min(max((region[1] - top) // self._band, 0), count - 1)
        last = min(max(-((top - region[3]) // self._band), first + 1), count)
        box = left, top + first * self._band, right, min(top + last * self._band, bottom)
        return box, self._edges[first], self._edges[last]

    def source(self, region: Region) -> native.Source | None:
        box, start, end = self._bands(region)
        if not (_decompress() and start <= end <= self._edges[-1] <= len(self.data)):
            return None
        details = start, end, _decompress(), 0
        return native.Source(self.data, native.ZSTD, self.size, math.prod(self._channels), self._dtype, box, details)

    def decode_region(self, region: Region) -> Patch:
        if self._edges[-1] > len(self.data):
            raise Undecodable("the zstd picture is truncated")
        (left, top, right, bottom), start, end = self._bands(region)
        shape = bottom - top, right - left, *self._channels
        raw = np.empty(length := math.prod(shape) * self._dtype.itemsize, np.uint8)
        frames: Any = memoryview(self.data)[start:end]
        try:
            filled = imagecodecs.zstd_decode(frames, out=raw.data)
        except (RuntimeError, ValueError) as error:
            raise Undecodable(f"the zstd picture is corrupt ({error})") from None
        if len(filled) != length:
            raise Undecodable("the zstd picture is truncated")
        return Patch(np.ndarray(shape, self._dtype, raw), left, top)

    @classmethod
    def encode(cls, samples: Array, orientation: int = 1) -> bytes:
        samples = np.ascontiguousarray(samples, samples.dtype.newbyteorder("<"))
        height, width, channels = (*samples.shape, 0) if samples.ndim == 2 else samples.shape
        header = _HEADER.pack(cls.SIGNATURE, samples.dtype.str.encode(), orientation, height, width, channels)
        if samples.nbytes <= _BAND_BYTES:
            return header + imagecodecs.zstd_encode(samples.tobytes(), level=3)
        left, top, right, bottom = box = _nonzero_box(samples)
        content = samples[top:bottom, left:right]
        band = max(1, _BAND_BYTES // content[0].nbytes)
        frames = [imagecodecs.zstd_encode(content[y : y + band].tobytes(), 3) for y in range(0, len(content), band)]
        ends = struct.pack(f"<{len(frames)}I", *itertools.accumulate(map(len, frames)))
        header += _INDEX.pack(_SKIPPABLE, _INDEX.size - 8 + len(ends) + 4, *box, band) + ends
        return b"".join([header, struct.pack("<I", zlib.crc32(header)), *frames])


@functools.cache
def _decompress() -> int:
    """Returns the address of ZSTD_decompress in the library that imagecodecs uses, or 0 if its build hides that."""
    try:
        library = ctypes.CDLL(importlib.import_module("imagecodecs._zstd").__file__)
        return ctypes.cast(library.ZSTD_decompress, ctypes.c_void_p).value or 0
    except (OSError, AttributeError, ImportError):
        return 0


def _nonzero_box(samples: Array) -> Region:
    """Returns the box around the nonzero bytes, so that a negative zero is kept. The box is never empty."""
    raw = samples.view(np.uint8).reshape(*samples.shape[:2], -1)
    rows, columns = np.flatnonzero(raw.max(axis=(1, 2))), np.flatnonzero(raw.max(axis=0).max(axis=1))
    return (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1) if len(rows) else (0, 0, 1, 1)
