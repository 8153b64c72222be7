"""Context and target views of one scene, for feed-forward models such as pixelSplat and LVSM."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from typing import Any, Literal

import grain

import viewgrain as vg
from viewgrain import transforms as T

_log = logging.getLogger("viewgrain")


def view_sets(
    source: Any,
    size: int | tuple[int, int],
    context: int,
    target: int,
    *,
    gap: int | tuple[int, int] | None = None,
    angle: float | tuple[float, float] | None = None,
    index: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    crop: Literal["center", "shared", "independent"] = "center",
    relative: bool = False,
    scale: Literal["baseline", "distance"] | None = None,
    background: tuple[int, int, int] | None = (255, 255, 255),
    depth: bool = True,
    normalize: str | tuple[Any, Any] | None = None,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
) -> grain.MapDataset[Any]:
    """Gives `context`, `target` and `index`. The first two are dicts of arrays with a leading view axis:
    `image`, `K` in pixels, `world_from_camera`, `index`, `valid`, and `depth` and `mask` where there are any.

    Each record is once an epoch the first context view. Lens distortion is removed. A short scene is
    padded, with `valid` false.

    Args:
        source: Views with `image` and `camera`, in groups.
        size: The pictures are scaled to cover this (height, width), and cut to it.
        context: How many context views.
        target: How many target views.
        gap: Bounds the distance in frames; see `transforms.SampleViews`.
        angle: Bounds the angle between views, in degrees.
        index: An evaluation index or its JSON file; see `transforms.FixedViews`. It gives one element a scene.
        crop: Where to cut in training: the centre, or at random, alike for all views or for each by itself.
        relative: Makes the first context view's frame the world.
        scale: Makes the context's "baseline", or the first view's "distance" from the origin, 1. Adds `scale`.
        background: The colour behind transparent pixels.
        depth: False leaves depth unread.
        normalize: None keeps uint8.
        train: Endless and shuffled; or one pass in order, with central crops.
        seed: Decides the order, the views and the crops.
        channels_first: Gives `image` as (views, 3, height, width).
    """
    if crop not in ("center", "shared", "independent"):
        raise ValueError(f"crop must be 'center', 'shared' or 'independent'; got {crop!r}.")
    steps: list[Any] = []
    order = None
    if index is None:
        steps.append(T.SampleViews(source, context, target, gap=gap, angle=angle))
    elif gap is not None or angle is not None:
        raise ValueError("An index fixes the views, so gap and angle do not apply.")
    else:
        steps.append(
            fixed := T.FixedViews(source, context, target, index if isinstance(index, Mapping) else _read(index))
        )
        order = _listed_scenes(fixed)
    if scale:
        steps.append(T.NormalizeScale(scale))
    if relative:
        steps.append(T.RelativePoses())

    each: list[Any] = [
        T.Select(["image", "camera", "index"], optional=["depth", "mask"] if depth else ["mask"]),
        T.Composite(background),
        T.ResizeToCover(size),
        T.Undistort(),
        T.RandomCrop(size) if train and crop != "center" else T.CenterCrop(size),
        T.Render(),
    ]
    if normalize is not None:
        each.append(T.Normalize(normalize))
    if channels_first:
        each.append(T.ChannelsFirst())
    return vg.stream(
        source, [*steps, T.EachView(each, shared=crop == "shared"), T.StackViews()], train=train, seed=seed, order=order
    )


def _read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    try:
        return dict(json.loads(vg.grain_sources.read_file(path)).items())
    except (ValueError, AttributeError) as error:
        raise vg.DataError(path, f"it is not a JSON object ({error})", "Correct it.") from None


def _listed_scenes(fixed: T.FixedViews) -> list[int]:
    order, listed = fixed.order, sum(entry is not None for entry in fixed.index.values())
    if not order:
        raise ValueError(f"None of the index's scenes, such as {next(iter(fixed.index), '')!r}, is in the source.")
    if len(order) < listed:
        _log.warning(
            "%d of the index's %d scenes are not in the source, and are left out.", listed - len(order), listed
        )
    return order
