"""Middlebury's `.flo` format for optical flow, which Sintel and FlyingChairs use."""

from __future__ import annotations

import struct

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.base import Picture
from viewgrain.core.errors import Undecodable

_HEADER = struct.Struct("<4sII")
_UNKNOWN = 1e9


class Flo(Picture):
    SIGNATURE = b"PIEH"

    def __init__(self, data: bytes) -> None:
        _, width, height = _HEADER.unpack_from(data.ljust(_HEADER.size))
        if not 0 < 8 * width * height == len(data) - _HEADER.size:
            raise Undecodable("the .flo file is truncated or corrupt")
        self.data, self.size = data, (height, width)

    def decode(self) -> Array:
        """Returns (H, W, 2) vectors. Unknown flow, which the format stores as a huge number, becomes NaN."""
        vectors = np.frombuffer(self.data, "<f4", offset=_HEADER.size).reshape(*self.size, 2)
        return np.where(abs(vectors) > _UNKNOWN, np.float32(np.nan), vectors)
