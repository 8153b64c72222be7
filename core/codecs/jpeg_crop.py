"""libjpeg-turbo's cropping, which skips all but the entropy decoding outside a box.

No binding offers it, so this calls the TurboJPEG 3 library inside the `turbojpeg` wheel. Where that has no build,
more of each picture is decoded, to the same pixels.
"""

from __future__ import annotations

import ctypes
import importlib.util
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.base import Region

_DECOMPRESS, _RGB, _GREY = 1, 0, 6


class _Rectangle(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("x", "y", "w", "h"))


class _Fraction(ctypes.Structure):
    _fields_ = (("numerator", ctypes.c_int), ("denominator", ctypes.c_int))


def _load() -> Any:
    spec = importlib.util.find_spec("turbojpeg")
    if spec is None:
        return None
    try:
        # Brief calls keep the GIL: winning it back would take longer than they do.
        brief: Any = ctypes.PyDLL(spec.origin)
        brief.tj3Decompress8 = ctypes.CDLL(spec.origin).tj3Decompress8
    except (AttributeError, OSError):  # PyTurboJPEG's module of the same name.
        return None
    pointer, file = ctypes.c_void_p, (ctypes.c_char_p, ctypes.c_size_t)
    brief.tj3Init.restype, brief.tj3Destroy.restype, brief.tj3Destroy.argtypes = pointer, None, (pointer,)
    brief.tj3DecompressHeader.argtypes = pointer, *file
    brief.tj3SetScalingFactor.argtypes = pointer, _Fraction
    brief.tj3SetCroppingRegion.argtypes = pointer, _Rectangle
    brief.tj3Decompress8.argtypes = pointer, *file, pointer, ctypes.c_int, ctypes.c_int
    return brief


_library = _load()


def decode(data: bytes, region: Region, factor: int, grey: bool) -> Array | None:
    """`region` of the picture at 1/`factor` scale, starting on a block's left edge. None after any warning."""
    handle = _library and _library.tj3Init(_DECOMPRESS)
    if not handle:
        return None
    left, top, right, bottom = region
    pixels = np.empty((bottom - top, right - left) if grey else (bottom - top, right - left, 3), np.uint8)
    try:
        failed = (
            _library.tj3DecompressHeader(handle, data, len(data))
            or _library.tj3SetScalingFactor(handle, _Fraction(1, factor))
            or _library.tj3SetCroppingRegion(handle, _Rectangle(left, top, right - left, bottom - top))
            or _library.tj3Decompress8(handle, data, len(data), pixels.ctypes.data, 0, _GREY if grey else _RGB)
        )
    finally:
        _library.tj3Destroy(handle)
    return None if failed else pixels
