"""Fields that follow geometry: their base class, and the ones made of coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array
from viewgrain.core.warp import Warp


class Spatial:
    """A field that lies on its view's canvas. Not an ABC, whose `isinstance` is too slow for every field."""

    def warped(self, warp: Warp) -> Self:
        """This field on the canvas that `warp` leads to."""
        raise NotImplementedError


def frozen_floats(value: npt.ArrayLike, name: str, *last_axes: int) -> Array:
    """A read-only float64 copy of `value`, whose shape must end with `last_axes`."""
    array = np.array(value, np.float64)
    if array.shape == (0,):
        array = array.reshape(0, *last_axes)
    if array.shape[-len(last_axes) :] != last_axes:
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, last_axes))}), not {array.shape}.")
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False, init=False)
class Points(Spatial):
    """Positions (..., 2) as (x, y) in pixels. They keep their place when they leave the canvas."""

    xy: Array

    def __init__(self, xy: npt.ArrayLike) -> None:
        object.__setattr__(self, "xy", frozen_floats(xy, "Points", 2))

    def warped(self, warp: Warp) -> Self:
        return type(self)(warp.points(self.xy))


@dataclass(frozen=True, eq=False, init=False)
class Boxes(Spatial):
    """Boxes (..., 4) as (x0, y0, x1, y1) along pixel edges: the first pixel alone is (0, 0, 1, 1).

    Every geometric step clips them to its canvas. A box that leaves it keeps its row and has no area.
    """

    xyxy: Array

    def __init__(self, xyxy: npt.ArrayLike) -> None:
        object.__setattr__(self, "xyxy", frozen_floats(xyxy, "Boxes", 4))

    def warped(self, warp: Warp) -> Self:
        first, second = warp.points(self.xyxy[..., :2]), warp.points(self.xyxy[..., 2:])
        corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)
        return type(self)(corners.clip(0, warp.size[::-1] * 2))
