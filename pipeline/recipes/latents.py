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
    """Gives `moments` (r, r, 8), or the results that `vg.precompute` stored; `index`; and any `label` and `feature`.

    The moments are means and log-variances, not a latent. Draw one with `transforms.sample_moments`,
    best inside the training step, beside `transforms.drop_labels`.

    Args:
        source: Views with `moments`, or what `vg.precompute` wrote.
        train: Endless and shuffled; or one pass in order.
        seed: Decides the order.
        channels_first: For `moments`, `latent` and `image`. MaskDiT's files hold that order, so from them it is faster.
        keep: Further fields of the source, such as the `image` that `vg.precompute` kept.
        steps: Further steps on the rendered sample. They come last, but before `channels_first`.
    """
    is_described = isinstance(source, vg.grain_sources.CatalogSource)
    results = source.catalog.about.get("precomputed", ["moments"]) if is_described else ["moments"]
    fields = [*results, "index", *([keep] if isinstance(keep, str) else keep)]
    chain: list[Any] = [T.Select(fields, optional=["label", "feature"]), T.Render(), *steps]
    if channels_first and fields == ["moments", "index"] and not steps:
        chain.append(T.ChannelsFirst("moments"))
    elif channels_first:
        chain.append(T.ChannelsFirst((), optional=["moments", "latent", "image"]))
    return vg.stream(source, chain, train=train, seed=seed)
