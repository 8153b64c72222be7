"""Autoencoder moments, for latent diffusion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import grain

import viewgrain as vg
from viewgrain import transforms as T


def latents(
    source: Any,
    *,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of stored latents: `moments`, `index`, and `label` and `feature` if the source has them.

    `moments` (H, W, 2C) holds the means and then the log-variances. Draw a latent from it with
    `transforms.sample_moments`, preferably inside the training step. If `vg.precompute` wrote the source, the keys
    that it stored take the place of `moments`.

    >>> source = vg.open(vg.sample_data("latents"))
    >>> sample = vg.recipes.latents(source)[0]
    >>> sorted(sample), sample["moments"].shape
    (['index', 'label', 'moments'], (16, 16, 8))

    Args:
        source: A source whose records have `moments`, or one that `vg.precompute` wrote.
        train: True gives an endless, shuffled stream. False gives one pass in order.
        seed: Seeds the order.
        channels_first: Puts the channels of `moments`, `latent` and `image` first. This is the faster order for
            MaskDiT's files, which are stored that way.
        keep: The names of other fields to pass through, such as an `image` that `vg.precompute` kept.
        steps: More transforms for the rendered sample. They run last, except for `channels_first`.
    """
    is_described = isinstance(source, vg.grain_sources.Source)
    about = vg.grain_sources.as_source(source).catalog.about if is_described else {}
    results = about.get("precomputed", ["moments"])
    fields = [*results, "index", *([keep] if isinstance(keep, str) else keep)]
    chain: list[Any] = [T.Select(fields, optional=["label", "feature"]), T.Render(), *steps]
    if channels_first:
        chain.append(T.ChannelsFirst((), optional=["moments", "latent", "image"]))
    return vg.stream(source, chain, train=train, seed=seed)
