"""What posed layouts share. Each lists its frames in our convention; this packs them, and serves them as views."""

from __future__ import annotations

import array
import collections
import functools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from viewgrain.core import codecs
from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError, Undecodable, warn
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog, spans_of
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.layouts import masks, values
from viewgrain.grain_sources.layouts.images import label_table
from viewgrain.grain_sources.layouts.layout import LEFT_OUT
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.splits import is_split_folder, split_in
from viewgrain.grain_sources.source import CatalogSource, spread
from viewgrain.grain_sources.stores.store import Store

_ABSENT = -1
_SIZES = ("", "_2", "_4", "_8", "_16")


class Lens(NamedTuple):
    """Intrinsics in pixels, with the first pixel's centre at (0.5, 0.5), and `vg.Camera`'s distortion."""

    fx: float
    fy: float
    cx: float
    cy: float
    size: Size | None = None
    """The (height, width) that the four numbers are for. None is the picture's own size."""
    distortion: tuple[float, ...] = (0.0,) * 9


class Frame(NamedTuple):
    """One view of a scene. `image`, `depth` and `mask` are names in the store, and the pose has OpenCV's axes."""

    scene: str
    image: str
    world_from_camera: Array
    lens: Lens
    depth: str | None = None
    mask: str | None = None
    split: str | tuple[str, ...] | None = None
    """A view may be in several."""
    depth_scale: float = 1.0
    number: int | None = None
    """What its scene calls it. The default is its place in its split of the scene, absent views included."""


class Reader:
    """Reads a layout's camera files, and notes which, so that the cached index follows edits to them."""

    def __init__(self, store: Store) -> None:
        self.store, self.used = store, array.array("q")
        self.warnings: list[str] = []
        self.passed_over: dict[str, list[str]] = {}

    def matching(self, marker: Marker) -> list[re.Match[str]]:
        return marker.every(self.store)

    def pass_over(self, reason: str, *prefixes: str) -> None:
        """Notes why files that begin so are not read, so that `vg.open` need not warn of them."""
        self.passed_over.setdefault(reason, []).extend(prefixes)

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

    def error(self, name: str, cause: str, remedy: str = "Correct or remove it.") -> DataError:
        return DataError(self.store.where(name), cause, remedy)


def inverted(camera_from_world: Array) -> Array:
    """A bad pose stays bad, to be left out and counted with the others."""
    return np.linalg.inv(camera_from_world) if _is_pose(camera_from_world) else np.full((4, 4), np.nan)


def _is_pose(pose: Array) -> bool:
    return bool(np.isfinite(pose).all() and abs(np.linalg.det(pose[:3, :3])) > 1e-9)


class Scenes(CatalogSource):
    """Posed views, in the order of their split, their scene, and the scene's own list.

    Args:
        store: Where the files are.
        frames: Takes a `Reader` and `options`, and lists the `Frame`s. Its result is cached until it changes,
            or the options, the store's names, or a file that it read through the reader.
        poses_as: How the files give poses, for the corrections of `vg.open`.
        depth_channel: The channel of EXR depth.
    """

    def __init__(
        self,
        store: Store,
        frames: Callable[..., Iterable[Frame]],
        *,
        poses_as: tuple[str, str] = ("world_from_camera", "opencv"),
        depth_channel: str | None = None,
        **options: Any,
    ) -> None:
        self._store, self._poses_as, self.depth_channel = store, poses_as, depth_channel
        key, code = _digest(*options, *options.values()), _digest(frames, _source_file(frames))
        self._index = store.cached_from_files(
            f"scenes {getattr(frames, '__module__', '')} {key}",
            lambda: _build(store, frames, options),
            code if key and code else os.urandom(8).hex(),
        )
        for warning in unpack_text(self._index["facts"])["warnings"]:
            warn(store.path, warning)

    def describe(self) -> Catalog:
        facts, own_name = unpack_text(self._index["facts"]), posixpath.basename(self._store.path.rpartition(": ")[2])
        return Catalog(
            len(self),
            group_names=tuple(name or own_name for name in facts["scenes"]),
            columns=self._index.some("groups", "frames") | {"poses": self._index["poses"].reshape(-1, 12)},
            splits={name: [range(*span) for span in spans] for name, spans in facts["splits"].items()},
            poses_as=self._poses_as,
            files=functools.partial(_files, self._store, self._index),
        )

    def __len__(self) -> int:
        return len(self._index["groups"])

    def _files(self, index: int) -> list[int]:
        members: list[int] = self._index["members"][3 * index : 3 * index + 3].tolist()
        return members

    def name(self, index: int) -> str:
        return self._store.names[self._files(index)[0]]

    def _raster(self, kind: type[Raster], member: int, **options: Any) -> Raster:
        where = self._store.where(self._store.names[member])
        load = functools.partial(values.file_or_array, self._store, member)
        if kind is Mask:
            load = functools.partial(masks.conformed, load, self._index["channels"].item(0), where)
        return kind(load, origin=where, **options)

    def read(self, index: int) -> View:
        fx, fy, cx, cy, height, width, scale, *distortion = (
            self._index["lenses"].reshape(-1, 16)[self._index["lens"][index]].tolist()
        )
        pose = [*self._index["poses"].reshape(-1, 3, 4)[index].tolist(), [0, 0, 0, 1]]
        image, depth, mask = self._files(index)
        fields = {"image": self._raster(Image, image)}
        if depth != _ABSENT:
            fields["depth"] = self._raster(Depth, depth, scale=scale, channel=self.depth_channel)
        if mask != _ABSENT:
            fields["mask"] = self._raster(Mask, mask)
        size = (height, width) if height else None
        return View(
            fields,
            camera=Camera([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], pose, size, distortion if any(distortion) else None),
        )


def _files(store: Store, index: Index) -> dict[str, Array]:
    members = index["members"]
    files = {"": np.append(members[members != _ABSENT], index["files"]), LEFT_OUT: index["left_out"]}
    firsts = members.reshape(-1, 3)[np.unique(index["groups"], return_index=True)[1]]
    folders = {posixpath.dirname(store.names[member]) for member in firsts[firsts != _ABSENT].tolist()}
    others = {re.sub(r"_\d\d?$", "", folder) + size for folder in folders for size in _SIZES} - folders
    prefixes = {"the same pictures in another size": [f"{folder}/" for folder in others]}
    for reason, starts in (prefixes | unpack_text(index["facts"])["passed_over"]).items():
        files[reason] = np.array([at for start in starts for at in store.names.starting_with(start)], np.int64)
    return {reason: store.in_top(positions) for reason, positions in files.items()}


def _digest(*values: Any) -> str:
    try:
        return xxhash.xxh3_64_hexdigest(b"".join(map(cloudpickle.dumps, values)))
    except Exception:  # noqa: BLE001 (Any `__reduce__` may raise anything. Such an index is never current.)
        return ""


def _source_file(function: Any) -> bytes:
    try:
        return Path(getattr(function, "func", function).__code__.co_filename).read_bytes()
    except (AttributeError, OSError):
        return b""


def _build(store: Store, frames: Callable[..., Iterable[Frame]], options: Mapping[str, Any]) -> dict[str, Array]:
    reader = Reader(store)
    scenes: dict[str, int] = {}
    splits: dict[str | None, int] = {}
    lenses: dict[tuple[float, ...], int] = {}
    listed: collections.Counter[tuple[str, str | None]] = collections.Counter()
    absent: list[str] = []
    badly_posed: list[str] = []
    further: dict[str, list[int]] = {}
    rows, poses, left_out = array.array("q"), array.array("d"), array.array("q")
    for frame in frames(reader, **options):
        pose = np.asarray(frame.world_from_camera, np.float64)
        if pose.shape not in ((3, 4), (4, 4)):
            raise ValueError(f"The pose of {frame.image} has shape {pose.shape}, not (4, 4).")
        own, *others = frame.split if isinstance(frame.split, tuple) and frame.split else [frame.split or None]
        scene, split = frame.scene, str(own) if own else split_in(posixpath.dirname(frame.scene))
        if split is None and is_split_folder(posixpath.basename(scene)):  # As in NeRF++: `<scene>/train/rgb/`.
            scene, split = posixpath.split(scene)
        number = listed[scene, split] if frame.number is None else frame.number
        listed[scene, split] += 1
        image = store.names.find(frame.image)
        if image is None or not _is_pose(pose):
            (absent if image is None else badly_posed).append(frame.image)
            found = (store.names.find(name) for name in (frame.image, frame.depth, frame.mask) if name)
            left_out.extend(member for member in found if member is not None)
            continue
        for other in others:
            further.setdefault(str(other), []).append(len(poses) // 12)
        lens = (*frame.lens[:4], *(frame.lens.size or (0, 0)), frame.depth_scale, *frame.lens.distortion)
        lens += (0.0,) * (16 - len(lens))
        if not np.isfinite(lens).all() or not lens[0] * lens[1]:
            raise DataError(store.where(frame.image), f"its intrinsics are {lens[:4]}", "Correct its camera file.")
        numbers = splits.setdefault(split, len(splits)), scenes.setdefault(scene, len(scenes))
        rows.extend((*numbers, lenses.setdefault(lens, len(lenses)), number, image))
        rows.extend(_ABSENT if name is None else store.position(name) for name in (frame.depth, frame.mask))
        poses.extend(pose[:3].ravel().tolist())

    reasons = {"their picture is absent": absent, "their pose is absent, infinite or singular": badly_posed}
    warnings = [
        f"{len(names):,} view(s) are left out because {why}, such as {names[0]!r}."
        for why, names in reasons.items()
        if names
    ]
    if not rows:
        raise DataError(
            store.path, "it has no usable view", " ".join([*reader.warnings, *warnings]) or "Check the path."
        )
    table = np.frombuffer(rows, np.int64).reshape(-1, 7)
    order = np.argsort(table[:, 0], kind="stable")
    table, edges = table[order].astype(np.int32), np.cumsum([0, *np.bincount(table[:, 0])]).tolist()
    spans = {name: [edges[number : number + 2]] for name, number in splits.items() if name}
    for name, views in further.items():
        is_inside = np.isin(order, views) | (table[:, 0] == splits.get(name, _ABSENT))
        spans[name] = [[span.start, span.stop] for span in spans_of(is_inside)]
    with_masks = table[table[:, 6] != _ABSENT, 6]
    facts = {"scenes": list(scenes), "splits": spans, "passed_over": reader.passed_over}
    return {
        "groups": table[:, 1],
        "lens": table[:, 2],
        "frames": table[:, 3],
        "members": table[:, 4:].ravel(),
        "poses": np.frombuffer(poses).reshape(-1, 12)[order].ravel(),
        "lenses": np.array(list(lenses), np.float64).ravel(),
        "channels": np.array([masks.channels(masks.sampled(store, with_masks[spread(len(with_masks), 8)].tolist()))]),
        "left_out": np.asarray(left_out),
        "facts": pack_text(facts | {"warnings": [*reader.warnings, *warnings]}),
        "files": np.unique(np.asarray(reader.used, np.uint32)),
    }
