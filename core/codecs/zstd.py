"""Raw samples under Zstandard: lossless for any dtype, and several times faster to decode than PNG."""

from __future__ import annotations

import math
import struct

import imagecodecs
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.base import Picture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import MAX_MEMBER_BYTES, check_pixels

# The signature, a NumPy type string, the EXIF orientation, the height, the width, and the channels or 0.
_HEADER = struct.Struct("<4s3sBIII")


class Zstd(Picture):
    SIGNATURE = b"VGZ1"

    def __init__(self, data: bytes) -> None:
        self._data = data
        try:
            _, dtype, self.orientation, height, width, channels = _HEADER.unpack_from(data)
            self._dtype = np.dtype(dtype.decode())
            if self._dtype.kind not in "biuf" or not 1 <= self.orientation <= 8:
                raise ValueError
        except (struct.error, TypeError, ValueError, SyntaxError):
            raise Undecodable("the zstd picture's header is damaged") from None
        check_pixels(height, width)
        self.size = height, width
        self._shape = (height, width, channels) if channels else (height, width)
        if math.prod(self._shape) * self._dtype.itemsize > 4 * MAX_MEMBER_BYTES:
            raise Undecodable(f"the picture claims shape {self._shape}, which is over the limit")

    def decode(self) -> Array:
        samples = np.empty(self._shape, self._dtype)
        try:
            filled = imagecodecs.zstd_decode(self._data[_HEADER.size :], out=samples.reshape(-1).view(np.uint8).data)
        except (RuntimeError, ValueError) as error:
            raise Undecodable(f"the zstd picture is corrupt ({error})") from None
        if len(filled) != samples.nbytes:
            raise Undecodable("the zstd picture is truncated")
        return samples

    @classmethod
    def encode(cls, samples: Array, orientation: int = 1) -> bytes:
        samples = np.ascontiguousarray(samples, samples.dtype.newbyteorder("<"))
        height, width, channels = (*samples.shape, 0) if samples.ndim == 2 else samples.shape
        header = _HEADER.pack(cls.SIGNATURE, samples.dtype.str.encode(), orientation, height, width, channels)
        return header + imagecodecs.zstd_encode(samples.tobytes(), level=3)
