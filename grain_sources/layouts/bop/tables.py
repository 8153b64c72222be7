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
_BOX_SLACK = 4  # Annotated boxes are within 2 pixels of their mesh.
INSTANCE_FILES = ("mask", "mask_visib", "xyz")
InstanceFile: TypeAlias = tuple[Callable[[], Any], str]
"""A function that returns the file's bytes, or perhaps a mask's array, and the path for messages."""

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
        ("is_derived", "<i8"),  # Whether the boxes come from the mesh, and so cannot be used to check it.
    ]
)
DETECTION = np.dtype(
    [("object", "<i4"), ("runs", "<i4"), ("first", "<i8"), ("score", "<f8"), ("time", "<f8"), ("box", "<f8", 4)]
)
RECORD = np.dtype([("frame", "<i4"), ("row", "<i4"), ("place", "<i4")])
"""`row` indexes the instances or the detections. `place` is the record's index among those of its frame."""


class Chosen(NamedTuple):
    """The selected records, and the object numbers in the order of their labels."""

    records: Array
    objects: list[int]
    detections: Array | None = None
    segments: Array | None = None
    """The detections' RLE masks as JSON. Each is `runs` bytes long, at the offset `first`."""
    notes: tuple[str, ...] = ()
    frames: Array | None = None
    """The frames that were asked for, with or without records."""


class Pixels(NamedTuple):
    image: Image
    depth: Depth | None
    file: Callable[[str, int], InstanceFile | None]
    """Takes one of `INSTANCE_FILES` and an instance's index in the frame, and returns that file if it exists."""
    size: Size | None = None
    """The size that the annotations are for, if conversion has shrunk the picture."""


class Dataset(abc.ABC):
    """A BOP dataset, downloaded or converted. `facts` is JSON: `splits`, `image_types`, `objects`, `models_info`."""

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
        """Returns a function that reads an object's PLY file, or None if it is absent, and its path."""

    @abc.abstractmethod
    def targets(self) -> tuple[bytes, str] | None:
        """Returns the content and path of the dataset's own test targets, if it has them."""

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
        """Returns each split's ranges of indices into `frames`."""
        splits, spans = self.frames["split"][frames], dict[str, list[range]]()
        for start, stop in itertools.pairwise([*np.flatnonzero(np.diff(splits, prepend=-1)).tolist(), len(splits)]):
            spans.setdefault(self.facts["splits"][splits[start]], []).append(range(start, stop))
        return spans

    @property
    @abc.abstractmethod
    def storage(self) -> Catalog:
        """A catalog with a row for each frame, which gives the shards, the files that are read and any checks."""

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

    def occluders(self, instances: Array, without: int) -> list[Placed]:
        """Returns the other instances that may hide instance `without`, with their meshes and poses."""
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
    """Returns whether two boxes overlap or nearly do. A box of zero width is unknown, so it may overlap any."""
    gap = max(one[0] - other[2], other[0] - one[2], one[1] - other[3], other[1] - one[3])
    return gap < _BOX_SLACK or one[0] == one[2] or other[0] == other[2]


def missing_mesh(where: str, number: int) -> bytes:
    raise DataError(where, f"object {number} has no mesh", "Give its folder as models=, or leave it out with objects=.")


def as_bytes(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(np.uint8)


def instance_rows(frames: Array) -> Array:
    """Returns the row numbers of these frames' instances, concatenated."""
    counts = frames["count"]
    return np.asarray(np.arange(counts.sum()) + np.repeat(frames["first"] - (np.cumsum(counts) - counts), counts))


def places(keys: Array) -> Array:
    """Returns each key's index within its run of equal keys."""
    numbers = np.arange(len(keys))
    return np.asarray(numbers - np.maximum.accumulate(np.where(np.diff(keys, prepend=-1) != 0, numbers, 0)))
