"""Encoded pictures to arrays. The format is told from the bytes, never from a name."""

from __future__ import annotations

from viewgrain.core.codecs.base import Picture, Pixels
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.pillow import PillowPicture
from viewgrain.core.codecs.png import Png
from viewgrain.core.errors import Undecodable

__all__ = ["Picture", "Pixels", "parse"]

_BY_SIGNATURE = (Jpeg, Png)


def parse(data: bytes) -> Picture:
    """Reads the header of an encoded picture. No pixel is decoded."""
    if not data:
        raise Undecodable("the file is empty")
    for codec in _BY_SIGNATURE:
        if data.startswith(codec.SIGNATURE):
            return codec(data)
    return PillowPicture(data)
