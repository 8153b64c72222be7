"""Values that must not be blended."""

from __future__ import annotations

from viewgrain.core import codecs, nearest
from viewgrain.core.arrays import Array
from viewgrain.core.fields.raster import Raster
from viewgrain.core.warp import Warp


class Mask(Raster):
    """Labels (H, W) or any values (H, W, C) that must not be blended. They keep their dtype.

    Args:
        data: An array, an encoded picture (a palette gives its indices), or a function that returns either.
        origin: Where the data comes from, for error messages.
    """

    KIND = "mask"

    def samples(self) -> Array:
        return self.decoding(self.picture().decode_labels)

    def sampled(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        labels = picture.decode_labels()
        return [nearest.sampled(labels, warp) for warp in warps]
