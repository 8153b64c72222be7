"""Positions on a canvas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy.typing as npt

from viewgrain.core.arrays import Array
from viewgrain.core.fields.field import Field, frozen_floats
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.warp import Warp


@dataclass(frozen=True, eq=False, init=False)
class Points(Field):
    """Positions (..., 2) as (x, y) in pixels. Points that fall outside the canvas are neither clipped nor dropped."""

    KIND = "points"
    xy: Array

    def __init__(self, xy: npt.ArrayLike) -> None:
        object.__setattr__(self, "xy", frozen_floats(xy, "Points", 2))

    def warped(self, warp: Warp) -> Self:
        return type(self)(warp.points(self.xy))

    def undistorted(self, undistortion: Undistortion) -> Self:
        return type(self)(undistortion.points(self.xy))

    def arrays(self, key: str) -> dict[str, Array]:
        return {key: self.xy}

    def to_stored(self) -> dict[str, Any]:
        return {"xy": self.xy}
