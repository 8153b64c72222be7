"""The pixel kernels: calls into the C library beside this file, which run with the GIL released.

`kernels.h` and `rasters.h` describe the structures that are packed here.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from viewgrain.core.arrays import Array, Colour, Region, Size

Axis: TypeAlias = tuple[float, float, int, int, bool]
"""(start, step, first, count, mirrored): output pixel i is centred at `start + (first + i + 0.5) * step`."""


class Filter(enum.IntEnum):
    BILINEAR = 0
    BICUBIC = 1
    LANCZOS = 2
    BOX = 3
    POINT = 4
    """Bilinear without antialiasing, and black beyond the picture, as `cv2.warpAffine` is."""


_SUPPORT = {Filter.BILINEAR: 1, Filter.BICUBIC: 2, Filter.LANCZOS: 3, Filter.BOX: 0.5, Filter.POINT: 1}

DONE, IRREGULAR, BLANKED, NO_MEMORY = range(4)
SAMPLES, JPEG, PNG, EXR, ZSTD = range(5)
BYTES, FLOATS = np.dtype(np.uint8), np.dtype(np.float32)

_JOB, _OUTPUT, _TASK = struct.Struct("Iiq"), struct.Struct("ddiiq ddiiq PP qqq"), struct.Struct("iiq")
_SOURCE, _SAMPLES = struct.Struct("q 6i 4i 4q"), struct.Struct("Pqq 4i")


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(Path(__file__).with_name("libkernels.so")))
    except OSError as error:
        raise ImportError(f"viewgrain's kernels are not built ({error}). Install it again with pip.") from None
    library.vg_run.argtypes, library.vg_run.restype = (ctypes.c_int, *[ctypes.c_void_p] * 3), None
    library.vg_decoded_bytes.argtypes, library.vg_decoded_bytes.restype = (ctypes.c_char_p,), ctypes.c_int64
    library.vg_decode.argtypes = (ctypes.c_void_p,) * 4
    library.vg_form.restype = ctypes.c_char_p
    return library


library = _load()

FORM: str = library.vg_form().decode()
"""The implementation of the kernels that runs on this processor: "avx512", "avx2" or "portable"."""
PORTABLE = False
"""Makes tasks decode and sample with the portable form, which tests compare with the fastest."""


class Source(NamedTuple):
    """What the kernels read: a file's bytes, or decoded samples.

    `rasters.h` explains `region` and `details`. `coverage` is for a file of float depth that is to be unblended: a
    whole RGBA picture of its size, whose task must come just before.
    """

    data: Any
    format: int
    size: Size
    channels: int
    dtype: np.dtype[Any]
    region: Region
    details: tuple[int, int, int, int] = 0, 0, 0, 0
    coverage: Source | None = None

    @classmethod
    def of(cls, samples: Array, left: int, top: int, size: Size) -> Source:
        """Returns a picture of `size` that is 0 outside `samples`, (H, W) or (H, W, C), at (left, top)."""
        height, width, channels = (*samples.shape, 1)[:3]
        if samples.ndim > 3 or samples.dtype.hasobject:
            raise ValueError(f"The kernels cannot read {samples.dtype} {samples.shape}.")
        if samples.strides[1] != channels * samples.itemsize or (
            channels > 1 and samples.strides[2] != samples.itemsize
        ):
            samples = np.ascontiguousarray(samples)
        region = left, top, left + width, top + height
        return cls(samples, SAMPLES, size, channels, samples.dtype, region, (samples.strides[0], 0, 0, 0))

    def packed(self) -> bytes:
        data, format, (height, width), channels, dtype, (left, top, right, bottom), details, _ = self
        if min(height, width) < 1 or (
            format == PNG and not (0 <= left < right <= width and 0 <= top < bottom <= height)
        ):
            raise ValueError(f"The kernels cannot read {self.region} in a picture of {self.size}.")
        shape = height, width, channels, dtype.itemsize
        return _SOURCE.pack(len(data), format, PORTABLE, *shape, left, top, right, bottom, *details)

    def decoded(self) -> tuple[Array, int, int] | None:
        """Returns a PNG's or EXR's nonzero samples with their left and top, or None if it is unusual or damaged."""
        packed, found = self.packed(), ctypes.create_string_buffer(_SAMPLES.size)
        buffer = np.empty(library.vg_decoded_bytes(packed), BYTES)
        if not is_done(library.vg_decode(packed, self.data, start := buffer.ctypes.data, found)):
            return None
        first, *strides, left, top, right, bottom = _SAMPLES.unpack(found)
        shape, strides = (bottom - top, right - left, self.channels), [*strides, self.dtype.itemsize]
        axes = 2 if self.channels == 1 else 3
        return np.ndarray(shape[:axes], self.dtype, buffer, first - start, strides[:axes]), left, top

    def task(self, outputs: bytes, samplings: int = 0, background: int = -1) -> Task:
        return self.packed() + _TASK.pack(samplings, background, self.coverage is not None) + outputs, self.data


Task: TypeAlias = tuple[bytes, Any]
"""A packed source with its outputs, and its data. The caller keeps the outputs' arrays alive."""


def run(tasks: Sequence[Task]) -> bytes:
    """Runs all the tasks with the GIL released once, and returns each one's status."""
    pointers, statuses = ctypes.c_char_p * len(tasks), ctypes.create_string_buffer(len(tasks))
    data = pointers(*[data if type(data) is bytes else data.ctypes.data for _, data in tasks])
    library.vg_run(len(tasks), pointers(*[packed for packed, _ in tasks]), data, statuses)
    return statuses.raw


def is_done(status: int) -> bool:
    if status == NO_MEMORY:
        raise MemoryError
    return status == DONE


def jpeg_source(data: bytes, factor: int, trusted: bool) -> Source:
    if factor not in (1, 2, 4, 8):
        raise ValueError(f"A JPEG is decoded 1, 2, 4 or 8 times smaller, not {factor}.")
    return Source(data, JPEG, (1, 1), 3, BYTES, (0, 0, 0, 0), (factor, trusted, 0, 0))


class Job:
    """The outputs to resample from one picture. The job keeps their arrays alive."""

    __slots__ = ("_filter", "_outputs", "_packed_outputs", "_portable")

    def __init__(self, filter: Filter = Filter.BILINEAR, *, portable: bool = False) -> None:
        self._filter, self._portable = filter, portable
        self._outputs: list[tuple[Axis, Axis, Array, Array | None]] = []
        self._packed_outputs = b""

    def add(self, x: Axis, y: Axis, target: Array, levels: Array | None = None) -> None:
        """Adds an output. `target` is (H, W, 3) with any strides: uint8, or float32 with a (3, 256) table `levels`."""
        _check(target, y[3], x[3], levels)
        y_stride, x_stride, channel_stride = target.strides
        addresses = target.ctypes.data, 0 if levels is None else levels.ctypes.data
        self._packed_outputs += _OUTPUT.pack(*x, *y, *addresses, x_stride, y_stride, channel_stride)
        self._outputs.append((x, y, target, levels))

    def target_of(self, x: Axis, y: Axis, levels: Array | None) -> Array | None:
        """Returns the target of an output that is the same as this one would be, if there is one."""
        for output in self._outputs:
            if output[0] == x and output[1] == y and output[3] is levels:
                return output[2]
        return None

    def region(self, size: Size) -> Region:
        """Returns a non-empty region of a picture of `size` that contains every pixel that the outputs read."""
        return _region(size, self._filter, *[output[:2] for output in self._outputs])

    def drawn_from(self, source: Source, background: Colour | None = None) -> Task:
        """Plans to draw the outputs from `source`, over `background` if it has alpha."""
        if source.dtype != BYTES or not 1 <= source.channels <= 4:
            raise ValueError(f"The kernels cannot take colours from {source.channels} channels of {source.dtype}.")
        colour = -1 if background is None else int(background[0]) | int(background[1]) << 8 | int(background[2]) << 16
        return source.task(
            _JOB.pack(self._filter, self._portable, len(self._outputs)) + self._packed_outputs, 0, colour
        )

    def draw_jpeg(self, data: bytes, factor: int, trusted: bool) -> int:
        """Draws the outputs from a file, and returns a status."""
        return run([self.drawn_from(jpeg_source(data, factor, trusted))])[0]

    def draw_patch(self, samples: Array, left: int, top: int, size: Size, background: Colour | None) -> None:
        """Draws the outputs from a picture of `size` that is 0 outside uint8 `samples` (H, W, C) at (left, top)."""
        is_done(run([self.drawn_from(Source.of(samples, left, top, size), background)])[0])


@functools.lru_cache(maxsize=64)  # Many datasets ask for the same one every time.
def _region(size: Size, filter: Filter, *outputs: tuple[Axis, Axis]) -> Region:
    if not outputs:
        return 0, 0, 1, 1
    (left, right), (top, bottom) = (_span([each[axis] for each in outputs], filter, size[1 - axis]) for axis in (0, 1))
    return left, top, right, bottom


def _span(axes: list[Axis], filter: Filter, length: int) -> tuple[int, int]:
    low, high = math.inf, -math.inf
    for start, step, first, count, _ in axes:
        reach = _SUPPORT[filter] * (1 if filter == Filter.POINT else max(step, 1)) - step / 2 + 1
        low, high = min(low, start + first * step - reach), max(high, start + (first + count) * step + reach)
    first = min(max(math.floor(low), 0), length - 1)
    return first, max(min(math.ceil(high), length), first + 1)


def _check(target: Array, height: int, width: int, levels: Array | None) -> None:
    dtype = np.uint8 if levels is None else np.float32
    if target.shape != (height, width, 3) or target.dtype.type is not dtype or not target.flags.writeable:
        raise ValueError(f"The kernels cannot write {height}x{width} pixels to {target.dtype} {target.shape}.")
    if levels is not None and not (levels.shape == (3, 256) and levels.dtype == dtype and levels.flags.c_contiguous):
        raise ValueError("The levels must be contiguous float32 of shape (3, 256).")
