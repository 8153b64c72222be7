"""Decodes single rows of a long list of 16-bit integers in a `tf.Example`.

protobuf writes each integer as a varint: seven bits a byte, lowest first, with the top bit set in all but the last
byte. It can only decode the whole list, which for a video's flow takes longer than everything else in the record.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import Undecodable

_WORD = 64


class PackedRows:
    """An array of `shape` that is stored as the varints in `packed`, indexed along its first axis."""

    def __init__(self, packed: bytes, shape: tuple[int, ...]) -> None:
        self._packed, self._shape = packed, shape

    @functools.cached_property
    def _ended(self) -> Array:
        """The number of varints that end before each block of `_WORD` bytes, followed by the total."""
        bits = np.packbits(np.frombuffer(self._packed, np.int8) >= 0)
        words = np.append(bits, np.zeros(-len(bits) % 8, np.uint8)).view(np.uint64)
        ended = np.append(0, np.bitwise_count(words).cumsum(dtype=np.int64))
        if ended[-1] != math.prod(self._shape):
            raise Undecodable(f"it has {ended[-1]:,} numbers, which is not {' x '.join(map(str, self._shape))}")
        return ended

    def __getitem__(self, number: int) -> Array:
        count = math.prod(self._shape[1:])
        first, last = (self._ended.searchsorted([number * count, (number + 1) * count]) - 1).clip(0).tolist()
        # The leading zero marks where the first varint starts. The trailing zeros let the last be read as four bytes.
        part = b"".join([b"\0", memoryview(self._packed)[first * _WORD : (last + 1) * _WORD], bytes(4)])
        ends = np.flatnonzero(np.frombuffer(part, np.int8) >= 0)[number * count - self._ended[first] :][:count]
        codes = np.ndarray(len(part) - 4, "<u4", part, offset=1, strides=(1,)).take(ends)
        last_bytes = ~codes & 0x80808080
        codes &= last_bytes ^ (last_bytes - 1)  # Drops the bytes of later numbers.
        if codes.max() > 0x03FFFF:
            raise Undecodable("it has a number that does not fit 16 bits")
        values = codes & 0x7F | codes >> 1 & 0x3F80 | codes >> 2 & 0xC000
        return np.asarray(values.astype(np.uint16).reshape(self._shape[1:]))
