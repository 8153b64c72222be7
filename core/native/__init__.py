"""The pixel kernels: calls into the C library beside this file, which run with the GIL released.

`kernels.h` describes the structures that are packed here.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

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

_JOB, _OUTPUT, _PATCH = struct.Struct("Iiq"), struct.Struct("ddiiq ddiiq PP qqq"), struct.Struct("Pq8i")
_JPEG_OPTIONS, _FACTORS = struct.Struct("qii"), frozenset((1, 2, 4, 8))


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(Path(__file__).with_name("libkernels.so")))
    except OSError as error:
        raise ImportError(f"viewgrain's kernels are not built ({error}). Install it again with pip.") from None
    library.vg_draw_patch.argtypes = ctypes.c_char_p, ctypes.c_char_p
    library.vg_draw_jpegs.argtypes, library.vg_draw_jpegs.restype = (ctypes.c_int, *[ctypes.c_void_p] * 4), None
    library.vg_form.restype = ctypes.c_char_p
    return library


library = _load()

FORM: str = library.vg_form().decode()
"""The implementation of the kernels that runs on this processor: "avx512", "avx2" or "portable"."""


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

    def packed(self) -> bytes:
        return _JOB.pack(self._filter, self._portable, len(self._outputs)) + self._packed_outputs

    def draw_jpeg(self, data: bytes, factor: int, trusted: bool) -> int:
        """Draws the outputs from a file, and returns a status."""
        return draw_jpegs({self: (data, factor, trusted)})[0]

    def draw_patch(self, samples: Array, left: int, top: int, size: Size, background: Colour | None) -> None:
        """Draws the outputs from a picture of `size` that is 0 outside uint8 `samples` (H, W, C) at (left, top)."""
        height, width, channels = samples.shape
        if samples.dtype != np.uint8 or not 1 <= channels <= 4 or min(size) < 1:
            raise ValueError(f"The kernels cannot read {samples.dtype} {samples.shape} in a picture of {size}.")
        if samples.strides[1] != channels or (channels > 1 and samples.strides[2] != 1):
            samples = np.ascontiguousarray(samples)
        colour = -1 if background is None else int(background[0]) | int(background[1]) << 8 | int(background[2]) << 16
        box = left, top, left + width, top + height
        patch = _PATCH.pack(samples.ctypes.data, samples.strides[0], *box, size[1], size[0], channels, colour)
        if library.vg_draw_patch(self.packed(), patch) == NO_MEMORY:
            raise MemoryError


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


def draw_jpegs(files: Mapping[Job, tuple[bytes, int, bool]]) -> bytes:
    """Draws each job from its (data, factor, trusted), with the GIL released once. Returns each one's status."""
    if not files:
        return b""
    datas, factors, trusts = zip(*files.values(), strict=True)
    if not _FACTORS.issuperset(factors):
        raise ValueError(f"A JPEG is decoded 1, 2, 4 or 8 times smaller, not {factors}.")
    options = b"".join(map(_JPEG_OPTIONS.pack, map(len, datas), factors, trusts))
    pointers, statuses = ctypes.c_char_p * len(files), ctypes.create_string_buffer(len(files))
    library.vg_draw_jpegs(len(files), pointers(*map(Job.packed, files)), pointers(*datas), options, statuses)
    return statuses.raw


def _check(target: Array, height: int, width: int, levels: Array | None) -> None:
    dtype = np.uint8 if levels is None else np.float32
    if target.shape != (height, width, 3) or target.dtype.type is not dtype or not target.flags.writeable:
        raise ValueError(f"The kernels cannot write {height}x{width} pixels to {target.dtype} {target.shape}.")
    if levels is not None and not (levels.shape == (3, 256) and levels.dtype == dtype and levels.flags.c_contiguous):
        raise ValueError("The levels must be contiguous float32 of shape (3, 256).")
