"""Values that must not be blended."""

from __future__ import annotations

import numpy as np

from viewgrain.core import codecs, nearest
from viewgrain.core.arrays import Array
from viewgrain.core.fields.raster import Raster
from viewgrain.core.warp import Warp


class Mask(Raster):
    """Labels (H, W), or any values (H, W, C) that must not be blended.

    They are sampled by nearest neighbour and keep their dtype.

    Args:
        data: An array, an encoded image (a palette gives its indices), or a function that returns either.
        origin: Where the data comes from, for error messages.
    """

    KIND = "mask"

    def samples(self) -> Array:
        return self.decoding(self.picture().decode_labels)

    def sampled(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        labels = picture.decode_labels()
        return [self._padded(nearest.sampled(labels, warp), warp) for warp in warps]

    def _padded(self, labels: Array, warp: Warp) -> Array:
        for border in warp.borders if any(border.mask_fill for border in warp.borders) else ():
            fill = np.asarray(border.mask_fill).astype(labels.dtype)
            if labels.dtype.kind != "f" and fill != border.mask_fill:
                raise ValueError(f"mask_fill={border.mask_fill} does not fit a mask of {labels.dtype}.")
            left, top, right, bottom = warp.covered(border)
            labels[:top] = labels[bottom:] = labels[:, :left] = labels[:, right:] = fill
        return labels
