"""Pictures for diffusion models: square as ADM, DiT and MaskDiT crop them, or in aspect buckets as for SDXL."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes.tail import kept, refuse_two_sides_as_a_list, tail


def diffusion(
    source: Any,
    size: int | tuple[int, int] | Sequence[tuple[int, int]] = 256,
    *,
    train: bool = True,
    seed: int = 0,
    normalize: str | tuple[Any, Any] | None = "[-1,1]",
    dtype: Any = None,
    channels_first: bool = False,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of `image` (H, W, 3) in [-1, 1], `index`, and `label` if the source has labels.

    One number as `size` gives ADM's centre crop. There is no flip: for that, open the source with `xflip=True`.

    >>> source = vg.open(vg.sample_data("photos"), xflip=True)
    >>> image = vg.recipes.diffusion(source, size=64)[0]["image"]
    >>> image.shape, image.dtype.name
    ((64, 64, 3), 'float32')

    A list of shapes gives aspect buckets. Each picture is resized to cover the nearest shape and cropped, at a random
    position in training, and `vg.batches` gives each batch one shape. An epoch has each picture once, so a bucket's
    last batch is filled with repeats that are not `valid`. Rows also have `original_size` and `crop_top_left`, as
    `transforms.BucketCrop` describes.

    >>> ds = vg.recipes.diffusion(source, size=[(48, 64), (56, 56), (64, 48)])
    >>> sorted(next(iter(vg.batches(ds, 8))))
    ['crop_top_left', 'image', 'index', 'label', 'original_size', 'valid']

    Args:
        source: A source whose records have an `image`.
        size: The side of a square; (height, width) for a bicubic centre crop; or a list of (height, width).
        train: True gives an endless, shuffled stream. False gives one pass.
        seed: Seeds the order, and the crops in buckets.
        normalize: As in `classification`. None keeps uint8.
        dtype: "bfloat16" or "float16" instead of float32.
        channels_first: Gives `image` as (3, H, W).
        keep: The names of other fields to pass through, such as a caption.
        steps: More transforms for the rendered sample. They run last, except for `channels_first`.
    """
    refuse_two_sides_as_a_list(size)
    sides: Any = size
    geometry: list[Any]
    buckets, taken = None, []
    if not hasattr(sides, "__len__"):
        geometry = [T.AdmCrop(sides)]
    elif len(sides) == 2 and not any(map(np.ndim, sides)):
        geometry = [T.ResizeToCover(sides, interpolation="bicubic"), T.CenterCrop(sides)]
    else:
        geometry = [crop := T.BucketCrop(sides, random=train, interpolation="bicubic")]
        taken, source = ["original_size", "crop_top_left"], vg.open(source) if isinstance(source, Mapping) else source
        buckets = crop.nearest(vg.grain_sources.as_source(source).sizes) if len(crop.sizes) > 1 else None
    chain = [T.Select(["image", "index", *kept(keep, taken=taken)], optional=["label"]), *geometry, T.Render()]
    chain += tail(["image"], normalize, dtype, steps, channels_first)
    return vg.stream(source, chain, train=train, seed=seed, buckets=buckets)
