"""Replica as rendered for iMAP: `<scene>/results/frame000000.jpg` and `depth000000.png`, and `<scene>/traj.txt`."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from viewgrain.core.text import parse_json
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Scenes, lens_from_opencv
from viewgrain.grain_sources.layouts.scenes.pictures_folder import outward
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.layouts.scenes.sizes import is_scaling
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_TRACKS = Marker(r"(.*/)?traj\.txt", "traj.txt")
_PARAMETERS = "cam_params.json"
_PUBLISHED = {"camera": {"w": 1200, "h": 680, "fx": 600, "fy": 600, "cx": 599.5, "cy": 339.5, "scale": 6553.5}}


def detect(store: Store) -> bool:
    return any(store.names.starting_with(f"{name[:-8]}results/frame") for name in _TRACKS.first(store))


def open(store: Store) -> Source:
    beside = store.beside(_PARAMETERS)  # One scene may have been opened by itself.
    outer = parse_json(paths.read_file(beside), beside, store.encoding) if beside.is_file() else _PUBLISHED
    return Scenes(store, _frames, outer=outer)


def _frames(reader: Reader, outer: Mapping[str, Any]) -> Iterator[Frame]:
    for match in reader.matching(_TRACKS):
        scene = match[1] or ""
        name = next((each + _PARAMETERS for each in outward(scene) if each + _PARAMETERS in reader.store.names), None)
        with reader.blaming(name or f"../{_PARAMETERS}"):
            camera = (reader.json(name) if name else outer)["camera"]
            fx, fy, cx, cy, height, width = (float(camera[key]) for key in ("fx", "fy", "cx", "cy", "h", "w"))
            lens, unit = lens_from_opencv((fx, fy, cx, cy), (int(height), int(width))), 1 / float(camera["scale"])
        pictures = {posixpath.splitext(name)[0]: name for name in reader.pictures(f"{scene}results/")}
        size = reader.header(max(pictures.values())).size if pictures and not name and outer == _PUBLISHED else None
        if size and not is_scaling(size, (int(height), int(width))):
            raise reader.error(_PARAMETERS, "it is absent, and the pictures are not Replica's 1200x680", "Restore it.")
        for number, pose in enumerate(reader.rows(match[0], 16).reshape(-1, 4, 4)):
            image = pictures.get(stem := f"{scene}results/frame{number:06d}", f"{stem}.jpg")
            depth = reader.optional(f"{scene}results/depth{number:06d}.png", image)
            yield Frame(scene[:-1], image, pose, lens, depth, depth_scale=unit)


LAYOUT = posed("replica", detect, open, "it has traj.txt beside results/", refines=("tum_rgbd",))
