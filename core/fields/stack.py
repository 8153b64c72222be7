"""Several pictures or masks on one canvas: a clip's frames, a scene's slots, or a batch of either."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from viewgrain.core import memory, nearest
from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster, RasterData, Stored
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.undrawn import Computed, Drawing, Undrawn
from viewgrain.core.warp import Warp


class Stack(Raster):
    """Planes (..., H, W, C) that all follow the same geometry, and keep their channels.

    Args:
        data: An array, a function that returns a new array on each call, or the bytes from `compressed`.
        shape: The array's shape, so that it is known without reading the data.
        blend: Whether to antialias the planes like colour. Otherwise they are sampled by nearest neighbour.
        origin: Where the data comes from, for error messages.
    """

    KIND = "stack"

    def __init__(self, data: RasterData, shape: Sequence[int], blend: bool = False, *, origin: str = "") -> None:
        self.stored, self._shape, self.blend, self.origin = Stored(data), tuple(shape), blend, origin

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape after the pending geometry."""
        return (*self._shape[:-3], *self.size, self._shape[-1])

    def upright_size(self) -> Size:
        return self._shape[-3], self._shape[-2]

    def samples(self) -> Array:
        data = self.stored.given  # Not `data()`, which would keep the array and so force a copy.
        if isinstance(data, bytes):
            return self.decoding(lambda: Zstd(data).decode()).reshape(self._shape)
        return np.asarray(data()) if callable(data) else data.copy()

    def compressed(self) -> bytes:
        """Returns the planes after the pending geometry, joined vertically and encoded as one zstd raster."""
        if self.pending is None and isinstance(data := self.stored.given, bytes):
            return data
        return Zstd.encode(self.whole().reshape(-1, *self.shape[-2:]))

    def taken(self, numbers: Array) -> Self:
        """Returns a stack of these entries of the first axis."""
        return self.replace(stored=Stored(lambda: self.samples()[numbers]), _shape=(len(numbers), *self._shape[1:]))

    def holding(self, data: RasterData, pending: Warp | None = None) -> Self:
        return self.replace(stored=Stored(data), _shape=self.shape, pending=pending)

    def keep_in_memory(self, decoded: bool) -> None:
        if decoded or callable(self.stored.given):
            self.stored = Stored(self.samples() if decoded else self.replace(pending=None).compressed())

    def undistorted(self, undistortion: Undistortion) -> Self:
        shape = (*self._shape[:-3], *undistortion.size, self._shape[-1])
        return super().undistorted(undistortion).replace(_shape=shape)

    def remapped(self, undistortion: Undistortion) -> Array:
        stack = self.on_canvas(undistortion.size)
        planes = stack.reshape(-1, *stack.shape[-3:])
        return np.stack([undistortion.pixels(plane, self.blend) for plane in planes]).reshape(stack.shape)

    def stored_with_geometry(self) -> dict[str, Any]:
        return {"data": self.compressed(), "shape": self.shape, "blend": self.blend}

    def to_stored(self) -> dict[str, Any]:
        return super().to_stored() if self.is_only_mirrored else self.stored_with_geometry()

    def warps(self, canvas: Size, sizes: Sequence[Size]) -> list[Warp]:
        return [self.then(Warp.resize(canvas, size)) for size in sizes]

    def undrawn(self, warps: Sequence[Warp]) -> list[Undrawn]:
        samples, (*leading, height, width, channels) = self.samples(), self._shape
        write = _blend if self.blend else _sample
        return [
            Computed((*leading, *warp.size, channels), samples.dtype, write, samples, warp)
            if warp != Warp((height, width), (height, width))
            else Computed(self._shape, samples.dtype, memory.copy, samples)
            for warp in warps
        ]


def _blend(planes: Array, warp: Warp, target: Array) -> None:
    for place in np.ndindex(planes.shape[:-3]):
        target[place] = Image(planes[place]).warped(warp).on_canvas(warp.size)[..., : planes.shape[-1]]


def _sample(planes: Array, warp: Warp, target: Array) -> None:
    drawing = Drawing()
    for place in np.ndindex(planes.shape[:-3]):
        drawing.add(nearest.of_array(planes[place]).plans([warp], planes.shape[-1:], planes.dtype)[0], target[place])
    drawing.run()
