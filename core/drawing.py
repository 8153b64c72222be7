"""Deferred rendering of pictures.

`Render` gives an `Undrawn`, which is a plan for an array. Normalising it or moving its channels only changes the plan.
Drawing it then decodes, resamples and writes the picture into the batch in one pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from viewgrain.core import codecs, native
from viewgrain.core.arrays import Array, Colour
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.errors import DataError, Undecodable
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
_BYTES, _FLOATS = np.dtype(np.uint8), np.dtype(np.float32)


@dataclass(slots=True, eq=False)
class _Decode:
    """One decode of a picture, shared by all the outputs that are drawn from it."""

    picture: codecs.Picture
    orientation: int
    factor: int
    background: Colour | None
    error: Callable[[str, str], Exception]


class Undrawn:
    """The plan for an RGB array that has not been decoded or resampled yet.

    Attributes:
        levels: A float32 (3, 256) look-up table with the output for each channel and byte value, or None for uint8.
    """

    __slots__ = ("_decode", "_warp", "channels_first", "dtype", "levels", "shape")

    def __init__(self, decode: _Decode, warp: Warp, levels: Array | None = None, channels_first: bool = False) -> None:
        self._decode, self._warp, self.levels, self.channels_first = decode, warp, levels, channels_first
        self.shape = (3, *warp.size) if channels_first else (*warp.size, 3)
        self.dtype = _BYTES if levels is None else _FLOATS

    @classmethod
    def of(cls, pixels: Array) -> Undrawn:
        """Wraps a copy of uint8 (H, W, 3) pixels, since a user's step may reuse the array for the next row."""
        picture = codecs.Pixels(pixels.copy())
        return cls(_Decode(picture, 1, 1, None, Undecodable), Warp(picture.size, picture.size))

    def with_levels(self, levels: Array) -> Undrawn:
        return Undrawn(self._decode, self._warp, levels, self.channels_first)

    def with_channels_first(self) -> Undrawn:
        return Undrawn(self._decode, self._warp, self.levels, True)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(drawn([self])[0], dtype)

    def _add_to(self, job: native.Job, target: Array) -> None:
        warp = self._warp
        if self.channels_first:
            target = target.transpose(1, 2, 0)
        left, top, (bottom, right) = 0, 0, warp.size
        if warp.borders:
            left, top, right, bottom = warp.covered(*warp.borders)
            self._paint_borders(target)
            if left == right or top == bottom:
                return
            target = target[top:bottom, left:right]
        x, y = self._axes(left, top, right, bottom)
        if self._decode.orientation > 4:
            x, y, target = y, x, target.swapaxes(0, 1)
        job.add(x, y, target, self.levels)

    def _axes(self, left: int, top: int, right: int, bottom: int) -> tuple[native.Axis, native.Axis]:
        """Returns where these output pixels lie in the stored picture, along the output's x and y."""
        ((canvas_height, canvas_width), _, sx, sy, tx, ty, _, _), decode = self._warp, self._decode
        transposed, mirror_x, mirror_y = ORIENTATIONS[decode.orientation]
        height, width = decode.picture.size[::-1] if transposed else decode.picture.size
        return (
            _axis(left - tx, right - left, width / canvas_width / sx, width, mirror_x, decode.factor),
            _axis(top - ty, bottom - top, height / canvas_height / sy, height, mirror_y, decode.factor),
        )

    def _paint_borders(self, target: Array) -> None:
        for border in self._warp.borders:
            x0, y0, x1, y1 = self._warp.covered(border)
            fill = border.fill if self.levels is None else self.levels[(0, 1, 2), border.fill]
            target[:y0] = target[y1:] = target[:, :x0] = target[:, x1:] = fill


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
    height, width = picture.size[::-1] if orientation > 4 else picture.size
    step = math.inf
    for warp in warps:
        step = min(step, abs(width / warp.source[1] / warp.sx), abs(height / warp.source[0] / warp.sy))
    decode = _Decode(picture, orientation, picture.factor(step / _OVERSAMPLING + 1e-9), background, error)
    return [Undrawn(decode, warp) for warp in warps]


_Targets = Sequence[tuple[Undrawn, Array]]


class Drawing:
    """Draws each picture into its target array. The constructor does the planning, and `run` the pixel work."""

    __slots__ = ("_calls", "_copies")

    def __init__(self, targets: _Targets) -> None:
        jobs: dict[tuple[_Decode, native.Filter], native.Job] = {}
        targets, self._copies = _distinct(targets) if len(targets) > 1 else (targets, ())
        for undrawn, target in targets:
            if (job := jobs.get(key := (undrawn._decode, undrawn._warp.filter or native.Filter.BILINEAR))) is None:
                job = jobs[key] = native.Job(key[1])
            undrawn._add_to(job, target)
        self._calls = []
        for (decode, _), job in jobs.items():
            self._calls.append((decode.picture.prepare(job, decode.factor, decode.background), decode))

    @property
    def held_bytes(self) -> int:
        """The size of the files and arrays that it holds until it has run."""
        return sum(decode.picture.held_bytes for _, decode in self._calls)

    def run(self) -> None:
        for call, decode in self._calls:
            try:
                call()
            except Undecodable as fault:
                raise decode.error(str(fault), fault.remedy) from None
        for target, equal in self._copies:
            target[...] = equal


def draw_column(pictures: Sequence[Undrawn], batch: Array, rows: Sequence[int]) -> list[tuple[int, Drawing]]:
    """Draws pictures that share a shape and a look-up table into these rows of `batch`.

    Regular JPEGs that need no padding or transposition are drawn here, in one call to the kernel and with far less
    Python. For every other row it returns (row, `Drawing`), which the caller must run.
    """
    first, files = pictures[0], []
    height, width = first._warp.size
    for picture, row in zip(pictures, rows, strict=True):
        decode, warp = picture._decode, picture._warp
        is_plain = decode.orientation <= 4 and not warp.borders and warp.filter == first._warp.filter
        if is_plain and type(jpeg := decode.picture) is Jpeg:
            files.append((jpeg.data, decode.factor, jpeg.trusted, row, *picture._axes(0, 0, width, height)))
    target = batch.transpose(0, 2, 3, 1) if first.channels_first else batch
    statuses = native.draw_jpegs(files, target, first.levels, first._warp.filter or native.Filter.BILINEAR)
    done = {file[3] for file, status in zip(files, statuses, strict=True) if status == native.DONE}
    return [(row, Drawing([(each, batch[row])])) for each, row in zip(pictures, rows, strict=True) if row not in done]


def _distinct(targets: _Targets) -> tuple[_Targets, Sequence[tuple[Array, Array]]]:
    """Returns the targets to draw, one per distinct picture, and a (target, original) pair for each duplicate."""
    firsts: dict[object, tuple[Undrawn, Array]] = {}
    copies = []
    for undrawn, target in targets:
        key = undrawn._decode, undrawn._warp, id(undrawn.levels), undrawn.channels_first
        if (equal := firsts.setdefault(key, (undrawn, target))[1]) is not target:
            copies.append((target, equal))
    return list(firsts.values()), copies


def drawn(sample: Any) -> Any:
    """Replaces each `Undrawn` in `sample`'s nested dicts and lists with its array, in place, and returns `sample`."""
    places, targets = list(_undrawn_in(sample)), []
    for holder, key, undrawn in places:
        holder[key] = np.empty(undrawn.shape, undrawn.dtype)
        targets.append((undrawn, holder[key]))
    if targets:
        Drawing(targets).run()
    return sample


def _undrawn_in(holder: Any) -> Iterator[tuple[Any, Any, Undrawn]]:
    for key, value in holder.items() if type(holder) is dict else enumerate(holder) if type(holder) is list else ():
        if type(value) is Undrawn:
            yield holder, key, value
        elif type(value) is dict or type(value) is list:
            yield from _undrawn_in(value)
