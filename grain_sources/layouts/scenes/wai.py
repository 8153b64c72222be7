"""MapAnything's WAI: `<scene>/scene_meta.json`, which is like `transforms.json` but has OpenCV's axes."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.core import nearest
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.core.fields.raster import Raster
from viewgrain.core.fields.valid_mask import ValidMask
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Scenes
from viewgrain.grain_sources.layouts.scenes.pictures_folder import moved, plain
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, posed
from viewgrain.grain_sources.layouts.scenes.transforms_json import lens_of, matrix_of
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_SCENES = CameraFiles(r"(.*/)?scene_meta(_distorted)?\.json", "meta.json", "rted.json")
_COVISIBILITY = re.compile(r"[^/]+/pairwise_covisibility--(\d+)x\1\.npy")
_AXES = {"opencv": np.ones(4), "opengl": SWAP_AXES}


def detect(store: Store) -> bool:
    return _SCENES.mention(store, b"transform_matrix")


def open(store: Store, *, depth: str | None = None, mask: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        depth: A modality, such as `rendered_depth` or `pred_depth/mvsanywhere`. By default `depth`, or else the first
            of that format.
        mask: A binary modality that is 0 where depth is not to be used, such as `pred_mask/moge2`. By default the
            views get `mask`, if there is one, as a mask of the foreground.
    """
    source = _WithPredictions(store, _frames, depth=depth, mask=mask)
    if mask is not None:
        source.mask_type = ValidMask
    return source


class _WithPredictions(Scenes):
    def adjusted(self, field: Raster, image: Raster) -> Raster:
        return field.holding(functools.partial(_stretched, field, image)).unpacked()


def _stretched(prediction: Raster, image: Raster) -> bytes | Array:
    """A network is given the whole picture at a shape of its own, so its output covers the picture edge to edge."""
    (rows, columns), (height, width) = prediction.size, image.picture().size
    if rows * width == columns * height:
        return prediction.data
    return nearest.sampled(prediction.samples(), Warp.resize((rows, columns), (height, width)))


def _modalities(entries: Mapping[str, Any], prefix: str = "") -> dict[str, Mapping[str, Any]]:
    """Flattens nested modalities by path. A group's own name stands for its last entry."""
    found: dict[str, Mapping[str, Any]] = {}
    for name, entry in entries.items():
        inner = {} if "frame_key" in entry else _modalities(entry, f"{prefix}{name}/")
        found |= {prefix + name: next(reversed(inner.values()), entry)} | inner
    return found


def _frame_key(
    modalities: Mapping[str, Mapping[str, Any]], wanted: str | None, kind: str, form: str, where: str
) -> str | None:
    fitting = {name: entry["frame_key"] for name, entry in modalities.items() if entry.get("format") == form}
    if wanted not in (None, *fitting):
        raise DataError(where, f"it has no {kind} modality {wanted!r}", f"Choose {kind}= from {list(fitting)}.")
    # Any depth will do, but another mask may mean the opposite.
    names = wanted, kind, f"{kind}_distorted", *(fitting if kind == "depth" else ())
    return next((str(fitting[name]) for name in names if name in fitting), None)


def _frames(reader: Reader, depth: str | None, mask: str | None) -> Iterator[Frame]:
    files = {match[1] or "": match[0] for match in reversed(reader.matching(_SCENES))}
    for scene, name in sorted(files.items()):
        with reader.blaming(name):
            yield from _scene(reader, scene, reader.json(name), depth, mask)


def _scene(
    reader: Reader, scene: str, document: dict[str, Any], depth: str | None, mask: str | None
) -> Iterator[Frame]:
    if (axes := _AXES.get(document.get("camera_convention", "opencv"))) is None:
        raise ValueError(f"the camera_convention {document['camera_convention']!r} is unknown")
    modalities, entries = _modalities(document.get("frame_modalities") or {}), document["frames"]
    where = reader.store.where(scene)
    keys = _frame_key(modalities, depth, "depth", "depth", where), _frame_key(modalities, mask, "mask", "binary", where)
    for match in filter(None, map(_COVISIBILITY.fullmatch, reader.store.names.under(f"{scene}covisibility"))):
        if int(match[1]) == len(entries):  # Of several versions, the last wins.
            reader.attach(scene[:-1], "covisibility", f"{scene}covisibility/{match[0]}")
    others = {posixpath.dirname(str(entries[0].get(each.get("frame_key")))) for each in modalities.values() if entries}
    reader.pass_over("other modalities, for depth= and mask=", *(f"{scene}{folder}/" for folder in others if folder))
    predicted = {each.get("frame_key") for name, each in modalities.items() if name.startswith("pred_")}
    paths = [[entry.get(key) for key in ("file_path", *keys)] for entry in entries]
    found = moved(reader.store, scene, [path for each in paths for path in each if path])
    for number, entry in enumerate(entries):
        image, *files = (path and (found.get(path) or plain(scene, path)) for path in paths[number])
        if not image:
            raise ValueError(f"frame {number} lacks 'file_path'")
        stored = entry["transform_matrix"]
        pose = matrix_of(np.reshape(stored, (4, 4)) if np.shape(stored) == (16,) else stored, image) * axes
        depth_file, mask_file = (reader.optional(name, image) for name in files)
        for key, file in zip(keys, (depth_file, mask_file), strict=True):
            reader.mark(file if key in predicted else None)
        yield Frame(scene[:-1], image, pose, lens_of(document | entry), depth_file, mask_file, number=number)


LAYOUT = posed(
    "wai",
    detect,
    open,
    "it has a scene_meta.json",
    passes_over={
        "the scene before undistortion": r"(.*/)?(\w+_distorted/.*|scene_meta_distorted\.json)",
        "the records of the tool that wrote it": r"(.*/)?_\w+\.json",
    },
)
