"""JPEG through libjpeg-turbo, stopping at the last row that a crop needs."""

from __future__ import annotations

import struct

import numpy as np
import simplejpeg

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import exif
from viewgrain.core.codecs.base import Picture
from viewgrain.core.codecs.pillow import PillowPicture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_BARE_MARKERS = frozenset((0x00, 0x01, 0xFF, *range(0xD0, 0xD9)))
_START_OF_SCAN, _RESTART_INTERVAL, _EXIF_SEGMENT = 0xDA, 0xDD, 0xE1
_END_OF_IMAGE = b"\xff\xd9"
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}

# libjpeg's warnings. After the first four it carries on, and paints grey what it could not read.
_PIXELS_LOST = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")
_NO_END_MARKER = "Premature end of JPEG file"
_UNREAD_DATA = "extraneous bytes before marker 0xd9"


class Jpeg(Picture):
    SIGNATURE = b"\xff\xd8"

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._frame = self._restart_interval = 0
        try:
            self._read_segments()
            kind, precision, height, width, components = struct.unpack_from(">xBxxBHHB", data, self._frame)
            self._one_scan = kind in _SEQUENTIAL_FRAMES and data[self._scan + 4] == components
        except (IndexError, ValueError, struct.error):
            raise Undecodable("the JPEG header is cut short or damaged") from None
        check_pixels(height, width)
        self.size = height, width
        self._components: int = components
        self._ordinary = precision == 8 and components in _COLOUR_SPACES and kind in (*_SEQUENTIAL_FRAMES, 0xC2)

    def _read_segments(self) -> None:
        data, at = self._data, 2
        while True:
            at = data.index(0xFF, at)
            marker = data[at + 1]
            if marker in _BARE_MARKERS:
                at += 1
                continue
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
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

    def decode(self) -> Array:
        return self.decode_part(self.size[0], 1)[0]

    def factor(self, reduction: float) -> int:
        if min(self.size) < 64:  # simplejpeg picks the factor from the size, which is ambiguous when tiny.
            return 1
        # Only these factors have SIMD transforms.
        return 8 if reduction >= 8 else 4 if reduction >= 4 else 2 if reduction >= 2 else 1

    def decode_part(self, rows: int, reduction: float) -> tuple[Array, int]:
        if not self._ordinary:
            return PillowPicture(self._data).decode(), 1
        if self._components == 4:  # Pillow knows the ink conventions, so the run below only looks for damage.
            rows, reduction = self.size[0], 8
        factor = self.factor(reduction)
        # Whole 16-row blocks, and spare rows because chroma upsampling looks one sample down.
        rows = max(64, (rows + 2 * factor + 15) // 16 * 16)
        if self._one_scan and rows < self.size[0] and (shortened := self._first_rows(rows)):
            pixels, warning = self._run(shortened, rows, factor)
            if not warning or _UNREAD_DATA in warning:
                return pixels, factor
        pixels, warning = self._run(self._data, self.size[0], factor)
        if _NO_END_MARKER in warning and self._one_scan:
            pixels, warning = self._run(self._data + _END_OF_IMAGE, self.size[0], factor)
        if not warning and self._components != 4:
            return pixels, factor
        if any(sign in warning.lower() for sign in _PIXELS_LOST):
            raise Undecodable(f"the JPEG is truncated or corrupt ({warning})")
        # Stray padding, an odd subsampling or a wrong version number: Pillow reads past them.
        return PillowPicture(self._data).decode(), 1

    def _first_rows(self, rows: int) -> bytes | None:
        """The file with a smaller height in its frame header, so that the decoder stops there."""
        data, height_at = memoryview(self._data), self._frame + 5
        parts: list[bytes | memoryview] = [data[:height_at], rows.to_bytes(2), data[height_at + 2 :]]
        if self._restart_interval:
            # A leftover restart marker would draw the same warning as real damage, so cut before it.
            end = self._end_of_interval(rows)
            if end is None:
                return None
            parts[2:] = data[height_at + 2 : end], _END_OF_IMAGE
        return b"".join(parts)

    def _end_of_interval(self, rows: int) -> int | None:
        """Where the restart interval with the last of `rows` ends, if the file has all its intervals."""
        sampling = self._data[self._frame + 11 : self._frame + 10 + 3 * self._components : 3]
        if self._components == 1:
            sampling = b"\x11"
        block_width, block_height = (
            8 * max(1, *(s >> 4 for s in sampling)),
            8 * max(1, *(s & 15 for s in sampling)),
        )

        def markers_within(height: int) -> int:
            blocks = -(-self.size[1] // block_width) * -(-height // block_height)
            return (blocks - 1) // self._restart_interval

        scan = np.frombuffer(self._data, np.uint8, offset=self._scan)
        markers = np.flatnonzero(scan[:-1] == 0xFF)
        markers = markers[scan[markers + 1] & 0xF8 == 0xD0] + self._scan
        needed = markers_within(rows)
        if not needed < markers_within(self.size[0]) <= len(markers):
            return None
        return int(markers[needed]) if self._data.find(_END_OF_IMAGE, markers[-1]) > 0 else None

    def _run(self, data: bytes, rows: int, factor: int) -> tuple[Array, str]:
        """Decodes into a buffer of our own, which outlives a warning. Returns it and the first warning."""
        height, width = -(-rows // factor), -(-self.size[1] // factor)
        pixels = np.empty((height, width) if self._components == 1 else (height, width, self._components), np.uint8)
        try:
            decoded = simplejpeg.decode_jpeg(
                data, _COLOUR_SPACES[self._components], min_height=height, min_width=width, buffer=pixels
            )
        except ValueError as warning:
            return pixels, str(warning)
        return pixels, "" if decoded.shape[:2] == (height, width) else "unexpected size"
