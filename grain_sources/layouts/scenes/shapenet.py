"""LN3Diff's ShapeNet renders: `<object>/rgb/<view>.png`, its `_depth0001.exr`, and `<object>/pose/<view>.txt`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from viewgrain.core.codecs.exr import Exr
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import NORMALISED
from viewgrain.core.text import decode_text
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import is_picture, natural_order
from viewgrain.grain_sources.layouts.layout import LEFT_OUT
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.poses import NO_POSE
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import RECONSTRUCTED, CameraFiles, posed
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

ObjectList: TypeAlias = Sequence[str] | os.PathLike[str] | Literal[False] | None

POSES = CameraFiles(r"(.*/)?pose/[^/]+\.txt", ".txt")
LISTS = {"lists for object_list=": r"[^/]*_list\.txt"}
_LISTS = CameraFiles(r"[^/]*_list\.txt", "list.txt")
BESIDE = ("transforms_json", "colmap", *RECONSTRUCTED)
_LENS = Lens(525 / 512, 525 / 512, 0.5, 0.5, NORMALISED)
_DEPTH_ENDING = "_depth0001.exr"


def objects_seen(store: Store) -> list[str]:
    """Returns a few folders that have both poses and pictures."""
    folders = dict.fromkeys(match[1] or "" for match in POSES.some(store))
    return [folder for folder in folders if store.names.starting_with(f"{folder}rgb/")]


def detect(store: Store) -> bool:
    """Its focal length is assumed, so it leaves an object with calibrated cameras to the layout of those."""
    others = [f"{folder}{start}" for folder in objects_seen(store) for start in ("transforms", "sparse/")]
    return bool(others) and not any(map(store.names.starting_with, others))


def open(store: Store, *, object_list: ObjectList = None, depth_channel: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        object_list: The objects to read, in order, or the path of a file of them. By default a
            `<name>_train_list.txt` beside the root is used; False ignores it.
        depth_channel: The EXR channel. By default B, as in the original, or else as `vg.Depth` chooses.
    """
    return open_objects(store, _frames, object_list, depth_channel)


def open_objects(
    store: Store,
    frames: Callable[[Reader, str], Iterable[Frame]],
    object_list: ObjectList,
    depth_channel: str | None,
) -> Scenes:
    """Opens the objects in `object_list`, or else every folder with poses. `frames` lists one object's views."""
    if object_list is None and (beside := _list_beside(store)).is_file():
        object_list = beside
    if isinstance(object_list, str | os.PathLike):
        object_list = decode_text(paths.read_file(object_list), str(object_list), store.encoding).split()
    if object_list is None and len(lists := _LISTS.first(store)) == 1:
        # The root's parent was opened. If it holds several roots, the list covers only one, so it is ignored.
        is_alone = sum(child.endswith("/") for child in store.names.children()) == 1
        object_list = store.text(lists[0]).split() if is_alone else None
    source = Scenes(store, _all_frames, of_object=frames, object_list=object_list)
    source.depth_channel = depth_channel or _original_channel(source)
    return source


def _list_beside(store: Store) -> File:
    """Returns where LN3Diff keeps the list: `car_train_list.txt` beside `car_train`. It does not cover `car_test`."""
    name = os.path.basename(store.path if store.kind == "directory" else store.origin).partition(".")[0]
    return store.beside(f"{name.partition('_')[0]}_{split_in(name) or 'train'}_list.txt")


def _original_channel(source: Scenes) -> str | None:
    try:
        header = source.read(0).fields["depth"].picture()
    except (KeyError, DataError):  # A bad file is reported when its record is read.
        return "B"
    return "B" if isinstance(header, Exr) and "B" in header.channels and "Z" not in header.channels else None


def _all_frames(
    reader: Reader,
    of_object: Callable[[Reader, str], Iterable[Frame]],
    object_list: Sequence[str] | Literal[False] | None,
) -> Iterator[Frame]:
    folders = sorted({match[1] or "" for match in reader.matching(POSES)}, key=lambda name: name[:-1])
    if object_list is not None and object_list is not False:
        by_id = {posixpath.basename(folder[:-1]): folder for folder in folders}
        folders = [by_id[name] for name in dict.fromkeys(object_list) if name in by_id]
        if absent := [name for name in object_list if name not in by_id]:
            reader.warnings.append(f"{len(absent):,} object(s) in the list are absent, such as {absent[0]!r}.")
        if unlisted := len(by_id) - len(folders):
            reader.warnings.append(f"{unlisted:,} object(s) are not in the list. object_list=False reads them too.")
            reader.pass_over(LEFT_OUT, *set(by_id.values()) - set(folders))
    return (frame for folder in folders for frame in of_object(reader, folder))


def _frames(reader: Reader, folder: str) -> Iterator[Frame]:
    return object_frames(reader, folder, lambda view: _LENS)


def object_frames(reader: Reader, folder: str, lens: Callable[[str], Lens]) -> Iterator[Frame]:
    names = reader.store.names
    files = set(names.under(f"{folder}rgb"))
    pictures = {file.rpartition(".")[0]: file for file in sorted(files) if is_picture(file) and "depth" not in file}
    posed = {file[:-4] for file in names.under(f"{folder}pose") if file.endswith(".txt")}
    has_depth = any(file.endswith(_DEPTH_ENDING) for file in files)
    views = sorted(posed | pictures.keys(), key=natural_order)
    is_numbered = all(view.isdecimal() and len(view) < 10 for view in views)
    for view in views:
        name, picture = f"{folder}pose/{view}.txt", f"{folder}rgb/{pictures.get(view, view + '.png')}"
        # LN3Diff rounds poses to float32, as its LMDBs do. A picture with no pose file counts as a bad pose.
        with np.errstate(over="ignore"):
            pose = (reader.matrix(name) if view in posed else NO_POSE).astype(np.float32).astype(np.float64)
        depth = f"{folder}rgb/{view}{_DEPTH_ENDING}" if has_depth else None
        yield Frame(folder[:-1], picture, pose, lens(view), depth, number=int(view) if is_numbered else None)


LAYOUT = posed("shapenet", detect, open, "it has pose/ beside rgb/", refines=BESIDE, passes_over=LISTS)
