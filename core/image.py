"""Colour pictures: decoded as little as their geometry allows, and resampled once."""

from __future__ import annotations

import functools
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

_NOWHERE = (-(2**40),) * 4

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
        cuts, region, reduction = _plan(tuple(warps), picture.size, picture.orientation if self._exif else 1)
        patch = picture.decode_region(region, reduction)
        if patch.factor > 1:
            (left, top, right, bottom), factor = region, patch.factor
            region = left // factor, top // factor, -(-right // factor), -(-bottom // factor)
        copies: dict[object, Any] = {}
        if _channels(patch.samples) in (2, 4) and self._background is not None:
            # Most of a render is empty, and needs no arithmetic.
            patch, content = _composited(patch, region, self._background, max(cut.reach for cut in cuts))
            outputs = [cut.take_around(content, patch, self._background, copies) for cut in cuts]
        else:
            patch = patch.covering(region)
            patch = patch._replace(samples=_opaque_bytes(patch.samples))
            outputs = [cut.take(patch, copies) for cut in cuts]
        return [_framed(cut.turned(out), warp) for cut, out, warp in zip(cuts, outputs, warps, strict=True)]


@functools.lru_cache(maxsize=32)
def _plan(warps: tuple[Warp, ...], stored: Size, orientation: int) -> tuple[list[_Cut], codecs.Region, float]:
    """Each output's cut, the stored pixels that they read, and how much smaller those may be decoded."""
    cuts = [_Cut.plan(warp, stored[::-1] if orientation > 4 else stored, orientation) for warp in warps]
    (height, width), shown = stored, [cut for cut in cuts if cut.size != (0, 0)]
    if not shown:
        return cuts, (0, 0, 1, 1), math.inf
    lefts, tops, rights, bottoms, reductions = zip(*[(*cut.region(), cut.reduction) for cut in shown], strict=True)
    left, top = min(max(min(lefts), 0), width - 1), min(max(min(tops), 0), height - 1)
    right, bottom = max(min(max(rights), width), left + 1), max(min(max(bottoms), height), top + 1)
    return cuts, (left, top, right, bottom), min(reductions)


class _Cut(NamedTuple):
    """The part of the stored picture that an output shows. The small result is turned, not the picture."""

    box: Box
    size: Size
    transpose: bool
    mirror_x: bool
    mirror_y: bool
    reduction: float

    @classmethod
    def plan(cls, warp: Warp, upright: Size, orientation: int) -> _Cut:
        left, top, right, bottom = warp.covered(*warp.borders)
        if left == right or top == bottom:
            return cls((0, 0, 0, 0), (0, 0), False, False, False, math.inf)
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
        reduction = min(abs(step_x), abs(step_y)) / _OVERSAMPLING
        return cls(box, size, transpose, x0 > x1, y0 > y1, reduction + 1e-9)

    @property
    def reach(self) -> int:
        """How many stored pixels beyond its centre an output pixel reads, rounded up."""
        (x0, y0, x1, y1), (height, width) = self.box, self.size
        return math.ceil(max((x1 - x0) / width, (y1 - y0) / height, 1)) if width else 1

    def region(self) -> codecs.Region:
        """The box, and what the filter reads around it at any reduction."""
        (x0, y0, x1, y1), (height, width) = self.box, self.size
        x, y = 2 * resample.filter_reach(x1 - x0, width), 2 * resample.filter_reach(y1 - y0, height)
        return math.floor(x0) - x, math.floor(y0) - y, math.ceil(x1) + x, math.ceil(y1) + y

    def take(self, patch: codecs.Patch, copies: dict[object, Any]) -> Array:
        if self.size == (0, 0):
            return np.empty((0, 0, 3), np.uint8)
        (x0, y0, x1, y1), (pixels, left, top, factor) = self.box, patch
        box = x0 / factor - left, y0 / factor - top, x1 / factor - left, y1 / factor - top
        return resample.antialiased(pixels, box, self.size, copies)

    def take_around(
        self, content: codecs.Region, patch: codecs.Patch, background: Colour, copies: dict[object, Any]
    ) -> Array:
        """Resamples only the output pixels that `content` reaches."""
        (x0, y0, x1, y1), (height, width) = self.box, self.size
        if not width:
            return self.take(patch, copies)
        left, right, x0, x1 = _reached(x0, x1, width, content[0], content[2])
        top, bottom, y0, y1 = _reached(y0, y1, height, content[1], content[3])
        if (bottom - top, right - left) == self.size:
            return self.take(patch, copies)
        output = _filled(self.size, background)
        if left < right and top < bottom:
            box = x0 - patch.left, y0 - patch.top, x1 - patch.left, y1 - patch.top
            output[top:bottom, left:right] = resample.antialiased(
                patch.samples, box, (bottom - top, right - left), copies
            )
        return output

    def turned(self, output: Array) -> Array:
        """Upright RGB, in memory of its own."""
        if not output.size:
            return output
        if self.transpose:
            output = cv2.transpose(output)
        if self.mirror_x or self.mirror_y:
            output = cv2.flip(output, -1 if self.mirror_x and self.mirror_y else int(self.mirror_x))
        if output.ndim == 2:
            return cv2.cvtColor(output, cv2.COLOR_GRAY2RGB)
        if output.shape[2] == 4:
            return cv2.cvtColor(output, cv2.COLOR_RGBA2RGB)
        return output if output.base is None else output.copy()


def _reached(start: float, end: float, count: int, first: int, last: int) -> tuple[int, int, float, float]:
    """Of `count` pixels from `start` to `end`, those that read `first` to `last`; and where they start and end."""
    step = (end - start) / count
    low = max(math.floor((first - max(step, 1) - start) / step), 0)
    high = min(math.ceil((last + max(step, 1) - start) / step), count)
    return low, high, start + low * step, start + high * step


def _channels(samples: Array) -> int:
    channels: int = samples.shape[2] if samples.ndim == 3 else 1
    if samples.dtype.kind != "u" or samples.itemsize > 2 or samples.ndim > 3 or not 1 <= channels <= 4:
        raise Undecodable(
            f"a picture must be uint8 or uint16 with 1 to 4 channels last, not {samples.dtype} {samples.shape}"
        )
    return channels


def _opaque_bytes(samples: Array) -> Array:
    """uint8: grey (H, W), or three or four channels, of which the fourth is ignored."""
    if samples.itemsize == 2:
        samples = (samples >> 8).astype(np.uint8)
    return samples[..., 0] if samples.ndim == 3 and samples.shape[2] < 3 else samples


def _filled(size: Size, colour: Colour) -> Array:
    output = np.empty((*size, 4), np.uint8)
    output.view("<u4").fill(colour[0] | colour[1] << 8 | colour[2] << 16)
    return output


def _composited(
    patch: codecs.Patch, region: codecs.Region, background: Colour, reach: int
) -> tuple[codecs.Patch, codecs.Region]:
    """The box of `region` that is not transparent; and before that, the box and its surroundings over `background`.

    The box depends on the pixels alone, not on how much a codec left out, so every format gives the same result.
    """
    rgba, x, y, _ = patch.within(region)
    if rgba.itemsize == 2:
        rgba = (rgba >> 8).astype(np.uint8)
    if rgba.shape[2] == 2:
        rgba = rgba[..., [0, 0, 0, 1]]
    alpha = cv2.extractChannel(rgba, 3) if rgba.size else rgba[..., 3]
    left, top, width, height = cv2.boundingRect(alpha) if alpha.size else (0, 0, 0, 0)
    if not width:
        return codecs.Patch(np.empty((0, 0, 4), np.uint8)), _NOWHERE
    inner = slice(top, top + height), slice(left, left + width)
    behind = cv2.cvtColor(cv2.bitwise_not(alpha[inner]), cv2.COLOR_GRAY2RGBA)
    if background != WHITE:
        behind = cv2.transform(behind, np.diag(np.divide((*background, 0), 255)))

    x, y, margin = x + left, y + top, 3 * reach + 2
    left, top = max(x - margin, region[0]), max(y - margin, region[1])
    right, bottom = min(x + width + margin, region[2]), min(y + height + margin, region[3])
    canvas = _filled((bottom - top, right - left), background)
    target = canvas[y - top : y - top + height, x - left : x - left + width]
    cv2.add(cv2.cvtColor(rgba[inner], cv2.COLOR_RGBA2mRGBA), behind, dst=target)
    return codecs.Patch(canvas, left, top), (x, y, x + width, y + height)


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
