"""Chooses the square region of interest around an object, and crops it on GDR-Net's grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NoReturn

import cv2
import numpy as np
from grain.transforms import RandomMap

from viewgrain.core.arrays import Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.rowwise import each
from viewgrain.core.tied import tied
from viewgrain.core.undrawn import Reversed, Undrawn, stacked
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_integer, as_integers, as_names, as_view, settle, typed_field
from viewgrain.transforms.draws import integer_up_to
from viewgrain.transforms.pose.grid import Grid, Grids, is_set
from viewgrain.transforms.render import Render
from viewgrain.transforms.steps import BatchMap

_ROI10D_SHIFT = 0.15


@dataclass(frozen=True)
class ResizeFrame(RandomMap):
    """Resizes the whole view, keeping its aspect ratio. The camera, boxes and masks follow.

    Boxes are not clipped, so a detection that leaves the frame gives the same crop at every size.

    Attributes:
        size: The shorter side in pixels, or several to draw from, such as `range(400, 481)`. 0 skips the resize.
        longest_edge: The most that the longer side may be. It overrides `size`.
    """

    size: int | Sequence[int] = 480
    longest_edge: int = 640

    def __post_init__(self) -> None:
        sizes = as_integers(self.size, max(1, np.size(self.size)), 0, "a size, or several, from 0")
        settle(self, size=sizes, longest_edge=as_integer(self.longest_edge, 1, "a positive longest side"))

    def random_map(self, view: View, rng: np.random.Generator) -> View:
        view = as_view(view, self)
        assert isinstance(self.size, tuple)
        frame, shortest = view.size, self.size[integer_up_to(len(self.size) - 1, rng)]
        factor = min(shortest / min(frame), self.longest_edge / max(frame)) or 1
        height, width = (max(1, math.floor(side * factor + 0.5)) for side in frame)
        if (height, width) == frame:
            return view
        factors = (width / frame[1], height / frame[0]) * 2
        boxes = {name: Boxes(field.xyxy * factors) for name, field in view.fields.items() if isinstance(field, Boxes)}
        return view.warped(Warp.resize(frame, (height, width))).amended(**boxes)


@dataclass(frozen=True)
class DynamicZoom(RandomMap):
    """Chooses the square RoI that later steps crop, by jittering and padding the object's box.

    - `bbox` (4,): the box before jitter, as the x and y of its first and last pixels. `roi_wh` (2,) is its size.
    - `bbox_center` (2,) and `scale`: the square's centre (x, y), and its side, at most the frame's longer one.
    - `im_H` and `im_W`: the size of the frame that these refer to.

    Positions put pixel centres at whole numbers, as GDR-Net does. They do not follow later geometry, so resize first.

    Attributes:
        kind: The jitter. "uniform" scales and shifts the box, "roi10d" moves each side by up to 15% of the box's
            size, and "none" does neither.
        pad: The square's side as a multiple of the box's longer side.
        scale_ratio: For "uniform", the largest relative change of the side.
        shift_ratio: For "uniform", the largest shift of the centre, as a fraction of the box's width and height.
        box: The name of the `Boxes` field to start from.
        mask: The name of a `Mask` field. If the box reaches the frame's edge, this mask's bounding box replaces it.
    """

    kind: Literal["uniform", "roi10d", "none"] = "uniform"
    _: KW_ONLY
    pad: float = 1.5
    scale_ratio: float = 0.25
    shift_ratio: float = 0.25
    box: str = "box"
    mask: str | None = None

    def __post_init__(self) -> None:
        if not (self.pad > 0 and 0 <= self.scale_ratio < 1 and self.shift_ratio >= 0):
            raise ValueError("pad must be positive, scale_ratio from 0 to below 1, and shift_ratio at least 0.")

    def random_map(self, view: View, rng: np.random.Generator) -> View:
        view = as_view(view, self)
        height, width = view.size
        x0, y0, x1, y1 = box = self._start(view)
        box_width, box_height = max(x1 - x0, 1), max(y1 - y0, 1)
        a, b, c, d = (2 * rng.random(4) - 1).tolist()
        if self.kind == "roi10d":
            x0, x1 = (min(max(x + box_width * _ROI10D_SHIFT * u, 0), width) for x, u in ((x0, a), (x1, b)))
            y0, y1 = (min(max(y + box_height * _ROI10D_SHIFT * u, 0), height) for y, u in ((y0, c), (y1, d)))
        x, y, side = (x0 + x1) / 2, (y0 + y1) / 2, max(x1 - x0, y1 - y0, 1) * self.pad
        if self.kind == "uniform":
            side *= 1 + self.scale_ratio * a
            x, y = x + box_width * self.shift_ratio * b, y + box_height * self.shift_ratio * c
        return view.amended(
            bbox=tied(np.array(box, np.float32), _too_late),
            roi_wh=np.array((box_width, box_height), np.float32),
            bbox_center=np.array((x, y), np.float32),
            scale=np.float32(min(side, max(height, width))),
            im_H=np.int32(height),
            im_W=np.int32(width),
        )

    def _start(self, view: View) -> tuple[float, float, float, float]:
        """Returns the box before jitter, as the x and y of its first and last pixels."""
        x0, y0, x1, y1 = typed_field(view, self.box, Boxes, self).xyxy.reshape(4).tolist()
        height, width = view.size
        if self.mask and not (0 < x0 < x1 < width and 0 < y0 < y1 < height):
            x0, y0, x1, y1 = np.clip((x0, y0, x1, y1), 0, (width, height) * 2).tolist()
            if self.mask in view:
                mask = is_set(typed_field(view, self.mask, Mask, self).on_canvas(view.size))
                left, top, columns, rows = cv2.boundingRect(mask.view(np.uint8))
                x0, y0, x1, y1 = (left, top, left + columns, top + rows) if rows else (x0, y0, x1, y1)
        return x0, y0, max(x0, x1 - 1), max(y0, y1 - 1)


@dataclass(frozen=True)
class OnGrid:
    """The base of steps that sample the RoI on a grid of `size` x `size` pixels."""

    size: int = 64

    def __post_init__(self) -> None:
        settle(self, size=as_integer(self.size, 1, "a size: one positive integer"))


@dataclass(frozen=True)
class CropRoi(OnGrid, BatchMap):
    """Adds `roi_img`, uint8 (size, size, 3): the square that `DynamicZoom` chose, black outside the frame.

    As in GDR-Net, it is sampled bilinearly without antialiasing. If the view has a camera, it also adds `cam` and
    `roi_cam`, float32 (3, 3): the K of the frame and of the crop.

    Attributes:
        size: The crop's side, in pixels.
        bgr: Whether to output the channels in BGR order.
        keep: More fields to cut to the same square, in the pixels of `roi_img`. They are rendered into a dict,
            `roi_fields`, and stay in the view as they are.
    """

    size: int = 256
    _: KW_ONLY
    bgr: bool = False
    keep: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, keep=as_names(self.keep))

    def map_batch(self, batch: Batch) -> Batch:
        grids = Grids(batch, self)
        crops = stacked(each(self._crop, grids.views, grids))
        batch = batch.replace(roi_img=Reversed(crops) if self.bgr else crops)
        if self.keep:
            batch = batch.replace(roi_fields=Render().map_batch(Batch(each(self._kept, grids.views, grids))))
        if "camera" not in batch or not all(isinstance(view["camera"], Camera) for view in grids.views):
            return batch
        K = grids.frame_intrinsics()
        return batch.replace(cam=K.astype(np.float32), roi_cam=grids.intrinsics(K, self.size))

    def _crop(self, view: View, grid: Grid) -> Undrawn:
        image = _resized(typed_field(view, "image", Image, self), grid, view.size)
        return image.undrawn([image.then(grid.warp(view.size, self.size))])[0]

    def _kept(self, view: View, grid: Grid) -> View:
        part = View.of({name: view[name] for name in self.keep}, frame := view.size)
        part = part.mapped(Image, lambda image: _resized(image, grid, frame)).warped(
            grid.warp(frame, self.size).padded()
        )
        # Colours fade to black beyond the frame by themselves, as in `roi_img`.
        return part.mapped(Image, lambda image: image.replace(pending=image.pending._replace(borders=())))


def _resized(image: Image, grid: Grid, frame: Size) -> Image:
    """Draws what the crop reads of a frame that is resized. That is antialiased, so it cannot join the crop."""
    if not image.pending and image.size == frame:
        return image
    window = grid.window(frame)
    return Image(window.cut(image, frame)).replace(pending=window.onto(frame)._replace(borders=()))


@dataclass(frozen=True)
class CoordinateMap(OnGrid, BatchMap):
    """Adds `roi_coord_2d`, float32 (size, size, 2): where each pixel of the RoI lies in the frame.

    The values are x / (W - 1) and y / (H - 1), and fade to 0 outside the frame. It also adds the frame's `im_H` and
    `im_W`, and `resize_ratio`, which is `size / scale`. Put `DynamicZoom` before it.
    """

    def map_batch(self, batch: Batch) -> Batch:
        grids, ramps, covers = Grids(batch, self), [], []
        heights, widths = np.array(grids.frames, np.int32).T
        for positions, lengths in zip(grids.positions(self.size), (widths[:, None], heights[:, None]), strict=True):
            ramps.append(np.minimum(positions / np.maximum(lengths - 1, 1), lengths - positions).clip(0, 1))
            covers.append(np.minimum(positions + 1, lengths - positions).clip(0, 1))
        rows, columns = (
            np.stack(each, axis=1, dtype=np.float32) for each in ((covers[1], ramps[1]), (ramps[0], covers[0]))
        )
        return batch.replace(
            roi_coord_2d=np.moveaxis(rows[..., None] * columns[:, :, None], 1, -1),
            im_H=heights,
            im_W=widths,
            resize_ratio=(self.size / grids.sides).astype(np.float32),
        )


def _too_late(warp: Warp) -> NoReturn:
    raise ValueError("The frame would move after the zoom was chosen. Resize, crop or flip before DynamicZoom.")
