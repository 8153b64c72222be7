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
    """Draws `scale * (mean + std * noise)` from an autoencoder's posterior, on the host or inside `jax.jit`.

    Args:
        moments: Means in the first half of the channels, log-variances (clipped to -30..20) in the second.
        rng: A NumPy `Generator`, a JAX key, or the standard normal noise itself.
        scale: The default is Stable Diffusion's.
        channel_axis: Where the channels are: -3 for channels first.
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
    """Blanks each label with `probability`, for classifier-free guidance, on the host or inside `jax.jit`.

    Args:
        labels: One-hot or other vectors along the last axis, which become zeros; or class numbers.
        rng: A NumPy `Generator` or a JAX key.
        probability: The chance for each label.
        null_label: What a class number becomes, usually the number of classes. Give it only for those.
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
    """Replaces `moments`, whose channels are last, with a `latent` drawn by `sample_moments`."""

    scale: float = _STABLE_DIFFUSION_SCALE

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        latent = sample_moments(array_field(sample, "moments", self), rng, scale=self.scale)
        others = {name: value for name, value in sample.items() if name != "moments"}
        return updated(View(others) if isinstance(sample, View) else others, {"latent": latent})


@dataclass(frozen=True)
class DropLabel(RandomMap):
    """`drop_labels` on the field `label`."""

    probability: float = 0.1
    _: KW_ONLY
    null_label: int | None = None

    def __post_init__(self) -> None:
        require_probability(self.probability)

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        label = array_field(sample, "label", self)
        return updated(sample, {"label": drop_labels(label, rng, self.probability, null_label=self.null_label)})
