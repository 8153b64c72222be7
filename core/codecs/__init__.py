"""Encoded pictures to arrays. The format is told from the bytes, never from a name."""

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

    `trusted` says that these very bytes have been decoded whole before, so a crop need not check the rest.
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
    """Whether `data` begins with a whole picture header. Raw pixels can imitate a signature, but not that."""
    try:
        parse(data)
    except Undecodable:
        return False
    return True
