"""Nearest-neighbour sampling, for values that must not be blended: masks, depth and flow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Region, Size
from viewgrain.core.codecs.base import Patch
from viewgrain.core.native import rasters
from viewgrain.core.undrawn import Drawing, Undrawn
from viewgrain.core.warp import Warp


class Sampler(NamedTuple):
    """A stored raster of `size`. `decode(region)` gives its samples, and `write(patch, warp, target)` an output."""

    size: Size
    decode: Callable[[Region], Patch]
    write: Callable[[Patch, Warp, Array], None]

    def plans(self, warps: Sequence[Warp], channels: tuple[int, ...], dtype: np.dtype[Any]) -> list[Undrawn]:
        """Plans one output for each of `warps`, which start from the view's canvas. They share one decode."""
        return [_Sampled(self, from_stored(self.size, warp), channels, dtype) for warp in warps]


def from_stored(size: Size, warp: Warp) -> Warp:
    return warp if size == warp.source else Warp.resize(size, warp.source).then(warp)


class _Sampled(Undrawn):
    __slots__ = ("_sampler", "_warp")

    def __init__(self, sampler: Sampler, warp: Warp, channels: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._sampler, self._warp = sampler, warp
        self.shape, self.dtype, self.colour_axis = (*warp.size, *channels), dtype, None

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        if (outputs := drawing.first.get(key := id(self._sampler))) is None:
            outputs = drawing.first[key] = _Outputs(self._sampler, [])
        outputs.targets.append((self._warp, target))


class _Outputs(NamedTuple):
    sampler: Sampler
    targets: list[tuple[Warp, Array]]

    def __call__(self) -> None:
        size, decode, write = self.sampler
        firsts, patch = dict[Warp, Array](), decode(_rows_shown(size, *[warp for warp, _ in self.targets]))
        for warp, target in self.targets:
            if (first := firsts.setdefault(warp, target)) is target:
                write(patch, warp, target)
            else:
                target[...] = first


@functools.lru_cache(maxsize=64)  # A clip's frames all ask for the same.
def _rows_shown(size: Size, *warps: Warp) -> Region:
    (height, width), ends = size, list[float]()
    for warp in warps:
        ends += (0, height) if warp.turns else (-warp.ty / warp.sy, (warp.size[0] - warp.ty) / warp.sy)
    top = min(max(math.floor(min(ends)), 0), height - 1)
    return 0, top, width, max(min(math.ceil(max(ends)) + 1, height), top + 1)


def write(
    patch: Patch,
    warp: Warp,
    target: Array,
    values: rasters.Values = rasters.Values.AS_STORED,
    factors: Sequence[float] = (1, 0, 0, 1),
) -> None:
    """Gives each of the target's pixels the value under its centre, or 0. `warp` starts from the stored pixels."""
    size, _, sx, sy, tx, ty, borders, _, kx, ky = warp
    rasters.sample(
        patch.samples, patch[1:], size, (sx, kx, tx, ky, sy, ty), warp.covered(*borders), target, values, factors
    )
    for border in borders:
        if border.onward:
            warp.paint(border, target, 0)


def sampled(values: Array, warp: Warp) -> Array:
    """Returns `values`, (H, W) or (H, W, C), on the output canvas of `warp`."""
    output = np.empty((*warp.size, *values.shape[2:]), values.dtype)
    write(Patch(values), from_stored((values.shape[0], values.shape[1]), warp), output)
    return output
