"""PNG. Our kernel decodes a region of an ordinary file.

Files with damage, interlacing, a palette, a colour key, or fewer than 8 bits a sample go whole to libpng.
"""

from __future__ import annotations

import logging
import struct
from typing import Any

import imagecodecs
import numpy as np

from viewgrain.core import native
from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs import exif
from viewgrain.core.codecs.base import Patch, Picture
from viewgrain.core.codecs.pillow import PillowPicture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels

_GREY, _PALETTE = 0, 3
_MODES = {(_GREY, 8): "L", (_GREY, 16): "I;16", (2, 8): "RGB", (4, 8): "LA", (6, 8): "RGBA"}
_CHANNELS = {_GREY: 1, 2: 3, 4: 2, 6: 4}
_DTYPES: dict[int, np.dtype[Any]] = {8: np.dtype(np.uint8), 16: np.dtype(np.uint16)}
_METHODS = slice(26, 29)
_LONGEST_SIDE = 10**6  # libpng's own limit.
_PLANES: dict[str, np.dtype[Any]] = {"L": np.dtype(np.uint8), "I;16": np.dtype(np.uint16)}

# libpng warns for every file about colour profiles and interlacing, neither of which affects the samples.
logging.getLogger("imagecodecs").addFilter(lambda record: "PNG warning" not in record.getMessage())


class Png(Picture):
    SIGNATURE = b"\x89PNG\r\n\x1a\n"
    bits: int

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            name, width, height, self.bits, self._colour_type = struct.unpack_from(">4sIIBB", data, 12)
            if name != b"IHDR":
                raise Undecodable("the PNG has no header")
            at, has_key = 8, False
            while name != b"IDAT":
                length, name = struct.unpack_from(">I4s", data, at)
                if name == b"eXIf":
                    self.orientation = exif.orientation(data[at + 8 : at + 8 + length])
                at, has_key = at + 12 + length, has_key or name == b"tRNS"
        except struct.error:
            raise Undecodable("the PNG header is cut short or damaged") from None
        check_pixels(height, width)
        if max(height, width) > _LONGEST_SIDE:
            raise Undecodable(f"the PNG is {width}x{height}, and the limit for a side is {_LONGEST_SIDE:,}")
        self.size = height, width
        self.mode = _MODES.get((self._colour_type, self.bits), "RGB;16" if self.bits == 16 else "P")
        self.plane_dtype = None if has_key else _PLANES.get(self.mode)

    def decode(self) -> Array:
        return self.decode_region((0, 0, *self.size[::-1])).whole(self.size)

    def source(self, region: Region) -> native.Source | None:
        channels, dtype = _CHANNELS.get(self._colour_type), _DTYPES.get(self.bits)
        if channels is None or dtype is None or any(self.data[_METHODS]):
            return None
        return native.Source(self.data, native.PNG, self.size, channels, dtype, region)

    def decode_region(self, region: Region) -> Patch:
        if (source := self.source(region)) and (found := source.decoded()):
            return Patch(*found)
        try:
            return Patch(imagecodecs.png_decode(self.data))
        except (RuntimeError, ValueError) as error:
            raise Undecodable(f"the PNG is truncated or corrupt ({error})") from None

    def decode_labels(self) -> Array:
        if self._colour_type == _PALETTE:
            return PillowPicture(self.data).decode_labels()
        samples = self.decode()
        if self._colour_type == _GREY:
            samples = samples[..., 0] if samples.ndim == 3 else samples  # tRNS adds a channel.
            if self.bits < 8:  # libpng stretches these to 255.
                return samples // (255 // (2**self.bits - 1))  # type: ignore[no-any-return]
        return samples
