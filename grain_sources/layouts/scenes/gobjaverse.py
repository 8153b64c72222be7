"""G-Objaverse: `<object>/<view>/<view>.png`, its camera in `.json`, and depth in channel A of `_nd.exr`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from viewgrain.core.fields.camera import NORMALISED
from viewgrain.core.view import View
from viewgrain.grain_sources.layouts.scenes.coverage import unblended
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.poses import focal_of
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, posed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_CAMERAS = CameraFiles(r"(.*/)?(\d{5})/\2\.json", ".json")
_RIG_FOLDER = "/campos_512_v4"
_UNIT_CUBE_RADIUS = math.sqrt(3) / 2


def detect(store: Store) -> bool:
    return _CAMERAS.mention(store, b'"x_fov"')


def open(store: Store, *, depth_channel: str = "A", near_plane: bool = True) -> Source:
    """Takes these options of `vg.open`.

    Args:
        depth_channel: The EXR channel of depth. R, G and B hold the normal.
        near_plane: False keeps depth as stored. The renderer blends it with the background's 0 along outlines, so a rim
            of pixels then floats toward the camera.
    """
    source = (_WithoutRim if near_plane else Scenes)(store, _frames, depth_channel=depth_channel)
    if source.group_names == (_RIG_FOLDER[1:],):  # One object, named by the folder or archive around this one.
        return source.amended(group_names=(re.split("/|: ", store.path)[-2].partition(".")[0],))
    return source


class _WithoutRim(Scenes):
    def read(self, index: int) -> View:
        view = super().read(index)
        if "depth" not in view:
            return view
        near = np.linalg.norm(view.fields["camera"].world_from_camera[:3, 3]) - _UNIT_CUBE_RADIUS
        return view.amended(**unblended(view["image"], view["depth"], self.depth_channel, float(near)))


def _frames(reader: Reader) -> Iterator[Frame]:
    for folder, matches in reader.by_folder(_CAMERAS).items():
        scene = folder[:-1].removesuffix(_RIG_FOLDER)
        has_depth = any(f"{match[0][:-5]}_nd.exr" in reader.store.names for match in matches)
        for match in matches:
            camera, stem = reader.json(match[0]), match[0][:-5]
            with reader.blaming(match[0]):
                pose = np.array([camera[name] for name in ("x", "y", "z", "origin")], np.float64).reshape(4, 3).T
                lens = Lens(focal_of(camera["x_fov"], 1), focal_of(camera["y_fov"], 1), 0.5, 0.5, NORMALISED)
            yield Frame(scene, f"{stem}.png", pose, lens, f"{stem}_nd.exr" if has_depth else None, number=int(match[2]))


LAYOUT = posed(
    "gobjaverse",
    detect,
    open,
    "each view's folder has a camera in JSON",
    refines=("colmap",),
    passes_over={"other render passes": r".*_(albedo|mr|hdr|ng)\.\w+"},
)
