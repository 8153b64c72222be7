"""Labelled photos, as for ImageNet."""

from __future__ import annotations

from typing import Any

import grain

import viewgrain as vg
from viewgrain import transforms as T


def classification(
    source: Any,
    size: int = 224,
    normalize: str | tuple[Any, Any] | None = None,
    *,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
) -> grain.MapDataset[Any]:
    """Gives `image` (size, size, 3), `index`, and `label` where the source has one.

    Training takes a random resized crop and a random flip. With `train=False` the shortest edge goes to
    `size * 256 / 224`, and the centre is cut out.

    Args:
        source: Views with an `image`.
        size: The side of the output.
        normalize: None keeps uint8, which is fastest: call `transforms.normalize` in the training step.
            "imagenet", "[-1,1]", "[0,1]" or (mean, std) gives float32.
        train: Endless, shuffled and augmented; or one pass in order.
        seed: Decides the order and the augmentation.
        channels_first: Gives (3, size, size).
    """
    steps: list[Any] = [T.Select(["image", "index"], optional=["label"])]
    if train:
        steps += [T.RandomResizedCrop(size), T.RandomFlip()]
    else:
        steps += [T.ResizeShortestEdge(round(size * 256 / 224)), T.CenterCrop(size)]
    steps.append(T.Render())
    if normalize is not None:
        steps.append(T.Normalize(normalize))
    if channels_first:
        steps.append(T.ChannelsFirst())
    return vg.stream(source, steps, train=train, seed=seed)
