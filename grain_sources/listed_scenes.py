"""`vg.scenes`: a posed source from lists of views."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.raster import Raster
from viewgrain.core.records import view_of
from viewgrain.core.view import View
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import DETAILS, NAMES, Catalog
from viewgrain.grain_sources.layouts.scenes.poses import is_pose
from viewgrain.grain_sources.source import Source

_Views = Iterable[Mapping[str, Any]]


def scenes(views: Iterable[_Views] | Mapping[str, _Views]) -> Source:
    """Returns a source of posed views, from a list of views for each scene. No picture is read.

    It serves wherever a posed dataset from `vg.open` does. To hold views out or correct the cameras, pass it to
    `vg.open` with options such as `holdout=8` or `axes="opengl"`.

    >>> import numpy as np
    >>> def view(x):
    ...     pose = np.array([[1, 0, 0, x], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    ...     camera = vg.Camera([[50, 0, 32], [0, 50, 24], [0, 0, 1]], pose)
    ...     return {"image": np.zeros((48, 64, 3), np.uint8), "camera": camera}
    >>> source = vg.scenes({"hall": [view(0), view(1), view(2)], "study": [view(0), view(1)]})
    >>> source.groups.tolist(), source.group_names, source.name(3)
    ([0, 0, 0, 1, 1], ('hall', 'study'), 'study/0')

    Args:
        views: A list of scenes, or a dict of them by name. A scene is a list of views or dicts, in the order of their
            frames. Each has a `vg.Camera` as `camera`, and usually an `image`, such as a path.
    """
    if not _is_list(views) and not isinstance(views, Mapping):
        raise TypeError(f"vg.scenes takes a list of views for each scene; got a {type(views).__name__}.")
    named = list(views.items() if isinstance(views, Mapping) else enumerate(views))
    if not named:
        raise ValueError("vg.scenes needs at least one scene.")
    for name, scene in named:
        if not _is_list(scene):
            raise TypeError(
                f"Scene {name!r} is a {type(scene).__name__}, not a list of views. For one scene, pass [views]."
            )
    return _Listed([(str(name), list(scene)) for name, scene in named], isinstance(views, Mapping))


def _is_list(value: object) -> bool:
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return is_iterable and not isinstance(value, Mapping | str | bytes | os.PathLike)


class _Listed(Source):
    def __init__(self, named: list[tuple[str, list[Mapping[str, Any]]]], has_names: bool) -> None:
        for name, views in named:
            if not views:
                raise DataError(f"scene {name}", "it has no views", "Leave it out.")
            for frame, view in enumerate(views):
                _require_camera(view, f"scene {name}, view {frame}")
        self._names, self._has_names = tuple(name for name, _ in named), has_names
        # Dicts are typed when they are read, since typing an array beside a picture reads the picture's size.
        self._views = [view if isinstance(view, View) else dict(view) for _, views in named for view in views]
        self._groups = np.repeat(np.arange(len(named), dtype=np.int32), [len(views) for _, views in named])
        self._frames = np.concatenate([np.arange(len(views), dtype=np.int32) for _, views in named])

    def __len__(self) -> int:
        return len(self._views)

    def name(self, index: int) -> str:
        return f"{self._names[self._groups[index]]}/{self._frames[index]}"

    def describe(self) -> Catalog:
        cameras = [_held(view)["camera"] for view in self._views]
        lenses = (np.r_[c.K.ravel(), c.size or (0, 0), () if c.distortion is None else c.distortion] for c in cameras)
        columns = {
            "groups": self._groups,
            "frames": self._frames,
            "poses": np.array([camera.world_from_camera[:3].ravel() for camera in cameras]),
            NAMES: digests.of_texts(map(self.name, range(len(self)))),
            DETAILS: digests.of_texts(lens.astype("<f4").tobytes().hex() for lens in lenses),
        }
        return Catalog(len(self), layout="scenes", group_names=self._names * self._has_names, columns=columns)

    def read(self, index: int) -> View:
        where = f"scene {self._names[self._groups[index]]}, view {self._frames[index]}"
        try:
            view = view_of(self._views[index], where)
        except (TypeError, ValueError) as error:
            raise DataError(where, str(error), "Correct or remove the view.") from None
        # A raster keeps the file that it reads, and the listed ones would end up holding the whole dataset.
        return view.mapped(Raster, lambda raster: raster.replace(stored=copy.copy(raster.stored)))


def _held(view: Mapping[str, Any]) -> Mapping[str, Any]:
    """`view["camera"]` would read the picture's header."""
    return view.fields if isinstance(view, View) else view


def _require_camera(view: object, where: str) -> None:
    if not isinstance(view, Mapping):
        raise DataError(where, f"it is a {type(view).__name__}", "Give a vg.View or a dict.")
    if not isinstance(camera := _held(view).get("camera"), Camera):
        raise DataError(where, "it has no vg.Camera as 'camera'", "Add camera=vg.Camera(K, world_from_camera).")
    if abs(camera.world_from_camera[3] - (0, 0, 0, 1)).max() > 1e-4:
        raise DataError(where, "the last row of its pose is not (0, 0, 0, 1)", "Transpose or correct the matrix.")
    if not is_pose(camera.world_from_camera):
        raise DataError(where, "its pose has no inverse", "Correct it, or leave the view out.")
