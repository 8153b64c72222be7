"""What posed layouts share. Each lists its frames in our convention; this packs them, and serves them as views."""

from __future__ import annotations

import array
import collections
import functools
import json
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts import markers, values
from viewgrain.grain_sources.layouts.images import label_table
from viewgrain.grain_sources.layouts.images.pictures import warn
from viewgrain.grain_sources.layouts.splits import is_split_folder, split_in
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_ABSENT = -1


class Lens(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float
    size: Size | None
    """What the four numbers are for. None is the picture's own size."""
    distortion: tuple[float, ...] = (0.0,) * 9


class Frame(NamedTuple):
    scene: str
    image: str
    world_from_camera: Array
    lens: Lens
    depth: str | None = None
    mask: str | None = None
    split: str | None = None
    depth_scale: float = 1.0
    number: int | None = None
    """What its scene calls it. The default is its place in its split of the scene, absent views included."""


class Reader:
    """Reads a layout's camera files, and notes which, so that the cached index follows edits to them."""

    def __init__(self, store: Store) -> None:
        self.store, self.used = store, array.array("q")
        self.warnings: list[str] = []

    def bytes(self, name: str) -> bytes:
        self.used.append(self.store.position(name))
        return self.store.read_at(self.used[-1])

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in label_table.decode(self.bytes(name)).splitlines()]

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.bytes(name))
        except (ValueError, RecursionError) as error:
            raise self.error(name, f"it is not valid JSON ({error})") from None

    def numbers(self, name: str, text: str, *counts: int) -> list[float]:
        try:
            numbers = [float(word) for word in text.replace(",", " ").split()]
        except ValueError as error:
            raise self.error(name, f"it holds something other than numbers ({error})") from None
        if counts and len(numbers) not in counts:
            raise self.error(name, f"it has {len(numbers)} numbers where {counts[0]} are needed")
        return numbers

    def header(self, name: str) -> codecs.Picture:
        try:
            return codecs.parse(self.bytes(name))
        except Undecodable as error:
            raise self.error(name, str(error)) from None

    def error(self, name: str, cause: str) -> DataError:
        return DataError(self.store.where(name), cause, "Correct or remove it.")


def inverted(camera_from_world: Array) -> Array:
    """A bad pose stays bad, to be left out and counted with the others."""
    return np.linalg.inv(camera_from_world) if _is_pose(camera_from_world) else np.full((4, 4), np.nan)


def _is_pose(pose: Array) -> bool:
    return bool(np.isfinite(pose).all() and abs(np.linalg.det(pose[:3, :3])) > 1e-9)


class Scenes(Source):
    """Records in the order of their split, their scene, and the scene's own list."""

    def __init__(
        self,
        store: Store,
        key: str,
        frames: Callable[[Reader], Iterable[Frame]],
        stored_as: tuple[str, str] = Source._stored_as,
        depth_channel: str | None = None,
    ) -> None:
        self._store, self._stored_as, self._depth_channel = store, stored_as, depth_channel
        self._index = store._cached_from_files(f"scenes {key}", lambda: _build(store, key, frames))
        facts = unpack_text(self._index["facts"])
        self.group_names = tuple(name or posixpath.basename(store.path.rpartition(": ")[2]) for name in facts["scenes"])
        self._splits = {name: [range(*span)] for name, span in facts["splits"].items()}
        for warning in facts["warnings"]:
            warn(store.path, warning)

    def __len__(self) -> int:
        return len(self._index["groups"])

    def _files(self, index: int) -> list[int]:
        members: list[int] = self._index["members"][3 * index : 3 * index + 3].tolist()
        return members

    def name(self, index: int) -> str:
        return self._store.names[self._files(index)[0]]

    @property
    def groups(self) -> Array:
        return self._index["groups"]

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        return self._splits

    def _column(self, name: str) -> Array | None:
        return self._index[name].reshape(-1, 12) if name == "poses" else self._index.get(name)

    def _load(self, member: int) -> bytes | Array:
        data = self._store.read_at(member)
        return values.npy(data, self._store.where(self._store.names[member])) if data.startswith(b"\x93NUMPY") else data

    def _raster(self, kind: type[Raster], member: int, **options: Any) -> Raster:
        where = self._store.where(self._store.names[member])
        return kind(functools.partial(self._load, member), origin=where, **options)

    def read(self, index: int) -> View:
        fx, fy, cx, cy, height, width, scale, *distortion = (
            self._index["lenses"].reshape(-1, 16)[self._index["lens"][index]].tolist()
        )
        pose = [*self._index["poses"].reshape(-1, 3, 4)[index].tolist(), [0, 0, 0, 1]]
        image, depth, mask = self._files(index)
        fields = {"image": self._raster(Image, image)}
        if depth != _ABSENT:
            fields["depth"] = self._raster(Depth, depth, scale=scale, channel=self._depth_channel)
        if mask != _ABSENT:
            fields["mask"] = self._raster(Mask, mask)
        size = (height, width) if height else None
        return View(
            fields,
            camera=Camera([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], pose, size, distortion if any(distortion) else None),
        )


def _build(store: Store, key: str, frames: Callable[[Reader], Iterable[Frame]]) -> dict[str, Array]:
    reader = Reader(store)
    scenes: dict[str, int] = {}
    splits: dict[str | None, int] = {}
    lenses: dict[tuple[float, ...], int] = {}
    listed: collections.Counter[tuple[str, str | None]] = collections.Counter()
    absent: list[str] = []
    badly_posed: list[str] = []
    rows, poses = array.array("q"), array.array("d")
    for frame in frames(reader):
        scene, split = frame.scene, frame.split or split_in(posixpath.dirname(frame.scene))
        if split is None and is_split_folder(posixpath.basename(scene)):  # As in NeRF++: `<scene>/train/rgb/`.
            scene, split = posixpath.split(scene)
        number = listed[scene, split] if frame.number is None else frame.number
        listed[scene, split] += 1
        image = store.names.find(frame.image)
        if image is None or not _is_pose(frame.world_from_camera):
            (absent if image is None else badly_posed).append(frame.image)
            continue
        lens = (*frame.lens[:4], *(frame.lens.size or (0, 0)), frame.depth_scale, *frame.lens.distortion)
        if not np.isfinite(lens).all() or not lens[0] * lens[1]:
            raise DataError(store.where(frame.image), f"its intrinsics are {lens[:4]}", "Correct its camera file.")
        numbers = splits.setdefault(split, len(splits)), scenes.setdefault(scene, len(scenes))
        rows.extend((*numbers, lenses.setdefault(lens, len(lenses)), number, image))
        rows.extend(_ABSENT if name is None else store.position(name) for name in (frame.depth, frame.mask))
        poses.extend(frame.world_from_camera[:3].ravel().tolist())

    left_out = {"their picture is absent": absent, "their pose is absent, infinite or singular": badly_posed}
    warnings = [
        f"{len(names):,} view(s) are left out because {why}, such as {names[0]!r}."
        for why, names in left_out.items()
        if names
    ]
    folders = tuple({f"{scene}/" if scene else "" for scene, _ in listed})
    kinds = [kind for kind in ("transforms", "colmap") if not key.startswith(kind)]
    if unread := [name for kind in kinds for name in markers.found(store, kind) if not name.startswith(folders)]:
        warnings.append(f"{unread[0]} is of another layout, and its scene is left out. Open that by itself.")
    if not rows:
        raise DataError(
            store.path, "it has no usable view", " ".join([*reader.warnings, *warnings]) or "Check the path."
        )
    table = np.frombuffer(rows, np.int64).reshape(-1, 7)
    order = np.argsort(table[:, 0], kind="stable")
    table, edges = table[order].astype(np.int32), np.cumsum([0, *np.bincount(table[:, 0])]).tolist()
    spans = {name: edges[number : number + 2] for name, number in splits.items() if name}
    return {
        "groups": table[:, 1],
        "lens": table[:, 2],
        "frames": table[:, 3],
        "members": table[:, 4:].ravel(),
        "poses": np.frombuffer(poses).reshape(-1, 12)[order].ravel(),
        "lenses": np.array(list(lenses), np.float64).ravel(),
        "facts": pack_text({"scenes": list(scenes), "splits": spans, "warnings": [*reader.warnings, *warnings]}),
        "files": np.unique(np.asarray(reader.used, np.uint32)),
    }
