"""Colour pictures. Only the part that the pending geometry needs is decoded, and it is resampled once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from viewgrain.core import native
from viewgrain.core.arrays import WHITE, Array, Colour, Region, Size
from viewgrain.core.drawing import ORIENTATIONS, plan
from viewgrain.core.fields.raster import Raster, RasterInput
from viewgrain.core.options import checked
from viewgrain.core.undrawn import Undrawn
from viewgrain.core.warp import Warp


@checked
class Image(Raster):
    """A colour image, rendered as RGB uint8 (H, W, 3).

    Args:
        data: An encoded image of any supported format, or its local path; a uint8 or uint16 array that is grey, RGB
            or RGBA; a Pillow image; or a function that returns bytes or an array.
        background: The colour behind transparent pixels. None ignores alpha.
        exif: Whether to apply the EXIF orientation. It is switched off if the image enters its first `View` beside a
            camera, mask, box or other spatial field, since a dataset's annotations describe the stored pixels.
        origin: Where the data comes from, for error messages.
    """

    KIND = "image"
    blend = True
    background: Colour | None
    exif: bool
    is_placed = False
    """Whether it has been in a view, which settled its orientation."""

    def __init__(
        self, data: RasterInput, *, background: Colour | None = WHITE, exif: bool = True, origin: str = ""
    ) -> None:
        super().__init__(data, origin=origin)
        self.background, self.exif = background, exif

    @classmethod
    def from_stored(cls, mirrored: Sequence[int] | None = None, **arguments: Any) -> Self:
        if arguments.get("background"):
            arguments["background"] = tuple(arguments["background"])
        image = super().from_stored(mirrored, **arguments)
        image.is_placed = True
        return image

    def settings(self) -> dict[str, Any]:
        return {"background": self.background, "exif": self.exif and self.decoding(self.stored.keeps_exif)}

    def as_stored(self) -> Self:
        """Returns the picture without its EXIF orientation, unless a warp of the upright picture is pending."""
        return self.replace(exif=False) if self.exif and self.pending is None else self

    @property
    def is_turned(self) -> bool:
        """Whether an EXIF orientation changes the stored pixels."""
        return self.exif and self.picture().orientation != 1

    def unturned(self) -> tuple[Self, bool]:
        """Returns the picture with EXIF orientation and alpha ignored, and whether its pending warp was only a flip.

        Such a flip is removed from the picture, for the caller to apply.
        """
        mirrored = self.is_only_mirrored
        picture = self.replace(pending=None) if mirrored else self
        return picture.as_stored().replace(background=None), mirrored

    def alpha(self) -> Array:
        """Returns the upright alpha channel from 0 to 255, without the pending geometry."""
        samples = self.samples()
        if samples.shape[2:] not in ((2,), (4,)):
            raise self.error("it has no alpha channel", "Take the mask from elsewhere.")
        alpha = samples[..., -1] >> 8 * (samples.itemsize - 1)
        transpose, mirror_x, mirror_y = ORIENTATIONS[self.picture().orientation if self.exif else 1]
        return np.asarray(alpha.T if transpose else alpha)[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]

    def upright_size(self) -> Size:
        picture = self.picture()
        return picture.size[::-1] if self.exif and picture.orientation > 4 else picture.size

    def undrawn(self, warps: Sequence[Warp]) -> list[Undrawn]:
        picture = self.picture()
        return plan(picture, picture.orientation if self.exif else 1, self.background, warps, self.error)

    def pixels(self, canvas: Size) -> Array:
        """Like `on_canvas`, but it may return the stored array itself, so the result must not be written to."""
        held = self.stored.given
        is_whole = type(self) is Image and self.pending is None
        if is_whole and isinstance(held, np.ndarray) and held.shape == (*canvas, 3) and held.dtype == np.uint8:
            return held
        return self.on_canvas(canvas)

    def resized(self, size: Size, window: Region, filter: native.Filter) -> Array:
        """Resizes the stored pixels to `size` exactly as Pillow 13 does, and returns `window` of the result."""
        picture, (left, top, right, bottom) = self.picture(), window
        height, width = picture.size
        # Pillow goes along x first, unless the height shrinks by over twice as much as the width.
        if width != size[1] and height - size[0] > max(0, 2 * (width - size[1])):
            squat = self.resized((size[0], width), (0, top, width, bottom), filter)
            return Image(squat).resized((bottom - top, size[1]), (left, 0, right, bottom - top), filter)
        pixels, job = np.empty((bottom - top, right - left, 3), np.uint8), native.Job(filter)
        job.add(
            (0, width / size[1], left, right - left, False), (0, height / size[0], top, bottom - top, False), pixels
        )
        self.decoding(picture.draw, job, 1, self.background)
        return pixels
