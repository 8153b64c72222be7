"""A BOP dataset as downloaded: its scene files packed into tables, and its pictures and meshes by position."""

from __future__ import annotations

import functools
import json
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.bop import cameras, measures, tree
from viewgrain.grain_sources.layouts.bop.tables import ABSENT, FRAME, INSTANCE, INSTANCE_FILES, Frames, Pixels, as_bytes
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.stores.store import Store

_METRES = 0.001
_NUMBERED = re.compile(r"(\d+)(?:_(\d+))?(?:-xyz)?\.\w+", re.ASCII)
_MESH = re.compile(r"obj_(\d+)\.ply", re.ASCII)
_TARGETS = re.compile(r"([^/]+/)?test_targets\w*\.json")
# LM-O's rotations are off by up to 0.01. Far more than that is another matrix, or a mirror.
_MOST_SKEW = 0.1


class Files(Frames):
    def __init__(self, store: Store, splits: Mapping[str, str], models: Store | None, sensor: str | None) -> None:
        self.path, self._store, self._models = store.path, store, models
        names = self._models.names if self._models else ()
        self._plies = {int(match[1]): match[0] for match in map(_MESH.fullmatch, names) if match}
        info = _models_info(self._models)
        self.facts = {
            "splits": list(splits),
            "image_types": {name: _image_type(name) for name in splits},
            "objects": sorted({*map(int, info), *self._plies}),
            "models_info": info,
        }
        # What is derived from the meshes is as old as they are.
        meshes = f"{models.names.digest} {models.stamp(np.arange(len(models.names)))}" if models else ""
        key = f"bop {splits} {sensor} {models and models.path}"
        self.index = store.cached_from_files(key, lambda: _Indexer(self, sensor).build(splits), meshes)
        if self._models and self._plies and not info:
            warn(self._models.path, "it lacks models_info.json, so no object has symmetries.")
        for warning in unpack_text(self.index["warnings"]):
            warn(store.path, warning)

    @property
    def storage(self) -> Catalog:
        return Catalog(len(self.frames), files=self._account)

    def _account(self) -> dict[str, Array]:
        store, read = (
            self._store,
            np.concatenate(list(self.index.some("frame_files", "instance_files", "files").values())),
        )
        files = {"": store.in_top(read[read != ABSENT])}
        if self._models and self._models.top is store.top:
            own = [*self._plies.values(), *{"models_info.json"}.intersection(self._models.names)]
            files[""] = np.append(files[""], self._models.in_top(list(map(self._models.position, own))))
        unread = {*tree.splits(store).values()} - {*unpack_text(self.index["folders"])}
        others = [store.in_top(store.names.starting_with(folder)) for folder in unread]
        return files | {"in other splits": np.concatenate([files[""][:0], *others])}

    def targets(self) -> tuple[bytes, str] | None:
        tops = ["", *(child for child in self._store.names.children() if child.endswith("/"))]
        spans = (self._store.names.starting_with(f"{top}test_targets") for top in tops)
        names = [
            name for span in spans for name in map(self._store.names.__getitem__, span) if _TARGETS.fullmatch(name)
        ]
        name = min(names, key=lambda name: "bop19" not in name, default=None)
        return None if name is None else (self._store.read(name), self._store.where(name))

    def ply(self, number: int) -> tuple[Callable[[], bytes] | None, str]:
        name = self._plies.get(number, f"obj_{number:06d}.ply")
        if self._models is None:
            return None, self._store.where(f"models/{name}")
        return functools.partial(self._models.read, name) if number in self._plies else None, self._models.where(name)

    def member(self, position: int) -> tuple[Callable[[], bytes], str]:
        return functools.partial(self._store.read_at, position), self._store.where(self._store.names[position])

    def _instance_file(self, first: int, kind: str, place: int) -> tuple[Callable[[], bytes], str] | None:
        position = self.index["instance_files"].item((first + place) * len(INSTANCE_FILES) + INSTANCE_FILES.index(kind))
        return None if position == ABSENT else self.member(position)

    def pixels(self, frame: int) -> Pixels:
        picture, depth_file = self.index["frame_files"][2 * frame : 2 * frame + 2].tolist()
        read, where = self.member(picture)
        image, depth = Image(read, exif=False, origin=where), None
        if depth_file != ABSENT:
            read, where = self.member(depth_file)
            depth = Depth(read, scale=self.index["depth_scales"].item(frame) * _METRES, origin=where)
        return Pixels(image, depth, functools.partial(self._instance_file, self.frames["first"].item(frame)))


def _models_info(models: Store | None) -> dict[str, Any]:
    if models is None or "models_info.json" not in models.names:
        return {}
    try:
        return {str(int(key)): dict(entry) for key, entry in json.loads(models.read("models_info.json")).items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(models.where("models_info.json"), f"it is damaged ({error})", "Download it again.") from None


def _image_type(split: str) -> str:
    words = set(split.lower().split("_"))
    if words & {"pbr", "blender"}:
        return "syn_pbr" if "pbr" in words else "syn_blender"
    return "syn" if words & {"syn", "synt", "synth", "synthetic", "render", "imgn"} else "real"


class _Indexer:
    def __init__(self, files: Files, sensor: str | None) -> None:
        self._files, self._store, self._sensor, self._reader = files, files._store, sensor, Reader(files._store)
        self._frames: list[tuple[Any, ...]] = []
        self._instances: list[Array] = [np.empty(0, INSTANCE)]
        self._frame_files: list[int] = []
        self._instance_files: list[Array] = [np.empty(0, np.int32)]
        self._depth_scales: list[float] = []
        self._lenses: list[Array] = []
        self._first = 0
        self._absent: list[tuple[str, int]] = []
        self._remarks: dict[str, None] = {}

    def build(self, splits: Mapping[str, str]) -> dict[str, Array]:
        folders = set()
        for number, (name, folder) in enumerate(splits.items()):
            for scene in self._scenes(folder):
                if (suffix := self._suffix(folder + scene)) is None:
                    self._remarks[f"Scenes of {name} are left out, because they have no sensor {self._sensor!r}."] = (
                        None
                    )
                else:
                    self._add_scene(number, name, folder, scene, suffix)
                    folders.add(folder)
        if self._absent:
            self._remarks[
                f"{sum(count for _, count in self._absent):,} instance(s) in {len(self._absent):,} listed image(s) are "
                f"left out because their picture is absent, such as {self._absent[0][0]}."
            ] = None
        if not self._frames:
            remedy = "Add the rgb folders." if folders else " ".join([*self._remarks, "Check sensor= and split=."])
            raise DataError(self._store.path, "it has none of the pictures that it lists", remedy)
        return ({"lenses": as_bytes(np.concatenate(self._lenses))} if np.any(self._lenses) else {}) | {
            "folders": pack_text(sorted(folders)),
            "frames": as_bytes(np.array(self._frames, FRAME)),
            "instances": as_bytes(np.concatenate(self._instances)),
            "frame_files": np.array(self._frame_files, np.int32),
            "instance_files": np.concatenate(self._instance_files),
            "depth_scales": np.array(self._depth_scales),
            "warnings": pack_text(list(self._remarks)),
            "files": np.unique(np.asarray(self._reader.used, np.uint32)),
        }

    def _scenes(self, folder: str) -> list[str]:
        return tree.scenes(self._store.under(folder[:-1]) if folder else self._store)

    def _suffixes(self, scene: str) -> list[str]:
        start = scene + tree.CAMERAS
        names = map(self._store.names.__getitem__, self._store.names.starting_with(start))
        return [name[len(start) : -len(".json")] for name in names if name.endswith(".json")]

    @functools.cached_property
    def _all_suffixes(self) -> set[str]:
        scenes = (folder + scene for folder in tree.splits(self._store).values() for scene in self._scenes(folder))
        return {suffix for scene in scenes for suffix in self._suffixes(scene)}

    def _suffix(self, folder: str) -> str | None:
        """None if other scenes have the sensor. Rendered splits often name none, and serve for all."""
        suffixes = self._suffixes(folder)
        suffix = f"_{self._sensor}" if self._sensor else suffixes[0] if len(suffixes) == 1 else ""
        if suffix in suffixes:
            return suffix
        if self._sensor and suffix in self._all_suffixes:
            return "" if suffixes == [""] else None
        sensors = sorted(each[1:] for each in self._all_suffixes if each)
        remedy = "Choose one with sensor=." if sensors else "Leave sensor= out, and check its scene_camera.json."
        raise DataError(self._store.where(folder), f"its sensors are {sensors}", remedy)

    def _numbered(self, folder: str, fits: Callable[[str], bool] = is_picture) -> dict[tuple[int, int], int]:
        """The positions of a folder's files, by image and instance."""
        found: dict[tuple[int, int], int] = {}
        for position in self._store.names.starting_with(folder):
            name = self._store.names[position][len(folder) :]
            if fits(name) and (match := _NUMBERED.fullmatch(name)):
                found.setdefault((int(match[1]), int(match[2] or ABSENT)), position)
        return found

    def _by_image(self, name: str) -> dict[int, Any] | None:
        if name not in self._store.names:
            return None
        try:
            return {int(key): value for key, value in self._reader.json(name).items()}
        except (AttributeError, ValueError):
            raise self._reader.error(name, "it is not a map from image numbers") from None

    def _add_scene(self, split: int, split_name: str, split_folder: str, scene: str, suffix: str) -> None:
        folder, own_name = split_folder + scene, scene[:-1] or tree.path_parts(self._store)[-1]
        scene_number = int(own_name) if own_name.isdecimal() else 0
        names = [f"{folder}scene_{kind}{suffix}.json" for kind in ("camera", "gt", "gt_info")]
        entries, poses, infos = map(self._by_image, names)
        assert entries is not None
        pictures = self._numbered(f"{folder}gray{suffix}/") | self._numbered(f"{folder}rgb{suffix}/")
        depths = self._numbered(f"{folder}depth{suffix}/")
        per_instance = [self._numbered(f"{folder}{kind}{suffix}/") for kind in ("mask", "mask_visib")]
        per_instance.append(self._numbered(f"{split_folder}xyz_crop/{scene}", lambda name: name.endswith(".pkl")))

        for number in sorted({*entries, *(poses or ())}):
            instances = self._read_poses(names[1], number, (poses or {}).get(number, []))
            if (number, ABSENT) not in pictures:
                self._absent.append((posixpath.join(folder, f"rgb{suffix}/{number:06d}"), len(instances)))
                continue
            K, lens, depth_scale = self._read_camera(names[0], number, entries.get(number))
            members = np.array(
                [[kind.get((number, i), ABSENT) for kind in per_instance] for i in range(len(instances))]
            )
            if lens.any() and len(instances) and (number not in (infos or ()) or (members[:, 1] == ABSENT).any()):
                cause = f"image {number} has a distorting lens, through which masks and boxes are not cast"
                raise self._reader.error(names[0], cause, "Add mask_visib/ and scene_gt_info.json.")
            if len(instances) and (members[:, 1] == ABSENT).any():
                self._remarks[f"{split_name} lacks visible masks, so they are cast from the annotated meshes."] = None
                for bare in (each for each in instances["object"].tolist() if not self._files.has_mesh(each)):
                    self._remarks[f"Object {bare} has no mesh, so it hides nothing in those masks."] = None
            if poses is not None and infos is not None and number in infos:
                self._read_info(names[2], number, infos[number], instances)
            elif len(instances):
                self._measure(split_name, pictures[number, ABSENT], K, instances, members)
            self._frames.append((split, scene_number, number, len(instances), self._first, K))
            self._frame_files += pictures[number, ABSENT], depths.get((number, ABSENT), ABSENT)
            self._depth_scales.append(depth_scale)
            self._lenses.append(lens)
            self._instances.append(instances)
            self._instance_files.append(members.astype(np.int32).ravel())
            self._first += len(instances)

    def _read_camera(self, name: str, number: int, camera: Any) -> tuple[Array, Array, float]:
        try:
            (K, lens), depth_scale = cameras.intrinsics(camera), float(camera.get("depth_scale", 1))
        except cameras.OtherLens as error:
            cause = f"the cam_model of image {number} is {error}, which is not supported"
            raise self._reader.error(name, cause, "Undistort the pictures, and give their cam_K.") from None
        except (KeyError, TypeError, ValueError, IndexError):
            raise self._reader.error(name, f"image {number} needs a cam_K of 9 numbers, or a cam_model") from None
        if not (np.isfinite(K).all() and K[0, 0] * K[1, 1] and K[2].tolist() == [0, 0, 1] and 0 < depth_scale < np.inf):
            raise self._reader.error(name, f"image {number} has an impossible cam_K or depth_scale")
        return K, lens, depth_scale

    def _read_poses(self, name: str, number: int, listed: Any) -> Array:
        try:
            instances = np.zeros(len(listed), INSTANCE)
            instances["object"] = [entry["obj_id"] for entry in listed]
            R, t = (np.array([entry[key] for entry in listed], np.float64) for key in ("cam_R_m2c", "cam_t_m2c"))
            instances["rotation"] = R.reshape(len(listed), 3, 3)
            instances["translation"] = t.reshape(len(listed), 3) * _METRES
        except (KeyError, TypeError, ValueError, OverflowError):
            raise self._reader.error(name, f"image {number} needs obj_id, 9 of cam_R_m2c and 3 of cam_t_m2c") from None
        rotations = instances["rotation"]
        is_finite = np.isfinite(rotations).all() and np.isfinite(instances["translation"]).all()
        is_orthonormal = is_finite and (abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)) < _MOST_SKEW).all()
        if not (is_orthonormal and (np.linalg.det(rotations) > 0).all()):
            raise self._reader.error(name, f"image {number} has a pose that is no rotation and translation")
        return instances

    def _read_info(self, name: str, number: int, listed: Any, instances: Array) -> None:
        try:
            for column, key in (("box", "bbox_obj"), ("box_visib", "bbox_visib")):
                boxes = np.array([entry[key] for entry in listed], np.float64).reshape(len(instances), 4)
                # BOP's width runs from the first pixel to the last, and is -1 where nothing shows.
                instances[column] = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:] + 1]) * (boxes[:, 2:3] >= 0)
                if not np.isfinite(boxes).all():
                    raise ValueError
            sides = instances["box_visib"][:, 2:] - instances["box_visib"][:, :2]
            areas = zip(listed, sides.prod(axis=1).tolist(), strict=True)
            instances["area"] = [entry.get("px_count_visib", box_area) for entry, box_area in areas]
            instances["visibility"] = [entry.get("visib_fract", 1.0) for entry in listed]
        except (KeyError, TypeError, ValueError, OverflowError):
            cause = f"image {number} needs a bbox_obj and a bbox_visib for each of its {len(instances)} instance(s)"
            raise self._reader.error(name, cause) from None

    def _measure(self, split: str, picture: int, K: Array, instances: Array, members: Array) -> None:
        def stored(position: int) -> Array | None:
            if position == ABSENT:
                return None
            self._reader.used.append(position)
            read, where = self._files.member(position)
            mask = Mask(read, origin=where)
            return mask.render(size, [size])[0]

        self._remarks[f"{split} lacks scene_gt_info.json, so boxes and visibility come from masks and meshes."] = None
        read, where = self._files.member(picture)
        size = Image(read, exif=False, origin=where).size
        for place, (whole, visible, _) in enumerate(members.tolist()):
            measures.fill_in(self._files, instances, place, K, size, stored(whole), stored(visible))
