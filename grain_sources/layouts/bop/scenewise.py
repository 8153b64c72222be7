"""Lists the images of the folder form: a folder for each scene, with scene files for one sensor or several."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.bop import tree
from viewgrain.grain_sources.layouts.bop.indexer import Entry, Indexer, ListedImage
from viewgrain.grain_sources.layouts.bop.tables import ABSENT
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.stores.store import Store

_NUMBERED = re.compile(r"(\d+)(?:_(\d+))?(?:-xyz)?\.\w+", re.ASCII)


class Sensors:
    """Picks the suffix of a scene's files, such as `_cam1`, for the sensor that was asked for."""

    def __init__(self, store: Store, splits: Mapping[str, tree.Split], wanted: str | None) -> None:
        self._store, self._splits, self.wanted = store, splits, wanted

    def suffixes(self, scene: str) -> list[str]:
        start = scene + tree.CAMERAS
        names = map(self._store.names.__getitem__, self._store.names.starting_with(start))
        return [name[len(start) : -len(".json")] for name in names if name.endswith(".json")]

    @functools.cached_property
    def _all_suffixes(self) -> set[str]:
        folders = (split.folder for split in self._splits.values())
        found = (folder + scene for folder in folders for scene in _scenes(self._store, folder))
        return {suffix for scene in found for suffix in self.suffixes(scene)}

    def suffix(self, folder: str, suffixes: Sequence[str]) -> str | None:
        """Returns one of a scene's `suffixes`, or None if only other scenes have the sensor.

        A scene that names no sensor, as in many rendered splits, is read for any sensor.
        """
        suffix = f"_{self.wanted}" if self.wanted else suffixes[0] if len(suffixes) == 1 else ""
        if suffix in suffixes:
            return suffix
        if self.wanted and suffix in self._all_suffixes:
            return "" if suffixes == [""] else None
        sensors = sorted(each[1:] for each in self._all_suffixes if each)
        remedy = "Choose one with sensor=." if sensors else "Leave sensor= out, and check its scene_camera.json."
        raise DataError(self._store.where(folder), f"its sensors are {sensors}", remedy)


def _scenes(store: Store, split_folder: str) -> list[str]:
    return tree.scenes(store.under(split_folder[:-1]) if split_folder else store)


def images(indexer: Indexer, name: str, folder: str, sensors: Sensors) -> Iterator[ListedImage]:
    """Yields the images of the split `name`, scene by scene."""
    store, poses = indexer.reader.store, []
    for scene in _scenes(store, folder):
        if not (suffixes := sensors.suffixes(folder + scene)):
            absent = f"{folder}{scene}{tree.CAMERAS}.json"
            indexer.count("scene(s) are left out because their cameras are absent, such as {}.", absent)
        elif (suffix := sensors.suffix(folder + scene, suffixes)) is None:
            indexer.add_warning(f"Scenes of {name} are left out, because they have no sensor {sensors.wanted!r}.")
        else:
            poses.append(f"{folder}{scene}scene_gt{suffix}.json")
            yield from _of_scene(indexer.reader, folder, scene, suffix)
    if 0 < len(bare := [file for file in poses if file not in store.names]) < len(poses):
        indexer.add_warning(f"{len(bare):,} scene(s) of {name} lack their poses, such as {bare[0]}.")


def _of_scene(reader: Reader, split_folder: str, scene: str, suffix: str) -> Iterator[ListedImage]:
    store, folder = reader.store, split_folder + scene
    own_name = scene[:-1] or tree.path_parts(store)[-1]
    names = [f"{folder}scene_{kind}{suffix}.json" for kind in ("camera", "gt", "gt_info")]
    cameras, poses, infos = (_by_image(reader, name) for name in names)
    cameras_at, poses_at, infos_at = map(store.where, names)
    assert cameras is not None
    pictures = _numbered(store, f"{folder}gray{suffix}/") | _numbered(store, f"{folder}rgb{suffix}/")
    depths = _numbered(store, f"{folder}depth{suffix}/")
    per_instance = [_numbered(store, f"{folder}{kind}{suffix}/") for kind in ("mask", "mask_visib")]
    per_instance.append(xyz_files(store, split_folder, scene))
    for number in sorted({*cameras, *(poses or ())}):
        yield ListedImage(
            int(own_name) if own_name.isdecimal() else 0,
            number,
            Entry(cameras.get(number), cameras_at),
            Entry((poses or {}).get(number, []), poses_at),
            Entry(infos[number], infos_at) if poses is not None and infos and number in infos else None,
            pictures.get((number, ABSENT), ABSENT),
            depths.get((number, ABSENT), ABSENT),
            functools.partial(_instance_files, per_instance, number),
            f"{folder}rgb{suffix}/{number:06d}",
        )


def xyz_files(store: Store, split_folder: str, scene: str) -> dict[tuple[int, int], int]:
    return _numbered(store, f"{split_folder}xyz_crop/{scene}", lambda name: name.endswith(".pkl"))


def _instance_files(kinds: Sequence[Mapping[tuple[int, int], int]], number: int, place: int) -> list[int]:
    return [kind.get((number, place), ABSENT) for kind in kinds]


def _numbered(store: Store, folder: str, fits: Callable[[str], bool] = is_picture) -> dict[tuple[int, int], int]:
    """Returns the store positions of a folder's files by (image, instance). The instance may be `ABSENT`."""
    found: dict[tuple[int, int], int] = {}
    for position in store.names.starting_with(folder):
        name = store.names[position][len(folder) :]
        if fits(name) and (match := _NUMBERED.fullmatch(name)):
            found.setdefault((int(match[1]), int(match[2] or ABSENT)), position)
    return found


def _by_image(reader: Reader, name: str) -> dict[int, Any] | None:
    if name not in reader.store.names:
        return None
    with blaming(reader.store.where(name), "it is not a map from image numbers"):
        return {int(key): value for key, value in reader.json(name).items()}
