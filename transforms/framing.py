"""The resizes, crops and padding of detection and segmentation, which leave the picture at the top left."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from viewgrain.core.arrays import Colour, Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.footprint import Footprint
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_colour, as_range, as_size, as_views, settle
from viewgrain.transforms.draws import integer_up_to, uniform
from viewgrain.transforms.geometry import FixedGeometric, RandomGeometric, Scaling, Sized
from viewgrain.transforms.steps import BatchMap


@dataclass(frozen=True)
class _Fitting(Scaling):
    _: KW_ONLY
    either_way: bool = False

    def fitted(self, size: Size, times: float = 1) -> Warp:
        pairs = zip(*map(sorted if self.either_way else list, (self.sides, size)), strict=True)
        return self.filtered(_scaled(size, times * min(most / side for most, side in pairs)))


def _scaled(size: Size, factor: float) -> Warp:
    return Warp.resize(size, (max(1, round(size[0] * factor)), max(1, round(size[1] * factor))))


@dataclass(frozen=True)
class ResizeToFit(_Fitting, FixedGeometric):
    """Resizes a view, keeping its aspect ratio, to the largest canvas that fits inside `size`.

    Attributes:
        size: (height, width), or one number for a square.
        either_way: Fits the longer side to the larger number, and the shorter to the smaller, as DETR's (800, 1333).
        interpolation: As for `Resize`.
    """

    def _warp(self, size: Size) -> Warp:
        return self.fitted(size)


@dataclass(frozen=True)
class ScaleJitter(_Fitting, RandomGeometric):
    """A `ResizeToFit` inside `size` times a factor, which is drawn uniformly from the range `scale`."""

    _: KW_ONLY
    scale: tuple[float, float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, scale=as_range("scale", self.scale))

    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        return self.fitted(size, uniform(self.scale, rng))


@dataclass(frozen=True)
class DetrResize(Scaling, RandomGeometric):
    """DETR's scales and crops, for a canvas of `size`. Its numbers are for 1333, and shrink with the longer side.

    Half of the pictures are first cropped: with the shorter side at 400, 500 or 600, to sides from 384 to 600. The
    shorter side then becomes one of 480, 512 and so on up to 800, or less if the picture would not fit inside `size`.

    Attributes:
        size: (height, width), or one number for a square.
        random: False is for evaluation, which takes the whole picture at 800.
        interpolation: As for `Resize`.
    """

    _: KW_ONLY
    random: bool = True

    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        crop = Warp(size, size)
        if self.random and rng.random() < 0.5:
            crop = _scaled(size, (400 + 100 * integer_up_to(2, rng)) / min(size))
            height, width = (384 + integer_up_to(min(side, 600) - 384, rng) for side in crop.size)
            crop = crop.then(random_window(crop.size, (height, width), rng))
        shorter = (480 + 32 * integer_up_to(10, rng) if self.random else 800) * max(self.sides) / 1333
        height, width = crop.size
        factor = min(shorter / min(height, width), self.sides[0] / height, self.sides[1] / width)
        return self.filtered(crop.then(_scaled(crop.size, factor)))


@dataclass(frozen=True)
class RandomCropAtMost(Sized, RandomGeometric):
    """A `RandomCrop` that leaves a side as it is if that is shorter than in `size`."""

    def _warp(self, size: Size, rng: np.random.Generator) -> Warp:
        return random_window(size, self.sides, rng)


def random_window(size: Size, most: Size, rng: np.random.Generator) -> Warp:
    sides = min(size[0], most[0]), min(size[1], most[1])
    top, left = integer_up_to(size[0] - sides[0], rng), integer_up_to(size[1] - sides[1], rng)
    return Warp(size, sides, tx=-left, ty=-top)


@dataclass(frozen=True)
class PadTo(Sized, FixedGeometric):
    """Pads a view at the bottom and the right, so that coordinates stay as they are.

    Attributes:
        size: The least (height, width), or one number for a square.
        multiple: Each side is then rounded up to a multiple of this: one number, or (height, width).
        fill: A grey level or (r, g, b).
        mask_fill: As for `Pad`.
    """

    size: int | Size = 1
    _: KW_ONLY
    multiple: int | Size = 1
    fill: int | Colour = 0
    mask_fill: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, multiple=as_size(self.multiple), fill=as_colour(self.fill))

    def _warp(self, size: Size) -> Warp:
        settings = vars(self)
        least = map(max, size, self.sides)
        height, width = (side + -side % unit for side, unit in zip(least, settings["multiple"], strict=True))
        return Warp.window(size, (0, 0, width, height), (height, width), settings["fill"], self.mask_fill)


@dataclass(frozen=True)
class AddFootprint(BatchMap):
    """Adds the field `footprint`, which follows the later geometric steps. `Render` makes three arrays of it.

    `pixel_mask`, bool (H, W), is false in the padding. `original_size` is the (height, width) at this step, and
    `original_from_image`, (3, 3), maps a position (x, y, 1) in the output back to that canvas.

    >>> from viewgrain import transforms as T
    >>> import numpy as np
    >>> steps = [T.AddFootprint(), T.ResizeToFit(32), T.PadTo(32), T.Render()]
    >>> sample = vg.stream([{"image": np.zeros((48, 64, 3), np.uint8)}], steps)[0]
    >>> int(sample["pixel_mask"].sum()), (sample["original_from_image"] @ [32, 24, 1]).tolist()
    (768, [64.0, 48.0, 1.0])
    """

    def map_batch(self, batch: Batch) -> Batch:
        return as_views(batch, self).each(_with_footprint)


def _with_footprint(view: View) -> View:
    size, picture = view.size, view.main_raster
    # The original of a record that `xflip` mirrored is its file.
    is_mirrored = picture is not None and picture.is_only_mirrored
    return view.amended(footprint=Footprint(Warp.mirror(size) if is_mirrored else Warp(size, size)))
