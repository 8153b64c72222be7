"""Pictures for diffusion models, as ADM, DiT and MaskDiT crop them."""

from __future__ import annotations

from typing import Any

import grain

import viewgrain as vg
from viewgrain import transforms as T


def diffusion(
    source: Any, size: int = 256, *, train: bool = True, seed: int = 0, channels_first: bool = False
) -> grain.MapDataset[Any]:
    """Gives float32 `image` (size, size, 3) in [-1, 1] by the ADM crop, `index`, and `label` where there is one.

    Nothing is augmented. For flips, open the source with `xflip=True`.

    Args:
        source: Views with an `image`.
        size: The side of the output.
        train: Endless and shuffled; or one pass in order.
        seed: Decides the order.
        channels_first: Gives (3, size, size).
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
