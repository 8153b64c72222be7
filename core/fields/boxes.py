"""Axis-aligned boxes on a canvas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.field import Field, frozen_floats
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.warp import Warp

_POINTS_PER_EDGE = 9
_CORNERS = np.array([[0, 1], [2, 1], [0, 3], [2, 3]])


@dataclass(frozen=True, eq=False, init=False)
class Boxes(Field):
    """Boxes (..., 4) as (x0, y0, x1, y1) in pixel edges, so the box around the first pixel is (0, 0, 1, 1).

    Every geometric transform clips them to the new canvas. A box that falls outside keeps its row, with zero area.
    After a rotation or shear it is the box around its corners.
    A box with x1 below x0, or y1 below y0, is refused.
    """

    KIND = "boxes"
    xyxy: Array

    def __init__(self, xyxy: npt.ArrayLike) -> None:
        corners = frozen_floats(xyxy, "Boxes", 4)
        if (is_reversed := (corners[..., 2:] < corners[..., :2]).any(axis=-1)).any():
            raise ValueError(
                f"The box {corners[is_reversed][0].tolist()} has its corners reversed. Boxes are (x0, y0, x1, y1): "
                "if these are (x, y, width, height), add x and y to the last two."
            )
        object.__setattr__(self, "xyxy", corners)

    @classmethod
    def from_stored(cls, **arguments: Any) -> Self:
        """Takes the corners in any order, so that whatever was stored can be read."""
        boxes = object.__new__(cls)
        object.__setattr__(boxes, "xyxy", frozen_floats(arguments["xyxy"], "Boxes", 4))
        return boxes

    def _between(self, low: Array, high: Array, size: Size) -> Self:
        return self.from_stored(xyxy=np.concatenate([low, high], axis=-1).clip(0, size[::-1] * 2))

    def warped(self, warp: Warp) -> Self:
        if not warp.turns:
            moved = self.xyxy * ((warp.sx, warp.sy) * 2) + (warp.tx, warp.ty) * 2
            first, second = moved[..., :2], moved[..., 2:]
            return self._between(np.minimum(first, second), np.maximum(first, second), warp.size)
        corners = warp.points(self.xyxy[..., _CORNERS])
        low = corners.min(axis=-2)  # An empty box stays so, though the box around its corners has an area.
        return self._between(low, np.where(has_area(self.xyxy)[..., None], corners.max(axis=-2), low), warp.size)

    def undistorted(self, undistortion: Undistortion) -> Self:
        """Returns the boxes around a grid of undistorted points, since straight edges become curves."""
        steps = np.stack(np.meshgrid(*[np.linspace(0, 1, _POINTS_PER_EDGE)] * 2), axis=-1).reshape(-1, 2)
        low, high = self.xyxy[..., None, :2], self.xyxy[..., None, 2:]
        moved = undistortion.points(low + (high - low) * steps)
        return self._between(moved.min(axis=-2), moved.max(axis=-2), undistortion.size)

    def arrays(self, key: str) -> dict[str, Array]:
        return {key: self.xyxy}

    def to_stored(self) -> dict[str, Any]:
        return {"xyxy": self.xyxy}


def has_area(xyxy: Array) -> Array:
    return np.asarray((xyxy[..., 2:] > xyxy[..., :2]).all(axis=-1))
