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
from viewgrain.transforms.arguments import Interpolation, as_filter, as_integer, as_view, settle, typed_field


@dataclass(frozen=True)
class _ExactCrop(Map):
    size: int

    def __post_init__(self) -> None:
        settle(self, size=as_integer(self.size, 1, "a size: one positive integer"))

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
        crop = pixels.resized(resized, (left, top, left + self.size, top + self.size), filter)
        if mirrored:
            crop, left = cv2.flip(crop, 1), resized[1] - self.size - left
        cut = Warp.window(resized, (left, top, left + self.size, top + self.size), (self.size, self.size))
        return view.warped(Warp.resize(image.size, resized).then(cut)).amended(image=Image(crop))


@dataclass(frozen=True)
class AdmCrop(_ExactCrop):
    """Takes the `size` x `size` centre crop of ADM, DiT and MaskDiT, bit for bit.

    It halves the image with a box filter while the shorter side is at least twice `size`, resizes that side to `size`
    bicubically, and crops the centre. Like the original, it ignores the EXIF orientation and drops alpha.

    It decodes `image` immediately. Other typed fields follow the geometry as usual, and if they lie on the upright
    picture, it stays upright. A pending horizontal flip, as from `xflip`, is applied to the finished crop.
    """

    def _plan(self, pixels: Image) -> tuple[Image, Size, Filter, int, int]:
        height, width = pixels.size
        while min(height, width) >= 2 * self.size:
            height, width = height // 2, width // 2
            pixels = Image(pixels.resized((height, width), (0, 0, width, height), Filter.BOX))
        scale = self.size / min(height, width)
        height, width = round(height * scale), round(width * scale)
        return pixels, (height, width), Filter.BICUBIC, (height - self.size) // 2, (width - self.size) // 2


@dataclass(frozen=True)
class TorchvisionCrop(_ExactCrop):
    """Matches torchvision's `Resize` and `CenterCrop` on a Pillow image, and so timm's evaluation, bit for bit.

    It treats EXIF, alpha, other fields and a pending flip as `AdmCrop` does.

    Attributes:
        size: The side of the square crop, in pixels.
        crop_fraction: timm's `crop_pct`. The shorter side is resized to `size / crop_fraction`, rounded down.
            For torchvision's weights, pass `crop_size / resize_size`, such as `224 / 232`.
        interpolation: "bilinear", "bicubic" or "lanczos".
    """

    _: KW_ONLY
    crop_fraction: float = 0.875
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        as_filter(self.interpolation)
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be above 0 and at most 1; got {self.crop_fraction!r}.")

    def _plan(self, pixels: Image) -> tuple[Image, Size, Filter, int, int]:
        edge = math.floor(self.size / self.crop_fraction + EPSILON)
        height, width = (edge * side // min(pixels.size) for side in pixels.size)
        top, left = round((height - self.size) / 2), round((width - self.size) / 2)
        return pixels, (height, width), as_filter(self.interpolation), top, left
