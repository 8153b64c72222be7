"""Nearest-neighbour sampling, for values that must not be blended: masks, depth and flow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core import native
from viewgrain.core.arrays import Array, Region, Size
from viewgrain.core.codecs.base import Patch
from viewgrain.core.native import FLOATS, rasters
from viewgrain.core.undrawn import Drawing, Undrawn
from viewgrain.core.warp import Warp

Conversion = tuple[rasters.Values, Sequence[float]]
_AS_STORED = rasters.Values.AS_STORED, (1, 0, 0, 1)


class Sampler(NamedTuple):
    """A stored raster of `size`.

    Attributes:
        decode: Gives the samples of a region.
        source: Gives the same as the kernels' own source, if there is one.
        conversion: Says what becomes of samples of a dtype under a warp.
        fill: What padding gets, unless its border has a `mask_fill`. With None it is always 0.
        look_up: The samples' dtype, and a function that writes into its second argument what they stand for.
    """

    size: Size
    decode: Callable[[Region], Patch]
    source: Callable[[Region], native.Source | None] = lambda _: None
    conversion: Callable[[np.dtype[Any], Warp], Conversion] = lambda *_: _AS_STORED
    fill: float | None = None
    look_up: tuple[np.dtype[Any], Callable[[Array, Array], object]] | None = None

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
        sampler, warp = self._sampler, self._warp
        if (outputs := drawing.files.get(key := id(sampler))) is None:
            outputs = drawing.files[key] = _Outputs(sampler)
        samples = target
        if sampler.look_up:
            dtype, write = sampler.look_up
            drawing.last.append(functools.partial(write, samples := np.empty(self.shape, dtype), target))
        outputs.warps.append(warp)
        outputs.targets.append(samples)
        own = sampler.fill
        fills = [0 if own is None else own if each.mask_fill is None else each.mask_fill for each in warp.borders]
        for border, fill in zip(warp.borders, fills, strict=True):
            if border.onward or sampler.look_up or any(fills):  # The kernels leave zeros outside an upright border.
                drawing.last.append(functools.partial(warp.paint, border, target, _fitted(fill, target.dtype)))


def _fitted(fill: float, dtype: np.dtype[Any]) -> Array:
    if (cast := np.asarray(fill).astype(dtype)) != fill and fill and dtype.kind != "f":
        raise ValueError(f"mask_fill={fill} does not fit a mask of {dtype}.")
    return cast


class _Outputs:
    __slots__ = ("sampler", "targets", "warps")

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.warps, self.targets = sampler, list[Warp](), list[Array]()

    def source(self) -> native.Source | None:
        return self.sampler.source(_rows_shown(self.sampler.size, *self.warps))

    def draw(self) -> None:
        samples, left, top = self.sampler.decode(_rows_shown(size := self.sampler.size, *self.warps))
        is_taken = samples.dtype == self.targets[0].dtype or samples.dtype in rasters.DEPTHS
        source = native.Source.of(samples if is_taken else samples.astype(FLOATS), left, top, size)
        native.is_done(native.run([self.task(source, samples.dtype)])[0])

    def task(self, source: native.Source, stored: np.dtype[Any] | None = None) -> native.Task:
        packed = b""
        for warp, target in zip(self.warps, self.targets, strict=True):
            _, _, sx, sy, tx, ty, borders, _, kx, ky = warp
            conversion = self.sampler.conversion(source.dtype if stored is None else stored, warp)
            packed += rasters.sampling(source, (sx, kx, tx, ky, sy, ty), warp.covered(*borders), target, *conversion)
        return source.task(packed, len(self.warps))


@functools.lru_cache(maxsize=64)  # A clip's frames all ask for the same.
def _rows_shown(size: Size, *warps: Warp) -> Region:
    (height, width), ends = size, list[float]()
    for warp in warps:
        ends += (0, height) if warp.turns else (-warp.ty / warp.sy, (warp.size[0] - warp.ty) / warp.sy)
    top = min(max(math.floor(min(ends)), 0), height - 1)
    return 0, top, width, max(min(math.ceil(max(ends)) + 1, height), top + 1)


def of_array(values: Array, **options: Any) -> Sampler:
    """Returns the sampler of `values`, (H, W) or (H, W, C)."""
    size = values.shape[0], values.shape[1]
    return Sampler(size, lambda _: Patch(values), lambda _: native.Source.of(values, 0, 0, size), **options)


def sampled(values: Array, warp: Warp) -> Array:
    """Returns `values`, (H, W) or (H, W, C), on the output canvas of `warp`."""
    return np.asarray(of_array(values).plans([warp], values.shape[2:], values.dtype)[0])
