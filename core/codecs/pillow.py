"""Decoding with Pillow, for formats without a fast path and for JPEGs that the fast decoders decline."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import exif
from viewgrain.core.codecs.base import Picture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels

# A fixed list: Pillow also opens PDF, EPS and video, some through other programs.
_PLUGINS = ("Jpeg", "Png", "Bmp", "WebP", "Tiff", "Ppm", "Gif", "Avif")
_OTHER_FORMATS = {
    rb".{4}ftyp(hei|hev|mif1|msf1)": "HEIC",
    rb"\xff\x0a|.{4}JXL ": "JPEG XL",
    rb".{4}jP  |\xff\x4f\xff\x51": "JPEG 2000",
    rb".{128}DICM": "DICOM",
    rb"8BPS": "Photoshop",
}
_KEPT_MODES = ("L", "LA", "RGB", "RGBA", "I", "F")
# A Pillow image decodes on first use, and two threads must not both start that. Each image takes one of these locks.
_LOADING = [threading.Lock() for _ in range(61)]
# Pillow always applies a TIFF's orientation. These transpositions undo it.
_TURN_BACK = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_90,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_270,
}


@functools.cache
def _plugin(name: str) -> tuple[Any, Any]:
    importlib.import_module(f"PIL.{name}ImagePlugin")
    return PIL.Image.OPEN[name.upper()]


def _opened(data: bytes) -> PIL.Image.Image:
    """Calls the format's plugin directly. `PIL.Image.open` would apply Pillow's global limit on pixels, not ours."""
    for opener, accepts in map(_plugin, _PLUGINS):
        if (accepted := accepts(data[:16])) and not isinstance(accepted, str):  # Text says that Pillow lacks the codec.
            with contextlib.suppress(SyntaxError):  # Signatures are short, and AVIF shares its own with HEIC.
                picture: PIL.Image.Image = opener(io.BytesIO(data), "")
                return picture
    for signature, name in _OTHER_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise Undecodable(f"it is a {name} picture, which is not read", "Save it as JPEG or PNG.")
    raise Undecodable(f"the content is none of {', '.join(_PLUGINS).upper()}")


class PillowPicture(Picture):
    def __init__(self, data: bytes) -> None:
        self.data = data
        with self._open() as picture:
            self.size = picture.height, picture.width
            self.mode = "P" if picture.mode == "1" else picture.mode
            is_16 = picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM")
            self.bits = 16 if is_16 else 32 if picture.mode in ("I", "F") else 8
            check_pixels(*self.size)
            self.orientation = exif.orientation(picture.info.get("exif", b""))
            self._turn_back = None
            if picture.format == "TIFF" and (orientation := picture.getexif().get(exif.ORIENTATION)) in _TURN_BACK:
                self.orientation, self._turn_back = orientation, _TURN_BACK[orientation]
                self.size = self.size[::-1] if orientation > 4 else self.size

    @contextlib.contextmanager
    def _open(self) -> Iterator[PIL.Image.Image]:
        try:
            with _opened(self.data) as picture:
                yield picture
        except PIL.Image.DecompressionBombError as error:  # The plugins for WebP and animated GIF apply it themselves.
            raise Undecodable(f"it is over Pillow's limit for this format ({error})", "Save it as PNG.") from None
        except (Undecodable, MemoryError):
            raise
        except Exception as error:  # noqa: BLE001 (Pillow's plugins raise many types on bad bytes.)
            raise Undecodable(f"the picture is truncated or corrupt ({error})") from None

    def _as_stored(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        if picture.format == "TIFF":  # Its plugin applies Pillow's limit again, unless the pixels are allocated.
            picture.im = PIL.Image.new(picture.mode, self.size[::-1], None).im
        return picture if self._turn_back is None else picture.transpose(self._turn_back)

    def decode(self) -> Array:
        return self.decode_reduced(1)

    def decode_reduced(self, factor: int) -> Array:
        with self._open() as opened:
            if factor > 1:  # Only `Jpeg` asks for that.
                opened.draft(opened.mode, (opened.width // factor, opened.height // factor))
            picture = self._as_stored(opened)
            if self.bits == 16:
                return np.asarray(picture).astype(np.uint16)
            if picture.mode in _KEPT_MODES:
                return np.asarray(picture)
            return np.asarray(picture.convert("RGBA" if picture.has_transparency_data else "RGB"))

    def decode_labels(self) -> Array:
        with self._open() as picture:
            if picture.mode in ("P", "1"):
                return np.asarray(self._as_stored(picture)).astype(np.uint8)
        return self.decode()


def pillow_data(picture: PIL.Image.Image) -> bytes | Array:
    """Returns a Pillow image's pixels, or a lossless file if they need a palette, transparency or orientation."""
    try:
        with _LOADING[id(picture) % len(_LOADING)]:
            picture.load()
    except OSError as error:
        raise Undecodable(f"the picture is truncated or corrupt ({error})") from None
    is_plain = picture.mode in ("L", "RGB", "I;16") and "transparency" not in picture.info
    is_upright = exif.orientation(picture.info.get("exif", b"")) == 1
    return np.asarray(picture) if is_plain and is_upright else pillow_file(picture)


def pillow_file(picture: PIL.Image.Image) -> bytes:
    """Encodes a Pillow image losslessly, keeping a PNG's EXIF data."""
    file = io.BytesIO()
    if picture.mode in ("I", "F", "I;16B", "I;16L"):
        picture.save(file, "TIFF")
        return file.getvalue()
    has_a_png_mode = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    converted = picture if has_a_png_mode else picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    converted.save(file, "PNG", compress_level=1, exif=picture.info.get("exif"))
    return file.getvalue()
