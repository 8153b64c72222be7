"""Converts a video from Kubric's conventions to ours.

A stored video is a view with a `Clip` of undecoded rasters for each of `RASTERS` that it has, and the other
features as flat arrays or lists of bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.fields.camera import SWAP_AXES, Camera
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.corrections import ray_to_z
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.objects.factors import as_fractions
from viewgrain.grain_sources.layouts.scenes.poses import from_quaternion

FLOWS = ("forward_flow", "backward_flow")
RARE_RASTERS = ("normal", "object_coordinates")
RASTERS = ("video", "segmentations", "depth", *FLOWS, *RARE_RASTERS)

_LEVELS, _MOST_OBJECTS = 65535, 255
_NOT_KUBRICS = "it is not as Kubric writes it", "Pass layout='tfds'."
# An instance's features that change from frame to frame: our name for each, and its shape in one frame.
_OVER_TIME = {
    "positions": ("object_positions", (3,)),
    "quaternions": ("object_quaternions", (4,)),
    "velocities": ("velocities", (3,)),
    "angular_velocities": ("angular_velocities", (3,)),
    "bboxes_3d": ("bboxes_3d", (8, 3)),
    "image_positions": ("image_positions", (2,)),
    "visibility": ("visible_pixels", ()),
}


class Video:
    """Makes our fields from a stored video. With `drops_objects`, those beyond the last slot become background."""

    def __init__(self, stored: View, slots: int, drops_objects: bool) -> None:
        self._stored, self._slots, self._drops_objects = stored.fields.copy(), slots, drops_objects
        self._length, self._where = len(stored["video"]), stored["video"].origin
        with blaming(self._where, *_NOT_KUBRICS):
            self.count, height, width = (
                int(self._number(f"metadata/{k}")) for k in ("num_instances", "height", "width")
            )
            self._focal_length = width * self._number("camera/focal_length") / self._number("camera/sensor_width")
            if self._focal_length <= 0 or not 0 <= self.count <= _MOST_OBJECTS:
                raise ValueError("its focal length or its number of objects is impossible")
        # The two differ after a conversion that shrank the frames.
        self._rendered_size, self._size = (height, width), stored.size

    def _number(self, key: str) -> float:
        return float(_finite(self._stored, key).item())

    def view(self, wanted: Collection[str] | None) -> View:
        with blaming(self._where, *_NOT_KUBRICS):
            if self.count >= self._slots and not self._drops_objects:
                cause = f"it has {self.count} objects, and there is room for {self._slots - 1}"
                raise DataError(self._where, cause, "Pass a larger max_instances= to vg.open.")
            makers = self._usual() | self._optional()
            return View.of({k: make() for k, make in makers.items() if wanted is None or k in wanted}, self._size)

    def usual_features(self) -> list[str]:
        """Returns the names of the fields that a batch gets by default."""
        return list(self._usual())

    def _usual(self) -> dict[str, Callable[[], Any]]:
        stored = self._stored
        makers: dict[str, Callable[[], Any]] = {"image": lambda: stored["video"]}
        if "segmentations" in stored:
            makers["mask"] = self._masks
        if "depth" in stored:
            makers["depth"] = functools.partial(self._rasters, Depth, "depth", self._z_depth)
        for name in (name for name in FLOWS if name in stored):
            makers[name] = functools.partial(self._rasters, Flow, name, functools.partial(self._vectors, name))
        makers |= {"camera": self._cameras, "boxes": self._boxes, "visibility": self._slots_in_use}
        for key, values in stored.items():
            if key.startswith("instances/") and key.count("/") == 1 and isinstance(values, np.ndarray):
                name, shape = _OVER_TIME.get(name := key.removeprefix("instances/"), (name, None))
                frame = as_fractions if name == "image_positions" else np.asarray
                makers[name] = functools.partial(self._by_slot, values, shape, frame)
        return makers | {"image_id": lambda: stored["image_id"]}

    def _optional(self) -> dict[str, Callable[[], Any]]:
        """Returns makers of the fields that are opt-in: rarely used ones, text, and those of no fixed shape."""
        makers: dict[str, Callable[[], Any]] = {}
        if "depth" in self._stored:
            makers["distance"] = functools.partial(self._rasters, Mask, "depth", _identity)
        for key, value in self._stored.items():
            is_text, is_listed = isinstance(value, list), key.startswith(("instances/", "events/"))
            if is_text or key in RARE_RASTERS or key.startswith(("events/", "background", "metadata/motion_blur")):
                makers[key] = functools.partial(_identity, value[0] if is_text and value and not is_listed else value)
            if key.endswith("/image_position") and not is_text:
                makers[key] = functools.partial(as_fractions, value)
        return makers

    def _clip(self, make: Callable[[int], Any]) -> Clip:
        return Clip(range(self._length), make, origin=self._where)

    def _masks(self) -> Clip:
        ids: Clip = self._stored["segmentations"]
        return ids if self.count < self._slots else self._clip(functools.partial(_lazy, Mask, self._kept_ids, ids))

    def _kept_ids(self, stored: Raster) -> Array:
        ids = stored.samples()
        return np.asarray(ids * (ids < self._slots))

    def _rasters(self, kind: type[Raster], name: str, convert: Callable[[Array], Array]) -> Clip:
        low, high = _finite(self._stored, f"metadata/{name}_range").tolist()
        values = functools.partial(_dequantised, low, high, convert)
        return self._clip(functools.partial(_lazy, kind, values, self._stored[name]))

    def _z_depth(self, distances: Array) -> Array:
        return np.asarray(distances * _z_of_rays(self._focal_length, self._rendered_size, distances.shape))

    def _vectors(self, name: str, rows_first: Array) -> Array:
        """Converts (row, column) flow to (x, y) in the map's pixels, negating backward flow.

        Kubric's backward flow is the motion that led to this frame, so it points away from the previous one.
        """
        vectors, sign = np.empty_like(rows_first), 1 if name == "forward_flow" else -1
        for axis, rendered in enumerate(self._rendered_size):
            np.multiply(rows_first[..., axis], sign * rows_first.shape[axis] / rendered, out=vectors[..., 1 - axis])
        return vectors

    def _cameras(self) -> Clip:
        positions = _finite(self._stored, "camera/positions").reshape(self._length, 3)
        quaternions = _finite(self._stored, "camera/quaternions").reshape(self._length, 4)
        if not quaternions.any(axis=1).all():
            raise ValueError("a camera's quaternion is zero")
        first = _camera(self._focal_length, self._rendered_size).at(self._size)
        return self._clip(functools.partial(_posed, first, quaternions, positions))

    def _boxes(self) -> Clip:
        stored, (height, width) = self._stored, self._size
        boxes = np.zeros((max(self.count + 1, self._slots), self._length, 4))
        if self.count:
            owners = np.repeat(np.arange(self.count) + 1, stored["instances/bbox_frames/ragged_row_lengths_0"])
            y_first = stored["instances/bboxes/ragged_flat_values"].reshape(len(owners), 4)
            times = stored["instances/bbox_frames/ragged_flat_values"].astype(np.intp)
            if not ((times >= 0) & (times < self._length)).all():
                raise ValueError("it has boxes in frames that it lacks")
            Boxes(y_first)  # Raises if one is reversed.
            boxes[owners, times] = y_first[:, [1, 0, 3, 2]] * np.array([width, height] * 2)
        return Clip(boxes[: self._slots].swapaxes(0, 1), Boxes, origin=self._where)

    def _slots_in_use(self) -> Array:
        return (np.arange(self._slots) <= self.count).astype(np.float32)

    def _by_slot(self, values: Array, frame_shape: tuple[int, ...] | None, frame: Any) -> Array | Clip:
        """Arranges a per-object feature by slot, with zeros for the background and for unused slots."""
        own = () if values.size == self.count else (-1,)
        values = values.reshape(self.count, *(own if frame_shape is None else (self._length, *frame_shape)))
        slots = np.zeros((self._slots, *values.shape[1:]), np.float32 if values.dtype.kind == "f" else np.int32)
        slots[1 : self.count + 1] = values[: self._slots - 1]
        return slots if frame_shape is None else Clip(slots.swapaxes(0, 1), frame, origin=self._where)


def _finite(stored: Mapping[str, Any], key: str) -> Array:
    if not np.isfinite(values := stored[key]).all():
        raise ValueError(f"{key} is not finite")
    return np.asarray(values)


def _identity(value: Any) -> Any:
    return value


def _lazy(kind: type[Raster], convert: Callable[[Raster], Array], stored: Clip, time: int) -> Raster:
    frame = stored[time]
    return kind(functools.partial(convert, frame), origin=frame.origin).unpacked()


def _dequantised(low: float, high: float, convert: Callable[[Array], Array], stored: Raster) -> Array:
    levels = stored.samples()
    if levels.dtype != np.uint16:
        raise stored.error(f"it is {levels.dtype}, and Kubric's has 16 bits", "Pass layout='tfds'.")
    values = levels.astype(np.float32)
    values *= np.float32((high - low) / _LEVELS)
    values += np.float32(low)
    return convert(values)


@functools.lru_cache(maxsize=8)
def _camera(focal_length: float, size: Size) -> Camera:
    return Camera(np.array([[focal_length, 0, size[1] / 2], [0, focal_length, size[0] / 2], [0, 0, 1]]), size=size)


@functools.lru_cache(maxsize=8)
def _z_of_rays(focal_length: float, size: Size, map_size: Size) -> Array:
    return ray_to_z(_camera(focal_length, size), *map_size)


def _posed(camera: Camera, quaternions: Array, positions: Array, time: int) -> Camera:
    return camera.replace(world_from_camera=from_quaternion(quaternions[time], positions[time]) * SWAP_AXES)
