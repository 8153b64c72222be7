"""Checks a BOP dataset's annotations, in either form, and packs them into tables."""

from __future__ import annotations

import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.mask import Mask
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.bop import cameras, measures
from viewgrain.grain_sources.layouts.bop.members import Members
from viewgrain.grain_sources.layouts.bop.tables import ABSENT, FRAME, INSTANCE, Dataset, as_bytes
from viewgrain.grain_sources.layouts.scenes.frames import MILLIMETRE
from viewgrain.grain_sources.layouts.scenes.poses import is_orthonormal
from viewgrain.grain_sources.layouts.scenes.reader import Reader

# LM-O's rotations are off by up to 0.01. Far more than that is another matrix, or a mirror.
_MOST_SKEW = 0.1


class Entry(NamedTuple):
    """One image's part of a JSON file, and the file's path for errors."""

    value: Any
    where: str


class ListedImage(NamedTuple):
    """An image with its unchecked annotations. Its files are numbers in `Members`, or `ABSENT`."""

    scene: int
    number: int
    camera: Entry
    poses: Entry
    infos: Entry | None
    picture: int
    depth: int
    instance_files: Callable[[int], Sequence[int]]
    """Takes an instance's index in the image, and returns its files in the order of `INSTANCE_FILES`."""
    picture_name: str
    """The name to report if the picture is absent."""


class Indexer:
    """Builds the tables image by image. They grow in place, since for a million images they fill gigabytes."""

    def __init__(self, dataset: Dataset, members: Members) -> None:
        self._dataset, self.members, self.reader = dataset, members, Reader(members.store)
        self._frames, self._instances, self._lenses = bytearray(), bytearray(), bytearray()
        self._frame_files, self._instance_files = array.array("i"), bytearray()
        self._depth_scales = array.array("d")
        self._splits_read: set[str] = set()
        self._absent: list[tuple[str, int]] = []
        self._warnings: dict[str, None] = {}
        self._counted: dict[str, list[Any]] = {}

    def add_warning(self, text: str) -> None:
        self._warnings[text] = None

    def count(self, warning: str, example: str) -> None:
        """Counts a case of `warning`, which is given once, after its count and with the first example for `{}`."""
        self._counted.setdefault(warning, [0, example])[0] += 1

    def add(self, split: int, image: ListedImage) -> None:
        split_name, number = self._dataset.facts["splits"][split], image.number
        self._splits_read.add(split_name)
        instances = _poses(image.poses, number)
        if image.picture == ABSENT:
            self._absent.append((image.picture_name, len(instances)))
            return
        if (camera := cameras.camera(*image.camera, number)) is None:
            example = f"image {number} in {image.camera.where}"
            self.count("image(s) are left out because their cam_K or depth_scale is impossible, such as {}.", example)
            return
        K, lens, depth_scale = camera
        files = np.array(list(map(image.instance_files, range(len(instances)))), np.int32)
        lacks_masks = len(instances) and (files[:, 1] == ABSENT).any()
        if lens.any() and len(instances) and (image.infos is None or lacks_masks):
            cause = f"image {number} has a distorting lens, through which masks and boxes are not cast"
            raise DataError(image.camera.where, cause, "Add mask_visib/ and scene_gt_info.json.")
        if lacks_masks:
            self.add_warning(f"{split_name} lacks visible masks, so they are cast from the annotated meshes.")
            for bare in (each for each in instances["object"].tolist() if not self._dataset.has_mesh(each)):
                self.add_warning(f"Object {bare} has no mesh, so it hides nothing in those masks.")
        if image.infos is not None:
            _copy_info(image.infos, number, instances)
        elif len(instances):
            self.add_warning(
                f"{split_name} lacks scene_gt_info.json, so boxes and visibility come from masks and meshes."
            )
            self._measure(image.picture, K, instances, files)
        first = len(self._instances) // INSTANCE.itemsize
        self._frames += np.array((split, image.scene, number, len(instances), first, K), FRAME).tobytes()
        self._frame_files.extend((image.picture, image.depth))
        self._depth_scales.append(depth_scale)
        self._lenses += lens.astype("<f8").tobytes()
        self._instances += instances.tobytes()
        self._instance_files += files.tobytes()

    def _measure(self, picture: int, K: Array, instances: Array, files: Array) -> None:
        def stored(member: int, place: int) -> Array | None:
            file = self.members.of_instance(member, place, len(instances), image)
            return None if file is None else Mask(file[0], origin=file[1]).on_canvas(image.size)

        image, masks = self.members.image(picture), files[:, :2]
        self.reader.used.extend(masks[self.members.is_in_store(masks)].tolist())
        for place, (whole, visible) in enumerate(masks.tolist()):
            measures.fill_in(
                self._dataset, instances, place, K, image.size, stored(whole, place), stored(visible, place)
            )

    def tables(self, shuffled: Sequence[int]) -> dict[str, Array]:
        """Returns the index. `shuffled` numbers the splits to be sorted."""
        if self._absent:
            self.add_warning(
                f"{sum(count for _, count in self._absent):,} instance(s) in {len(self._absent):,} listed image(s) are "
                f"left out because their picture is absent, such as {self._absent[0][0]}."
            )
        for warning, (count, example) in self._counted.items():
            self.add_warning(f"{count:,} {warning.replace('{}', example)}")
        if not self._frames:
            remedy = "Add the rgb pictures." if self._absent else "Check the download, sensor= and split=."
            cause = "it has none of the pictures that it lists" if self._absent else "it has no picture with a camera"
            raise DataError(self.members.store.path, cause, " ".join([*self._warnings, remedy]))
        frames, lenses = np.frombuffer(self._frames, FRAME), np.frombuffer(self._lenses, "<f8").reshape(-1, 9)
        is_shuffled = np.isin(frames["split"], shuffled)
        order = np.lexsort((frames["number"] * is_shuffled, frames["scene"] * is_shuffled, frames["split"]))
        return ({"lenses": as_bytes(lenses[order].ravel())} if lenses.any() else {}) | {
            "splits_read": pack_text(sorted(self._splits_read)),
            "frames": as_bytes(frames[order]),
            "instances": np.frombuffer(self._instances, np.uint8),
            "frame_files": np.reshape(self._frame_files, (-1, 2))[order].ravel(),
            "instance_files": np.frombuffer(self._instance_files, np.int32),
            "depth_scales": np.asarray(self._depth_scales)[order],
            "warnings": pack_text(list(self._warnings)),
            "files": np.unique(np.asarray(self.reader.used, np.uint32)),
            **self.members.arrays(),
        }


def _poses(entry: Entry, number: int) -> Array:
    listed = entry.value
    with blaming(entry.where, f"image {number} needs obj_id, 9 of cam_R_m2c and 3 of cam_t_m2c"):
        instances = np.zeros(len(listed), INSTANCE)
        instances["object"] = [each["obj_id"] for each in listed]
        R, t = (np.array([each[key] for each in listed], np.float64) for key in ("cam_R_m2c", "cam_t_m2c"))
        instances["rotation"] = R.reshape(len(listed), 3, 3)
        instances["translation"] = t.reshape(len(listed), 3) * MILLIMETRE
    rotations = instances["rotation"]
    is_finite = np.isfinite(rotations).all() and np.isfinite(instances["translation"]).all()
    if not (is_finite and is_orthonormal(rotations, _MOST_SKEW) and (np.linalg.det(rotations) > 0).all()):
        cause = f"image {number} has a pose that is no rotation and translation"
        raise DataError(entry.where, cause, "Correct or remove it.")
    return instances


def _copy_info(entry: Entry, number: int, instances: Array) -> None:
    """Copies the boxes, areas and visibilities from an image's `gt_info` into `instances`."""
    listed = entry.value
    cause = f"image {number} needs a bbox_obj and a bbox_visib for each of its {len(instances)} instance(s)"
    with blaming(entry.where, cause):
        for column, key in (("box", "bbox_obj"), ("box_visib", "bbox_visib")):
            boxes = np.array([each[key] for each in listed], np.float64).reshape(len(instances), 4)
            # BOP's width is the last pixel's x minus the first's, and -1 if nothing is visible.
            instances[column] = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:] + 1]) * (boxes[:, 2:3] >= 0)
            if not np.isfinite(boxes).all():
                raise ValueError
        sides = instances["box_visib"][:, 2:] - instances["box_visib"][:, :2]
        areas = zip(listed, sides.prod(axis=1).tolist(), strict=True)
        instances["area"] = [each.get("px_count_visib", box_area) for each, box_area in areas]
        instances["visibility"] = [each.get("visib_fract", 1.0) for each in listed]
