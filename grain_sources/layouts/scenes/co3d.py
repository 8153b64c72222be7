"""CO3D v2: for each category `frame_annotations.jgz`, with PyTorch3D's cameras, and `set_lists/`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.downloads import overlaid
from viewgrain.grain_sources.layouts.scenes.frames import NO_LENS, Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.poses import NO_POSE, completed, inverted
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import posed
from viewgrain.grain_sources.layouts.splits import OTHER_SPLITS
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_FRAMES = Marker(r"(.*/)?frame_annotations\.jgz", ".jgz")
_USUAL_SUBSETS = ("fewview_train", "fewview_dev", "manyview_dev_0")
_LEFT_UP_FORWARD = np.array([[-1.0], [-1.0], [1.0]])


def detect(store: Store) -> bool:
    return bool(_FRAMES.first(store))


def open(
    store: Store,
    *,
    subset: str | None = None,
    min_quality: float | None = None,
    depth_masks: bool = True,
    hidden_targets: bool = False,
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        subset: The set list that gives the splits. By default `fewview_train`, or else one that is present.
        min_quality: Keeps the sequences whose `viewpoint_quality_score` is over this. DUSt3R takes 0.5.
        depth_masks: False keeps the depth that the depth masks reject.
        hidden_targets: Keeps the test sets' `test_unseen` frames, whose pictures are black.
    """
    return Scenes(
        store,
        _frames,
        poses_as=("camera_from_world", "LUF"),
        decoders={"depth": _float16_depth},
        subset=subset,
        min_quality=min_quality,
        depth_masks=depth_masks,
        hidden_targets=hidden_targets,
    ).amended(about={OTHER_SPLITS: "For a set list with held-out sequences, pass subset='fewview_dev'."})


def _float16_depth(data: bytes) -> Array:
    bits = codecs.parse(data).decode_channel(None)
    if bits.dtype != np.uint16:
        raise ValueError("CO3D's depth is a 16-bit PNG")
    return bits.view(np.float16)


def _frames(
    reader: Reader, subset: str | None, min_quality: float | None, depth_masks: bool, hidden_targets: bool
) -> Iterator[Frame]:
    categories = list(dict.fromkeys(match[1] or "" for match in reader.matching(_FRAMES)))
    subset = _subset(reader, categories, subset)
    for folder in categories:
        splits, good = _splits(reader, folder, subset), _good_sequences(reader, folder, min_quality)
        with reader.blaming(name := f"{folder}frame_annotations.jgz"):
            for entry in sorted(reader.json(name), key=lambda each: (each["sequence_name"], each["frame_number"])):
                sequence, number = entry["sequence_name"], entry["frame_number"]
                depth, size = entry.get("depth") or {}, entry["image"]["size"]
                paths = depth.get("path"), (entry.get("mask") or {}).get("path"), depth.get("mask_path")
                # Paths start with the category, whose folder may have been renamed, or opened by itself.
                image = folder + entry["image"]["path"].partition("/")[2]
                files = [path and folder + path.partition("/")[2] for path in paths]
                if good is not None and sequence not in good:
                    reader.leave_out("their sequence is not over min_quality", image, *files)
                elif (entry.get("meta") or {}).get("frame_type") == "test_unseen" and not hidden_targets:
                    reader.leave_out("they are hidden test targets (see hidden_targets=)", image, *files)
                else:
                    yield Frame(
                        folder + sequence,
                        image,
                        *_camera(entry.get("viewpoint"), *size),
                        depth=reader.optional(files[0], image),
                        mask=reader.optional(files[1], image),
                        split=splits.get((sequence, number)),
                        depth_scale=float(depth.get("scale_adjustment", 1)),
                        number=int(number),
                        depth_mask=reader.optional(files[2], image) if depth_masks else None,
                    )


def _camera(viewpoint: Mapping[str, Any] | None, height: int, width: int) -> tuple[Array, Lens]:
    if viewpoint is None:
        return NO_POSE, NO_LENS
    half_sides = {"ndc_isotropic": [min(height, width) / 2] * 2, "ndc_norm_image_bounds": [width / 2, height / 2]}
    if (form := viewpoint.get("intrinsics_format", "ndc_norm_image_bounds").lower()) not in half_sides:
        raise ValueError(f"the intrinsics_format {form!r} is unknown")
    (fx, fy), (px, py) = np.array([viewpoint["focal_length"], viewpoint["principal_point"]], np.float64).tolist()
    sx, sy = half_sides[form]
    rows = _LEFT_UP_FORWARD * np.array([*viewpoint["R"], viewpoint["T"]], np.float64).T
    lens = Lens(fx * sx, fy * sy, width / 2 - px * sx, height / 2 - py * sy, (height, width))
    return inverted(completed(rows)), lens


def _subset(reader: Reader, categories: Sequence[str], wanted: str | None) -> str | None:
    names = (name for folder in categories for name in reader.store.names.under(f"{folder}set_lists"))
    known = sorted({match[1] for name in names if (match := re.fullmatch(r"set_lists_(.+)\.json", name))})
    if wanted not in (None, *known):
        raise DataError(reader.store.path, f"it has no set list {wanted!r}", f"Choose subset= from {known}.")
    return wanted or next((name for name in (*_USUAL_SUBSETS, *known) if name in known), None)


def _splits(reader: Reader, folder: str, subset: str | None) -> dict[tuple[str, int], tuple[str, ...]]:
    splits: dict[tuple[str, int], tuple[str, ...]] = {}
    if (name := f"{folder}set_lists/set_lists_{subset}.json") in reader.store.names:
        with reader.blaming(name):
            for split, frames in reader.json(name).items():
                for sequence, number, *_ in frames:
                    splits[sequence, number] = (*splits.get((sequence, number), ()), split)
    return splits


def _good_sequences(reader: Reader, folder: str, least: float | None) -> set[str] | None:
    if least is None:
        return None
    with reader.blaming(name := f"{folder}sequence_annotations.jgz"):
        scores = {each["sequence_name"]: each.get("viewpoint_quality_score") for each in reader.json(name)}
        return {sequence for sequence, score in scores.items() if score is not None and score > least}


LAYOUT = posed(
    "co3d",
    detect,
    open,
    "it has a frame_annotations.jgz",
    passes_over={
        "other subsets, the challenge and scores": r"(.*/)?((set_lists|eval_batches)/.*|sequence_annotations\.jgz)",
        "depth masks, for depth_masks=True": r".*/depth_masks/.*",
    },
    gather=overlaid(detect),
)
