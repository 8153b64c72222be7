"""Decoders for encoded pictures. The format is detected from the bytes, never from a file name."""

from __future__ import annotations

from viewgrain.core.codecs.base import Cached, Picture, Pixels
from viewgrain.core.codecs.exr import Exr
from viewgrain.core.codecs.flo import Flo
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.pillow import PillowPicture
from viewgrain.core.codecs.png import Png
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.errors import Undecodable

__all__ = ["Cached", "Picture", "Pixels", "is_encoded_picture", "parse"]

_BY_SIGNATURE = (Png, Zstd, Exr, Flo)


def parse(data: bytes, trusted: bool = False) -> Picture:
    """Reads the header of an encoded picture. No pixel is decoded.

    `trusted` says that the same bytes have been fully decoded before, so a crop need not check the rest.
    """
    if data.startswith(Jpeg.SIGNATURE):
        return Jpeg(data, trusted)
    if not data:
        raise Undecodable("the file is empty")
    for codec in _BY_SIGNATURE:
        if data.startswith(codec.SIGNATURE):
            return codec(data)
    return PillowPicture(data)


def is_encoded_picture(data: bytes) -> bool:
    """Returns whether `data` starts with a valid picture header. Raw pixels could match a mere signature by chance."""
    try:
        parse(data)
    except Undecodable:
        return False
    return True
