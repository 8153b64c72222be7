"""Reads a picture's size and orientation from the first bytes of its file, in the formats where those suffice."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import parse
from viewgrain.core.codecs.base import Picture
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.png import Png
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels

# Nine photos in ten have a header within the first length, and nearly all the rest within the second.
_HEAD_BYTES = 2**12, 2**16
# Their parsers raise if the header is cut short. TIFF's, for one, would only miss the orientation.
_SIGNATURES = Jpeg.SIGNATURE, Png.SIGNATURE, b"BM"
_WEBP_HAS_EXIF = 0x08


def header_in(head: Callable[[int], bytes]) -> Picture | None:
    """Returns a picture that must not be decoded, or None if it takes the whole file to tell its size or its fault.

    `head(count)` gives about that many of the file's first bytes.
    """
    for count in _HEAD_BYTES:
        data = head(count)
        with contextlib.suppress(Undecodable):
            if data[:4] + data[8:12] == b"RIFFWEBP":
                return _WebpHeader(data)
            return parse(data) if data.startswith(_SIGNATURES) else None
        if len(data) != count or not data.startswith(_SIGNATURES):
            break
    return None


class _WebpHeader(Picture):
    """Pillow opens only a whole WebP."""

    def __init__(self, head: bytes) -> None:
        kind, body = struct.unpack_from("4s4x10s", head.ljust(30, b"\0"), 12)
        if kind == b"VP8 " and body[3:6] == b"\x9d\x01\x2a":
            width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", body, 6))
        elif kind == b"VP8L" and body[0] == 0x2F:
            width, height = ((int.from_bytes(body[1:5], "little") >> shift & 0x3FFF) + 1 for shift in (0, 14))
        elif kind == b"VP8X" and not body[0] & _WEBP_HAS_EXIF:  # EXIF comes after the pixels.
            width, height = (int.from_bytes(body[at : at + 3], "little") + 1 for at in (4, 7))
        else:
            raise Undecodable("the WebP's head does not give its size")
        check_pixels(height if len(head) >= 30 else 0, width)
        self.size = height, width

    def decode(self) -> Array:
        raise NotImplementedError
