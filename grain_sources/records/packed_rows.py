"""Decodes single rows of a long list of 16-bit integers in a `tf.Example`.

protobuf writes each integer as a varint: seven bits a byte, lowest first, with the top bit set in all but the last
byte. It can only decode the whole list, which for a video's flow takes longer than everything else in the record.
"""

from __future__ import annotations

import math

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import Undecodable
from viewgrain.core.native import rasters


class PackedRows:
    """An array of `shape` that is stored as the varints in `packed`, indexed along its first axis."""

    def __init__(self, packed: bytes | memoryview, shape: tuple[int, ...]) -> None:
        self._packed, self._shape = np.frombuffer(packed, np.uint8), shape
        self._starts: list[int] = []

    def __getitem__(self, number: int) -> Array:
        if not self._starts:
            rows, each = self._shape[0], math.prod(self._shape[1:])
            # A claim of more numbers than bytes needs no search, and must not size an array.
            starts, count = rasters.find_varints(
                self._packed, *((each, rows) if 0 < each * rows <= len(self._packed) else (1, 1))
            )
            if count != each * rows:
                raise Undecodable(f"it has {count:,} numbers, which is not {' x '.join(map(str, self._shape))}")
            self._starts = starts
        if (values := rasters.read_varints(self._packed[self._starts[number] :], self._shape[1:])) is None:
            raise Undecodable("it has a number that does not fit 16 bits")
        return values
