"""Colour pictures: decoded as little as their geometry allows, and resampled once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from viewgrain.core import codecs, resample
from viewgrain.core.arrays import WHITE, Array, Box, Colour, Size
from viewgrain.core.errors import Undecodable
from viewgrain.core.raster import Raster, RasterData
from viewgrain.core.warp import Warp

# A JPEG is decoded smaller only while that leaves this many decoded pixels to an output pixel. At 2 the
# result is within 0.3 grey levels of a full decode on average; at 1 it is 1.2 away.
_OVERSAMPLING = 2

# EXIF orientation: whether to transpose the stored picture, then mirror x, then mirror y.
_TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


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
        transpose, mirror_x, mirror_y = _TURNS[self._picture().orientation if self._exif else 1]
        return np.asarray(alpha.T if transpose else alpha)[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]

    def _upright_size(self) -> Size:
        picture = self._picture()
        return picture.size[::-1] if self._exif and picture.orientation > 4 else picture.size

    def _render(self, picture: codecs.Picture, warps: list[Warp]) -> list[Array]:
        orientation = picture.orientation if self._exif else 1
        cuts = [_Cut.plan(warp, self._upright_size(), orientation) for warp in warps]
        samples, factor = picture.decode_part(max(c.rows for c in cuts), min(c.reduction for c in cuts))
        pixels = _opaque_bytes(samples, self._background)
        copies: dict[object, Any] = {}
        return [_framed(cut.take(pixels, factor, copies), warp) for cut, warp in zip(cuts, warps, strict=True)]


class _Cut(NamedTuple):
    """The part of the stored picture that an output shows. The small result is turned, not the picture."""

    box: Box
    size: Size
    transpose: bool
    mirror_x: bool
    mirror_y: bool
    rows: int
    reduction: float

    @classmethod
    def plan(cls, warp: Warp, upright: Size, orientation: int) -> _Cut:
        left, top, right, bottom = warp.covered(*warp.borders)
        if left == right or top == bottom:
            return cls((0, 0, 0, 0), (0, 0), False, False, False, 1, math.inf)
        (height, width), size = upright, (bottom - top, right - left)
        step_x, step_y = width / warp.source[1] / warp.sx, height / warp.source[0] / warp.sy
        x0, x1 = (left - warp.tx) * step_x, (right - warp.tx) * step_x
        y0, y1 = (top - warp.ty) * step_y, (bottom - warp.ty) * step_y
        transpose, mirror_x, mirror_y = _TURNS[orientation]
        if mirror_x:
            x0, x1 = width - x0, width - x1
        if mirror_y:
            y0, y1 = height - y0, height - y1
        box = min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)
        if transpose:
            box, size = (box[1], box[0], box[3], box[2]), size[::-1]
        rows = math.ceil(box[3]) + 2 * resample.filter_reach(box[3] - box[1], size[0])
        reduction = min(abs(step_x), abs(step_y)) / _OVERSAMPLING
        return cls(box, size, transpose, x0 > x1, y0 > y1, rows, reduction + 1e-9)

    def take(self, pixels: Array, factor: int, copies: dict[object, Any]) -> Array:
        if self.size == (0, 0):
            return np.empty((0, 0, 3), np.uint8)
        x0, y0, x1, y1 = self.box
        output = resample.antialiased(pixels, (x0 / factor, y0 / factor, x1 / factor, y1 / factor), self.size, copies)
        if self.transpose:
            output = cv2.transpose(output)
        if self.mirror_x or self.mirror_y:
            output = cv2.flip(output, -1 if self.mirror_x and self.mirror_y else int(self.mirror_x))
        if output.ndim == 2:
            return cv2.cvtColor(output, cv2.COLOR_GRAY2RGB)
        return output if output.base is None else output.copy()


def _opaque_bytes(samples: Array, background: Colour | None) -> Array:
    """Grey (H, W) or RGB (H, W, 3) uint8, from samples of any depth and channel count."""
    channels = samples.shape[2] if samples.ndim == 3 else 1
    if samples.dtype.kind != "u" or samples.itemsize > 2 or samples.ndim > 3 or not 1 <= channels <= 4:
        raise Undecodable(
            f"a picture must be uint8 or uint16 with 1 to 4 channels last, not {samples.dtype} {samples.shape}"
        )
    if samples.itemsize == 2:
        samples = (samples >> 8).astype(np.uint8)
    if channels == 1:
        return samples.reshape(samples.shape[:2])
    if channels == 3:
        return samples
    rgba = samples if channels == 4 else samples[..., [0, 0, 0, 1]]
    if background is None:
        return cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    return _composited(rgba, background)


def _composited(rgba: Array, background: Colour) -> Array:
    alpha = cv2.extractChannel(rgba, 3)
    left, top, width, height = cv2.boundingRect(alpha)  # Most of a render is empty, and needs no arithmetic.
    output = np.empty((*alpha.shape, 3), np.uint8)
    output[0] = background
    output[1:] = output[0].copy()
    if width:
        region = slice(top, top + height), slice(left, left + width)
        front = cv2.cvtColor(cv2.cvtColor(rgba[region], cv2.COLOR_RGBA2mRGBA), cv2.COLOR_RGBA2RGB)
        behind = cv2.cvtColor(cv2.bitwise_not(alpha[region]), cv2.COLOR_GRAY2RGB)
        if background != WHITE:
            behind = cv2.transform(behind, np.diag(np.divide(background, 255)))
        output[region] = cv2.add(front, behind)
    return output


def _framed(content: Array, warp: Warp) -> Array:
    """`content` inside the borders that padding left around it."""
    if content.shape[:2] == warp.size:
        return content
    output = np.empty((*warp.size, 3), np.uint8)
    x0, y0, x1, y1 = warp.covered(*warp.borders)
    if content.size:
        output[y0:y1, x0:x1] = content
    for border in warp.borders:
        x0, y0, x1, y1 = warp.covered(border)
        output[:y0] = output[y1:] = output[:, :x0] = output[:, x1:] = border.fill
    return output
