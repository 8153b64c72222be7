"""Pictures for diffusion models, as ADM, DiT and MaskDiT crop them."""

from __future__ import annotations

from typing import Any

import grain

import viewgrain as vg
from viewgrain import transforms as T


def diffusion(
    source: Any, size: int = 256, *, train: bool = True, seed: int = 0, channels_first: bool = False
) -> grain.MapDataset[Any]:
    """Returns a dataset of `image` (size, size, 3), `index`, and `label` if the source has labels.

    The image is ADM's centre crop, as float32 in [-1, 1]. There is no augmentation: for flips, open the source with
    `xflip=True`.

    >>> source = vg.open(vg.sample_data("photos"), xflip=True)
    >>> image = vg.recipes.diffusion(source, size=64)[0]["image"]
    >>> image.shape, image.dtype.name
    ((64, 64, 3), 'float32')

    Args:
        source: A source whose records have an `image`.
        size: The height and width of the output.
        train: True gives an endless, shuffled stream. False gives one pass in order.
        seed: Seeds the order.
        channels_first: Gives `image` as (3, size, size).
    """
    steps: list[Any] = [
        T.Select(["image", "index"], optional=["label"]),
        T.AdmCrop(size),
        T.Render(),
        T.Normalize("[-1,1]"),
    ]
    if channels_first:
        steps.append(T.ChannelsFirst())
    return vg.stream(source, steps, train=train, seed=seed)
