"""A BOP dataset's records as views: one annotated instance, or one detection, on its whole picture."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.rle import decode_rle
from viewgrain.core.errors import DataError
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.mask import Mask
from viewgrain.core.text import parse_json
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog, Column
from viewgrain.grain_sources.layouts import masks, values
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.bop.stored import ForStorage
from viewgrain.grain_sources.layouts.bop.tables import Chosen, Dataset, Pixels, as_bytes
from viewgrain.grain_sources.source import Source, spread
from viewgrain.meshes.silhouettes import CastMask, Placed

_IMAGE_TYPES = ("real", "syn", "syn_pbr", "syn_blender")
_CAMERA = Camera(np.eye(3))
_HASHED_AT_ONCE = 2**16


class Instances(Source):
    def __init__(self, dataset: Dataset, chosen: Chosen, image_types: Mapping[str, str]) -> None:
        self._dataset, self._chosen = dataset, chosen
        if not set(image_types.values()) <= set(_IMAGE_TYPES) or image_types.keys() - set(dataset.facts["splits"]):
            raise ValueError(f"image_types maps any of {dataset.facts['splits']} to one of {_IMAGE_TYPES}.")
        self._image_types = {**dataset.facts["image_types"], **image_types}
        self._label_of = {number: label for label, number in enumerate(chosen.objects)}

    def __len__(self) -> int:
        return len(self._chosen.records)

    def _of_records(self, column: str, rows: Array | slice = slice(None)) -> Array:
        table = self._dataset.instances if self._chosen.detections is None else self._chosen.detections
        return np.asarray(table[column][self._chosen.records["row"][rows]])

    def describe(self) -> Catalog:
        chosen, storage = self._chosen, self._dataset.storage
        frames = chosen.records["frame"]
        columns: dict[str, Column] = {
            "labels": lambda rows: np.searchsorted(chosen.objects, self._of_records("object", rows)).astype(np.int32),
            "groups": lambda rows: np.cumsum(np.diff(frames, prepend=-1) != 0, dtype=np.int32)[rows] - 1,
        }
        if chosen.detections is None:
            columns["visibility"] = functools.partial(self._of_records, "visibility")
        return Catalog(
            len(self),
            class_names=tuple(f"obj_{number:06d}" for number in chosen.objects),
            columns={**storage.take(len(self), frames.__getitem__).columns, **columns},
            splits=self._dataset.spans(frames),
            diagnostics=storage.diagnostics._replace(notes=chosen.notes),
            files=storage.files,
            stored_form=functools.partial(ForStorage, self._dataset, chosen, self._image_types),
        )

    def name(self, index: int) -> str:
        frame, row, place = self._chosen.records[index].item()
        if self._chosen.detections is None:
            return f"{self._dataset.name(frame)}, instance {row - self._dataset.frames['first'][frame]}"
        return f"{self._dataset.name(frame)}, detection {place}"

    def read(self, index: int) -> View:
        frame, row, place = self._chosen.records[index].item()
        split, scene, number, count, first, K = self._dataset.frames[frame].item()
        pixels, detections = self._dataset.pixels(frame), self._chosen.detections
        fields: dict[str, Any] = {"image": pixels.image, "camera": _CAMERA.replace(K=K, size=pixels.size)}
        if (lenses := self._dataset.lenses) is not None and lenses[frame].any():
            fields["camera"] = fields["camera"].replace(distortion=lenses[frame])
        if pixels.depth is not None:
            fields["depth"] = pixels.depth
        if detections is None:
            instances = self._dataset.instances[first : first + count]
            fields |= self._annotated(index, instances, row - first, pixels, fields["camera"])
        else:
            fields |= self._detected(index, detections[row].item(), pixels)
        object_number = int(fields["obj_id"])
        return View.of(
            fields
            | {
                "mesh": self._dataset.mesh(object_number),
                "label": np.int32(self._label_of[object_number]),
                "scene_id": np.int32(scene),
                "im_id": np.int32(number),
                "inst_id": np.int32(place),
                "img_type": self._image_types[self._dataset.facts["splits"][split]],
            },
            None,
        )

    def _where(self, index: int) -> str:
        return f"{self._dataset.path}: {self.name(index)}"

    def _annotated(self, index: int, instances: Array, place: int, pixels: Pixels, camera: Camera) -> dict[str, Any]:
        number, _, visibility, rotation, translation, box, box_visib, is_derived = instances[place].item()
        if translation[2] <= 0:
            cause = f"object {number} is behind the camera (z is {translation[2] * 1000:g} mm)"
            raise DataError(self._where(index), cause, "Correct its cam_t_m2c.")
        fields = {
            "rotation": rotation.copy(),
            "translation": translation.copy(),
            "box": _box(box, pixels),
            "box_visib": _box(box_visib, pixels),
            "box_is_derived": np.bool_(is_derived),
            "visib_fract": np.float32(visibility),
            "score": np.float32(1),
            "obj_id": np.int32(number),
            "gt_id": np.int32(place),
        }
        target = Placed(self._dataset.mesh(number), rotation, translation)
        occluders = functools.partial(self._dataset.occluders, instances, place)
        for name, others in (("mask", tuple), ("mask_visib", occluders)):
            if file := pixels.file(name, place):
                fields[name] = Mask(functools.partial(masks.conformed, file[0], masks.Form(), file[1]), origin=file[1])
            elif self._dataset.has_mesh(number) and camera.distortion is None:
                fields[name] = CastMask(target, others, functools.partial(_intrinsics_and_size, camera, pixels))
        if file := pixels.file("xyz", place):
            fields["xyz"] = Mask(functools.partial(_pasted, *file, pixels), origin=file[1])
        return fields

    def _detected(self, index: int, detection: tuple[Any, ...], pixels: Pixels) -> dict[str, Any]:
        number, runs, first, score, time, box = detection
        fields = {"box": _box(box, pixels), "score": np.float64(score), "time": time, "obj_id": np.int32(number)}
        if runs and self._chosen.segments is not None:
            rle, where = self._chosen.segments[first : first + runs].tobytes(), self._where(index)
            fields["mask_visib"] = Mask(functools.partial(_segment, rle, where), origin=where)
        return fields

    @functools.cached_property
    def fingerprint(self) -> str:
        dataset, records = self._dataset, self._chosen.records
        digest = xxhash.xxh3_64(
            json.dumps([self._chosen.objects, [self._image_types[s] for s in self.splits]]).encode()
        )

        def hashed(name: str, rows: slice) -> Array:
            if name in ("scene", "number", "K"):
                return np.asarray(dataset.frames[name][records["frame"][rows]])
            return self._of_records(name, rows)

        own = ("rotation", "translation") if self._chosen.detections is None else ("score",)
        for name in ("scene", "number", "K", "object", "box", *own):
            for first in range(0, len(self), _HASHED_AT_ONCE):
                digest.update(as_bytes(hashed(name, slice(first, first + _HASHED_AT_ONCE))).data)
        for number in self._chosen.objects:
            with contextlib.suppress(DataError):  # It is reported when the mesh is needed.
                digest.update(read() if (read := dataset.ply(number)[0]) else b"")
            digest.update(json.dumps(dataset.facts["models_info"].get(str(number)), sort_keys=True).encode())
        for index in spread(len(self), 4):
            digest.update(dataset.picture_digest(int(records["frame"][index])).encode())
        return digest.hexdigest()


def _box(xyxy: Array, pixels: Pixels) -> Boxes:
    return Boxes(xyxy if pixels.size is None else xyxy * np.tile(np.divide(pixels.image.size, pixels.size)[::-1], 2))


def _intrinsics_and_size(camera: Camera, pixels: Pixels) -> tuple[Array, Size]:
    return camera.at(pixels.image.size).K, pixels.image.size


def _segment(rle: bytes, where: str) -> Array:
    with blaming(where, "its segmentation is not COCO RLE"):
        return decode_rle(parse_json(rle, where)) * np.uint8(255)


def _pasted(read: Callable[[], bytes], where: str, pixels: Pixels) -> Array:
    """Returns GDR-Net's crop of object coordinates, pasted into zeros of the frame's size."""
    stored, xyz = values.unpickled(read(), where), np.zeros((*(pixels.size or pixels.image.size), 3), np.float32)
    with blaming(where, "it needs a finite xyz_crop that fills its xyxy", "Remove it, or make it again."):
        x0, y0, x1, y1 = map(int, stored["xyxy"])
        window, crop = xyz[y0 : y1 + 1, x0 : x1 + 1], np.asarray(stored["xyz_crop"], np.float32)
        if min(x0, y0) < 0 or crop.shape != window.shape or not np.isfinite(crop).all():
            raise ValueError
    window[:] = crop
    return xyz
