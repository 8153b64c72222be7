"""JPEG through libjpeg-turbo, decoding as little outside a crop as the file allows."""

from __future__ import annotations

import struct

import numpy as np
import simplejpeg

from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs import exif, jpeg_crop
from viewgrain.core.codecs.base import Patch, Picture, Region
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
            pixels, warning = self._run(shortened, (rows, self.size[1]), factor)
            if not warning or _UNREAD_DATA in warning:
                return pixels, factor
        pixels, warning = self._run(self._data, self.size, factor)
        if _NO_END_MARKER in warning and self._one_scan:
            pixels, warning = self._run(self._data + _END_OF_IMAGE, self.size, factor)
        if not warning and self._components != 4:
            return pixels, factor
        if any(sign in warning.lower() for sign in _PIXELS_LOST) or self._lacks_intervals():
            raise Undecodable(f"the JPEG is truncated or corrupt ({warning})")
        # Stray padding, an odd subsampling or a wrong version number: Pillow reads past them.
        return PillowPicture(self._data).decode(), 1

    def decode_region(self, region: Region, reduction: float) -> Patch:
        (height, width), factor = self.size, self.factor(reduction)
        margin = 3 * factor  # Chroma upsampling looks one sample to each side.
        left, top = max(region[0] - margin, 0), max(region[1] - margin, 0)
        right, bottom = min(region[2] + margin, width), min(region[3] + margin, height)
        patch = None
        is_plain = self._ordinary and self._one_scan and self._components != 4
        if is_plain and (left, top, right, bottom) != (0, 0, width, height) and min(right - left, bottom - top) >= 16:
            patch = (self._spliced if self._restart_interval else self._cropped)((left, top, right, bottom), factor)
        return super().decode_region(region, reduction) if patch is None else patch

    def _cropped(self, region: Region, factor: int) -> Patch | None:
        if self._data.rfind(_END_OF_IMAGE) < self._scan:  # The decoder stops before it could see a truncation.
            return None
        left, top = (region[0] - region[0] % self._block_size()[1]) // factor, region[1] // factor
        scaled = left, top, -(-region[2] // factor), -(-region[3] // factor)
        pixels = jpeg_crop.decode(self._data, scaled, factor, self._components == 1)
        return None if pixels is None else Patch(pixels, left, top, factor)

    def _spliced(self, region: Region, factor: int) -> Patch | None:
        """Joins the restart intervals under `region` into a small file, if each lies within one row of blocks."""
        data, (height, width), (tile_height, block_width) = self._data, self.size, self._block_size()
        across, straddling = divmod(-(-width // block_width), self._restart_interval)
        if straddling:
            return None
        markers, down = self._restart_markers(), -(-height // tile_height)
        if len(markers) != across * down - 1 or (end := data.rfind(_END_OF_IMAGE)) < markers.max(initial=self._scan):
            return None
        header = self._scan + 2 + int.from_bytes(data[self._scan + 2 : self._scan + 4])
        edges = np.concatenate([[header - 2], markers, [end]]) + 2  # Each interval ends with its marker.
        tile_width = block_width * self._restart_interval
        left, right = region[0] // tile_width, -(-region[2] // tile_width)
        top, bottom = region[1] // tile_height, -(-region[3] // tile_height)
        size = min(bottom * tile_height, height) - top * tile_height, min(right * tile_width, width) - left * tile_width

        starts, ends = (each.reshape(down, across)[top:bottom, left:right] for each in (edges[:-1], edges[1:]))
        rows = map(data.__getitem__, map(slice, starts[:, 0].tolist(), ends[:, -1].tolist()))
        parts = data[: self._frame + 5], struct.pack(">HH", *size), data[self._frame + 9 : header], *rows
        file = np.frombuffer(bytearray().join(parts), np.uint8)
        file[(ends - starts).cumsum() + (header - 1)] = np.arange(starts.size) & 7 | 0xD0
        file[-1] = _END_OF_IMAGE[1]
        pixels, warning = self._run(file, size, factor)
        return None if warning else Patch(pixels, left * tile_width // factor, top * tile_height // factor, factor)

    def _block_size(self) -> Size:
        """Of a minimum coded unit."""
        if self._components == 1:
            return 8, 8
        sampling = self._data[self._frame + 11 : self._frame + 10 + 3 * self._components : 3]
        return 8 * max(1, *[s & 15 for s in sampling]), 8 * max(1, *[s >> 4 for s in sampling])

    def _restart_markers(self) -> Array:
        scan = np.frombuffer(self._data, np.uint8, offset=self._scan)
        markers = np.flatnonzero(scan[:-1] == 0xFF)
        return np.asarray(markers[scan[markers + 1] & 0xF8 == 0xD0] + self._scan)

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
        markers, needed = self._restart_markers(), self._markers_within(rows)
        if not needed < self._markers_within(self.size[0]) <= len(markers):
            return None
        return int(markers[needed]) if self._data.find(_END_OF_IMAGE, markers[-1]) > 0 else None

    def _markers_within(self, rows: int) -> int:
        block_height, block_width = self._block_size()
        return (-(-self.size[1] // block_width) * -(-rows // block_height) - 1) // self._restart_interval

    def _lacks_intervals(self) -> bool:
        """libjpeg's first warning about that can be a harmless one."""
        if not (self._restart_interval and self._one_scan):
            return False
        return len(self._restart_markers()) < self._markers_within(self.size[0])

    def _run(self, data: bytes | Array, size: Size, factor: int) -> tuple[Array, str]:
        """Decodes into a buffer of our own, which outlives a warning. Returns it and the first warning."""
        height, width = -(-size[0] // factor), -(-size[1] // factor)
        pixels = np.empty((height, width) if self._components == 1 else (height, width, self._components), np.uint8)
        try:
            decoded = simplejpeg.decode_jpeg(
                data, _COLOUR_SPACES[self._components], min_height=height, min_width=width, buffer=pixels
            )
        except ValueError as warning:
            return pixels, str(warning)
        return pixels, "" if decoded.shape[:2] == (height, width) else "unexpected size"
