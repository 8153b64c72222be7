"""OpenEXR. A picture is its display window; where the data window does not cover that, values are 0."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import OpenEXR

from viewgrain.core.arrays import Array, Region
from viewgrain.core.codecs import exr_zip
from viewgrain.core.codecs.base import Patch, Picture
from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import check_pixels
from viewgrain.core.native import Source

# Blender writes depth as Z or V, alone or after a layer's name. Grey files have Y.
_DEPTH_CHANNELS = ("Z", "V", "Y")
_MOST_KEPT_BYTES = 2**14


class _Header(NamedTuple):
    channels: list[str]
    display: list[list[int]]
    window: list[list[int]]
    lines: exr_zip.Lines | None


def _open(data: bytes, **options: bool) -> Any:
    try:
        file = OpenEXR.File(io.BytesIO(data), **options)
    except (RuntimeError, ValueError, IndexError):
        file = None
    if file is None or not file.parts:  # Bad pixel data leaves no parts, and raises nothing.
        raise Undecodable("the EXR is truncated or corrupt")
    return file


def _parsed(data: bytes) -> _Header:
    file = _open(data, header_only=True)  # The header is valid only while `file` is alive.
    header = file.header()
    try:
        channels = [channel.name for channel in header["channels"]]
    except UnicodeError:
        raise Undecodable("the name of an EXR channel is not UTF-8") from None
    display, window = ([corner.tolist() for corner in header[f"{n}Window"]] for n in ("display", "data"))
    return _Header(channels, display, window, exr_zip.lines_of(data))


class Exr(Picture):
    SIGNATURE = b"\x76\x2f\x31\x01"
    # A dataset's files mostly start with the same header, which OpenEXR is slow to parse.
    _last: ClassVar[tuple[bytes, _Header] | None] = None

    def __init__(self, data: bytes) -> None:
        self.data, last = data, Exr._last
        header = last[1] if last and data.startswith(last[0]) else _parsed(data)
        if header.lines and header.lines.table <= _MOST_KEPT_BYTES:
            Exr._last = data[: header.lines.table], header
        self.channels, self._display, self._window, self._lines = header
        for (x0, y0), (x1, y1) in (self._window, self._display):
            self.size = y1 - y0 + 1, x1 - x0 + 1
            check_pixels(*self.size)

    def _planes(self, names: Sequence[str]) -> list[Array]:
        channels = _open(self.data, separate_channels=True).channels()
        return [self._displayed(name, channels[name].pixels) for name in names]

    def _displayed(self, name: str, plane: Array) -> Array:
        (left, top), (right, bottom) = self._window
        if plane.shape != (bottom - top + 1, right - left + 1) or plane.dtype.hasobject:
            raise Undecodable(f"the EXR channel {name} is subsampled or deep")
        if self._window == self._display:
            return plane
        shown = np.zeros(self.size, plane.dtype)
        x, y = left - self._display[0][0], top - self._display[0][1]
        target = shown[max(y, 0) : max(y + plane.shape[0], 0), max(x, 0) : max(x + plane.shape[1], 0)]
        target[...] = plane[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
        return shown

    def _depth_channel(self) -> str | None:
        named = [c for usual in _DEPTH_CHANNELS for c in self.channels if c == usual]
        layered = [c for c in self.channels if c.lower().endswith(("depth", "depth.z", "depth.v"))]
        return next(iter(self.channels if len(self.channels) == 1 else named or layered), None)

    def plane_source(self, name: str | None, region: Region) -> Source | None:
        name = self._depth_channel() if name is None else name
        if name is None or not self._lines or self._window != self._display:
            return None
        return exr_zip.channel(self.data, self._lines, self.size, self._window[0][1], name)

    def decode_plane(self, name: str | None, region: Region) -> Patch:
        found = (source := self.plane_source(name, region)) and source.decoded()
        return Patch(*found) if found else Patch(self.decode_channel(name))

    def decode_channel(self, name: str | None) -> Array:
        name = self._depth_channel() if name is None else name
        if name in self.channels:
            return self._planes([name])[0]
        if name is None and {"R", "G", "B"} <= set(self.channels):
            red, green, blue = self._planes("RGB")
            if red.tobytes() == green.tobytes() == blue.tobytes():
                return red
        cause = f"the EXR has no channel {name}" if name else "it is unclear which EXR channel is meant"
        raise Undecodable(f"{cause}; it has {', '.join(self.channels)}", "Name one with depth_channel=.")

    def decode_labels(self) -> Array:
        return self.decode_channel(None)

    def decode(self) -> Array:
        """Returns uint8 colours: the linear values, clipped to [0, 1] and encoded as sRGB."""
        names = ["R", "G", "B"] if {"R", "G", "B"} <= set(self.channels) else ["Y"]
        if names[0] not in self.channels or "RY" in self.channels:
            raise Undecodable(
                f"the EXR is neither RGB nor grey; it has {', '.join(self.channels)}",
                "Read one channel as a vg.Depth, or save it as RGB.",
            )
        planes = np.stack(self._planes(names + ["A"] * ("A" in self.channels)), axis=-1).astype(np.float32)
        planes = np.nan_to_num(planes).clip(0, 1)
        light, alpha = planes[..., : len(names)], planes[..., len(names) :]
        if alpha.size:  # EXR colours are premultiplied.
            light[...] = (light / np.maximum(alpha, 1e-6)).clip(0, 1)
        light[...] = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
        return np.asarray(np.rint(planes * 255), np.uint8)
