"""Several pictures or masks on one canvas: a clip's frames, a scene's slots, or a batch of either."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from viewgrain.core import nearest
from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.image import Image
from viewgrain.core.raster import Raster, RasterData, _Stored
from viewgrain.core.warp import Warp


class Stack(Raster):
    """Planes (..., H, W, C) that all follow the same geometry, and keep their channels.

    Args:
        data: The values, a function that makes a new array of them, or their `compressed` form.
        shape: Their shape, so that it is known without reading them.
        blend: Antialias them like colour. Otherwise they are sampled by nearest centre.
        origin: Where the data comes from, for error messages.
    """

    KIND = "stack"

    def __init__(self, data: RasterData, shape: Sequence[int], blend: bool = False, *, origin: str = "") -> None:
        self._stored, self._shape, self._blend, self._origin = _Stored(data), tuple(shape), blend, origin

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape after the pending geometry."""
        return (*self._shape[:-3], *self.size, self._shape[-1])

    def _upright_size(self) -> Size:
        return self._shape[-3], self._shape[-2]

    def _samples(self) -> Array:
        data = self._stored._data  # Not `data()`, which would keep the array and so force a copy.
        if isinstance(data, bytes):
            return self._decoding(lambda: Zstd(data).decode()).reshape(self._shape)
        return np.asarray(data()) if callable(data) else data.copy()

    def compressed(self) -> bytes:
        """The planes after the pending geometry, one under another, as a zstd raster."""
        if self._pending is None and isinstance(data := self._stored._data, bytes):
            return data
        return Zstd.encode(self.render(self.size, [self.size])[0].reshape(-1, *self.shape[-2:]))

    def taken(self, numbers: Array) -> Self:
        """These entries of the first axis."""
        return self._with(_stored=_Stored(lambda: self._samples()[numbers]), _shape=(len(numbers), *self._shape[1:]))

    def _holding(self, data: RasterData, pending: Warp | None = None) -> Self:
        return self._with(_stored=_Stored(data), _shape=self.shape, _pending=pending)

    def _keep_in_memory(self, decoded: bool) -> None:
        if decoded or callable(self._stored._data):
            self._stored = _Stored(self._samples() if decoded else self._with(_pending=None).compressed())

    def render(self, canvas: Size, sizes: Sequence[Size]) -> list[Array]:
        samples, unmoved = self._samples(), Warp.resize(self._upright_size(), self._upright_size())
        warps = [self._then(Warp.resize(canvas, size)) for size in sizes]
        if warps == [unmoved]:
            return [samples]
        planes = samples.reshape(-1, *self._shape[-3:])
        moved = ((_blended if self._blend else _nearest)(planes, warp) for warp in warps)
        return [each.reshape(*self._shape[:-3], *each.shape[1:]) for each in moved]


def _blended(planes: Array, warp: Warp) -> Array:
    return np.stack([Image(p).warped(warp).render(warp.size, [warp.size])[0][..., : p.shape[-1]] for p in planes])


def _nearest(planes: Array, warp: Warp) -> Array:
    count, height, width, channels = planes.shape
    # Where each output pixel comes from, counted from 1, since 0 is what lies outside.
    places = nearest.sampled(np.arange(1, height * width + 1).reshape(height, width), warp)
    output: Array = planes.reshape(count, -1, channels).take(places - 1, axis=1)
    if not places.all():
        output[:, places == 0] = 0
    return output
