"""Centre crops that match other libraries' bit for bit, for models that were trained or evaluated with those."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

import cv2
from grain.transforms import Map

from viewgrain.core.arrays import Size
from viewgrain.core.fields.image import Image
from viewgrain.core.native import Filter
from viewgrain.core.nesting import typed_in
from viewgrain.core.view import View
from viewgrain.core.warp import EPSILON, Warp
from viewgrain.transforms.arguments import Interpolation, as_filter, as_size, as_view, settle, typed_field
from viewgrain.transforms.geometry import covering


@dataclass(frozen=True)
class _ExactCrop(Map):
    size: int | Size

    def __post_init__(self) -> None:
        height, width = as_size(self.size)
        settle(self, size=height if height == width else (height, width))

    @property
    def _sides(self) -> Size:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    def _plan(self, pixels: Image) -> tuple[Image, Size, Filter, int, int]:
        """Returns the image to resize, the size and filter to resize it with, and the crop's top and left."""
        raise NotImplementedError

    def map(self, view: View) -> View:
        view = as_view(view, self)
        image = typed_field(view, "image", Image, self)
        if image.is_turned and len(typed_in(view.fields.values())) > 1:  # The others lie on the upright picture.
            image = Image(image.replace(pending=None, background=None).whole()).replace(pending=image.pending)
        image, mirrored = image.unturned()
        stored = image if type(image) is Image and not image.pending else Image(image.whole())
        pixels, resized, filter, top, left = self._plan(stored)
        height, width = self._sides
        crop = pixels.resized(resized, (left, top, left + width, top + height), filter)
        if mirrored:
            crop, left = cv2.flip(crop, 1), resized[1] - width - left
        cut = Warp.window(resized, (left, top, left + width, top + height), (height, width))
        return view.warped(Warp.resize(image.size, resized).then(cut)).amended(image=Image(crop))


@dataclass(frozen=True)
class AdmCrop(_ExactCrop):
    """Takes the `size` x `size` centre crop of ADM, DiT and MaskDiT, bit for bit.

    It halves the image with a box filter while the shorter side is at least twice `size`, resizes that side to `size`
    bicubically, and crops the centre. Like the original, it ignores the EXIF orientation and drops alpha. If `size` is
    (height, width), the side that has the least to spare takes the shorter one's place.

    It decodes `image` immediately. Other typed fields follow the geometry as usual, and if they lie on the upright
    picture, it stays upright. A pending horizontal flip, as from `xflip`, is applied to the finished crop.
    """

    def _plan(self, pixels: Image) -> tuple[Image, Size, Filter, int, int]:
        (height, width), (rows, columns) = pixels.size, self._sides
        while height >= 2 * rows and width >= 2 * columns:
            height, width = height // 2, width // 2
            pixels = Image(pixels.resized((height, width), (0, 0, width, height), Filter.BOX))
        height, width = covering((height, width), self._sides)
        return pixels, (height, width), Filter.BICUBIC, (height - rows) // 2, (width - columns) // 2


@dataclass(frozen=True)
class TorchvisionCrop(_ExactCrop):
    """Matches torchvision's `Resize` and `CenterCrop` on a Pillow image, and so timm's evaluation, bit for bit.

    It treats EXIF, alpha, other fields and a pending flip as `AdmCrop` does.

    Attributes:
        size: The crop's (height, width), or one number for a square.
        crop_fraction: timm's `crop_pct`. The shorter side is resized to `size / crop_fraction`, rounded down.
            For a rectangle, the picture is resized to cover that, as by timm's `ResizeKeepRatio`.
            For torchvision's weights, pass `crop_size / resize_size`, such as `224 / 232`.
        interpolation: "bilinear", "bicubic" or "lanczos".
    """

    _: KW_ONLY
    crop_fraction: float = 0.875
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be above 0 and at most 1; got {self.crop_fraction!r}.")

    def _plan(self, pixels: Image) -> tuple[Image, Size, Filter, int, int]:
        (height, width), (rows, columns) = pixels.size, self._sides
        least_height, least_width = (math.floor(side / self.crop_fraction + EPSILON) for side in self._sides)
        if rows == columns:  # torchvision rounds the longer side down, and timm's own resize to the nearest.
            height, width = (least_height * side // min(pixels.size) for side in pixels.size)
        else:
            ratio = min(height / least_height, width / least_width)
            height, width = round(height / ratio), round(width / ratio)
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        return pixels, (height, width), as_filter(self.interpolation), top, left
