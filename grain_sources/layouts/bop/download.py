"""A BOP dataset as downloaded: its annotations packed into tables, and its pictures and meshes by position."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import warn
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import unpack_text
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.bop import imagewise, scenewise, shards
from viewgrain.grain_sources.layouts.bop.indexer import Indexer
from viewgrain.grain_sources.layouts.bop.members import Members
from viewgrain.grain_sources.layouts.bop.tables import ABSENT, INSTANCE_FILES, Dataset, InstanceFile, Pixels
from viewgrain.grain_sources.layouts.bop.tree import Split
from viewgrain.grain_sources.layouts.scenes.frames import MILLIMETRE
from viewgrain.grain_sources.stores.store import Store

_MESH = re.compile(r"obj_(\d+)\.ply", re.ASCII)
_TARGETS = re.compile(r"([^/]+/)?test_targets\w*\.json")


class Downloaded(Dataset):
    """Indexes the `chosen` splits of a store."""

    def __init__(
        self,
        store: Store,
        all_splits: Mapping[str, Split],
        chosen: Sequence[str],
        models: Store | None,
        sensor: str | None,
    ) -> None:
        self.path, self._store, self._all_splits, self._models = store.path, store, all_splits, models
        splits = {name: all_splits[name] for name in chosen}
        names = self._models.names if self._models else ()
        self._plies = {int(match[1]): match[0] for match in map(_MESH.fullmatch, names) if match}
        info = _models_info(self._models)
        self.facts = {
            "splits": list(splits),
            "image_types": {name: _image_type(name) for name in splits},
            "objects": sorted({*map(int, info), *self._plies}),
            "models_info": info,
        }
        # Boxes may be derived from the meshes, so the index is rebuilt when a mesh changes.
        meshes = f"{models.names.digest} {models.stamp(np.arange(len(models.names)))}" if models else ""
        files = shards.files(store, [position for split in splits.values() for position in split.shards])
        self.index = store.cached_from_files(
            f"bop {list(splits)} {sensor} {models and models.path}",
            lambda: self._build(Indexer(self, Members(store, files)), splits, sensor),
            " ".join([meshes, *(file.stamp for file in files.values())]),
        )
        self._members = Members(store, files, self.index)
        if self._models and self._plies and not info:
            warn(self._models.path, "it lacks models_info.json, so no object has symmetries.")
        for warning in unpack_text(self.index["warnings"]):
            warn(store.path, warning)

    def _build(self, indexer: Indexer, splits: Mapping[str, Split], sensor: str | None) -> dict[str, Array]:
        sensors = scenewise.Sensors(self._store, self._all_splits, sensor)
        for number, (name, split) in enumerate(splits.items()):
            if split.is_imagewise:
                sensors.suffix(split.folder, [""])  # It raises if no split has the sensor.
                images = imagewise.Lister(indexer, name, split).images()
            else:
                images = scenewise.images(indexer, name, split.folder, sensors)
            for image in images:
                indexer.add(number, image)
        return indexer.tables([i for i, split in enumerate(splits.values()) if split.is_imagewise])

    @property
    def storage(self) -> Catalog:
        def shard_numbers(frames: Array) -> Array:
            return self._members.shard_numbers(self.index["frame_files"][2 * frames])

        columns = {"shards": shard_numbers} if len(self.index["inner_shards"]) else {}
        return Catalog(len(self.frames), columns=columns, files=self._account)

    def _account(self) -> dict[str, Array]:
        store, members = self._store, self._members
        read = [each[members.is_in_store(each)] for each in self.index.some("frame_files", "instance_files").values()]
        files = {"": store.in_top(np.concatenate([*read, self.index["files"], list(members.shards)]))}
        if self._models and self._models.top is store.top:
            own = [*self._plies.values(), *{"models_info.json"}.intersection(self._models.names)]
            files[""] = np.append(files[""], self._models.in_top(list(map(self._models.position, own))))
        splits_read = unpack_text(self.index["splits_read"])
        others = [store.in_top(each.files(store)) for name, each in self._all_splits.items() if name not in splits_read]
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

    def _instance_file(self, frame: int, image: Image, kind: str, place: int) -> InstanceFile | None:
        first, count = self.frames["first"].item(frame), self.frames["count"].item(frame)
        member = self.index["instance_files"].item((first + place) * len(INSTANCE_FILES) + INSTANCE_FILES.index(kind))
        return self._members.of_instance(member, place, count, image)

    def pixels(self, frame: int) -> Pixels:
        picture, depth_file = self.index["frame_files"][2 * frame : 2 * frame + 2].tolist()
        image, depth = self._members.image(picture), None
        if depth_file != ABSENT:
            read, where = self._members.file(depth_file)
            depth = Depth(read, scale=self.index["depth_scales"].item(frame) * MILLIMETRE, origin=where)
        return Pixels(image, depth, functools.partial(self._instance_file, frame, image))


def _models_info(models: Store | None) -> dict[str, Any]:
    if models is None or "models_info.json" not in models.names:
        return {}
    with blaming(models.where("models_info.json"), "it is damaged", "Download it again."):
        return {str(int(key)): dict(entry) for key, entry in models.json("models_info.json").items()}


def _image_type(split: str) -> str:
    words = set(split.lower().split("_"))
    if words & {"pbr", "blender"}:
        return "syn_pbr" if "pbr" in words else "syn_blender"
    return "syn" if words & {"syn", "synt", "synth", "synthetic", "render", "imgn"} else "real"
