"""Plans for colour pictures. Drawing one decodes what it shows, resamples that, and writes it, in one pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from viewgrain.core import codecs, native
from viewgrain.core.arrays import Array, Colour, Size
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.native import BYTES
from viewgrain.core.undrawn import Drawing, Undrawn
from viewgrain.core.warp import Warp

# A JPEG is decoded at a reduced size only if that leaves this many decoded pixels per output pixel along each axis.
# The mean difference from a full decode is 0.3 grey levels at 2, and 1.2 at 1.
_OVERSAMPLING = 2
# For each EXIF orientation: whether to transpose the stored picture, then mirror x, then mirror y.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_TURNING = {native.Filter.BICUBIC: cv2.INTER_CUBIC, native.Filter.LANCZOS: cv2.INTER_LANCZOS4}
_WIDEST_TAPS = 4


@dataclass(slots=True, eq=False)
class _Decode:
    """One decode of a picture, shared by all the outputs that are drawn from it. `size` is upright."""

    picture: codecs.Picture
    size: Size
    orientation: int
    factor: int
    background: Colour | None
    error: Callable[[str, str], Exception]


class _Outputs(native.Job):
    __slots__ = ("decode",)
    decode: _Decode

    def source(self) -> native.Source | None:
        return self.decode.picture.colour_source(self, self.decode.factor)

    def task(self, source: native.Source) -> native.Task:
        return self.drawn_from(source, self.decode.background)

    def draw(self) -> None:
        decode = self.decode
        try:
            decode.picture.draw(self, decode.factor, decode.background)
        except Undecodable as fault:
            raise decode.error(str(fault), fault.remedy) from None


class _Resampled(Undrawn):
    __slots__ = ("_decode", "_warp")
    is_image = True

    def __init__(self, decode: _Decode, warp: Warp) -> None:
        self._decode, self._warp = decode, warp
        self.shape, self.dtype, self.colour_axis = (*warp.size, 3), BYTES, -1

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        warp = self._warp
        if warp.turns:
            drawing.add(self._turned(), target, levels)
        else:
            self._add_job(drawing, target, levels)
        for border in warp.borders:
            fill = border.fill if levels is None else levels[(0, 1, 2), border.fill]
            drawing.last.append(functools.partial(warp.paint, border, target, fill))

    def _add_job(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        warp, decode = self._warp, self._decode
        (canvas_height, canvas_width), (bottom, right), sx, sy, tx, ty, borders, filter, _, _ = warp
        if (job := drawing.files.get(key := (decode, filter or native.Filter.BILINEAR))) is None:
            job = drawing.files[key] = _Outputs(key[1])
            job.decode = decode
        left = top = 0
        if borders:
            left, top, right, bottom = warp.covered(*borders)
            if left == right or top == bottom:
                return
            target = target[top:bottom, left:right]
        (transposed, mirror_x, mirror_y), (height, width) = ORIENTATIONS[decode.orientation], decode.size
        x = _axis(left - tx, right - left, width / canvas_width / sx, width, mirror_x, decode.factor)
        y = _axis(top - ty, bottom - top, height / canvas_height / sy, height, mirror_y, decode.factor)
        if transposed:
            x, y, target = y, x, target.swapaxes(0, 1)
        if (equal := job.target_of(x, y, levels)) is None:
            job.add(x, y, target, levels)
        else:  # This comes before any border, which may be painted over either.
            drawing.last.insert(0, functools.partial(np.copyto, target, equal))

    def _turned(self) -> Array:
        """Shrinks what the output shows to the output's scale, which antialiases it, and then turns it."""
        warp, stored = self._warp, self._decode.size
        whole = Warp.resize(stored, warp.source).then(warp._replace(borders=()))
        width, height = (max(1, round(n * min(s, 1))) for n, s in zip(stored[::-1], whole.scales, strict=True))
        rest = Warp.resize((height, width), stored).then(whole)
        x0, y0, x1, y1 = map(math.floor, rest.inverse().box((0, 0, *warp.size[::-1])))
        x0, y0 = min(max(x0 - _WIDEST_TAPS, 0), width - 1), min(max(y0 - _WIDEST_TAPS, 0), height - 1)
        x1, y1 = max(min(x1 + _WIDEST_TAPS, width), x0 + 1), max(min(y1 + _WIDEST_TAPS, height), y0 + 1)
        cut = Warp((height, width), (y1 - y0, x1 - x0), tx=-x0, ty=-y0, filter=warp.filter)
        pixels = np.asarray(_Resampled(self._decode, Warp.resize(warp.source, cut.source).then(cut)))
        # OpenCV has the first pixel's centre at 0.
        centred = Warp(cut.size, cut.source, tx=x0 + 0.5, ty=y0 + 0.5).then(rest)
        matrix = centred.matrix()[:2] - [0, 0, 0.5]
        flags = _TURNING.get(warp.filter or native.Filter.BILINEAR, cv2.INTER_LINEAR)
        return cv2.warpAffine(pixels, matrix, warp.size[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _axis(offset: float, count: int, step: float, length: int, mirrored: bool, factor: int) -> native.Axis:
    """Returns the kernel's axis for `count` pixels that start at `offset * step`, in an upright side of `length`."""
    start = offset * step
    if mirrored:
        start, step = length - start, -step
    if step < 0:
        return (start + count * step) / factor, -step / factor, 0, count, True
    return start / factor, step / factor, 0, count, False


def plan(
    picture: codecs.Picture,
    orientation: int,
    background: Colour | None,
    warps: Sequence[Warp],
    error: Callable[[str, str], DataError],
) -> list[Undrawn]:
    """Plans one output for each of `warps` of the upright `picture`. The outputs share one decode.

    `error(cause, remedy)` builds the `DataError` that names the file.
    """
    height, width = size = picture.size[::-1] if orientation > 4 else picture.size
    step = math.inf if picture.factor(math.inf) > 1 else 0
    for warp in warps if step else ():
        across, down = warp.scales
        is_filtered = warp.filter != native.Filter.POINT
        step = min(step, width / warp.source[1] / across, height / warp.source[0] / down) if is_filtered else 0
    decode = _Decode(
        picture, size, orientation, picture.factor(step / _OVERSAMPLING + 1e-9) if step else 1, background, error
    )
    return [_Resampled(decode, warp) for warp in warps]
