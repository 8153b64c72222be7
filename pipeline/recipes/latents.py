"""Autoencoder moments, for latent diffusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes.tail import kept, tail


def latents(
    source: Any,
    *,
    train: bool = True,
    seed: int = 0,
    normalize: str | tuple[Any, Any] | None = None,
    dtype: Any = None,
    channels_first: bool = False,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of stored latents: `moments`, `index`, and `label` and `feature` if the source has them.

    `moments` (H, W, 2C) holds the means and then the log-variances. Draw a latent from it with
    `transforms.sample_moments`, preferably inside the training step. If `vg.precompute` wrote the source, the keys
    that it stored take the place of `moments`. If it encoded aspect buckets, batches come in the same buckets, with
    `original_size` and `crop_top_left`.

    >>> source = vg.open(vg.sample_data("latents"))
    >>> sample = vg.recipes.latents(source)[0]
    >>> sorted(sample), sample["moments"].shape
    (['index', 'label', 'moments'], (16, 16, 8))

    Args:
        source: A source whose records have `moments`, or one that `vg.precompute` wrote.
        train: True gives an endless, shuffled stream. False gives one pass in order.
        seed: Seeds the order.
        normalize: As in `classification`, for an `image` that is kept.
        dtype: Casts the stored floats, and a normalised `image`, to "float32", "bfloat16" or "float16".
        channels_first: Puts the channels of `moments`, `latent` and `image` first. This is the faster order for
            MaskDiT's files, which are stored that way.
        keep: The names of other fields to pass through, such as an `image` that `vg.precompute` kept.
        steps: More transforms for the rendered sample. They run last, except for `channels_first`.
    """
    is_described = isinstance(source, vg.grain_sources.Source)
    catalog = vg.grain_sources.as_source(source).catalog if is_described else vg.grain_sources.Catalog(0)
    results = catalog.about.get("precomputed", ["moments"])
    fields = [*results, "index", *kept(keep)]
    if normalize is not None and "image" not in fields:
        raise ValueError("normalize is for pictures. Pass keep='image' too, if vg.precompute kept them.")
    chain: list[Any] = [T.Select(fields, optional=["label", "feature", "original_size", "crop_top_left"]), T.Render()]
    if dtype is not None:
        chain.append(_Cast((*results, "feature"), T.Normalize(dtype=dtype).dtype))
    pictures = [] if normalize is None else ["image"]
    maps = [name for name in ("moments", "latent", "image") if name not in pictures]
    chain += tail(pictures, normalize, dtype if pictures else None, steps, channels_first, optional_maps=maps)
    return vg.stream(source, chain, train=train, seed=seed, buckets=catalog.column("buckets"))


@dataclass(frozen=True)
class _Cast(T.BatchMap):
    fields: Sequence[str]
    dtype: Any

    def map_batch(self, batch: vg.Batch) -> vg.Batch:
        floats = (name for name in self.fields if name in batch and batch.held(name).dtype.kind not in "biu")
        return batch.replace({name: np.asarray(batch[name], self.dtype) for name in floats})
