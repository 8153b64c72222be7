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
    interpolation: Literal["bilinear", "bicubic", "lanczos"] | None = None,
    crop_fraction: float = 0.875,
    reference: Literal["torchvision"] | None = None,
    augment: Literal["deit", "big_vision"] | Sequence[Any] = (),
    grayscale: bool = False,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of `image` (size, size, 3), `index`, and `label` if the source has labels.

    Training applies a random resized crop, a random flip and `augment`. Evaluation (`train=False`) resizes the
    shortest edge to `size / crop_fraction` and crops the centre.

    >>> source = vg.open(vg.sample_data("photos"))
    >>> sample = vg.recipes.classification(source, size=224)[0]
    >>> sorted(sample), sample["image"].shape, sample["image"].dtype.name
    (['image', 'index', 'label'], (224, 224, 3), 'uint8')

    Args:
        source: A source whose records have an `image`, usually from `vg.open`.
        size: The height and width of the output.
        normalize: None keeps uint8, which is fastest: call `transforms.normalize` in the training step.
            "imagenet", "clip", "[-1,1]", "[0,1]" or (mean, std) gives floats.
        train: True gives an endless, shuffled, augmented stream. False gives one pass in order.
        seed: Seeds the order and the augmentation.
        channels_first: Gives `image` as (3, size, size).
        interpolation: The resampling filter. The default is "bicubic" with `augment="deit"`, and otherwise "bilinear".
        crop_fraction: The share of the shortest edge that evaluation keeps: timm's `crop_pct`.
        reference: "torchvision" makes the evaluation crop equal to torchvision's and timm's, bit for bit. Like them,
            it then ignores the EXIF orientation.
        augment: "deit" or "big_vision" for that project's per-image augmentation, or your own transforms, which
            run on the `View` after the flip. Evaluation takes only the project's filter from it.
        grayscale: Gives one channel instead of three.
        dtype: With `normalize`, "bfloat16" or "float16" instead of float32.
        keep: The names of other fields to pass through, such as a caption.
        steps: More transforms for the rendered sample. They run last, except for `channels_first`.
    """
    if reference not in (None, "torchvision"):
        raise ValueError(f"reference must be 'torchvision' or None; got {reference!r}.")
    if isinstance(augment, str) and augment not in ("deit", "big_vision"):
        raise ValueError(f"augment must be 'deit', 'big_vision' or a list of steps; got {augment!r}.")
    if dtype is not None and normalize is None:
        raise ValueError("dtype is for normalised pictures. Give normalize= too, such as '[0,1]'.")
    if not 0 < crop_fraction <= 1:
        raise ValueError(f"crop_fraction must be above 0 and at most 1; got {crop_fraction!r}.")

    interpolation = interpolation or ("bicubic" if augment == "deit" else "bilinear")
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
        # As in timm, rotations and shears use the same filter. They have no Lanczos.
        moving: Any = "bicubic" if interpolation == "lanczos" else interpolation
        augment = [T.RandAugment(fill=_IMAGENET_MEAN, interpolation=moving)]
    return [T.RandomResizedCrop(size, interpolation=interpolation), T.RandomFlip(), *augment]
