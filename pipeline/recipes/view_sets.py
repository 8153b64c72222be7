"""Context and target views of one scene, for feed-forward models such as pixelSplat and LVSM."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import grain

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes import probing
from viewgrain.pipeline.recipes.tail import kept, tail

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
    usable_only: bool = True,
    by_scene: bool = False,
    mirror: bool = False,
    mask: bool = True,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of context and target views of one scene, under the keys `context` and `target`.

    `context` and `target` are dicts of arrays with a leading view axis: `image`, `K` in pixels, `world_from_camera`,
    `index`, `valid`, and `depth` and `mask` if the source has them. In an epoch, each record is the first context view
    once, unless it cannot start a usable set. The sample's own `index` is that view's, and its `valid` says whether the
    set is usable. Images are undistorted.

    >>> source = vg.open(vg.sample_data("renders"))
    >>> sample = vg.recipes.view_sets(source, size=64, context=2, target=4)[0]
    >>> sample["context"]["image"].shape, sample["target"]["K"].shape
    ((2, 64, 64, 3), (4, 3, 3))

    Args:
        source: A source of scenes, whose records have an `image` and a `camera`.
        size: The output (height, width). Images are resized to cover it, and then cropped.
        context: The number of context views.
        target: The number of target views.
        gap: Limits the distance between views, in frames; see `transforms.SampleViews`.
        angle: Limits the angle between views, in degrees.
        index: An evaluation index, or the path of its JSON file; see `transforms.FixedViews`. The dataset then has one
            element for each scene in the index, which is not `valid` if it is unusable.
        crop: Where training crops: at the centre, at one random position for all views ("shared"), or at a random
            position for each ("independent").
        relative: Expresses all poses in the first context camera's frame.
        scale: Scales the world so that the context cameras' "baseline", or the first camera's "distance" from the
            origin, is 1. Adds the key `scale`.
        background: The colour behind transparent pixels.
        depth: False skips reading depth. "always" gives zeros where there is none, so that datasets can be mixed.
        normalize: As in `classification`. None keeps uint8.
        train: True gives an endless, shuffled stream. False gives one pass in order, with centre crops.
        seed: Seeds the order, the choice of views and the crops.
        channels_first: Gives `image` as (views, 3, height, width).
        covisibility: The least share of visible surface, such as 0.25, that views must have in common.
        baseline: Limits the distance between cameras.
        fov: Limits the field of view, in degrees.
        initial_gap: In training, the gap at step 0. It grows linearly to `gap`.
        widen_steps: The step at which it reaches `gap`.
        usable_only: Requires a full set of views, and with `scale="baseline"` a baseline of at least 0.001. Training
            redraws any other set, and evaluation marks it not `valid`. It is an error if no scene or `gap` has room
            for a full set. An entry of `index` may have fewer targets, but needs one. False pads such sets instead.
        by_scene: Makes an epoch visit each scene once, instead of each view.
        mirror: In training, mirrors half of the sets: images and cameras together.
        mask: False skips reading masks.
        dtype: With `normalize`, "bfloat16" or "float16" instead of float32.
        keep: Other fields to give for each view. Typed ones follow its geometry, and depth and cameras also follow
            `scale` and `relative`.
        steps: More transforms for the stacked sample. They run last, except for `channels_first`.
    """
    names = [name for name in kept(keep, taken=["valid"]) if (name, depth) != ("depth", "always")]
    limits: dict[str, Any] = {
        "gap": gap,
        "angle": angle,
        "covisibility": covisibility,
        "baseline": baseline,
        "initial_gap": initial_gap,
    }
    needs_a_baseline = scale == "baseline" and context > 1 and usable_only is not False
    chain: list[Any] = []
    order: Any
    if index is None:
        sampling = T.SampleViews(source, context, target, fov=fov, widen_steps=widen_steps, **limits)
        sampling = sampling if train else dataclasses.replace(sampling, initial_gap=None, widen_steps=0)
        chain.append(_usable(sampling, needs_a_baseline, usable_only, train))
        order = vg.by_scene(source, train) if by_scene else None
    elif any(limit is not None for limit in limits.values()):
        raise ValueError("An index fixes the views, so gap, angle and the other limits, except fov, do not apply.")
    else:
        listed = index if isinstance(index, Mapping) else _read(index)
        least = (_LEAST_BASELINE, math.inf) if needs_a_baseline else None
        chain.append(fixed := T.FixedViews(source, context, target, listed, fov=fov, baseline=least))
        chain += [_valid_if_full] * (usable_only is not False)
        order = _listed_scenes(fixed)
    if mirror and train:
        probing.refuse_mirrored_normals(source, names)
        chain.append(T.MirrorWorld())
    if scale:
        chain.append(T.NormalizeScale(scale))
    if relative:
        chain.append(T.RelativePoses())

    # A central crop comes first, so that the zoom need not fill what is cropped away.
    framing = [T.Undistort(), T.RandomCrop(size)] if train and crop != "center" else [T.CenterCrop(size), T.Undistort()]
    each: list[Any] = [
        T.Select(["image", "camera", "index", *names], optional=["depth"] * bool(depth) + ["mask"] * mask),
        T.Composite(background),
        T.ResizeToCover(size),
        *framing,
        *[T.EnsureDepth()] * (depth == "always"),
        T.Render(),
    ]
    chain += [T.EachView(each, shared=crop == "shared"), T.StackViews()]
    chain += tail(["image"], normalize, dtype, steps, channels_first, within=["context", "target"])
    return vg.stream(source, chain, train=train, seed=seed, order=order)


def _usable(sampling: T.SampleViews, needs_a_baseline: bool, usable_only: bool, train: bool) -> T.SampleViews:
    """Returns `sampling`, made to reject unusable sets unless `usable_only` is False. Warns of what will be lost."""
    if needs_a_baseline:
        low, high = sampling.baseline if isinstance(sampling.baseline, tuple) else (0, math.inf)
        sampling = dataclasses.replace(sampling, baseline=(low or min(_LEAST_BASELINE, high), high))
    if sampling.covisibility is not None and not sampling.finds_covisibility():
        _log.warning("The source seems to have no depth, covisibility or pair list, so covisibility= does nothing.")
    if train and (share := sampling.waste()) > (0 if usable_only is False else _MOST_REDRAWN):
        fault = "no target" if sampling.target else "too few views"
        fault += ", or cameras too close to be scaled by their baseline" * needs_a_baseline
        remedy = (
            "usable_only=True draws others." if usable_only is False else "They are drawn again, if any view qualifies."
        )
        _log.warning("About %.0f%% of the rows will have %s. %s", 100 * share, fault, remedy)
    if usable_only is False:
        return sampling
    sizes, fewest = sampling.scene_sizes(train), sampling.context + sampling.target
    for limit, room in {"The largest scene": sizes.max(), **_room_in_the_gaps(sampling)}.items():
        if room < fewest:
            fault = f"{limit} has room for only {int(room)} of a set's {fewest} views"
            remedy = "Widen the limits, ask for fewer views, or pass usable_only=False to pad the sets."
            if train:
                raise ValueError(f"{fault}. {remedy}")
            _log.warning("%s, so no row is valid. %s", fault, remedy)
    if 0 < (small := int((sizes < fewest).sum())) < len(sizes):
        fate = "training leaves them out" if train else "their rows are not valid"
        message = "%d of %d scenes have fewer than %d views, so %s. usable_only=False pads them."
        _log.warning(message, small, len(sizes), fewest, fate)
    return dataclasses.replace(sampling, fewest=fewest, redraw=train)


def _room_in_the_gaps(sampling: T.SampleViews) -> dict[str, float]:
    """Returns the most views that a set can have. They lie between two context views, or else around the first."""
    is_between = sampling.context > 1 and sampling.covisibility is None
    gaps = {name: gap for name in ("gap", "initial_gap") if (gap := getattr(sampling, name))}
    return {name: 1 + (high if is_between else 2 * (high - low + 1)) for name, (low, high) in gaps.items()}


def _valid_if_full(views: Mapping[str, Any]) -> dict[str, Any]:
    needed = [*views["context"], *views["target"][:1]]
    return {**views, "valid": views["valid"] and all(view is not None for view in needed)}


def _read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    try:
        return dict(json.loads(vg.grain_sources.read_file(path)).items())
    except (ValueError, AttributeError, RecursionError) as error:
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
