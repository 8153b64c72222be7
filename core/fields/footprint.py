"""Where a record's picture lies on the canvas."""

from __future__ import annotations

from typing import Any, NoReturn, Self

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.fields.field import Canvas, Field, Requests
from viewgrain.core.following import CannotFollow
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.undrawn import Computed
from viewgrain.core.warp import Warp


class Footprint(Field):
    """All the warps since it was added. It renders as `pixel_mask`, `original_size` and `original_from_image`."""

    KIND = "footprint"

    def __init__(self, warp: Warp) -> None:
        self.warp = warp

    def warped(self, warp: Warp) -> Self:
        return type(self)(self.warp.then(warp))

    def undistorted(self, undistortion: Undistortion) -> NoReturn:
        raise CannotFollow("No matrix undoes an undistortion. Put Undistort before AddFootprint.")

    def rendered(self, requests: Requests, canvas: Canvas) -> list[tuple[str, Any]]:
        outputs: list[tuple[str, Any]] = []
        for key, size in requests:
            warp = self.warp.then(Warp.resize(canvas.size, size)) if size else self.warp
            prefix = "" if key == "footprint" else f"{key}_"
            outputs += [
                (f"{prefix}pixel_mask", Computed(warp.size, bool, _paint, warp)),
                (f"{prefix}original_size", np.array(warp.source, np.int32)),
                (f"{prefix}original_from_image", warp.inverse().matrix().astype(np.float32)),
            ]
        return outputs

    def to_stored(self) -> NoReturn:
        raise TypeError("A footprint cannot be stored. Put Render() first, or leave AddFootprint out.")


def _paint(warp: Warp, target: Array) -> None:
    target.fill(True)
    for border in warp.borders:
        warp.paint(border, target, False)
