"""Photos with their objects, as for COCO."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import grain

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes.annotated import is_unannotated, records_with
from viewgrain.pipeline.recipes.tail import IMAGENET_MEAN, kept, listed, tail

_KEYS = (
    *("image", "instances", "footprint", "pixel_mask", "original_size", "original_from_image"),
    *("boxes", "labels", "is_instance", "is_crowd", "masks", "keypoints"),
)


def detection(
    source: Any,
    size: int | tuple[int, int] | None = None,
    preset: Literal["lsj", "detr"] = "lsj",
    max_instances: int = 100,
    masks: bool = False,
    keypoints: bool = False,
    *,
    train: bool = True,
    seed: int = 0,
    normalize: str | tuple[Any, Any] | None = None,
    channels_first: bool = False,
    mask_stride: int = 1,
    flip: bool = True,
    augment: Sequence[Any] = (),
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of pictures and their objects, padded to fixed shapes.

    The picture lies at the top left of `image` (H, W, 3), where `pixel_mask` (H, W) is true. `boxes` (M, 4) are xyxy in
    its pixels. `labels`, `is_instance` and `is_crowd` are (M,), and padding has the label -1. `original_size` and
    `original_from_image` (3, 3) map a prediction back to the record `index`.

    Training leaves crowds out, and keeps a random choice of objects if there are too many. Evaluation (`train=False`)
    keeps the whole picture and all its objects, and raises if they do not fit. A test split that has no annotations
    gives only the pictures, and what maps back.

    >>> source = vg.open(vg.sample_data("shapes"), split="train")
    >>> sample = vg.recipes.detection(source, 64, max_instances=8, masks=True)[0]
    >>> sample["image"].shape, sample["boxes"].shape, sample["masks"].shape
    ((64, 64, 3), (8, 4), (8, 64, 64))

    Args:
        source: A source whose records have an `image` and `instances`, usually from `vg.open`.
        size: The padded output's (height, width), or one number for a square. The default is 1024 for "lsj", and 1333
            for "detr".
        preset: "lsj" is large-scale jitter: the picture is fitted inside 0.1 to 2 times `size`, and cropped. With
            `masks`, its boxes are then those around the masks. "detr" is `transforms.DetrResize`.
        max_instances: M, the rows for objects.
        masks: Adds `masks`, bool (M, H, W).
        keypoints: Adds `keypoints`, (M, K, 3): x, y and visibility.
        train: True gives an endless, shuffled, augmented stream. False gives one pass in order.
        seed: Seeds the order and the augmentation.
        normalize: None keeps uint8. "imagenet", "clip", "[-1,1]", "[0,1]" or (mean, std) gives floats.
        channels_first: Gives `image` as (3, H, W).
        mask_stride: Draws `masks` this many times smaller along each side. At 1, the default shapes take 105 MB a row.
        flip: Whether training mirrors half of the pictures.
        augment: Your own transforms for training, which run on the `View` after the crop and before the padding.
            What they add beyond `size` is cropped.
        dtype: With `normalize`, "bfloat16" or "float16" instead of float32.
        keep: The name or names of other fields to give, such as a class `mask`. Typed ones follow the picture.
        steps: More transforms for the rendered sample. They run last, except for `channels_first`.
    """
    is_lsj, augment = preset == "lsj", listed("augment", augment)
    size = size if size is not None else 1024 if is_lsj else 1333
    has_objects = train or not is_unannotated(source, "instances")
    names = ["image", *["instances"] * has_objects, "index", *kept(keep, taken=_KEYS)]
    chain: list[Any] = [T.Select(names), T.AddFootprint()]
    if train:
        geometry = [T.ScaleJitter(size), T.RandomCropAtMost(size)] if is_lsj else [T.DetrResize(size)]
        chain += [T.DropCrowds(), *geometry, *[T.RandomFlip()] * bool(flip)]
        chain += [*augment, T.RandomCropAtMost(size)] if augment else []  # They may enlarge the canvas.
        chain += [T.TightenBoxes()] * bool(masks and is_lsj)
    else:
        chain += [_ReportEmptyBoxes()] * has_objects
        chain.append(T.ResizeToFit(size) if is_lsj else T.DetrResize(size, random=False))
    slots = T.PadInstances(
        max_instances, drop_excess=train, masks=bool(masks), keypoints=bool(keypoints), mask_stride=mask_stride
    )
    chain += [T.PadTo(size, fill=128 if is_lsj else IMAGENET_MEAN), *[slots] * has_objects, T.Render()]
    chain += tail(["image"], normalize, dtype, steps, channels_first)
    order = records_with(source, [*names, "mask"] if masks and has_objects else names)
    return vg.stream(source, chain, train=train, seed=seed, order=order)


@dataclass(frozen=True)
class _ReportEmptyBoxes(T.BatchMap):
    """The resize drops them, and evaluation must lose no object silently."""

    def map_batch(self, batch: vg.Batch) -> vg.Batch:
        for view in batch.samples():
            if isinstance(objects := view["instances"], vg.Instances):
                boxes = objects.boxes.clip(0, view.size[::-1] * 2)
                if count := (boxes[:, 2:] <= boxes[:, :2]).any(axis=1).sum():
                    message = "Record %d has %d box(es) with no area inside its picture, which are left out."
                    logging.getLogger("viewgrain").warning(message, view["index"], count)
        return batch
