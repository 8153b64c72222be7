"""Resizes, crops, padding and flips. They only compose a pending affine; `Render` applies it."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from viewgrain.core.arrays import Colour, Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import first_of
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.image import Image
from viewgrain.core.following import followed
from viewgrain.core.nesting import SCALARS, typed_in
from viewgrain.core.tied import Tied
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import (
    Interpolation,
    as_colour,
    as_filter,
    as_integer,
    as_integers,
    as_range,
    as_size,
    as_views,
    require_probability,
    settle,
)
from viewgrain.transforms.draws import integer_up_to, log_uniform, uniform
from viewgrain.transforms.steps import BatchMap, Generators, RandomBatchMap


class Geometric:
    """A step whose whole effect is to warp each view."""


class FixedGeometric(Geometric, BatchMap):
    def _warp(self, size: Size) -> Warp:
        raise NotImplementedError

    def map_batch(self, batch: Batch) -> Batch:
        batch = as_views(batch, self)
        return batch.warped([self._warp(size) for size in batch.sizes()])


class RandomGeometric(Geometric, RandomBatchMap):
    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        raise NotImplementedError

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        batch = as_views(batch, self)
        return batch.warped([self._warp(size, rng) for size, rng in zip(batch.sizes(), rngs, strict=True)])


@dataclass(frozen=True)
class Sized:
    """The base of transforms that take a `size`: (height, width), or one number for a square."""

    size: int | Size

    def __post_init__(self) -> None:
        settle(self, size=as_size(self.size))

    @property
    def sides(self) -> Size:
        assert isinstance(self.size, tuple)
        return self.size

    def slack(self, size: Size) -> Size:
        """Returns how many more rows and columns a canvas of `size` has than the crop. Raises if it has fewer."""
        (height, width), (crop_height, crop_width) = size, self.sides
        if crop_height > height or crop_width > width:
            raise ValueError(
                f"{self} does not fit a view of height {height} and width {width}. "
                "Put ResizeShortestEdge or Pad(to=...) before it."
            )
        return height - crop_height, width - crop_width

    def crop(self, size: Size, top: int, left: int, height: int, width: int) -> Warp:
        """Returns the warp that stretches this box, on a canvas of `size`, to the transform's own size."""
        return Warp.window(size, (left, top, left + width, top + height), self.sides)


class Filtered:
    """A step that rescales. Its `interpolation` names one of Pillow's antialiased filters, and affects only images."""

    interpolation: Interpolation | None

    def filtered(self, warp: Warp) -> Warp:
        return warp if self.interpolation is None else warp._replace(filter=as_filter(self.interpolation))


@dataclass(frozen=True)
class Scaling(Sized, Filtered):
    _: KW_ONLY
    interpolation: Interpolation | None = None


@dataclass(frozen=True)
class Resize(Scaling, FixedGeometric):
    """Resizes a view to exactly `size`, changing its aspect ratio if need be.

    Attributes:
        size: (height, width), or one number for a square.
        interpolation: The antialiased filter for images: "bilinear", "bicubic" or "lanczos". By default it is the
            one that an earlier step named, or else "bilinear". Masks and depth take the nearest pixel.
    """

    def _warp(self, size: Size) -> Warp:
        return self.filtered(Warp.resize(size, self.sides))


@dataclass(frozen=True)
class ResizeShortestEdge(Filtered, FixedGeometric):
    """Resizes a view, keeping its aspect ratio, so that the shorter side is `size` pixels.

    The longer side is rounded to the nearest pixel. `interpolation` is as for `Resize`.
    """

    size: int
    _: KW_ONLY
    interpolation: Interpolation | None = None

    def __post_init__(self) -> None:
        settle(self, size=as_integer(self.size, 1, "a size: one positive integer"))

    def _warp(self, size: Size) -> Warp:
        height, width = size
        shortest = min(height, width)
        sides = round(height * self.size / shortest), round(width * self.size / shortest)
        return self.filtered(Warp.resize(size, sides))


@dataclass(frozen=True)
class ResizeToCover(Scaling, FixedGeometric):
    """Resizes a view, keeping its aspect ratio, to the smallest canvas that a crop of `size` fits in.

    `size` and `interpolation` are as for `Resize`.
    """

    def _warp(self, size: Size) -> Warp:
        return self.filtered(Warp.resize(size, covering(size, self.sides)))


def covering(size: Size, least: Size) -> Size:
    """Returns the smallest size with the aspect ratio of `size` that a crop of `least` fits in."""
    factor = max(least[0] / size[0], least[1] / size[1])
    return round(size[0] * factor), round(size[1] * factor)


@dataclass(frozen=True)
class Crop(Sized, FixedGeometric):
    """Crops a view to `size`, (height, width) or one number, starting at row `top` and column `left`."""

    _: KW_ONLY
    top: int
    left: int

    def __post_init__(self) -> None:
        super().__post_init__()
        top, left = as_integers((self.top, self.left), 2, 0, "top and left as integers from 0")
        settle(self, top=top, left=left)

    def _warp(self, size: Size) -> Warp:
        rows, columns = self.slack(size)
        if self.top > rows or self.left > columns:
            raise ValueError(f"{self} reaches outside a view of height {size[0]} and width {size[1]}.")
        return self.crop(size, self.top, self.left, *self.sides)


@dataclass(frozen=True)
class CenterCrop(Sized, FixedGeometric):
    """Crops the centre of a view to `size`, (height, width) or one number. The offsets are rounded down."""

    def _warp(self, size: Size) -> Warp:
        rows, columns = self.slack(size)
        return self.crop(size, rows // 2, columns // 2, *self.sides)


@dataclass(frozen=True)
class RandomCrop(Sized, RandomGeometric):
    """Crops a view to `size`, (height, width) or one number, at a uniformly drawn whole-pixel offset."""

    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        rows, columns = self.slack(size)
        return self.crop(size, integer_up_to(rows, rng), integer_up_to(columns, rng), *self.sides)


@dataclass(frozen=True)
class RandomResizedCrop(Scaling, RandomGeometric):
    """Crops a random box from a view and resizes it to `size`, with torchvision's distribution.

    Attributes:
        size: The output's (height, width), or one number for a square.
        interpolation: The antialiased filter for images: "bilinear", "bicubic" or "lanczos".
        scale: The range of the box's area as a fraction of the view's, drawn uniformly.
        ratio: The range of the box's width over its height, drawn log-uniformly. If none of ten draws fits, the box
            is the largest central one with a ratio in this range.

    >>> from viewgrain import transforms as T
    >>> source = vg.open(vg.sample_data("photos"))
    >>> ds = vg.stream(source, [T.RandomResizedCrop((48, 64), scale=(0.5, 1.0)), T.Render()])
    >>> ds[0]["image"].shape
    (48, 64, 3)
    """

    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, scale=as_range("scale", self.scale), ratio=as_range("ratio", self.ratio))

    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        height, width = size
        for _ in range(10):
            area, ratio = height * width * uniform(self.scale, rng), log_uniform(self.ratio, rng)
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                top, left = integer_up_to(height - h, rng), integer_up_to(width - w, rng)
                return self.filtered(self.crop(size, top, left, h, w))
        narrowest, widest = self.ratio
        h, w = max(1, min(height, round(width / narrowest))), max(1, min(width, round(height * widest)))
        return self.filtered(self.crop(size, (height - h) // 2, (width - w) // 2, h, w))


@dataclass(frozen=True)
class InceptionCrop(RandomResizedCrop):
    """A `RandomResizedCrop` with the distribution of TensorFlow and big_vision, which favours smaller boxes.

    The ratio is drawn uniformly. The height is then drawn uniformly among those that fit and give an area within
    `scale`. If none of a hundred draws fits, the box is the whole view.
    """

    _: KW_ONLY
    scale: tuple[float, float] = (0.05, 1.0)
    ratio: tuple[float, float] = (0.75, 1.33)

    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        height, width = size
        least, most = (share * height * width for share in self.scale)
        for _ in range(100):
            ratio = uniform(self.ratio, rng)
            tallest = min(round(math.sqrt(most / ratio)), math.ceil((width + 0.5) / ratio) - 1, height)
            shortest = min(round(math.sqrt(least / ratio)), tallest)
            h = shortest + integer_up_to(tallest - shortest, rng)
            area = h * round(h * ratio)
            h += (area < least) - (area > most)
            w = round(h * ratio)
            if least <= h * w <= most and 0 < h <= height and 0 < w <= width:
                # TensorFlow never takes the last offset.
                top, left = (integer_up_to(max(slack - 1, 0), rng) for slack in (height - h, width - w))
                return self.filtered(self.crop(size, top, left, h, w))
        return self.filtered(self.crop(size, 0, 0, height, width))


@dataclass(frozen=True)
class Pad(FixedGeometric):
    """Pads a view. Images are padded with `fill`, masks with their own fill, and depth and flow with 0.

    Attributes:
        margin: Pixels to add on every side, or (top, bottom, left, right).
        to: A minimum (height, width) to reach after that, by padding both sides equally. An odd pixel goes below or
            to the right.
        fill: A grey level or (r, g, b), from 0 to 255.
        mask_fill: A value for every `Mask`, in place of its own `fill`.
    """

    margin: int | tuple[int, int, int, int] = 0
    _: KW_ONLY
    to: int | Size = 1
    fill: int | Colour = 0
    mask_fill: float | None = None

    def __post_init__(self) -> None:
        margin = as_integers(self.margin, 4, 0, "a margin: one integer or (top, bottom, left, right), from 0")
        settle(self, margin=margin, to=as_size(self.to), fill=as_colour(self.fill))

    def _warp(self, size: Size) -> Warp:
        assert isinstance(self.margin, tuple)
        assert isinstance(self.to, tuple)
        assert isinstance(self.fill, tuple)
        top, bottom, left, right = self.margin
        height, width = size
        height, width = height + top + bottom, width + left + right
        padded = max(height, self.to[0]), max(width, self.to[1])
        top, left = top + (padded[0] - height) // 2, left + (padded[1] - width) // 2
        return Warp.window(size, (-left, -top, padded[1] - left, padded[0] - top), padded, self.fill, self.mask_fill)


@dataclass(frozen=True, kw_only=True)
class _Mirror(Geometric):
    direction: Literal["horizontal", "vertical"] = "horizontal"
    allow_posed: bool = False

    def _mirror(self, size: Size) -> Warp:
        return Warp.mirror(size) if self.direction == "horizontal" else Warp(size, size, sy=-1.0, ty=size[0])

    def _mirrored(self, view: View, wanted: bool) -> View:
        # Checked whether or not this draw flips, so that the mistake shows on the first sample.
        for name, value in view.fields.items():
            if type(value) is Image or type(value) in SCALARS or (type(value) is Tied and value.can_follow):
                continue
            if not self.allow_posed and any(isinstance(first_of(f), Camera) for f in typed_in([value])):
                raise ValueError(
                    "Flipping a view that has a camera gives a picture that no real camera takes. Leave the "
                    "flip out, or pass allow_posed=True to get a negative focal length in K."
                )
            if not (wanted or isinstance(value, Field)) and vars(self)["probability"]:
                followed(name, value, view.size, self._mirror(view.size))
        return view.warped(self._mirror(view.size)) if wanted else view


@dataclass(frozen=True, kw_only=True)
class Flip(_Mirror, BatchMap):
    """Mirrors a view.

    Attributes:
        direction: "horizontal" swaps left and right, and "vertical" top and bottom.
        allow_posed: Whether to accept a view with a `Camera`. Its pose is kept and a focal length turns negative,
            so points still project onto the right pixels. `MirrorWorld` keeps focal lengths positive.
    """

    def map_batch(self, batch: Batch) -> Batch:
        return as_views(batch, self).each(lambda view: self._mirrored(view, True))


@dataclass(frozen=True)
class RandomFlip(_Mirror, RandomBatchMap):
    """Mirrors a view with `probability`. `direction` and `allow_posed` are as for `Flip`."""

    probability: float = 0.5

    def __post_init__(self) -> None:
        require_probability(self.probability)

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        return as_views(batch, self).each(self._mirrored, [rng.random() < self.probability for rng in rngs])
