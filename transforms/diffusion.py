"""What diffusion models need: sampling from latent moments, and dropping labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from grain.transforms import RandomMap

from viewgrain.core.view import View
from viewgrain.transforms.arguments import (
    array_field,
    array_module,
    require_probability,
    updated,
)

_Values = TypeVar("_Values")

_STABLE_DIFFUSION_SCALE = 0.18215


def _is_key(rng: Any) -> bool:
    return isinstance(rng, jax.Array) and not jax.numpy.issubdtype(rng.dtype, np.floating)


def sample_moments(
    moments: _Values, rng: Any, *, scale: float = _STABLE_DIFFUSION_SCALE, channel_axis: int = -1
) -> _Values:
    """Draws a latent, `scale * (mean + std * noise)`, from an autoencoder's posterior, in NumPy or inside `jax.jit`.

    Args:
        moments: (..., H, W, 2C): means in the first C channels, and log-variances (clipped to -30..20) in the rest.
        rng: A NumPy `Generator`, a JAX key, or the standard normal noise itself.
        scale: The factor on the latent. The default is Stable Diffusion's.
        channel_axis: The axis of the channels: -3 for channels first.

    Returns:
        The latent, with C channels.
    """
    values: Any = moments
    xp = array_module(values, rng)
    if values.shape[channel_axis] % 2:
        raise ValueError(f"Moments need an even number of channels along axis {channel_axis}; got {values.shape}.")
    mean, log_variance = xp.split(values, 2, axis=channel_axis)
    if isinstance(rng, np.random.Generator):
        noise: Any = rng.standard_normal(mean.shape, np.float32)
    else:
        noise = jax.random.normal(rng, mean.shape, mean.dtype) if _is_key(rng) else rng
    latent: _Values = scale * (mean + xp.exp(0.5 * xp.clip(log_variance, -30, 20)) * noise)
    return latent


def drop_labels(labels: _Values, rng: Any, probability: float = 0.1, *, null_label: int | None = None) -> _Values:
    """Replaces each label with a null one at random, for classifier-free guidance, in NumPy or inside `jax.jit`.

    Args:
        labels: One-hot or other float vectors (..., D), which become zeros; or integer class numbers of any shape.
        rng: A NumPy `Generator` or a JAX key.
        probability: The chance that each label is dropped.
        null_label: What a dropped class number becomes, usually the number of classes. Leave it out for vectors.
    """
    values: Any = labels
    if null_label is None and np.issubdtype(values.dtype, np.integer):
        raise ValueError("Class numbers need null_label=, such as the number of classes. Or one-hot them first.")
    shape = values.shape if null_label is not None else (*values.shape[:-1], 1)
    draws = rng.random(shape) if isinstance(rng, np.random.Generator) else jax.random.uniform(rng, shape)
    xp = array_module(values, draws)
    dropped: _Values = xp.where(draws < probability, null_label or 0, values).astype(values.dtype)
    return dropped


@dataclass(frozen=True, kw_only=True)
class SampleMoments(RandomMap):
    """Replaces `moments` (H, W, 2C) with a `latent` (H, W, C) drawn by `sample_moments`.

    Attributes:
        scale: The factor on the latent. The default is Stable Diffusion's.
    """

    scale: float = _STABLE_DIFFUSION_SCALE

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        latent = sample_moments(array_field(sample, "moments", self), rng, scale=self.scale)
        others = {name: value for name, value in sample.items() if name != "moments"}
        return updated(View(others) if isinstance(sample, View) else others, {"latent": latent})


@dataclass(frozen=True)
class DropLabel(RandomMap):
    """Applies `drop_labels` to the field `label`, for classifier-free guidance.

    Attributes:
        probability: The chance that the label is dropped.
        null_label: What a dropped class number becomes. Leave it out for one-hot labels, which become zeros.
    """

    probability: float = 0.1
    _: KW_ONLY
    null_label: int | None = None

    def __post_init__(self) -> None:
        require_probability(self.probability)

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        label = array_field(sample, "label", self)
        return updated(sample, {"label": drop_labels(label, rng, self.probability, null_label=self.null_label)})
