"""Views with a 3D point for each pixel, for DUSt3R, VGGT and MapAnything."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import grain
import numpy as np

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes import probing, valid_pixels
from viewgrain.pipeline.recipes.tail import kept, refuse_two_sides_as_a_list, tail

_log = logging.getLogger("viewgrain")

_LIMITS = ("covisibility", "gap", "angle", "baseline", "fov", "initial_gap", "widen_steps")
_COVISIBILITY, _LEAST_BASELINE, _ZOOM = 0.25, 1e-3, 15
_OWN_KEYS = "points", "point_mask", "scale", "is_repeat", "view_index", "valid"
_COLOURS = (T.ColorJitter(0.5, 0.5, 0.5, 0.1),)


def point_maps(
    source: Any,
    size: int | tuple[int, int] | list[Any],
    views: int | Sequence[int],
    *,
    pictures: int | None = None,
    jitter: Literal["shared", "separate"] | None = None,
    colours: Sequence[Any] = _COLOURS,
    mirror: bool = False,
    by_scene: bool = False,
    background: tuple[int, int, int] | None = (255, 255, 255),
    normalize: str | tuple[Any, Any] | None = None,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
    **limits: Any,
) -> grain.MapDataset[Any]:
    """Returns a dataset of view sets with a 3D point for each pixel.

    `image`, `depth`, `K`, `world_from_camera`, `points`, `point_mask`, `view_index` and `is_repeat` have a leading view
    axis. `scale` and `index` are scalars. The world is the first camera's frame, scaled so that the points' mean
    distance from that camera is 1, not counting a few far strays. Images are cropped around the principal point, and
    undistorted. A mask of pixels to ignore, such as nerfstudio's or one chosen with `mask=`, takes their points out.
    Without depth, `point_mask` is false, and the other cameras' mean distance is 1 instead. A scene with too few views
    repeats some.

    >>> source = vg.open(vg.sample_data("renders"))
    >>> sample = vg.recipes.point_maps(source, size=(48, 64), views=3)[0]
    >>> sample["image"].shape, sample["points"].shape, sample["world_from_camera"].shape
    ((3, 48, 64, 3), (3, 48, 64, 3), (3, 4, 4))

    Args:
        source: A source of scenes, whose records have an `image` and a `camera`.
        size: (height, width), or a list of such sizes, from which each batch takes one.
        views: The number of views in a set, or a list of numbers, from which each batch takes one.
        pictures: Keeps the images in a training batch about constant: a batch with n views a set has `pictures // n`
            times the global batch size in rows. The default is the largest of `views`.
        jitter: In training, applies `colours` with the same draw for all views of a set ("shared"), or with a draw for
            each view ("separate").
        colours: Transforms for a rendered view. The default is DUSt3R's colour jitter.
        mirror: In training, mirrors half of the sets: images, cameras and points together.
        by_scene: Makes an epoch visit each scene once, instead of each view.
        background: The colour behind transparent pixels.
        normalize: As in `classification`. None keeps uint8.
        train: True gives an endless, shuffled stream, and redraws a set that has only one distinct view. False gives
            one pass in order.
        seed: Seeds the order, the choice of views and the batch shapes.
        channels_first: Gives `image` as (views, 3, height, width).
        dtype: With `normalize`, "bfloat16" or "float16" instead of float32.
        keep: Other fields to give for each view. Typed ones follow its geometry, and depth and cameras are scaled with
            the world. No other values change, so directions such as normals should be in the camera's frame.
        steps: More transforms for the stacked sample. They run last, except for `channels_first`.
        **limits: `covisibility`, `gap`, `angle`, `baseline`, `fov`, `initial_gap` and `widen_steps`, as in
            `transforms.SampleViews`. Unless you give `gap` or `angle`, `covisibility` defaults to 0.25; None turns it
            off. Without depth, `baseline` defaults to at least 0.001.
    """
    refuse_two_sides_as_a_list(size)
    is_list = isinstance(size, list) or (isinstance(size, tuple) and not all(hasattr(n, "__index__") for n in size))
    sizes: Any = size if is_list else [size]
    crops = [T.PrincipalCrop(each, zoom=_ZOOM * train) for each in sizes]
    counts = np.unique(views).tolist()
    if not (crops and counts) or counts[0] < 1 or (budget := pictures or counts[-1]) < counts[-1]:
        raise ValueError("Give at least one size, view counts from 1, and at least as many pictures as the most views.")

    sampling = _sampling(source, counts[-1], limits, train)
    others = kept(keep, taken=_OWN_KEYS)
    if mirror and train:
        probing.refuse_mirrored_normals(source, others)
    stacking = T.PointMaps(lengths=_lengths(source, others))
    selection = T.Select(["image", "camera", "index", *others], optional=["depth", "point_mask"])
    reading = [valid_pixels.reading(source, needs_depth=True), selection]

    def shaped(crop: T.PrincipalCrop, count: int) -> list[Any]:
        each = [*reading, T.Composite(background), crop]
        return [
            dataclasses.replace(sampling, context=count, fewest=min(count, 2), redraw=train),
            *[T.MirrorWorld()] * (mirror and train),
            T.RelativePoses(),
            T.EachView([*each, T.Undistort(), T.EnsureDepth(), T.Render()]),
            *[T.EachView(colours, shared=jitter == "shared")] * bool(jitter and train),
            stacking,
        ]

    shapes = {f"{count} of {crop.size}": (crop, count) for crop in crops for count in counts}
    rows = {name: budget // count if train else 1 for name, (_, count) in shapes.items()}
    names = sorted(shapes, key=lambda name: -rows[name] * shapes[name][1] * math.prod(shapes[name][0].sides))
    choices = {name: shaped(*shapes[name]) for name in names}  # `ds[i]` takes the first, which is the largest.
    chosen = choices[names[0]] if list(rows.values()) == [1] else [T.PerBatch(choices, rows)]
    chosen += tail(["image"], normalize, dtype, steps, channels_first)
    return vg.stream(source, chosen, train=train, seed=seed, order=vg.by_scene(source, train) if by_scene else None)


def _lengths(source: Any, names: Sequence[str]) -> list[str]:
    """Returns the names of other depth maps, which have lost their type by the time the scale is known."""
    found = probing.fields(source, [name for name in names if name != "depth"])
    for name, value in found.items():
        if isinstance(value, Mapping | list | tuple) and probing.holds(value, vg.Depth | vg.Camera):
            raise ValueError(f"The depth or camera inside {name!r} would not be scaled. Make it a field of its own.")
    return [name for name, value in found.items() if probing.holds(value, vg.Depth)]


def _sampling(source: Any, views: int, limits: dict[str, Any], train: bool) -> T.SampleViews:
    if unknown := sorted(limits.keys() - _LIMITS):
        raise TypeError(
            f"point_maps has no option {unknown[0]!r}. Its limits on views are {', '.join(_LIMITS)}. "
            "Options for reading, such as max_depth, belong to vg.open."
        )
    sampling, defaults = T.SampleViews(source, views, 0, **limits), dict[str, Any]()
    if not sampling.finds_covisibility():
        if sampling.covisibility is not None:
            _log.warning("The source seems to have no depth, covisibility or pair list, so covisibility= does nothing.")
    elif not (sampling.gap or sampling.angle):
        defaults["covisibility"] = _COVISIBILITY
    if not sampling.finds_depth():  # The cameras then set the scale.
        defaults["baseline"] = _LEAST_BASELINE, None
    sampling = T.SampleViews(source, views, 0, **defaults | limits)
    if train and (share := sampling.waste()) > 0.5:
        message = "About %.0f%% of the views of %s have too few others for a set of %d, so views will repeat."
        _log.warning(message, 100 * share, _name_of(source), views)
    return sampling if train else dataclasses.replace(sampling, initial_gap=None, widen_steps=0)


def _name_of(source: Any) -> str:
    return f"the {getattr(source, 'layout', 'given')} dataset ({len(source):,} records)"
