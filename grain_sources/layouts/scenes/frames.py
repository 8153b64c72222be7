"""The source that posed layouts share. A layout lists `Frame`s, and `Scenes` indexes them and serves the views."""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import math
import os
import posixpath
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from viewgrain.core import nearest
from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError, Undecodable, warn
from viewgrain.core.fields.camera import NORMALISED, Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.fields.valid_mask import ValidMask
from viewgrain.core.splits import as_ranges
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import DETAILS, NAMES, Catalog, spans_of
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts import masks, values
from viewgrain.grain_sources.layouts.layout import LEFT_OUT
from viewgrain.grain_sources.layouts.scenes.downloads import own_name
from viewgrain.grain_sources.layouts.scenes.pictures_folder import SIZES
from viewgrain.grain_sources.layouts.scenes.poses import LARGEST, is_pose
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.sizes import CalibratedPicture, refuse_stretched
from viewgrain.grain_sources.layouts.scenes.split_folders import apart_from_captures, scenes_and_splits, with_own_splits
from viewgrain.grain_sources.records import group_arrays
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

MILLIMETRE = 0.001

_ABSENT, _GONE = -1, -2  # A file that a view does not have, and one that it names in vain.
_MOST_TRIED = 6
_FILES_A_VIEW = 4  # The image, depth, mask and depth mask.
_LENS_NUMBERS = 16  # fx, fy, cx, cy, height, width, the depth scale, and nine for distortion.


class Lens(NamedTuple):
    """Intrinsics in pixels, with the first pixel's centre at (0.5, 0.5), and `vg.Camera`'s distortion."""

    fx: float
    fy: float
    cx: float
    cy: float
    size: Size | None = None
    """The (height, width) that the intrinsics are for. None means the image's own size."""
    distortion: tuple[float, ...] = (0.0,) * 9


NO_LENS = Lens(1, 1, 0, 0)
"""A placeholder to go with `NO_POSE`, for a view that has no camera."""


def lens_from_opencv(numbers: Sequence[float], size: Size | None = None) -> Lens:
    """Converts fx, fy, cx, cy and any distortion from OpenCV, where the first pixel's centre is (0, 0)."""
    fx, fy, cx, cy, *distortion = numbers
    return Lens(fx, fy, cx + 0.5, cy + 0.5, size, tuple(distortion))


class Frame(NamedTuple):
    """One view of a scene. `image`, `depth` and `mask` are names in the store, and the pose has OpenCV's axes."""

    scene: str
    image: str
    world_from_camera: Array
    lens: Lens
    depth: str | None = None
    mask: str | None = None
    split: str | tuple[str, ...] | None = None
    """The view's split, or a tuple of its splits. The first decides where it comes in the order."""
    depth_scale: float = 1.0
    """Multiplies the stored depth, to bring it to the unit of the pose."""
    number: int | None = None
    """The frame number. By default its position among the scene's views in that split, counting absent ones."""
    depth_mask: str | None = None
    """The name of a mask that is 0 where the depth is invalid."""
    depth_range: tuple[float, float] | None = None
    """The near and far bounds of the scene's depth in this view."""


class Scenes(Source):
    """A source of posed views, for a layout's `open` to return.

    Views are grouped by split, and keep the order of `frames` within each. A view whose image is absent, or whose
    camera is impossible, is left out with a warning. An image must be a rounded scaling of its lens's size.

    >>> from viewgrain.grain_sources import Frame, Lens, Scenes
    >>> def frames(reader):
    ...     for name in (name for name in reader.store.names if "/pose/" in name):
    ...         image = name.replace("/pose/", "/rgb/").replace(".txt", ".png")
    ...         yield Frame(name.split("/")[0], image, reader.matrix(name), Lens(525, 525, 256, 256, (512, 512)))
    >>> vg.register_layout("mine", detect=lambda store: False, open=lambda store: Scenes(store, frames))
    >>> sorted(vg.open(vg.sample_data("renders"), layout="mine")[0])
    ['camera', 'image']

    Args:
        store: The dataset's files.
        frames: Called as `frames(reader, **options)` with a `Reader`, it yields the `Frame`s. They are cached on disk
            until its source file, the options, the store's names or a file read through the reader changes.
        poses_as: The direction and axes of the poses in the files, before `frames` converts them. The `poses` and
            `axes` options of `vg.open` need it.
        depth_channel: Which channel of an EXR file holds depth.
        decoders: For "depth", "mask" or a kind that the reader attaches, a function from a file's bytes to an array.
            Without one, the file must be an image or a `.npy`.
        **options: Passed to `frames`.
    """

    mask_type = Mask

    def __init__(
        self,
        store: Store,
        frames: Callable[..., Iterable[Frame]],
        *,
        poses_as: tuple[str, str] = ("world_from_camera", "opencv"),
        depth_channel: str | None = None,
        decoders: Mapping[str, Callable[[bytes], Array]] | None = None,
        **options: Any,
    ) -> None:
        self._decoders = dict(decoders or {})
        self._store, self._poses_as, self.depth_channel = store, poses_as, depth_channel
        key, code = _digest(*options, *options.values()), _digest(frames, _source_file(frames))
        self._index = store.cached_from_files(
            f"scene views {getattr(frames, '__module__', '')} {key}",
            lambda: _build(store, frames, options),
            code if key and code else os.urandom(8).hex(),
        )
        for warning in unpack_text(self._index["facts"])["warnings"]:
            warn(store.path, warning)

    def describe(self) -> Catalog:
        facts = unpack_text(self._index["facts"])
        columns = self._index.some("groups", "frames", NAMES, DETAILS) | {"poses": self._index["poses"].reshape(-1, 12)}
        if len(ranges := self._index["depth_ranges"]):
            columns["depth_range"] = ranges.reshape(-1, 2)
        return Catalog(
            len(self),
            group_names=tuple(name or own_name(self._store, name) for name in facts["scenes"]),
            columns=columns | {f"{k}_is_missing": functools.partial(self._is_missing, k) for k in ("depth", "mask")},
            group_arrays={kind: functools.partial(self._attached, kind) for kind in facts["attached"]},
            splits=as_ranges(facts["splits"]),
            poses_as=self._poses_as,
            files=functools.partial(_files_by_reason, self._store, self._index),
        )

    def __len__(self) -> int:
        return len(self._index["groups"])

    def _is_missing(self, kind: str, rows: Array) -> Array:
        """Returns whether each view lacks the file of its depth, or of a mask of pixels to ignore."""
        return np.isin(rows, self._index[f"without {kind}"] if kind == "depth" or self.mask_type is ValidMask else [])

    def _members(self, index: int) -> list[int]:
        members: list[int] = self._index["members"].reshape(-1, _FILES_A_VIEW)[index].tolist()
        return members

    def name(self, index: int) -> str:
        return self._store.names[self._members(index)[0]]

    def _where(self, member: int) -> str:
        return self._store.where(self._store.names[member])

    def _attached(self, kind: str, group: int) -> Array | group_arrays.Matrix | None:
        if (member := self._index[f"attached {kind}"].item(group)) == _ABSENT:
            return None
        if kind in self._decoders:
            return _decoded(self._store, member, self._decoders[kind])
        if kind == "covisibility" and (window := self._store.window(member)):
            return group_arrays.of_npy(window)
        return values.npy(self._store.read_at(member), self._where(member))

    def _raster(self, kind: type[Raster], member: int, **options: Any) -> Raster:
        where = self._where(member)
        is_mask = issubclass(kind, Mask)
        if decoder := self._decoders.get(Mask.KIND if is_mask else kind.KIND):
            load = functools.partial(_decoded_raster, self._store, member, decoder)
            return kind(load, origin=where, **options).unpacked()
        if kind is Image and is_picture(where):  # In this form, `Source.sizes` reads only the file's head.
            return kind(functools.partial(self._store.read_at, member), origin=where, **options)
        load = functools.partial(values.file_or_array, self._store, member)
        if is_mask:
            load = functools.partial(masks.conformed, load, masks.Form(*self._index["form"].tolist()), where)
        return kind(load, origin=where, **options)

    def adjusted(self, field: Raster, image: Raster) -> Raster:
        """Returns a field whose file the reader marked, made to fit `image`. A layout that marks files overrides it."""
        return field

    def read(self, index: int) -> View:
        fx, fy, cx, cy, height, width, scale, *distortion = (
            self._index["lenses"].reshape(-1, _LENS_NUMBERS)[self._index["lens"][index]].tolist()
        )
        pose = [*self._index["poses"].reshape(-1, 3, 4)[index].tolist(), [0, 0, 0, 1]]
        image, depth, mask, depth_mask = self._members(index)
        fields, size = {"image": self._raster(Image, image)}, (int(height), int(width)) if height else None
        if size and size != NORMALISED:
            fields["image"].stored = CalibratedPicture(fields["image"].stored.given, size)
        if depth != _ABSENT:
            fields["depth"] = stored = self._raster(Depth, depth, scale=scale, channel=self.depth_channel)
            if depth_mask != _ABSENT:
                trusted = Mask(functools.partial(self._store.read_at, depth_mask), origin=self._where(depth_mask))
                fields["depth"] = stored.holding(functools.partial(_masked, stored, trusted)).unpacked()
        if mask != _ABSENT:
            fields["mask"] = self._raster(self.mask_type, mask)
        if len(marked := self._index["marked"]):
            for name, is_marked in zip(("depth", "mask"), marked[2 * index : 2 * index + 2], strict=True):
                if is_marked:
                    fields[name] = self.adjusted(fields[name], fields["image"])
        return View(
            fields,
            camera=Camera([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], pose, size, distortion if any(distortion) else None),
        )


def _decoded(store: Store, member: int, decoder: Callable[[bytes], Array]) -> Array:
    data, where = store.read_at(member), store.where(store.names[member])
    try:
        return decoder(data)
    except DataError as error:  # A decoder sees only bytes, so it cannot name the file.
        raise DataError(error.where or where, error.cause, error.remedy) from None
    except (Undecodable, ValueError, EOFError, OverflowError, struct.error) as error:
        raise DataError(where, f"it cannot be read ({error})", "Replace or remove it.") from None


def _decoded_raster(store: Store, member: int, decoder: Callable[[bytes], Array]) -> Any:
    if getattr(decoded := _decoded(store, member, decoder), "ndim", 2) < 2:
        raise ValueError(f"The decoder gave shape {decoded.shape} for {store.names[member]}. It must give (H, W).")
    return decoded


def _masked(depth: Raster, mask: Mask) -> Array:
    stored, is_trusted = depth.samples(), np.atleast_3d(mask.samples())[..., 0] != 0
    if is_trusted.shape != stored.shape:
        is_trusted = nearest.sampled(is_trusted, Warp.resize(mask.size, depth.size))
    return np.where(is_trusted, stored, 0)


def _files_by_reason(store: Store, index: Index) -> dict[str, Array]:
    """Returns the catalog's `files`: those that are read, under "", and those that are skipped, by reason."""
    members, facts = index["members"], unpack_text(index["facts"])
    read = np.concatenate([members, index["files"], *(index[f"attached {kind}"] for kind in facts["attached"])])
    files = {"": read[read != _ABSENT], LEFT_OUT: index["left_out"]}
    firsts = members.reshape(-1, _FILES_A_VIEW)[np.unique(index["groups"], return_index=True)[1]]
    folders = {posixpath.dirname(store.names[member]) for member in firsts[firsts != _ABSENT].tolist()}
    others = {re.sub(r"_\d\d?$", "", folder) + size for folder in folders for size in SIZES} - folders
    prefixes = {"the same pictures in another size": [f"{folder}/" for folder in others]}
    for reason, starts in (prefixes | facts["passed_over"]).items():
        files[reason] = np.array([at for start in starts for at in store.names.starting_with(start)], np.int64)
    return {reason: store.in_top(positions) for reason, positions in files.items()}


def _digest(*values: Any) -> str:
    """Returns a hash of the pickled values, or "" if one cannot be pickled."""
    try:
        return xxhash.xxh3_64_hexdigest(b"".join(map(cloudpickle.dumps, values)))
    except Exception:  # noqa: BLE001 (Any `__reduce__` may raise anything. Such an index is never current.)
        return ""


def _source_file(function: Any) -> bytes:
    try:
        return Path(getattr(function, "func", function).__code__.co_filename).read_bytes()
    except (AttributeError, OSError):
        return b""


def _checked_pose(frame: Frame, store: Store) -> Array:
    """Returns the frame's pose, after checking for the mistakes that a new layout tends to make."""
    for name, kind in ("scene", str), ("image", str), ("lens", Lens):
        if not isinstance(value := getattr(frame, name), kind):
            raise TypeError(f"A Frame's {name} must be a {kind.__name__}; got {value!r}.")
    pose = np.asarray(frame.world_from_camera, np.float64)
    if pose.shape not in ((3, 4), (4, 4)):
        raise ValueError(f"The pose of {frame.image} has shape {pose.shape}, not (4, 4).")
    x, y, z, *last_row = (values := pose.ravel().tolist())[3:12:4] + values[12:15]
    if not (x or y or z) and any(1e-4 < abs(value) < math.inf for value in last_row):
        cause = "its pose has the translation in the last row, not the last column"
        raise DataError(store.where(frame.image), cause, "Transpose the matrix.")
    return pose


def _build(store: Store, frames: Callable[..., Iterable[Frame]], options: Mapping[str, Any]) -> dict[str, Array]:
    """Calls `frames`, and packs its result into the index's arrays."""
    reader = Reader(store)
    places: dict[tuple[str, str | None], int] = {}
    listed: collections.Counter[tuple[str, str | None]] = collections.Counter()
    extra_splits: dict[str, array.array[int]] = {}
    rows, poses, lenses, ranges = array.array("i"), array.array("d"), array.array("d"), array.array("d")
    gone: dict[int, str] = {}
    shapes: dict[str, Size | None] = {}
    last_lens: tuple[float, ...] = ()
    for frame in frames(reader, **options):
        pose = _checked_pose(frame, store)
        own, *others = frame.split if isinstance(frame.split, tuple) and frame.split else [frame.split or None]
        place = frame.scene, str(own) if own else None
        number = listed[place] if frame.number is None else frame.number
        listed[place] += 1
        image, files = store.names.find(frame.image), (frame.depth, frame.mask, frame.depth_mask)
        lens = (*frame.lens[:4], *(frame.lens.size or (0, 0)), frame.depth_scale, *frame.lens.distortion)
        if image is None or not is_pose(pose):
            reason = "their picture is absent" if image is None else "their pose is absent, infinite or singular"
            reader.leave_out(reason, frame.image, *files)
            continue
        if lens != last_lens or frame.lens.size == (0, 0):
            if not _is_possible(frame.lens, lens):
                reader.leave_out("their intrinsics are zero or not finite", frame.image, *files)
                continue
            lenses.extend((last_lens := lens) + (0.0,) * (_LENS_NUMBERS - len(lens)))
        shapes.setdefault(frame.scene, frame.lens.size)
        for other in others:
            extra_splits.setdefault(str(other), array.array("q")).append(len(poses) // 12)
        if not -(2**31) <= number < 2**31:
            raise DataError(store.where(frame.image), f"its number, {number}, is too large", "Number the views from 0.")
        rows.extend((0, places.setdefault(place, len(places)), len(lenses) // _LENS_NUMBERS - 1, number, image))
        for column, name in enumerate(files):
            if (position := _ABSENT if name is None else store.names.find(name)) is None:
                reader.count_absent(gone.setdefault(column, str(name)), frame.image)
            rows.append(_GONE if position is None else position)
        poses.extend(pose[:3].ravel().tolist())
        ranges.extend(frame.depth_range or (math.nan, math.nan))

    if not rows:
        remedy = " ".join([*reader.all_warnings(), *_other_pictures(store, frames, options)])
        raise DataError(store.path, "it has no usable view", remedy or "Check the path.")
    # The columns are split, scene, lens, frame number, and the view's files.
    table = np.frombuffer(rows, np.int32).reshape(-1, 4 + _FILES_A_VIEW)
    reader.served.frombytes(table[:, 4:].astype(np.int64).tobytes())
    sizes = np.frombuffer(lenses).reshape(-1, _LENS_NUMBERS)[:, 4:6].astype(int)
    refuse_stretched(reader, [(row[4], tuple(sizes[row[2]].tolist())) for row in table[spread(len(table), 3)]])
    by_folder = apart_from_captures(scenes_and_splits(shapes), shapes)
    scenes: dict[str, int] = {}
    splits: dict[str | None, int] = {}
    named = with_own_splits(places, by_folder)
    numbers = [(splits.setdefault(split, len(splits)), scenes.setdefault(scene, len(scenes))) for scene, split in named]
    table[:, :2] = np.array(numbers)[table[:, 1]]
    order = np.argsort(table[:, 0], kind="stable")
    table, edges = table[order], np.cumsum([0, *np.bincount(table[:, 0])]).tolist()
    spans = {name: [range(*edges[number : number + 2])] for name, number in splits.items() if name}
    for name, views in extra_splits.items():
        is_inside = np.isin(order, views) | (table[:, 0] == splits.get(name, _ABSENT))
        spans[name] = spans_of(is_inside)
    for column, name in gone.items():
        if (table[:, 5 + column] < 0).all():  # The paths are wrong, and not a few files lost.
            raise reader.error(name, "no such file in the dataset", " ".join([*reader.all_warnings(), "Restore it."]))
    missing = _missing_files(table[:, 1], table[:, 4:], reader.incomplete)
    table[:, 5:][missing] = _ABSENT
    table[missing[:, 2], 5] = _ABSENT  # Depth is not served without its own mask.
    with_masks = table[table[:, 6] != _ABSENT, 6]
    attached = {}
    for kind, members in reader.attached.items():
        by_scene = {by_folder[folder][0]: member for folder, member in members.items() if folder in by_folder} | members
        attached[f"attached {kind}"] = np.array([by_scene.get(scene, _ABSENT) for scene in scenes], np.int64)
    facts = {"scenes": list(scenes), "splits": spans, "passed_over": reader.passed_over}
    depth_ranges = np.frombuffer(ranges).reshape(-1, 2)
    return attached | {
        "groups": table[:, 1],
        NAMES: digests.of_texts(map(store.names.__getitem__, table[:, 4].tolist())),
        DETAILS: _lens_hashes(np.frombuffer(lenses))[table[:, 2]],
        "lens": table[:, 2],
        "frames": table[:, 3],
        "members": table[:, 4:].ravel(),
        "poses": np.frombuffer(poses).reshape(-1, 12)[order].ravel(),
        "lenses": np.frombuffer(lenses),
        "depth_ranges": np.zeros(0) if np.isnan(depth_ranges).all() else depth_ranges[order].ravel(),
        "form": np.array(masks.survey(store, with_masks, 64)),
        "without depth": np.flatnonzero(missing[:, 0] | missing[:, 2]),
        "without mask": np.flatnonzero(missing[:, 1]),
        "marked": np.isin(table[:, 5:7], reader.marked).ravel() if reader.marked else np.zeros(0, bool),
        "left_out": np.asarray(reader.left_out),
        "facts": pack_text(facts | {"attached": list(reader.attached), "warnings": reader.all_warnings()}),
        "files": np.unique(np.asarray(reader.used, np.uint32)),
    }


def _is_possible(lens: Lens, numbers: Sequence[float]) -> bool:
    """Returns whether a lens has focal lengths and a size, and all its `numbers` are finite as float32."""
    has_size = all(1 <= side < 2**31 for side in lens.size or ())
    return bool(lens.fx and lens.fy and has_size and all(abs(number) < LARGEST for number in numbers))


def _other_pictures(store: Store, frames: Callable[..., Iterable[Frame]], options: Mapping[str, Any]) -> list[str]:
    """Returns a remedy with the values of `images=` that give views, if the layout has that option and any does."""
    if options.get("images", "") is not None:
        return []
    folders = [posixpath.dirname(name) for name in store.names.spaced(64) if is_picture(name)]
    offers = dict.fromkeys(each for folder in folders if folder for each in (posixpath.basename(folder), folder))
    fitting = []
    for folder in list(offers)[:_MOST_TRIED]:
        with contextlib.suppress(DataError):
            _build(store, frames, {**options, "images": folder})
            fitting.append(folder)
    return [f"Pass images= for the folder of the pictures: one of {fitting}."] if fitting else []


def _lens_hashes(lenses: Array) -> Array:
    """Hashes each lens as float32, in which every processor computes the same."""
    return digests.of_texts(lens.tobytes().hex() for lens in lenses.astype("<f4").reshape(-1, _LENS_NUMBERS))


def _missing_files(groups: Array, files: Array, incomplete: Sequence[int]) -> Array:
    """Returns whether each view lacks a depth, mask and depth mask that it names, or that the rest of its scene has."""
    missing = np.isin(files[:, :1], incomplete) & (files[:, 1:] == _ABSENT)
    for kind in np.flatnonzero(missing.any(axis=0)):
        missing[:, kind] &= np.isin(groups, groups[files[:, 1 + kind] >= 0])
    return np.asarray(missing | (files[:, 1:] == _GONE))
