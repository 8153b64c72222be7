"""pixelSplat's `.torch` chunks of RealEstate10K, ACID and DL3DV. Only the pictures that are wanted are read.

The index holds each picture's offset. Cameras stay in the chunks, since they would make it four times as large.
"""

from __future__ import annotations

import array
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.camera import NORMALISED, Camera
from viewgrain.core.fields.image import Image
from viewgrain.core.splits import as_ranges
from viewgrain.core.view import View
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import NAMES, Catalog
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.layouts.scenes.split_folders import scenes_and_splits
from viewgrain.grain_sources.records import torch_file
from viewgrain.grain_sources.records.torch_file import Extent, Tensor
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import FilesStore, Store

_CHUNKS = Marker(r".*\.torch", ".torch")
_KEPT_SCENES, _KEPT_CHUNKS = 256, 4
_MOST_CHUNK_BYTES = 2**32 - 1


def detect(store: Store) -> bool:
    """Tells chunks from model weights, which may end in `.torch` too but lie among pictures or are not numbered."""
    if not (names := _CHUNKS.first(store)):
        return False
    if any(posixpath.join(posixpath.dirname(name), "index.json") in store.names for name in names):
        return True
    are_numbered = any(re.fullmatch(r"(.*/)?\d+\.torch", name) for name in names)
    return are_numbered and 3 * sum(map(is_picture, sample := store.names.spaced(64))) < len(sample)


def open(store: Store) -> Source:
    return Chunks(store)


def open_all(files: Sequence[File]) -> Source | None:
    return Chunks(FilesStore(files)) if all(file.endswith(".torch") and file.is_file() for file in files) else None


class Chunks(Source):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._index = store.cached_from_files("pixelsplat", functools.partial(_build, store))
        for warning in unpack_text(self._index["warnings"]):
            warn(store.path, warning)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cache"}

    @functools.cached_property
    def _cache(self) -> _ChunkCache:
        return _ChunkCache(self._store, self._index)

    def __len__(self) -> int:
        return len(self._index["groups"])

    def describe(self) -> Catalog:
        index, store, cache = self._index, self._store, self._cache
        keys = tuple(unpack_text(index["keys"]))
        of_keys = functools.cache(lambda: digests.of_texts(keys))
        return Catalog(
            len(self),
            group_names=keys,
            columns={
                **index.some("groups", "frames"),
                NAMES: lambda rows: of_keys()[index["groups"][rows]] + index["frames"][rows].astype("u8"),
                "poses": cache.poses,
                "timestamps": cache.timestamps,
                "shards": lambda rows: index["chunks"][index["groups"][rows]],
            },
            splits=as_ranges(unpack_text(index["splits"])),
            poses_as=("camera_from_world", "opencv"),
            files=lambda: {"": store.in_top(index["files"])},
            slow_columns=frozenset(["poses"]),
        )

    def name(self, index: int) -> str:
        return f"{self.catalog.group_names[self._index['groups'][index]]}/{self._index['frames'][index]:06d}"

    def read(self, index: int) -> View:
        group, frame = self._index["groups"].item(index), self._index["frames"].item(index)
        chunk, scene = self._index["chunks"].item(group), self._cache.scene(group)
        extent, (fx, fy, cx, cy) = (
            Extent(*self._index["pictures"][4 * index : 4 * index + 4].tolist()),
            scene.lenses[frame],
        )
        origin = f"{self._store.where(self._store.names[chunk])}: {self.name(index)}"
        image = Image(functools.partial(self._picture, chunk, extent), exif=False, origin=origin)
        camera = Camera(
            [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], [*scene.poses[frame].reshape(3, 4), [0, 0, 0, 1]], NORMALISED
        )
        return View.of({"image": image, "camera": camera})

    def _picture(self, chunk: int, extent: Extent) -> bytes:
        return extent.read(self._cache.chunk(chunk))


class _Cameras(NamedTuple):
    """A row for each frame of a scene."""

    poses: Array
    lenses: Array
    is_valid: Array


class _ChunkCache:
    """Reads chunks and their cameras, and keeps the recent ones. Each process has its own."""

    def __init__(self, store: Store, index: Index) -> None:
        self._index, self._in_place = index, functools.cache(store.window)
        self._whole = functools.lru_cache(_KEPT_CHUNKS)(functools.partial(_whole, store))
        self.scene = functools.lru_cache(_KEPT_SCENES)(lambda group: _cameras(self._tensor("cameras", group)))

    def chunk(self, position: int) -> Window:
        return self._in_place(position) or self._whole(position)

    def _tensor(self, kind: str, group: int) -> Array:
        header, skip, size, crc, dtype, rows, *strides = self._index[kind].reshape(-1, 8)[group].tolist()
        shape, strides = ((rows, 18), strides) if kind == "cameras" else ((rows,), strides[:1])
        tensor = Tensor(Extent(header, skip, size, crc), dtype.to_bytes(3).decode(), shape, tuple(strides))
        return tensor.read(self.chunk(self._index["chunks"].item(group)))

    def poses(self, rows: Array) -> Array:
        return self._column(rows, lambda group: self.scene(group).poses, np.empty((len(rows), 12)))

    def timestamps(self, rows: Array) -> Array | None:
        if not len(self._index["timestamps"]):
            return None
        return self._column(rows, functools.partial(self._tensor, "timestamps"), np.empty(len(rows), np.int64))

    def _column(self, rows: Array, of_scene: Callable[[int], Array], output: Array) -> Array:
        groups, frames = self._index["groups"][rows], self._index["frames"][rows]
        edges = np.flatnonzero(np.diff(groups, prepend=-1, append=-1)).tolist()
        for start, stop in itertools.pairwise(edges):
            output[start:stop] = of_scene(groups.item(start))[frames[start:stop]]
        return output


def _whole(store: Store, position: int) -> Window:
    data = store.read_at(position)
    return Window(data, 0, len(data), store.where(store.names[position]))


def _cameras(stored: Array) -> _Cameras:
    matrices = np.tile(np.eye(4), (len(stored), 1, 1))
    is_valid = np.isfinite(stored).all(axis=1) & (stored[:, :2] != 0).all(axis=1)
    matrices[is_valid, :3] = stored[is_valid, 6:].reshape(-1, 3, 4)
    is_valid &= abs(np.linalg.det(matrices)) > 1e-9
    matrices[~is_valid] = np.eye(4)
    return _Cameras(np.linalg.inv(matrices)[:, :3].reshape(-1, 12), stored[:, :4].astype(np.float64), is_valid)


class _Scene(NamedTuple):
    key: str
    cameras: Tensor
    timestamps: Tensor | None
    pictures: Array
    """An `Extent` for each frame."""
    is_valid: Array


def _scenes(store: Store, position: int) -> list[_Scene]:
    file = store.window(position) or _whole(store, position)
    if file.size > _MOST_CHUNK_BYTES:
        raise DataError(file.where, "it holds over 4 GB, which is the limit for a chunk", "Make smaller chunks.")
    listed, scenes = torch_file.load(file), []
    for scene in listed if isinstance(listed, list) else [{}]:
        match scene:
            case {"key": str(key), "cameras": Tensor(shape=(count, 18)) as cameras, "images": list(images)}:
                if len(images) != count or not all(map(_is_encoded_picture, images)):
                    cause = f"the scene {key!r} needs a picture's file, as a row of uint8, for each of {count} cameras"
                    raise DataError(file.where, cause, "Convert it again.")
                times = scene.get("timestamps")
                times = times if isinstance(times, Tensor) and times.shape == (count,) else None
                pictures = np.array([image.extent for image in images], np.uint32).reshape(-1, 4)
                scenes.append(_Scene(key, cameras, times, pictures, _cameras(cameras.read(file)).is_valid))
            case _:
                cause = "it is not a list of scenes, each with a key, images, and cameras of 18 numbers"
                raise DataError(file.where, cause, "Move it out of the dataset, or convert it again.")
    return scenes


def _is_encoded_picture(value: Any) -> bool:
    return type(value) is Tensor and value.dtype[1:] == "u1" and value.shape == (value.extent.size,)


def _index_row(tensor: Tensor) -> tuple[int, ...]:
    """Packs a tensor's extent, dtype, length and strides as the eight integers that `_ChunkCache` reads."""
    return *tensor.extent, int.from_bytes(tensor.dtype.encode()), tensor.shape[0], *(*tensor.strides, 0)[:2]


def _build(store: Store) -> dict[str, Array]:
    reader, names = Reader(store), [match[0] for match in _CHUNKS.every(store)]
    positions = list(map(store.position, names))
    keys: list[str] = []
    chunks, counts, cameras, timestamps = (array.array("q") for _ in range(4))
    frames, pictures = array.array("i"), array.array("I")
    spans: dict[str, list[int]] = {}
    listings = store.origin.overlapped(functools.partial(_scenes, store), positions)
    for name, position, scenes in zip(names, positions, listings, strict=True):
        for scene in scenes:
            for frame in np.flatnonzero(~scene.is_valid).tolist():
                reader.leave_out("their camera is infinite or singular", f"{scene.key}/{frame:06d}")
            if len(kept := np.flatnonzero(scene.is_valid)):
                # A number stands for the key, which is no folder and so no split.
                spans[posixpath.join(posixpath.dirname(name), str(len(keys)))] = [len(frames), len(frames) + len(kept)]
                keys.append(scene.key)
                chunks.append(position)
                counts.append(len(kept))
                cameras.extend(_index_row(scene.cameras))
                timestamps.extend(_index_row(scene.timestamps) if scene.timestamps else ())
                frames.frombytes(kept.astype(np.int32).tobytes())
                pictures.frombytes(scene.pictures[kept].tobytes())
    _look_for_absent_chunks(reader, names)
    if len(names) > _KEPT_CHUNKS and store.window(positions[0]) is None:
        reader.warnings.append(
            "its chunks are compressed, so a picture may cost a whole chunk. Extract them, or use vg.shard_local."
        )
    return {
        "groups": np.repeat(np.arange(len(keys), dtype=np.int32), counts),
        "frames": np.asarray(frames),
        "pictures": np.asarray(pictures),
        "chunks": np.asarray(chunks),
        "cameras": np.asarray(cameras),
        "timestamps": np.asarray(timestamps)[: len(cameras) * (len(timestamps) == len(cameras))],
        "keys": pack_text(keys),
        "splits": pack_text(_splits(spans)),
        "warnings": pack_text(reader.all_warnings()),
        "files": np.array([*positions, *reader.used], np.int64),
    }


def _splits(spans: dict[str, list[int]]) -> dict[str, list[list[int]]]:
    """Returns the spans of records in each split, given those of the scenes by path."""
    splits: dict[str, list[list[int]]] = {}
    by_folder = scenes_and_splits(spans)
    for scene, (start, stop) in spans.items():
        if scene in by_folder:
            own = splits.setdefault(by_folder[scene][1], [])
            own.append([own.pop()[0] if own and own[-1][1] == start else start, stop])
    return splits


def _look_for_absent_chunks(reader: Reader, chunks: Sequence[str]) -> None:
    for folder in dict.fromkeys(map(posixpath.dirname, chunks)):
        if (name := posixpath.join(folder, "index.json")) in reader.store.names:
            with reader.blaming(name):
                listed = {posixpath.join(folder, chunk) for chunk in reader.json(name).values()}
            if absent := listed - set(chunks):
                reader.warnings.append(f"{len(absent):,} chunk(s) in {name} are absent, such as {min(absent)!r}.")


LAYOUT = posed("pixelsplat", detect, open, "it has .torch chunks", open_all=open_all)
