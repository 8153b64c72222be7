"""Labelled photos, as for ImageNet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import grain

import viewgrain as vg
from viewgrain import transforms as T

_IMAGENET_MEAN = 124, 116, 104


def classification(
    source: Any,
    size: int = 224,
    normalize: str | tuple[Any, Any] | None = None,
    *,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    interpolation: Literal["bilinear", "bicubic", "lanczos"] = "bilinear",
    crop_fraction: float = 0.875,
    reference: Literal["torchvision"] | None = None,
    augment: Literal["deit", "big_vision"] | Sequence[Any] = (),
    grayscale: bool = False,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Gives `image` (size, size, 3), `index`, and `label` where the source has one.

    Training takes a random resized crop, a random flip and `augment`. With `train=False` the shortest edge goes
    to `size / crop_fraction`, and the centre is cut out.

    Args:
        source: Views with an `image`.
        size: The side of the output.
        normalize: None keeps uint8, which is fastest: call `transforms.normalize` in the training step.
            "imagenet", "clip", "[-1,1]", "[0,1]" or (mean, std) gives floats.
        train: Endless, shuffled and augmented; or one pass in order.
        seed: Decides the order and the augmentation.
        channels_first: Gives (3, size, size).
        interpolation: The filter of the crop. DeiT's is bicubic, unless this is "lanczos".
        crop_fraction: For evaluation: timm's `crop_pct`.
        reference: For evaluation: "torchvision" equals its crop and timm's to the last bit, and so ignores EXIF.
        augment: For training: a published recipe's part on the host, or steps on the view after the flip.
        grayscale: Gives one channel.
        dtype: With `normalize`, "bfloat16" or "float16" in place of float32.
        keep: Further fields of the source, such as a caption.
        steps: Further steps on the rendered sample. They come last, but before `channels_first`.
    """
    if reference not in (None, "torchvision"):
        raise ValueError(f"reference must be 'torchvision' or None; got {reference!r}.")
    if isinstance(augment, str) and augment not in ("deit", "big_vision"):
        raise ValueError(f"augment must be 'deit', 'big_vision' or a list of steps; got {augment!r}.")
    if dtype is not None and normalize is None:
        raise ValueError("dtype is for normalised pictures. Give normalize= too, such as '[0,1]'.")
    if not 0 < crop_fraction <= 1:
        raise ValueError(f"crop_fraction must be above 0 and at most 1; got {crop_fraction!r}.")

    chain: list[Any] = [T.Select(["image", "index", *([keep] if isinstance(keep, str) else keep)], optional=["label"])]
    if train:
        chain += _training(size, interpolation, augment or ())
    elif reference:
        chain.append(T.TorchvisionCrop(size, crop_fraction=crop_fraction, interpolation=interpolation))
    else:
        chain += [T.ResizeShortestEdge(round(size / crop_fraction), interpolation=interpolation), T.CenterCrop(size)]
    chain.append(T.Render())
    if grayscale:
        chain.append(T.Grayscale())
    if normalize is not None:
        chain.append(T.Normalize(normalize, dtype=dtype or "float32"))
    if train and augment == "deit":
        chain.append(T.RandomErasing(0.25))
    return vg.stream(source, [*chain, *steps, *([T.ChannelsFirst()] if channels_first else [])], train=train, seed=seed)


def _training(size: int, interpolation: Any, augment: Sequence[Any]) -> list[Any]:
    if augment == "big_vision":
        return [T.InceptionCrop(size, interpolation=interpolation), T.RandomFlip(), T.RandAugment(form="big_vision")]
    if augment == "deit":
        interpolation = "bicubic" if interpolation == "bilinear" else interpolation
        augment = [T.RandAugment(fill=_IMAGENET_MEAN)]
    return [T.RandomResizedCrop(size, interpolation=interpolation), T.RandomFlip(), *augment]
