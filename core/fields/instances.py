"""A picture's annotated objects."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.rle import encode_rle
from viewgrain.core.fields.boxes import Boxes, has_area
from viewgrain.core.fields.field import Canvas, Field, Requests, frozen_floats
from viewgrain.core.fields.mask import Mask
from viewgrain.core.following import CannotFollow
from viewgrain.core.shapes import Entries, Shapes
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.undrawn import Computed
from viewgrain.core.warp import EPSILON, Warp

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_FOR_EACH_OBJECT = "boxes", "labels", "is_crowd", "keypoints", "flip_order"


class Instances(Field):
    """A picture's objects: for each a box and a label, and any mask and keypoints.

    A geometric step clips the boxes, and drops the objects whose box leaves the canvas. Keypoints that leave it become
    (0, 0, 0), and a flip swaps left and right ones. Masks stay as they were given until `Render` draws them.

    `Render` gives `boxes`, `labels`, `is_crowd`, and any `masks`, bool (N, H, W), and `keypoints`. A field of another
    name than `instances` prefixes these keys with it. For batches, put `transforms.PadInstances` first.

    >>> import numpy as np
    >>> triangle, square = [[8, 8, 40, 8, 8, 24]], [[50, 30, 60, 30, 60, 40, 50, 40]]
    >>> objects = vg.Instances([[8, 8, 40, 24], [50, 30, 60, 40]], [3, 0], masks=[triangle, square])
    >>> view = vg.View(image=vg.Image(np.zeros((48, 64, 3), np.uint8)), instances=objects)
    >>> sample = vg.transforms.Render().map(vg.transforms.Crop(32, top=0, left=0).map(view))
    >>> sample["boxes"].tolist(), sample["labels"].tolist(), int(sample["masks"].sum())
    ([[8.0, 8.0, 32.0, 24.0]], [3], 240)

    Args:
        boxes: (N, 4) as (x0, y0, x1, y1) in pixels.
        labels: (N,) class numbers from 0.
        masks: One for each object, or a function that returns that list. Each is a list of polygons, whose union it is;
            COCO's run lengths as a dict; an array (H, W); its value in `segments`; or None. A polygon is x, y, x, y and
            so on, or (P, 2), and covers the pixels whose centres lie inside it.
        segments: A `Mask` with a number for each object.
        keypoints: (N, K, 3) as x, y and COCO's visibility: 0 for unlabelled, 1 for hidden and 2 for visible.
        flip_order: (K,) or (N, K): the keypoint that each becomes in a mirror. Without it, keypoints refuse a flip.
        is_crowd: (N,) whether it is a region that scores ignore, such as a crowd.
        origin: Where the annotations come from, for error messages.
    """

    KIND = "instances"
    boxes: Array
    labels: Array
    is_crowd: Array
    keypoints: Array | None
    flip_order: Array | None
    _pending: Warp | None = None
    _is_unswapped = False
    """Whether the keypoints were mirrored without a `flip_order`."""
    _slots: int | None = None
    _mask_stride = 1

    def __init__(
        self,
        boxes: npt.ArrayLike,
        labels: npt.ArrayLike,
        *,
        masks: Entries | None = None,
        segments: Mask | None = None,
        keypoints: npt.ArrayLike | None = None,
        flip_order: npt.ArrayLike | None = None,
        is_crowd: npt.ArrayLike | None = None,
        origin: str = "",
    ) -> None:
        self.boxes, self.origin = Boxes(boxes).xyxy, origin
        count, numbers = len(self.boxes), np.asarray(labels)
        if self.boxes.ndim != 2 or not np.isfinite(self.boxes).all():
            raise ValueError(f"Instances needs finite boxes of shape (N, 4); got {self.boxes.tolist()!s:.200}.")
        if numbers.size and (numbers.dtype.kind not in "iu" or numbers.min() < 0 or numbers.max() >= 2**31):
            raise ValueError(f"Instances needs labels as class numbers from 0; got {numbers.tolist()!s:.200}.")
        self.labels = numbers.astype(np.int32)
        self.is_crowd = np.zeros(count, bool) if is_crowd is None else np.array(is_crowd, bool)
        self.keypoints = None if keypoints is None else _checked_keypoints(keypoints, count)
        self.flip_order = None
        if self.keypoints is not None and flip_order is not None:
            self.flip_order = _checked_order(flip_order, self.keypoints.shape[:2])
        for name in ("labels", "is_crowd"):
            if (array := getattr(self, name)).shape != (count,):
                raise ValueError(f"Instances has {count} boxes, so {name} must be ({count},), not {array.shape}.")
            array.setflags(write=False)
        self._shapes = None if masks is None else Shapes(masks, count, segments, origin)
        self._rows = np.arange(count)

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        parts = [f"{len(self)} objects", *["masks"] * self.has_masks, *["keypoints"] * (self.keypoints is not None)]
        return f"Instances({', '.join(parts)})"

    @property
    def has_masks(self) -> bool:
        return self._shapes is not None

    def taken(self, rows: npt.ArrayLike) -> Self:
        """Returns the objects that a boolean array or a list of distinct numbers chooses."""
        chosen = np.asarray(rows)
        if chosen.dtype != bool:
            chosen = np.arange(len(self))[chosen if chosen.size else slice(0)]
            if chosen.ndim != 1 or len(set(chosen.tolist())) < len(chosen):
                raise ValueError(f"Expected a list of distinct objects; got {rows!r}.")
        return self.replace(_rows=self._rows[chosen], **{name: each[chosen] for name, each in self._columns().items()})

    def _columns(self) -> dict[str, Array]:
        return {name: each for name in _FOR_EACH_OBJECT if (each := getattr(self, name)) is not None}

    def relabelled(self, table: npt.ArrayLike) -> Self:
        """Returns the objects with `table[label]` as their labels, except those for which that is negative."""
        labels = np.asarray(table, np.int32)[self.labels]
        return self.replace(labels=labels).taken(labels >= 0)

    def drawn_masks(self, size: Size) -> Array:
        """Returns the masks as bool (N, H, W). `size` is their view's."""
        return self._required_shapes().drawn(self._rows, self._then(Warp(size, size)))

    def mask_boxes(self, size: Size) -> Array:
        """Returns the box around each mask's pixels, which is zeros if it has none, and NaN if there is no mask."""
        if self._shapes is None:
            return np.full((len(self), 4), np.nan)
        extents = self._shapes.extents(self._rows, self._then(Warp(size, size))).astype(np.float64)
        extents[self._shapes.parsed.is_lacking[self._rows]] = np.nan
        return extents

    def _required_shapes(self, of_all: bool = False) -> Shapes:
        if (shapes := self._shapes) is None:
            if len(self):
                raise ValueError(f"The objects{self._of} have no masks. Use their boxes alone, with masks=False.")
            return Shapes([], 0, None, self.origin)
        if of_all and (lacking := self._rows[shapes.parsed.is_lacking[self._rows]]).size:
            raise shapes.error(f"object {lacking[0]} has a box but no mask", "Annotate it, or pass masks=False.")
        return shapes

    @property
    def _of(self) -> str:
        return f" of {self.origin}" if self.origin else ""

    def _then(self, warp: Warp) -> Warp:
        return self._pending.then(warp) if self._pending else warp

    def warped(self, warp: Warp) -> Self:
        moved = self._with_points(warp)
        if self.keypoints is not None and warp.mirrors:
            assert moved.keypoints is not None
            if moved.flip_order is None:
                moved._is_unswapped = not self._is_unswapped and self.keypoints.shape[1] > 1
            else:
                moved.keypoints = np.take_along_axis(moved.keypoints, moved.flip_order[..., None], 1)
        moved._pending = self._then(warp)
        return moved

    def _with_points(self, move: Warp | Undistortion) -> Self:
        """Moves the boxes and the keypoints, and drops what has left the canvas."""
        boxes, keypoints = Boxes.from_stored(xyxy=self.boxes), self.keypoints
        if keypoints is not None:
            xy = move.points(keypoints[..., :2])
            held = xy.clip(0, move.size[::-1])  # Rounding must not push a point on the edge off it.
            is_inside = (abs(xy - held) < EPSILON).all(axis=-1, keepdims=True) & (keypoints[..., 2:] > 0)
            keypoints = np.where(is_inside, np.concatenate([held, keypoints[..., 2:]], axis=-1), 0.0)
        boxes = boxes.warped(move) if isinstance(move, Warp) else boxes.undistorted(move)
        moved = self.replace(boxes=boxes.xyxy, keypoints=keypoints)
        return moved if (stays := has_area(moved.boxes)).all() else moved.taken(stays)

    def undistorted(self, undistortion: Undistortion) -> Self:
        moved = self._with_points(undistortion)
        if not self.has_masks:
            return moved
        shapes = Shapes(functools.partial(moved._remapped, undistortion), len(moved), None, self.origin)
        return moved.replace(_shapes=shapes, _rows=np.arange(len(moved)), _pending=None)

    def _remapped(self, undistortion: Undistortion) -> list[Array]:
        return [undistortion.pixels(mask, False) for mask in self.drawn_masks(undistortion.size).view(np.uint8)]

    def tightened(self, size: Size) -> Self:
        """Returns the objects that have pixels on their canvas of `size`, with the boxes around those."""
        self._required_shapes(of_all=True)
        return self.replace(boxes=(boxes := self.mask_boxes(size))).taken(has_area(boxes))

    def padded(self, slots: int, masks: bool | None, keypoints: bool | None, mask_stride: int) -> Self:
        """Returns a copy that renders with `slots` rows. True requires a part, and False drops it."""
        if keypoints and self.keypoints is None:
            raise ValueError(f"The objects{self._of} have no keypoints. Pass keypoints=False.")
        padded = self.replace(_slots=slots, _mask_stride=mask_stride)
        if masks is not None:
            padded._shapes = self._required_shapes(of_all=True) if masks else None
        if keypoints is False:
            padded.keypoints = padded.flip_order = None
        return padded

    def rendered(self, requests: Requests, canvas: Canvas) -> list[tuple[str, Any]]:
        outputs: list[tuple[str, Any]] = []
        for key, size in requests:
            own = self.warped(Warp.resize(canvas.size, size)) if size else self
            outputs += own.arrays(key).items()
            if own._shapes is not None:
                height, width = shown = size or canvas.size
                warp = own._then(Warp.resize(shown, (-(-height // own._mask_stride), -(-width // own._mask_stride))))
                shape = own._slots or len(own), *warp.size
                plan = Computed(shape, bool, own._shapes.draw, own._rows, warp, any_strides=False)
                outputs.append((_key(key, "masks"), plan))
        return outputs

    def arrays(self, key: str) -> dict[str, Array]:
        arrays = {"boxes": self.boxes.astype(np.float32), "labels": self.labels, "is_crowd": self.is_crowd}
        if self.keypoints is not None:
            if self._is_unswapped:
                raise CannotFollow(
                    f"The keypoints{self._of} were mirrored, and nothing says which are left and right. Leave the flip "
                    "out, as with flip=False, or give their order: flip_order= of vg.Instances, or YOLO's flip_idx."
                )
            arrays["keypoints"] = self.keypoints.astype(np.float32)
        if self._slots is not None:
            arrays["is_instance"] = np.ones(len(self), bool)
        slots, outputs = self._slots or len(self), {}
        for name, array in arrays.items():
            fill = -1 if name == "labels" else 0
            padded = outputs[_key(key, name)] = np.full((slots, *array.shape[1:]), fill, array.dtype)
            padded[: len(self)] = array
        return outputs

    def verify(self, canvas: Canvas) -> None:
        if self._shapes is not None:
            self._shapes.drawn(self._rows, self._then(Warp.resize(canvas.size, (1, 1))))

    def to_stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = self._columns()
        stored |= {"is_unswapped": True} if self._is_unswapped else {}
        if self._shapes is None:
            return stored
        if (warp := self._pending) is None:
            return stored | {"masks": self._shapes.stored(self._rows)}
        if warp.borders:  # They have no stored form, so the masks are drawn.
            return stored | {"masks": list(map(encode_rle, self.drawn_masks(warp.size)))}
        pending = {"source": warp.source, "size": warp.size, "matrix": warp.matrix()[:2]}
        return stored | {"masks": self._shapes.stored(self._rows), "warp": pending}

    @classmethod
    def from_stored(cls, warp: Any = None, is_unswapped: bool = False, **arguments: Any) -> Self:
        if warp is not None:
            (height, width), (rows, columns) = map(int, warp["source"]), map(int, warp["size"])
            warp = Warp.of((height, width), (rows, columns), warp["matrix"])
        return cls(**arguments).replace(_pending=warp, _is_unswapped=is_unswapped)


def _key(field: str, name: str) -> str:
    return name if field == "instances" else f"{field}_{name}"


def _checked_keypoints(given: npt.ArrayLike, count: int) -> Array:
    keypoints = frozen_floats(given, "keypoints", 3)
    if keypoints.ndim != 3 or len(keypoints) != count or not np.isfinite(keypoints).all():
        raise ValueError(f"Instances has {count} boxes, so keypoints must be finite and ({count}, K, 3).")
    return keypoints


def _checked_order(given: npt.ArrayLike, shape: tuple[int, ...]) -> Array:
    order = np.asarray(given)
    if (
        order.dtype.kind not in "iu"
        or order.shape not in (shape, shape[1:])
        or (np.sort(order) != range(shape[1])).any()
    ):
        raise ValueError(f"flip_order must hold each number below {shape[1]} once; got {order.tolist()!s:.200}.")
    return np.broadcast_to(order.astype(np.int32), shape)


def flip_order_of(names: Sequence[str]) -> list[int] | None:
    """Returns which keypoint each becomes in a mirror, or None unless their names pair up as left and right."""
    words = [tuple(map(str.lower, _WORD.findall(str(name)))) for name in names]
    places = {own: number for number, own in enumerate(words)}
    order = [places.get(tuple(_OTHER_SIDE.get(word, word) for word in own), -1) for own in words]
    return order if len(places) == len(words) and -1 not in order and order != sorted(order) else None
