"""A BOP dataset's annotations as three packed tables, wherever its pixels are kept."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.meshes.mesh import Mesh
from viewgrain.meshes.silhouettes import Placed

ABSENT = -1
METRES = 0.001
_BOX_SLACK = 4  # Annotated boxes are within 2 pixels of their mesh.
INSTANCE_FILES = ("mask", "mask_visib", "xyz")
InstanceFile: TypeAlias = tuple[Callable[[], Any], str]
"""How to read its bytes, or for a mask perhaps its values; and where it is."""

# Converted datasets store these rows, so they never change. A box is (x0, y0, x1, y1) along pixel edges.
FRAME = np.dtype(
    [("split", "<i4"), ("scene", "<i4"), ("number", "<i4"), ("count", "<i4"), ("first", "<i8"), ("K", "<f8", (3, 3))]
)
INSTANCE = np.dtype(
    [
        ("object", "<i4"),
        ("area", "<i4"),
        ("visibility", "<f8"),
        ("rotation", "<f8", (3, 3)),
        ("translation", "<f8", 3),
        ("box", "<f4", 4),
        ("box_visib", "<f4", 4),
        ("is_derived", "<i8"),  # Whether the boxes were cast from the mesh, and so prove nothing about it.
    ]
)
DETECTION = np.dtype(
    [("object", "<i4"), ("runs", "<i4"), ("first", "<i8"), ("score", "<f8"), ("time", "<f8"), ("box", "<f8", 4)]
)
RECORD = np.dtype([("frame", "<i4"), ("row", "<i4"), ("place", "<i4")])
"""`row` is in the instances or the detections. `place` counts the frame's records."""


class Chosen(NamedTuple):
    """The records of a source."""

    records: Array
    objects: list[int]
    detections: Array | None = None
    segments: Array | None = None
    """The detections' masks: each has `runs` bytes of JSON from `first`."""
    notes: tuple[str, ...] = ()
    frames: Array | None = None
    """The frames that were asked for, with or without records."""
    are_coco: bool = False
    """Whether the detections' widths and heights counted the last pixel."""


class Pixels(NamedTuple):
    image: Image
    depth: Depth | None
    file: Callable[[str, int], InstanceFile | None]
    """For one of `INSTANCE_FILES` and an instance's place in the frame."""
    size: Size | None = None
    """What the annotations are for, if the picture has since been shrunk."""


class Frames(abc.ABC):
    """Annotated pictures. `facts` is JSON: `splits`, `image_types`, `objects` and `models_info`."""

    path: str
    facts: Mapping[str, Any]
    index: Index

    @functools.cached_property
    def frames(self) -> Array:
        return self.index["frames"].view(FRAME)

    @functools.cached_property
    def instances(self) -> Array:
        return self.index["instances"].view(INSTANCE)

    @property
    def lenses(self) -> Array | None:
        """Each frame's distortion, if any has some."""
        return self.index["lenses"].view("<f8").reshape(-1, 9) if "lenses" in self.index else None

    @abc.abstractmethod
    def pixels(self, frame: int) -> Pixels: ...

    @abc.abstractmethod
    def ply(self, number: int) -> tuple[Callable[[], bytes] | None, str]:
        """How to read an object's mesh, if there is one, and where it is or should be."""

    @abc.abstractmethod
    def targets(self) -> tuple[bytes, str] | None:
        """The dataset's own test targets, and where they are."""

    @property
    def converted(self) -> Chosen | None:
        """The records that a conversion kept."""
        return None

    def picture_digest(self, frame: int) -> str:
        try:
            return xxhash.xxh3_64_hexdigest(bytes(self.pixels(frame).image.data))
        except DataError:  # It is reported where a batch needs it.
            return "unreadable"

    def spans(self, frames: Array) -> dict[str, list[range]]:
        """The places in `frames` of each split."""
        splits, spans = self.frames["split"][frames], dict[str, list[range]]()
        for start, stop in itertools.pairwise([*np.flatnonzero(np.diff(splits, prepend=-1)).tolist(), len(splits)]):
            spans.setdefault(self.facts["splits"][splits[start]], []).append(range(start, stop))
        return spans

    @property
    def storage(self) -> Catalog:
        """Where the frames lie, and how to check that."""
        return Catalog(len(self.frames))

    @functools.cached_property
    def _meshes(self) -> dict[int, tuple[Mesh, bool]]:
        return {}

    def _mesh(self, number: int) -> tuple[Mesh, bool]:
        if number not in self._meshes:
            read, where = self.ply(number)
            info = self.facts["models_info"].get(str(number))
            mesh = Mesh(read or functools.partial(missing_mesh, where, number), info, origin=where)
            self._meshes.setdefault(number, (mesh, read is not None))
        return self._meshes[number]

    def mesh(self, number: int) -> Mesh:
        return self._mesh(number)[0]

    def has_mesh(self, number: int) -> bool:
        return self._mesh(number)[1]

    def placed(self, instances: Array, without: int) -> list[Placed]:
        """What can hide the instance at that place among `instances`."""
        boxes, numbers = instances["box"].tolist(), instances["object"].tolist()
        return [
            Placed(self.mesh(number), instances["rotation"][place], instances["translation"][place])
            for place, (number, box) in enumerate(zip(numbers, boxes, strict=True))
            if place != without and _may_overlap(box, boxes[without]) and self.has_mesh(number)
        ]

    def name(self, frame: int) -> str:
        split, scene, number = self.frames[frame].item()[:3]
        return f"{self.facts['splits'][split]}/{scene}/{number}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("frames", "instances")}


def _may_overlap(one: list[float], other: list[float]) -> bool:
    """A box of no width is not known."""
    gap = max(one[0] - other[2], other[0] - one[2], one[1] - other[3], other[1] - one[3])
    return gap < _BOX_SLACK or one[0] == one[2] or other[0] == other[2]


def missing_mesh(where: str, number: int) -> bytes:
    raise DataError(where, f"object {number} has no mesh", "Give its folder as models=, or leave it out with objects=.")


def as_bytes(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(np.uint8)


def instance_rows(frames: Array) -> Array:
    """The rows of these frames' instances, end to end."""
    counts = frames["count"]
    return np.asarray(np.arange(counts.sum()) + np.repeat(frames["first"] - (np.cumsum(counts) - counts), counts))


def places(keys: Array) -> Array:
    """For each entry, how many equal ones come just before it."""
    numbers = np.arange(len(keys))
    return np.asarray(numbers - np.maximum.accumulate(np.where(np.diff(keys, prepend=-1) != 0, numbers, 0)))
