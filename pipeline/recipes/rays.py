"""Bundles of rays, for NeRF and its kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import grain

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes import valid_pixels
from viewgrain.pipeline.recipes.tail import kept, tail


def rays(
    source: Any,
    count: int = 1024,
    *,
    near: float | None = None,
    far: float | None = None,
    size: int | tuple[int, int] | None = None,
    background: tuple[int, int, int] | None = (255, 255, 255),
    train: bool = True,
    seed: int = 0,
    normalize: str | tuple[Any, Any] | None = "[0,1]",
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of ray bundles. Each element holds `count` rays through pixels of one view.

    The keys are `origins`, unit `directions` and `colours` in [0, 1], each (count, 3); `near` and `far`, as distances
    along each ray; `pixels`, as (column, row); and `index`. The rays account for lens distortion. Open the source with
    `cache="decoded"`, or every element decodes a whole image.

    >>> scene = vg.open(vg.sample_data("renders"), scenes=1, cache="decoded")
    >>> bundle = vg.recipes.rays(scene, count=256, near=0.5, far=2.5)[0]
    >>> bundle["origins"].shape, bundle["colours"].shape, bundle["pixels"].shape
    ((256, 3), (256, 3), (256, 2))

    Args:
        source: A source whose records have an `image` and a `camera`.
        count: The number of rays in an element.
        near: The near bound of every ray. By default it comes from the dataset; see `transforms.SampleRays`.
        far: The far bound, with the same default.
        size: Resizes the images to this (height, width) first.
        background: The colour behind transparent pixels.
        train: True gives an endless stream of random pixels. False gives one pass in order, with all the rays of
            each image, shaped (H, W, ...).
        seed: Seeds the order and the choice of pixels.
        normalize: As in `classification`, for `colours`. None keeps uint8.
        dtype: "bfloat16" or "float16" instead of float32, for `colours`.
        keep: Other fields to give. A mask, depth or other raster gives its value at each ray's pixel. `depth` is along
            the camera's axis, and comes with `depth_along_ray`, which is measured as `near` and `far` are.
        steps: More transforms for the bundle. They run last.
    """
    names = kept(keep)
    used = T.Select(["image", "camera", "index", *names], optional=["depth", "background", "point_mask"])
    chain: list[Any] = [T.Composite(background), valid_pixels.reading(source, needs_depth="depth" in names)]
    chain += [] if size is None else [used, T.Resize(size)]
    chain.append(T.SampleRays(source, count if train else None, near=near, far=far, keep=names, as_bytes=True))
    chain += tail(["colours"], normalize, dtype, steps, channels_first=False)
    return vg.stream(source, chain, train=train, seed=seed)
