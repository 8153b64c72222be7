"""Autoencoder moments, for latent diffusion."""

from __future__ import annotations

from typing import Any

import grain

import viewgrain as vg
from viewgrain import transforms as T


def latents(source: Any, *, train: bool = True, seed: int = 0, channels_first: bool = False) -> grain.MapDataset[Any]:
    """Gives `moments` (r, r, 8), `index`, and `label` and `feature` where the source has them.

    The moments are means and log-variances, not a latent. Draw one with `transforms.sample_moments`,
    best inside the training step, beside `transforms.drop_labels`.

    Args:
        source: Views with `moments`.
        train: Endless and shuffled; or one pass in order.
        seed: Decides the order.
        channels_first: Gives (8, r, r). MaskDiT's files hold that order, so from them it is faster.
    """
    steps: list[Any] = [T.Select(["moments", "index"], optional=["label", "feature"]), T.Render()]
    if channels_first:
        steps.append(T.ChannelsFirst("moments"))
    return vg.stream(source, steps, train=train, seed=seed)
