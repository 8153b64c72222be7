"""Context and target views of one scene, for feed-forward models such as pixelSplat and LVSM."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

import grain

import viewgrain as vg
from viewgrain import transforms as T

_log = logging.getLogger("viewgrain")
_LEAST_BASELINE = 1e-3  # As in pixelSplat.
_MOST_REDRAWN = 0.9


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
    depth: bool | Literal["always"] = True,
    normalize: str | tuple[Any, Any] | None = None,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    covisibility: float | None = None,
    baseline: float | tuple[float, float] | None = None,
    fov: float | tuple[float, float] | None = None,
    initial_gap: int | tuple[int, int] | None = None,
    widen_steps: int = 0,
    usable_only: bool | None = None,
    by_scene: bool = False,
    mirror: bool = False,
    mask: bool = True,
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
        depth: False leaves depth unread. "always" gives zeros where there is none, for a mixture.
        normalize: None keeps uint8.
        train: Endless and shuffled; or one pass in order, with central crops.
        seed: Decides the order, the views and the crops.
        channels_first: Gives `image` as (views, 3, height, width).
        covisibility: The share of their surfaces, such as 0.25, that views must have in common.
        baseline: Bounds the distance between cameras.
        fov: Bounds the field of view, in degrees.
        initial_gap: In training, the gap at step 0, from which it moves evenly to `gap`.
        widen_steps: The step at which it gets there.
        usable_only: A row needs all its views, and with `scale="baseline"` cameras 0.001 apart. In training any other
            is drawn again, and otherwise it is not `valid`. It is the default with any of the five options above.
        by_scene: An epoch has each scene once, not each view.
        mirror: In training, gives half of the rows in a mirrored world.
        mask: False leaves masks unread.
    """
    if crop not in ("center", "shared", "independent"):
        raise ValueError(f"crop must be 'center', 'shared' or 'independent'; got {crop!r}.")
    limits: dict[str, Any] = {
        "covisibility": covisibility,
        "baseline": baseline,
        "fov": fov,
        "initial_gap": initial_gap,
    }
    limits = {name: value for name, value in limits.items() if value is not None}
    usable_only = bool(limits) if usable_only is None else usable_only
    steps: list[Any] = []
    order: Any
    if index is None:
        sampling = T.SampleViews(source, context, target, gap=gap, angle=angle, widen_steps=widen_steps, **limits)
        sampling = sampling if train else dataclasses.replace(sampling, initial_gap=None, widen_steps=0)
        steps.append(_usable(sampling, scale == "baseline", usable_only, train))
        order = vg.by_scene(source, train) if by_scene else None
    elif gap is not None or angle is not None or limits:
        raise ValueError("An index fixes the views, so gap, angle and the other limits do not apply.")
    else:
        steps.append(
            fixed := T.FixedViews(source, context, target, index if isinstance(index, Mapping) else _read(index))
        )
        order = _listed_scenes(fixed)
    if mirror and train:
        steps.append(T.MirrorWorld())
    if scale:
        steps.append(T.NormalizeScale(scale))
    if relative:
        steps.append(T.RelativePoses())

    each: list[Any] = [
        T.Select(["image", "camera", "index"], optional=["depth"] * bool(depth) + ["mask"] * mask),
        T.Composite(background),
        T.ResizeToCover(size),
        T.Undistort(),
        T.RandomCrop(size) if train and crop != "center" else T.CenterCrop(size),
        *[T.EnsureDepth()] * (depth == "always"),
        T.Render(),
    ]
    if normalize is not None:
        each.append(T.Normalize(normalize))
    if channels_first:
        each.append(T.ChannelsFirst())
    return vg.stream(
        source, [*steps, T.EachView(each, shared=crop == "shared"), T.StackViews()], train=train, seed=seed, order=order
    )


def _usable(sampling: T.SampleViews, scales_by_baseline: bool, usable_only: bool, train: bool) -> T.SampleViews:
    """With `usable_only`, a step that sees to it. Otherwise the same step, after a warning of what it will waste."""
    strict = sampling
    if scales_by_baseline and sampling.context > 1:
        low, high = sampling.baseline if isinstance(sampling.baseline, tuple) else (0, math.inf)
        strict = dataclasses.replace(sampling, baseline=(low or min(_LEAST_BASELINE, high), high))
    if sampling.covisibility is not None and not sampling.finds_covisibility():
        _log.warning("The source seems to have no depth, covisibility or pair list, so covisibility= does nothing.")
    if train and (share := strict.waste()) > _MOST_REDRAWN * usable_only:
        fault = "no target" if sampling.target else "too few views"
        fault += ", or cameras too close to be scaled by their baseline" * (strict is not sampling)
        remedy = "They are drawn again, if any view qualifies." if usable_only else "usable_only=True draws others."
        _log.warning("About %.0f%% of the rows will have %s. %s", 100 * share, fault, remedy)
    fewest = sampling.context + sampling.target
    return dataclasses.replace(strict, fewest=fewest, redraw=train) if usable_only else sampling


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
