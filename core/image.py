"""Colour pictures: decoded as little as their geometry allows, and resampled once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from viewgrain.core import native
from viewgrain.core.arrays import WHITE, Array, Colour, Region, Size
from viewgrain.core.drawing import TURNS, Undrawn, drawn, plan
from viewgrain.core.raster import Raster, RasterData
from viewgrain.core.warp import Warp


class Image(Raster):
    """A colour picture, rendered as RGB uint8 (H, W, 3).

    Args:
        data: An encoded picture of any supported format; a uint8 or uint16 array that is grey, RGB or
            RGBA; or a function that returns either.
        background: The colour behind transparent pixels. None ignores alpha.
        exif: Whether to apply the EXIF orientation. A `View` switches this off when a camera, mask, box
            or other spatial field goes with the picture, since those describe the stored pixels.
        origin: Where the data comes from, for error messages.
    """

    KIND = "image"

    def __init__(
        self, data: RasterData, *, background: Colour | None = WHITE, exif: bool = True, origin: str = ""
    ) -> None:
        super().__init__(data, origin=origin)
        self._background, self._exif = background, exif

    @property
    def background(self) -> Colour | None:
        return self._background

    @property
    def exif(self) -> bool:
        return self._exif

    def _as_stored(self) -> Self:
        """Without the EXIF orientation, unless geometry was already composed on the upright picture."""
        return self._with(_exif=False) if self._exif and self._pending is None else self

    def _unturned(self) -> tuple[Self, bool]:
        """As stored, with no EXIF orientation and no alpha; and whether a mirror, and only that, was pending."""
        mirrored = self._is_only_mirrored
        picture = self._with(_pending=None) if mirrored else self
        return picture._as_stored()._with(_background=None), mirrored

    def _alpha(self) -> Array:
        """The upright opacity from 0 to 255, at the stored size."""
        samples = self._samples()
        if samples.shape[2:] not in ((2,), (4,)):
            raise self._error("it has no alpha channel", "Take the mask from elsewhere.")
        alpha = samples[..., -1] >> 8 * (samples.itemsize - 1)
        transpose, mirror_x, mirror_y = TURNS[self._picture().orientation if self._exif else 1]
        return np.asarray(alpha.T if transpose else alpha)[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]

    def _upright_size(self) -> Size:
        picture = self._picture()
        return picture.size[::-1] if self._exif and picture.orientation > 4 else picture.size

    def _undrawn(self, canvas: Size, sizes: Sequence[Size]) -> list[Undrawn]:
        """What `render` gives, before any pixel is made."""
        return self._planned(self._warps(canvas, sizes))

    def _planned(self, warps: Sequence[Warp]) -> list[Undrawn]:
        """The upright stored picture after each of `warps`."""
        picture = self._picture()
        return plan(picture, picture.orientation if self._exif else 1, self._background, warps, self._error)

    def render(self, canvas: Size, sizes: Sequence[Size]) -> list[Array]:
        arrays: list[Array] = drawn(self._undrawn(canvas, sizes))
        return arrays

    def _resized(self, size: Size, window: Region, filter: native.Filter) -> Array:
        """`window` of what Pillow 13 gives when it resizes the stored pixels to `size`, to the last bit."""
        picture, (left, top, right, bottom) = self._picture(), window
        height, width = picture.size
        # Pillow goes along x first, unless the height shrinks by over twice as much as the width.
        if width != size[1] and height - size[0] > max(0, 2 * (width - size[1])):
            squat = self._resized((size[0], width), (0, top, width, bottom), filter)
            return Image(squat)._resized((bottom - top, size[1]), (left, 0, right, bottom - top), filter)
        pixels, job = np.empty((bottom - top, right - left, 3), np.uint8), native.Job(filter)
        job.add(
            (0, width / size[1], left, right - left, False), (0, height / size[0], top, bottom - top, False), pixels
        )
        self._decoding(picture.prepare(job, 1, self._background))
        return pixels
