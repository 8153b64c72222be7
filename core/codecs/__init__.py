"""Encoded pictures to arrays. The format is told from the bytes, never from a name."""

from __future__ import annotations

from viewgrain.core.codecs.base import Patch, Picture, Pixels, Region, Remembered
from viewgrain.core.codecs.exr import Exr
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.pillow import PillowPicture
from viewgrain.core.codecs.png import Png
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.errors import Undecodable

__all__ = ["Patch", "Picture", "Pixels", "Region", "Remembered", "is_encoded_picture", "parse"]

_BY_SIGNATURE = (Jpeg, Png, Zstd, Exr)


def parse(data: bytes) -> Picture:
    """Reads the header of an encoded picture. No pixel is decoded."""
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
