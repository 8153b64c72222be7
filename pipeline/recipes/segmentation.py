"""Photos with a class for each pixel, as mmsegmentation loads ADE20K, Cityscapes and Pascal VOC."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import grain
import numpy as np

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes.annotated import is_unannotated, records_with
from viewgrain.pipeline.recipes.class_numbers import class_numbers
from viewgrain.pipeline.recipes.tail import IMAGENET_MEAN, kept, listed, tail

_ADDED = "window", "window_count", "resized_size", "original_size", "crop_top_left"


def segmentation(
    source: Any,
    size: int | tuple[int, int] | None = 512,
    *,
    train: bool = True,
    seed: int = 0,
    normalize: str | tuple[Any, Any] | None = None,
    channels_first: bool = False,
    base_size: int | tuple[int, int] | Literal["auto"] | None = "auto",
    scale: tuple[float, float] = (0.5, 2.0),
    stride: int | tuple[int, int] | None = None,
    flip: bool = True,
    augment: Literal["mmsegmentation"] | Sequence[Any] = "mmsegmentation",
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of `image` (H, W, 3), `mask` (H, W) and `index`.

    The mask holds class numbers, and 255 where a pixel is ignored; with more classes, that is its `fill`. Black and
    white masks give the classes 0 and 1. Padding is ignored, and has the mean colour of `normalize`, or of ImageNet.

    Training rescales at random, takes a `transforms.BalancedCrop`, flips, changes the colours, and pads.

    >>> source = vg.open(vg.sample_data("class_masks"), split="train")
    >>> sample = vg.recipes.segmentation(source, size=64)[0]
    >>> sample["image"].shape, sample["mask"].shape
    ((64, 64, 3), (64, 64))

    Evaluation (`train=False`) gives a row for each `transforms.SlidingWindow`, for `vg.stitch` to join. With
    `size=None` it gives whole pictures, and `vg.batches` puts only those of one size in a batch. A test split that has
    no masks gives no `mask`.

    Args:
        source: A source whose records have an `image` and a `mask`. Those that its catalog lists without are left out.
        size: The output's (height, width), or one number for a square. None is for evaluation.
        train: True gives an endless, shuffled, augmented stream. False gives one pass.
        seed: Seeds the order and the augmentation.
        normalize: None keeps uint8. "imagenet", "clip", "[-1,1]", "[0,1]" or (mean, std) gives floats.
        channels_first: Gives `image` as (3, H, W).
        base_size: Pictures are fitted inside this, either way round, in training and evaluation alike. "auto" is four
            times the shorter side of `size` by its longer: (2048, 512) for 512, and (2048, 1024) for (512, 1024).
            None is each picture's own size, as "auto" is with `size=None`. A whole picture's mask is never resized.
        scale: The range of the factor by which training multiplies `base_size`.
        stride: The distance between evaluation's windows. The default is two thirds of `size`.
        flip: Whether training mirrors half of the pictures.
        augment: "mmsegmentation" for `transforms.PhotometricDistortion`, or a list of your own transforms, which may
            be empty. They run in training, on the `View`, after the flip and before the padding. What they add beyond
            `size` is cropped.
        dtype: With `normalize`, "bfloat16" or "float16" instead of float32.
        keep: The name or names of other fields to give. Typed ones follow the picture.
        steps: More transforms for the rendered sample. They run last, except for `channels_first`.
    """
    if size is None and (train or stride is not None):
        raise ValueError("size=None keeps each picture whole, so it needs train=False, and takes no stride.")
    source = vg.open(source) if isinstance(source, Mapping) else source
    has_mask = train or not is_unannotated(source, "mask")
    names = kept(["image", *["mask"] * has_mask, "index", *kept(keep, taken=() if train else _ADDED)])
    last, fill = tail(["image"], normalize, dtype, steps, channels_first), _mean_colour(normalize)
    base: Any = base_size
    if isinstance(base_size, str):
        base = None if size is None else (4 * min(sides := T.PadTo(size).sides), max(sides))
    # Both are built in any case, so that they check their arguments.
    window = None if size is None else T.SlidingWindow(size, stride=stride, fit=base, fill=fill)
    jitter = T.ScaleJitter(1 if base is None else base, scale=scale, either_way=True)

    chosen, order = vg.grain_sources.as_source(source), records_with(source, names)
    chosen = chosen if order is None else chosen[order]
    chain: list[Any] = [T.Select(names), class_numbers(chosen)] if has_mask else [T.Select(names)]
    records, buckets = np.arange(len(source)) if order is None else order, None
    if window is None:
        sizes = chosen.sizes
        shapes = np.unique(sizes[sizes.all(axis=1)], axis=0)
        if len(shapes) > 1:
            buckets = np.tile(shapes[0], (len(source), 1))
            buckets[records] = np.where(sizes, sizes, -1)
            # It leaves a picture in its own bucket as it is, and lets any stand in for a bad one.
            chain += [T.BucketCrop(shapes.tolist(), random=False), T.Select(names)]
        if base is not None:
            resize = T.ResizeToFit(base, either_way=True)
            chain.append(_ResizeAllButTheMask(resize) if has_mask else resize)
    elif train:
        own = [T.PhotometricDistortion()] if isinstance(augment, str) else listed("augment", augment or ())
        chain += [_JitterOwnSize(scale) if base is None else jitter, T.BalancedCrop(window.size)]
        chain += [*[T.RandomFlip()] * bool(flip), *own]
        chain += [T.RandomCropAtMost(window.size), T.PadTo(window.size, fill=fill)]  # `augment` may enlarge it.
    else:
        chain.append(window)
        order = np.repeat(records, window.counts(chosen.sizes))
    return vg.stream(source, [*chain, T.Render(), *last], train=train, seed=seed, order=order, buckets=buckets)


def _mean_colour(normalize: Any) -> Any:
    if normalize is None:
        return IMAGENET_MEAN
    mean = np.array(T.Normalize(normalize).statistics[0])
    return np.rint(255 * mean).clip(0, 255).astype(int).squeeze().tolist()


@dataclass(frozen=True)
class _JitterOwnSize(T.RandomBatchMap):
    scale: tuple[float, float]

    def random_map_batch(self, batch: vg.Batch, rngs: Sequence[np.random.Generator]) -> vg.Batch:
        return batch.each(lambda view, rng: T.ScaleJitter(view.size, scale=self.scale).random_map(view, rng), rngs)


@dataclass(frozen=True)
class _ResizeAllButTheMask(T.BatchMap):
    resize: T.ResizeToFit

    def map_batch(self, batch: vg.Batch) -> vg.Batch:
        masks = T.Render("mask").map_batch(batch)["mask"]
        return self.resize.map_batch(batch.without("mask")).replace(mask=masks)
