"""PNG through libpng, which keeps 16-bit samples and releases the GIL."""

from __future__ import annotations

import logging
import struct

import imagecodecs

from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs import exif, png_window
from viewgrain.core.codecs.base import Patch, Picture
from viewgrain.core.codecs.pillow import PillowPicture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels

_GREY, _PALETTE = 0, 3
_MODES = {(_GREY, 8): "L", (_GREY, 16): "I;16", (2, 8): "RGB", (4, 8): "LA", (6, 8): "RGBA"}
_LONGEST_SIDE = 10**6  # libpng's own limit.
# For a smaller file, a full decode is faster than preparing a window.
_LEAST_BYTES_FOR_A_WINDOW = 8192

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
            at = 8
            while name != b"IDAT":
                length, name = struct.unpack_from(">I4s", data, at)
                if name == b"eXIf":
                    self.orientation = exif.orientation(data[at + 8 : at + 8 + length])
                at += 12 + length
        except struct.error:
            raise Undecodable("the PNG header is cut short or damaged") from None
        check_pixels(height, width)
        if max(height, width) > _LONGEST_SIDE:
            raise Undecodable(f"the PNG is {width}x{height}, and the limit for a side is {_LONGEST_SIDE:,}")
        self.size = height, width
        self.mode = _MODES.get((self._colour_type, self.bits), "RGB;16" if self.bits == 16 else "P")

    def decode(self) -> Array:
        try:
            return imagecodecs.png_decode(self.data)
        except (RuntimeError, ValueError) as error:
            raise Undecodable(f"the PNG is truncated or corrupt ({error})") from None

    def decode_region(self, region: Region) -> Patch:
        patch = png_window.decode(self.data, region) if len(self.data) >= _LEAST_BYTES_FOR_A_WINDOW else None
        return Patch(self.decode()) if patch is None else patch

    def decode_rows(self, name: str | None, rows: Array) -> Array:
        if self._colour_type == _GREY and len(rows):
            samples, _, top = self.decode_region((0, int(rows.min()), self.size[1], int(rows.max()) + 1))
            if samples.ndim == 2:
                return samples.take(rows - top, axis=0)
        return super().decode_rows(name, rows)

    def decode_labels(self) -> Array:
        if self._colour_type == _PALETTE:
            return PillowPicture(self.data).decode_labels()
        samples = self.decode()
        if self._colour_type == _GREY:
            samples = samples[..., 0] if samples.ndim == 3 else samples  # tRNS adds a channel.
            if self.bits < 8:  # libpng stretches these to 255.
                return samples // (255 // (2**self.bits - 1))  # type: ignore[no-any-return]
        return samples
