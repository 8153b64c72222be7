"""From a BOP dataset's images, in whichever form they are listed, to checked and packed tables."""

from __future__ import annotations

import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.mask import Mask
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.layouts.bop import cameras, measures
from viewgrain.grain_sources.layouts.bop.members import Members
from viewgrain.grain_sources.layouts.bop.tables import ABSENT, FRAME, INSTANCE, METRES, Frames, as_bytes
from viewgrain.grain_sources.layouts.scenes.reader import Reader

# LM-O's rotations are off by up to 0.01. Far more than that is another matrix, or a mirror.
_MOST_SKEW = 0.1


class Entry(NamedTuple):
    """What a JSON file says of one image."""

    value: Any
    where: str

    def error(self, cause: str, remedy: str = "Correct or remove it.") -> DataError:
        return DataError(self.where, cause, remedy)


class Listed(NamedTuple):
    """An image, not yet checked. Its files are numbers among the `Members`, or `ABSENT`."""

    scene: int
    number: int
    camera: Entry
    poses: Entry
    infos: Entry | None
    picture: int
    depth: int
    instance_files: Callable[[int], Sequence[int]]
    """For an instance's place, each of `INSTANCE_FILES`."""
    picture_name: str
    """For saying that it is absent."""


class Indexer:
    """The tables grow in place, since those of a million images fill gigabytes."""

    def __init__(self, meshes: Frames, members: Members) -> None:
        self._meshes, self.members, self.reader = meshes, members, Reader(members.store)
        self._frames, self._instances, self._lenses = bytearray(), bytearray(), bytearray()
        self._frame_files, self._instance_files = array.array("i"), bytearray()
        self._depth_scales = array.array("d")
        self._absent: list[tuple[str, int]] = []
        self._remarks: dict[str, None] = {}

    def remark(self, text: str) -> None:
        self._remarks[text] = None

    def add(self, split: int, image: Listed) -> None:
        split_name, number = self._meshes.facts["splits"][split], image.number
        instances = _poses(image.poses, number)
        if image.picture == ABSENT:
            self._absent.append((image.picture_name, len(instances)))
            return
        K, lens, depth_scale = _camera(image.camera, number)
        files = np.array(list(map(image.instance_files, range(len(instances)))), np.int32)
        lacks_masks = len(instances) and (files[:, 1] == ABSENT).any()
        if lens.any() and len(instances) and (image.infos is None or lacks_masks):
            cause = f"image {number} has a distorting lens, through which masks and boxes are not cast"
            raise image.camera.error(cause, "Add mask_visib/ and scene_gt_info.json.")
        if lacks_masks:
            self.remark(f"{split_name} lacks visible masks, so they are cast from the annotated meshes.")
            for bare in (each for each in instances["object"].tolist() if not self._meshes.has_mesh(each)):
                self.remark(f"Object {bare} has no mesh, so it hides nothing in those masks.")
        if image.infos is not None:
            _fill_in(image.infos, number, instances)
        elif len(instances):
            self.remark(f"{split_name} lacks scene_gt_info.json, so boxes and visibility come from masks and meshes.")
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
            return None if file is None else Mask(file[0], origin=file[1]).render(image.size, [image.size])[0]

        image, masks = self.members.image(picture), files[:, :2]
        self.reader.used.extend(masks[self.members.is_whole(masks)].tolist())
        for place, (whole, visible) in enumerate(masks.tolist()):
            measures.fill_in(
                self._meshes, instances, place, K, image.size, stored(whole, place), stored(visible, place)
            )

    def tables(self, read: Sequence[str], shuffled: Sequence[int]) -> dict[str, Array]:
        """`read` names the splits that were listed, and `shuffled` numbers those whose images came in no order."""
        if self._absent:
            self.remark(
                f"{sum(count for _, count in self._absent):,} instance(s) in {len(self._absent):,} listed image(s) are "
                f"left out because their picture is absent, such as {self._absent[0][0]}."
            )
        if not self._frames:
            remedy = "Add the rgb pictures." if read else " ".join([*self._remarks, "Check sensor= and split=."])
            raise DataError(self.members.store.path, "it has none of the pictures that it lists", remedy)
        frames, lenses = np.frombuffer(self._frames, FRAME), np.frombuffer(self._lenses, "<f8").reshape(-1, 9)
        is_shuffled = np.isin(frames["split"], shuffled)
        order = np.lexsort((frames["number"] * is_shuffled, frames["scene"] * is_shuffled, frames["split"]))
        return ({"lenses": as_bytes(lenses[order].ravel())} if lenses.any() else {}) | {
            "splits_read": pack_text(list(read)),
            "frames": as_bytes(frames[order]),
            "instances": np.frombuffer(self._instances, np.uint8),
            "frame_files": np.reshape(self._frame_files, (-1, 2))[order].ravel(),
            "instance_files": np.frombuffer(self._instance_files, np.int32),
            "depth_scales": np.asarray(self._depth_scales)[order],
            "warnings": pack_text(list(self._remarks)),
            "files": np.unique(np.asarray(self.reader.used, np.uint32)),
            **self.members.arrays(),
        }


def _camera(entry: Entry, number: int) -> tuple[Array, Array, float]:
    try:
        (K, lens), depth_scale = cameras.intrinsics(entry.value), float(entry.value.get("depth_scale", 1))
    except cameras.OtherLens as error:
        cause = f"the cam_model of image {number} is {error}, which is not supported"
        raise entry.error(cause, "Undistort the pictures, and give their cam_K.") from None
    except (KeyError, TypeError, ValueError, IndexError):
        raise entry.error(f"image {number} needs a cam_K of 9 numbers, or a cam_model") from None
    if not (np.isfinite(K).all() and K[0, 0] * K[1, 1] and K[2].tolist() == [0, 0, 1] and 0 < depth_scale < np.inf):
        raise entry.error(f"image {number} has an impossible cam_K or depth_scale")
    return K, lens, depth_scale


def _poses(entry: Entry, number: int) -> Array:
    listed = entry.value
    try:
        instances = np.zeros(len(listed), INSTANCE)
        instances["object"] = [each["obj_id"] for each in listed]
        R, t = (np.array([each[key] for each in listed], np.float64) for key in ("cam_R_m2c", "cam_t_m2c"))
        instances["rotation"] = R.reshape(len(listed), 3, 3)
        instances["translation"] = t.reshape(len(listed), 3) * METRES
    except (KeyError, TypeError, ValueError, OverflowError):
        raise entry.error(f"image {number} needs obj_id, 9 of cam_R_m2c and 3 of cam_t_m2c") from None
    rotations = instances["rotation"]
    is_finite = np.isfinite(rotations).all() and np.isfinite(instances["translation"]).all()
    is_orthonormal = is_finite and (abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)) < _MOST_SKEW).all()
    if not (is_orthonormal and (np.linalg.det(rotations) > 0).all()):
        raise entry.error(f"image {number} has a pose that is no rotation and translation")
    return instances


def _fill_in(entry: Entry, number: int, instances: Array) -> None:
    """Sets the boxes, areas and visibilities."""
    listed = entry.value
    try:
        for column, key in (("box", "bbox_obj"), ("box_visib", "bbox_visib")):
            boxes = np.array([each[key] for each in listed], np.float64).reshape(len(instances), 4)
            # BOP's width runs from the first pixel to the last, and is -1 where nothing shows.
            instances[column] = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:] + 1]) * (boxes[:, 2:3] >= 0)
            if not np.isfinite(boxes).all():
                raise ValueError
        sides = instances["box_visib"][:, 2:] - instances["box_visib"][:, :2]
        areas = zip(listed, sides.prod(axis=1).tolist(), strict=True)
        instances["area"] = [each.get("px_count_visib", box_area) for each, box_area in areas]
        instances["visibility"] = [each.get("visib_fract", 1.0) for each in listed]
    except (KeyError, TypeError, ValueError, OverflowError):
        cause = f"image {number} needs a bbox_obj and a bbox_visib for each of its {len(instances)} instance(s)"
        raise entry.error(cause) from None
