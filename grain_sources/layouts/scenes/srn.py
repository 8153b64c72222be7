"""ShapeNet-SRN and its relatives, such as NSVF and NeRF++: `rgb/`, `pose/` and `intrinsics.txt` for each object."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes import shapenet
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens
from viewgrain.grain_sources.layouts.scenes.pictures_folder import outward
from viewgrain.grain_sources.layouts.scenes.poses import inverted, rounded
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_INTRINSICS = Marker(r"(.*/)?intrinsics\.txt", "sics.txt")
_NSVF_SPLITS = {"0_": "train", "1_": "val", "2_": "test"}


def detect(store: Store) -> bool:
    # NSVF has a bbox.txt. If it or any other intrinsics are there, ShapeNet's focal length is not to be assumed.
    folders = shapenet.objects_seen(store)
    signs = (f"{folder}{start}" for folder in folders for start in ("intrinsic", "calibration", "bbox.txt"))
    return bool(folders and (_INTRINSICS.first(store) or any(map(store.names.starting_with, signs))))


def open(store: Store, *, object_list: shapenet.ObjectList = None, depth_channel: str | None = None) -> Source:
    """Takes the options of the layout `shapenet`."""
    source = shapenet.open_objects(store, _frames, object_list, depth_channel)
    if any(_intrinsics(Reader(store), name)[1] for name in _INTRINSICS.first(store)[:1]):
        return source.amended(poses_as=("camera_from_world", "opencv"))
    return source


def _frames(reader: Reader, folder: str) -> Iterator[Frame]:
    """Yields one object's views, with NeRF++'s intrinsics for each view, or else the nearest `intrinsics.txt`."""
    above = [f"{parent}intrinsics.txt" for parent in outward(folder)]
    for_each_view = reader.store.names.starting_with(f"{folder}intrinsics/")
    file = next((name for name in above if name in reader.store.names), above[0])
    shared, is_inverted = (None, False) if for_each_view else _intrinsics(reader, file)

    def lens(view: str) -> Lens:
        return shared or _intrinsics(reader, f"{folder}intrinsics/{view}.txt")[0]

    frames = list(shapenet.object_frames(reader, folder, lens))
    splits = [_NSVF_SPLITS.get(posixpath.basename(frame.image)[:2]) for frame in frames]
    scene, (parent, part) = folder[:-1], posixpath.split(folder[:-1])
    # NeRF++ always has a folder for each split, so one that has no other beside it is a split too.
    if for_each_view and is_split_folder(part) and _has_no_other_views(reader.store, parent, part):
        scene, splits = parent, [part] * len(frames)
    is_divided = all(splits)
    for frame, split in zip(frames, splits, strict=True):
        pose = inverted(frame.world_from_camera) if is_inverted else frame.world_from_camera
        yield frame._replace(scene=scene, world_from_camera=pose, split=split if is_divided else None)


def _has_no_other_views(store: Store, scene: str, part: str) -> bool:
    names = store.names.under(scene) if scene else store.names
    return not any("rgb/" in name and not name.startswith(f"{part}/") for name in names)


def _intrinsics(reader: Reader, name: str) -> tuple[Lens, bool]:
    """Returns the intrinsics, and whether the file says that poses are `camera_from_world`."""
    lines = [reader.numbers(name, line) for line in reader.lines(name) if line]
    counts = list(map(len, lines))
    if counts in ([4] * 4, [3] * 3, [16], [9]):  # NSVF's captured scenes have a plain matrix.
        numbers = [number for line in lines for number in line]
        side = 4 if len(numbers) == 16 else 3
        return Lens(numbers[0], numbers[side + 1], numbers[2], numbers[side + 2], None), False
    size = next((line for line in reversed(lines[3:5]) if len(line) == 2), None)
    if size is None or counts[0] not in (3, 4):
        raise reader.error(name, "it needs `f cx cy` on line 1, and `height width` on line 4 or 5")
    focal, cx, cy = lines[0][:3]
    flag = lines[lines.index(size, 3) + 1 :][:1]  # DeepVoxels has one more line before the size.
    lens = Lens(focal, focal, cx, cy, (rounded(size[0]), rounded(size[1])))
    return lens, any(len(line) == 1 and line[0] for line in flag)


LAYOUT = posed(
    "srn",
    detect,
    open,
    "it has pose/ and rgb/, with intrinsics",
    passes_over=shapenet.LISTS,
    refines=("shapenet", *shapenet.BESIDE),
)
