"""Optical flow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cv2
import numpy as np

from viewgrain.core import codecs, nearest
from viewgrain.core.arrays import Array
from viewgrain.core.codecs.base import Patch
from viewgrain.core.errors import Undecodable
from viewgrain.core.fields.raster import Raster
from viewgrain.core.native import FLOATS
from viewgrain.core.native.rasters import Values
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.undrawn import Undrawn
from viewgrain.core.warp import Warp

_SAVI_LENGTHS_PER_DIAGONAL = 50


class Flow(Raster):
    """Each pixel's motion as (x, y) in pixels, rendered as float32 (H, W, 2).

    The point at `p` is at `p + flow` in the other frame. Like depth and masks, flow is sampled by nearest neighbour. A
    resize, flip or turn changes the vectors as if it were applied to both frames. Padding is 0.

    Args:
        data: An (H, W, 2) array in pixels of its own resolution, the bytes or local path of a Middlebury `.flo` file,
            or a function that returns bytes or an array.
        origin: Where the data comes from, for error messages.
    """

    KIND = "flow"
    is_blank = False
    """Whether its zeros stand for flow that was withheld, so that it must not be served without its mask."""

    def samples(self) -> Array:
        return self.decoding(lambda: _vectors(self.picture()))

    def undrawn(self, warps: Sequence[Warp]) -> list[Undrawn]:
        sampler = nearest.Sampler(self.picture().size, lambda _: Patch(self.samples()), conversion=_as_vectors)
        return sampler.plans(warps, (2,), FLOATS)

    def remapped(self, undistortion: Undistortion) -> Array:
        """Undistorts both ends of each vector, and then the grid that holds the vectors."""
        starts = np.indices(undistortion.size)[::-1].transpose(1, 2, 0) + 0.5
        ends = starts + self.on_canvas(undistortion.size)
        vectors = undistortion.points(ends) - undistortion.points(starts)
        return undistortion.pixels(vectors.astype(np.float32), blend=False)


def _as_vectors(_: object, warp: Warp) -> nearest.Conversion:
    return Values.VECTORS, (warp.sx, warp.kx, warp.ky, warp.sy)


def _vectors(picture: codecs.Picture) -> Array:
    samples = picture.decode()
    if samples.shape[2:] != (2,) or samples.dtype.kind in "bu":
        raise Undecodable(
            f"flow is signed numbers of shape (H, W, 2), and this is {samples.dtype} {samples.shape}",
            "Give vg.Flow a function that decodes it to (x, y) in pixels.",
        )
    return samples.astype(np.float32, copy=False)


def flow_to_rgb(flow: Array, full_length: float | None = None) -> Array:
    """Colours flow (..., H, W, 2) as SAVi does, giving uint8 (..., H, W, 3).

    No motion is white. The hue is red for down, green towards the upper right, and blue towards the upper left.

    Args:
        flow: A NumPy array of (x, y) in pixels.
        full_length: The length at which a colour is fully saturated. The default is a fiftieth of the diagonal.
    """
    flow = np.ascontiguousarray(flow, np.float32)
    if flow.ndim < 3 or flow.shape[-1] != 2:
        raise ValueError(f"flow must have shape (..., H, W, 2); got {flow.shape}.")
    full_length = full_length or math.hypot(*flow.shape[-3:-1]) / _SAVI_LENGTHS_PER_DIAGONAL
    rgb = np.empty((*flow.shape[:-1], 3), np.uint8)
    for frame in np.ndindex(flow.shape[:-3]):  # One frame at a time, so that the temporaries stay in the CPU cache.
        x, y = cv2.split(flow[frame])
        length, hue = cv2.cartToPolar(y, x, angleInDegrees=True)
        saturation = np.minimum(length / np.float32(full_length), 1, out=length)
        colours = cv2.cvtColor(cv2.merge([hue, saturation, np.ones_like(hue)]), cv2.COLOR_HSV2RGB)
        # TensorFlow multiplies by 255.5 and rounds down.
        cv2.convertScaleAbs(colours, rgb[frame], alpha=255.5, beta=-0.5 + 1e-4)
    return rgb
