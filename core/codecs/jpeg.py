"""JPEG. The C kernel decodes crops of regular baseline files; libjpeg-turbo validates and decodes the rest whole."""

from __future__ import annotations

import re
import struct

import numpy as np
import simplejpeg

from viewgrain.core import native
from viewgrain.core.arrays import Array, Colour
from viewgrain.core.codecs import exif
from viewgrain.core.codecs.base import Patch, Picture, reduced
from viewgrain.core.codecs.pillow import PillowPicture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_ORDINARY_FRAMES = (*_SEQUENTIAL_FRAMES, 0xC2)
_BARE_MARKERS = frozenset((0x00, 0x01, 0xFF, *range(0xD0, 0xD9)))
_START_OF_SCAN, _RESTART_INTERVAL, _EXIF_SEGMENT = 0xDA, 0xDD, 0xE1
_NOTED_MARKERS = _FRAME_MARKERS | _BARE_MARKERS | {_START_OF_SCAN, _RESTART_INTERVAL, _EXIF_SEGMENT}
_SEGMENT = struct.Struct(">BBH").unpack_from
_NEXT_SEGMENT, _MOST_STRAYS = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]"), 256
_FRAME = struct.Struct(">xBxxBHHB")
_RESTART_MARKER, _END_OF_IMAGE = re.compile(rb"\xff[\xd0-\xd7]"), b"\xff\xd9"
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}

# Texts of libjpeg's warnings. After one of `_PIXELS_LOST` it carries on, and fills what it could not read with grey.
_PIXELS_LOST = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")
_NO_END_MARKER = "Premature end of JPEG file"
_UNREAD_BYTES = re.compile(r"(\d+) extraneous bytes before marker")
# A failed write leaves whole sectors of zeros. A flat area can be coded as zeros too, but then decoding uses up the
# whole scan, apart from any padding.
_BLANK, _MOST_PADDING = bytes(256), 512
_BLANKED = "the JPEG is truncated or corrupt (a stretch of it is all zeros)"


class Jpeg(Picture):
    SIGNATURE = b"\xff\xd8"

    def __init__(self, data: bytes, trusted: bool = False) -> None:
        self.data, self.trusted = data, trusted
        self._frame = self._restart_interval = 0
        try:
            self._read_segments()
            kind, self.bits, height, width, components = _FRAME.unpack_from(self.data, self._frame)
            self._one_scan = kind in _SEQUENTIAL_FRAMES and self.data[self._scan + 4] == components
        except (IndexError, ValueError, struct.error):
            raise Undecodable("the JPEG header is cut short or damaged") from None
        check_pixels(height, width)
        self.size = height, width
        self.mode = "L" if components == 1 else "RGB"
        self._components: int = components
        self._ordinary = self.bits == 8 and components in _COLOUR_SPACES and kind in _ORDINARY_FRAMES

    def _read_segments(self) -> None:
        data, at, strays = self.data, 2, 0
        while True:
            first, marker, length = _SEGMENT(data, at)
            if first == 0xFF and marker not in _NOTED_MARKERS:
                at += 2 + length
                continue
            if first != 0xFF or marker in _BARE_MARKERS:
                # Stray bytes are cut out: libjpeg reports only its first warning, which must be about the pixels.
                if not (segment := _NEXT_SEGMENT.search(data, at)) or (strays := strays + 1) > _MOST_STRAYS:
                    raise ValueError
                data = self.data = data[:at] + data[segment.start() :]
                continue
            end = at + 2 + length
            if marker in _FRAME_MARKERS:
                self._frame = at
            elif marker == _RESTART_INTERVAL:
                self._restart_interval = data[at + 4] << 8 | data[at + 5]
            elif marker == _EXIF_SEGMENT and self.orientation == 1 and data.startswith(exif.PREFIX, at + 4):
                self.orientation = exif.orientation(data[at + 4 : end])
            elif marker == _START_OF_SCAN:
                if not self._frame:
                    raise ValueError
                self._scan = at
                return
            at = end

    def factor(self, reduction: float) -> int:
        # The libraries infer the factor from the requested size, which is ambiguous for a tiny picture.
        if reduction < 2 or min(self.size) < 64 or not self._ordinary or self._components == 4:
            return 1
        return 8 if reduction >= 8 else 4 if reduction >= 4 else 2

    def decode(self) -> Array:
        return self.decode_reduced(1)

    def decode_reduced(self, factor: int) -> Array:
        (height, width), job = reduced(self.size, factor), native.Job()
        pixels = np.empty((height, width, 3), np.uint8)
        job.add((0, 1, 0, width, False), (0, 1, 0, height, False), pixels)
        if status := job.draw_jpeg(self.data, factor, self.trusted):
            return self._decode_with_library(status, factor)
        return pixels[..., 0].copy() if self._components == 1 else pixels

    def colour_source(self, job: native.Job, factor: int) -> native.Source:
        return native.jpeg_source(self.data, factor, self.trusted)

    def draw(self, job: native.Job, factor: int, background: Colour | None) -> None:
        if status := job.draw_jpeg(self.data, factor, self.trusted):
            Patch(self._decode_with_library(status, factor)).draw(job, reduced(self.size, factor), None)

    def _decode_with_library(self, status: int, factor: int) -> Array:
        """Decodes a file that the kernel declined. It is decoded whole, so that no error depends on the crop."""
        if status == native.NO_MEMORY:
            raise MemoryError
        if status == native.BLANKED:
            raise Undecodable(_BLANKED)
        if not self._ordinary:
            return PillowPicture(self.data).decode()
        is_cmyk = self._components == 4  # Pillow knows the CMYK conventions, so libjpeg only checks for damage.
        scale = 8 if is_cmyk and min(self.size) >= 64 else factor
        pixels, warning = self._run(self.data, scale)
        if _NO_END_MARKER in warning and self._one_scan:
            pixels, warning = self._run(self.data + _END_OF_IMAGE, scale)
        if not warning and not is_cmyk:
            return pixels
        if any(sign in warning.lower() for sign in _PIXELS_LOST) or self._lacks_intervals():
            raise Undecodable(f"the JPEG is truncated or corrupt ({warning})")
        if not self.trusted and (unread := _UNREAD_BYTES.search(warning)) and self._decoded_zeros(int(unread[1])):
            raise Undecodable(_BLANKED)
        # Stray padding, an odd subsampling or a wrong version number: Pillow reads past them.
        return PillowPicture(self.data).decode_reduced(factor)

    def _run(self, data: bytes, factor: int) -> tuple[Array, str]:
        """Returns the pixels and libjpeg's first warning, or "". If there is a warning, the pixels are unusable."""
        height, width = reduced(self.size, factor)
        try:
            pixels = simplejpeg.decode_jpeg(data, _COLOUR_SPACES[self._components], min_height=height, min_width=width)
        except ValueError as warning:
            return np.empty(0), str(warning)
        is_as_asked = pixels.shape[:2] == (height, width)
        return pixels[..., 0] if self._components == 1 else pixels, "" if is_as_asked else "unexpected size"

    def _decoded_zeros(self, unread: int) -> bool:
        """Returns whether the scan ended early because zeros were decoded as pixels, and not because of padding."""
        if unread <= _MOST_PADDING:
            return False
        scans = self.data[self._scan :].partition(_END_OF_IMAGE)[0]
        padding = len(scans) - len(scans.rstrip(b"\0"))
        return padding - unread >= len(_BLANK) if padding >= unread else _BLANK in scans

    def _lacks_intervals(self) -> bool:
        """Returns whether restart markers are missing, which a harmless first warning from libjpeg can hide."""
        if not (self._restart_interval and self._one_scan):
            return False
        sampling = self.data[self._frame + 11 : self._frame + 10 + 3 * self._components : 3]
        sampled = [(s & 15, s >> 4) for s in sampling if self._components > 1]  # A lone component is not interleaved.
        down, across = map(max, zip((1, 1), *sampled, strict=True))
        units: int = -(-self.size[0] // (8 * down)) * -(-self.size[1] // (8 * across))
        return len(_RESTART_MARKER.findall(self.data, self._scan)) < (units - 1) // self._restart_interval
