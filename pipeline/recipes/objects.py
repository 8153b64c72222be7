"""Scenes with a mask for each object: CLEVR, Multi-dSprites, Objects Room, Tetrominoes and CATER."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import grain
import numpy as np
import numpy.typing as npt

import viewgrain as vg
from viewgrain import transforms as T


def objects(
    source: Any,
    size: int | tuple[int, int] | None = None,
    *,
    preset: Literal["clevr"] | None = None,
    crop: int | Sequence[int] | None = None,
    random_crop: bool = False,
    flip: bool = False,
    antialias: bool | None = None,
    frames: int | None = None,
    frame_step: int = 1,
    label_map: bool = False,
    features: str | Sequence[str] | None = None,
    functions: Mapping[str, Callable[[Any], Any]] | None = None,
    min_objects: int | None = None,
    max_objects: int | None = None,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
) -> grain.MapDataset[Any]:
    """Gives uint8 `image` (H, W, C) and `mask` (M, H, W, 1), the factors, `image_id` and `index`.

    A clip has a leading axis of frames. One crop, resize and flip serves the picture, all its masks and all
    frames. The factors stay as stored. `source.background_slots` says how many slots are background.

    Args:
        source: A multi-object dataset.
        size: Resize to this, after the crop.
        preset: "clevr" makes the defaults `crop=192, size=128, antialias=False`.
        crop: A side or (height, width) to cut from the centre, or a window (top, left, height, width).
        random_crop: In training, cut `crop` at a random place.
        flip: In training, mirror half of the records.
        antialias: False resizes the picture by nearest centre, as masks always are.
        frames: Keep so many frames of a clip, and give their numbers as `frame`. They start at random in
            training, and otherwise at the first.
        frame_step: From one kept frame to the next.
        label_map: Gives `mask` as (H, W), each pixel's slot.
        features: Those to give, by default all. The others are not decompressed.
        functions: `{feature: function}`, applied last, to one record's array.
        min_objects: Leave out scenes with fewer objects. The background is not one.
        max_objects: Leave out scenes with more: 6 gives CLEVR6.
        train: Endless and shuffled; or one pass in order, with nothing random.
        seed: Decides the order and the draws.
        channels_first: Gives (C, H, W) and (M, 1, H, W).
    """
    if preset == "clevr":
        crop, size, antialias = 192 if crop is None else crop, 128 if size is None else size, bool(antialias)
    elif preset is not None:
        raise ValueError(f"preset must be 'clevr' or None; got {preset!r}.")
    if frames is None and frame_step != 1:
        raise ValueError("frame_step needs frames.")
    source, functions = vg.grain_sources.as_source(source), functions or {}
    stored = list(source[0])
    features = [features] if isinstance(features, str) else features
    names = stored if features is None else [*features, *(["image_id"] if "image_id" in stored else [])]
    for option, asked, known in (("features", names, stored), ("functions", functions, names)):
        if unknown := [name for name in asked if name not in known]:
            raise ValueError(f"{option} names {unknown[0]!r}, which is not among {known}.")

    steps: list[Any] = [T.Select([*dict.fromkeys(names), "index"])]
    if frames is not None:
        steps.append(T.SampleClip(frames, step=frame_step, start=None if train else 0))
    if "image" in names and antialias is False:
        steps.append(T.NearestImage())
    planes = [name for name in ("image", "mask") if name in names]
    if planes and (geometry := _geometry(crop, random_crop, size, flip, train)):
        if unmoved := [name for name in planes if isinstance(source[0][name], np.ndarray)]:
            raise ValueError(
                f"{unmoved[0]!r} is a plain array, which would not follow a crop, resize or flip. "
                "An HDF5 file is a multi-object dataset only with exactly that dataset's columns."
            )
        steps += geometry
    steps.append(T.Render())
    if label_map:
        if "mask" not in planes:
            raise ValueError("label_map needs the feature 'mask'.")
        planes.remove("mask")
        steps.append(T.LabelMap())
    if channels_first:
        steps.append(T.ChannelsFirst(planes))
    steps += [T.Apply(function, name) for name, function in functions.items()]
    order = _with_objects(source, min_objects, max_objects)
    return vg.stream(source, steps, train=train, seed=seed, order=order)


def _geometry(crop: Any, random_crop: bool, size: int | tuple[int, int] | None, flip: bool, train: bool) -> list[Any]:
    steps: list[Any] = []
    if random_crop and (crop is None or np.size(crop) == 4):
        raise ValueError("random_crop needs crop: a side, or (height, width).")
    if np.size(crop) == 4:
        steps.append(T.Crop(crop[2:], top=crop[0], left=crop[1]))
    elif crop is not None:
        steps.append(T.RandomCrop(crop) if random_crop and train else T.CenterCrop(crop))
    if size is not None:
        steps.append(T.Resize(size))
    return [*steps, T.RandomFlip()] if flip and train else steps


def _with_objects(
    source: vg.grain_sources.CatalogSource, least: int | None, most: int | None
) -> npt.NDArray[Any] | None:
    if least is None and most is None:
        return None
    counts = source.catalog.column("objects")
    if counts is None and "visibility" in source[0]:
        counts = np.array([np.count_nonzero(view["visibility"]) - 1 for view in source])  # Less the background.
    if counts is None:
        raise ValueError("min_objects and max_objects need `visibility`, which this dataset does not have.")
    kept = np.flatnonzero((counts >= (least or 0)) & (counts <= (np.inf if most is None else most)))
    if not len(kept):
        raise ValueError(f"No scene has that many objects: they have from {counts.min()} to {counts.max()}.")
    return kept
