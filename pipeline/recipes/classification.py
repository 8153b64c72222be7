"""Labelled photos, as for ImageNet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import grain

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes.tail import IMAGENET_MEAN, kept, tail


def classification(
    source: Any,
    size: int | tuple[int, int] = 224,
    normalize: str | tuple[Any, Any] | None = None,
    *,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    interpolation: Literal["bilinear", "bicubic", "lanczos"] | None = None,
    scale: tuple[float, float] | None = None,
    crop_fraction: float = 0.875,
    reference: Literal["torchvision"] | None = None,
    augment: Literal["deit", "big_vision"] | Sequence[Any] = (),
    grayscale: bool = False,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of `image` (H, W, 3), `index`, and `label` if the source has labels.

    Training applies a random resized crop, a random flip and `augment`. Evaluation (`train=False`) resizes the
    picture to cover `size / crop_fraction`, keeping its aspect ratio, and crops the centre.

    >>> source = vg.open(vg.sample_data("photos"))
    >>> sample = vg.recipes.classification(source, size=224)[0]
    >>> sorted(sample), sample["image"].shape, sample["image"].dtype.name
    (['image', 'index', 'label'], (224, 224, 3), 'uint8')

    Args:
        source: A source whose records have an `image`, usually from `vg.open`.
        size: The output's (height, width), or one number for a square.
        normalize: None keeps uint8, which is fastest: call `transforms.normalize` in the training step.
            "imagenet", "clip", "[-1,1]", "[0,1]" or (mean, std) gives floats.
        train: True gives an endless, shuffled, augmented stream. False gives one pass in order.
        seed: Seeds the order and the augmentation.
        channels_first: Gives `image` as (3, H, W).
        interpolation: The resampling filter. The default is "bicubic" with `augment="deit"`, and otherwise "bilinear".
        scale: The range of the training crop's share of the picture's area, such as (0.9, 1) for CLIP. The default is
            (0.08, 1), or (0.05, 1) with `augment="big_vision"`.
        crop_fraction: The share of the shortest edge that evaluation keeps: timm's `crop_pct`.
        reference: "torchvision" makes the evaluation crop equal to torchvision's and timm's, bit for bit. Like them,
            it then ignores the EXIF orientation.
        augment: "deit" or "big_vision" for that project's per-image augmentation, or your own transforms, which
            run on the `View` after the flip. Evaluation takes only the project's filter from it.
        grayscale: Gives one channel instead of three.
        dtype: With `normalize`, "bfloat16" or "float16" instead of float32.
        keep: The name or names of other fields to give, such as a caption. Typed ones follow the crop and the flip.
        steps: More transforms for the rendered sample. They run last, except for `channels_first`.
    """
    if not 0 < crop_fraction <= 1:
        raise ValueError(f"crop_fraction must be above 0 and at most 1; got {crop_fraction!r}.")

    interpolation = interpolation or ("bicubic" if augment == "deit" else "bilinear")
    chain: list[Any] = [T.Select(["image", "index", *kept(keep)], optional=["label"])]
    training = _training(size, scale, interpolation, augment or ())  # Evaluation refuses the same arguments.
    if train:
        chain += training
    elif reference:
        chain.append(T.TorchvisionCrop(size, crop_fraction=crop_fraction, interpolation=interpolation))
    else:
        crop = T.CenterCrop(size)
        height, width = (round(side / crop_fraction) for side in crop.sides)
        if height == width:
            chain += [T.ResizeShortestEdge(height, interpolation=interpolation), crop]
        else:
            chain += [T.ResizeToCover((height, width), interpolation=interpolation), crop]
    chain.append(T.Render())
    if grayscale:
        chain.append(T.Grayscale())
    erasing = [T.RandomErasing(0.25)] if train and augment == "deit" else []
    chain += tail(["image"], normalize, dtype, steps, channels_first, own_steps=erasing)
    return vg.stream(source, chain, train=train, seed=seed)


def _training(size: Any, scale: Any, interpolation: Any, augment: Sequence[Any]) -> list[Any]:
    crop: dict[str, Any] = {"interpolation": interpolation} | ({} if scale is None else {"scale": scale})
    if augment == "big_vision":
        return [T.InceptionCrop(size, **crop), T.RandomFlip(), T.RandAugment(form="big_vision")]
    if augment == "deit":
        # As in timm, rotations and shears use the same filter. They have no Lanczos.
        moving: Any = "bicubic" if interpolation == "lanczos" else interpolation
        augment = [T.RandAugment(fill=IMAGENET_MEAN, interpolation=moving)]
    return [T.RandomResizedCrop(size, **crop), T.RandomFlip(), *augment]
