"""G-Objaverse: `<object>/<view>/<view>.png`, its camera in `.json`, and depth in channel A of `_nd.exr`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from viewgrain.core.camera import NORMALISED
from viewgrain.grain_sources.layouts import markers
from viewgrain.grain_sources.layouts.scenes import Frame, Lens, Reader, Scenes
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_RIG_FOLDER = "/campos_512_v4"


def detect(store: Store) -> bool:
    return any(b'"x_fov"' in store.read(name) for name in markers.found(store, "view folder")[:2])


def open(store: Store, *, depth_channel: str = "A") -> Source:
    """Takes these options of `vg.open`.

    Args:
        depth_channel: R, G and B hold the normal.
    """
    source = Scenes(store, "gobjaverse", _frames, depth_channel=depth_channel)
    if store.path.endswith(_RIG_FOLDER):  # One object, whose name is in the folder above.
        source.group_names = (store.path.removesuffix(_RIG_FOLDER).rpartition("/")[2].rpartition(": ")[2],)
    return source


def _frames(reader: Reader) -> Iterator[Frame]:
    matches = markers.matching(reader.store, "view folder")
    with_depth = {match[1] for match in matches if f"{match[0][:-5]}_nd.exr" in reader.store.names}
    for match in matches:
        camera, stem, pose = reader.json(match[0]), match[0][:-5], np.eye(4)
        try:
            pose[:3] = np.array([camera[name] for name in ("x", "y", "z", "origin")], np.float64).reshape(4, 3).T
            fx, fy = (0.5 / math.tan(camera[name] / 2) for name in ("x_fov", "y_fov"))
        except (KeyError, TypeError, ValueError, ArithmeticError):
            raise reader.error(match[0], "it needs the vectors x, y, z and origin, and x_fov and y_fov") from None
        scene = (match[1] or "")[:-1].removesuffix(_RIG_FOLDER)
        depth = f"{stem}_nd.exr" if match[1] in with_depth else None
        yield Frame(scene, f"{stem}.png", pose, Lens(fx, fy, 0.5, 0.5, NORMALISED), depth)
