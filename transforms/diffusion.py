"""What diffusion models need: sampling from latent moments, and dropping labels and captions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import jax
import numpy as np
import numpy.typing as npt
from grain.transforms import RandomMap

from viewgrain.core.channels import orders
from viewgrain.core.view import View
from viewgrain.transforms.arguments import (
    array_field,
    array_module,
    as_names,
    require_probability,
    settle,
    updated,
)

_Values = TypeVar("_Values")

_STABLE_DIFFUSION_SCALE = 0.18215
_USUAL_CHANNELS = 8


def _is_key(rng: Any) -> bool:
    return isinstance(rng, jax.Array) and not jax.numpy.issubdtype(rng.dtype, np.floating)


def sample_moments(
    moments: _Values,
    rng: Any,
    *,
    scale: npt.ArrayLike = _STABLE_DIFFUSION_SCALE,
    bias: npt.ArrayLike = 0.0,
    channel_axis: int = -1,
) -> _Values:
    """Draws a latent, `scale * (mean + std * noise) + bias`, from an autoencoder's posterior, in NumPy or `jax.jit`.

    EDM2 brings each channel to a mean of 0 and a standard deviation of 0.5:

    >>> import numpy as np
    >>> mean, std = np.array([5.81, 3.25, 0.12, -2.15]), np.array([4.17, 4.62, 3.71, 3.28])
    >>> moments, noise = np.float32([*mean, *np.log(std**2)]), np.ones(4, np.float32)
    >>> vg.transforms.sample_moments(moments, noise, scale=0.5 / std, bias=-0.5 * mean / std).round(3).tolist()
    [0.5, 0.5, 0.5, 0.5]

    Args:
        moments: (..., H, W, 2C): means in the first C channels, and log-variances (clipped to -30..20) in the rest.
        rng: A NumPy `Generator`, a JAX key, or the standard normal noise itself.
        scale: The factor on the latent: one number, or one per channel. The default is Stable Diffusion's.
        bias: What is added after that, in the same form.
        channel_axis: The axis of the channels: -3 for channels first. A shape that shows the other order is refused,
            unless the axis is counted from the front.

    Returns:
        The latent, with C channels.
    """
    values: Any = moments
    xp = array_module(values, rng, scale, bias)
    if values.shape[channel_axis] % 2:
        raise ValueError(f"Moments need an even number of channels along axis {channel_axis}; got {values.shape}.")
    mean, log_variance = xp.split(values, 2, axis=channel_axis)
    if isinstance(rng, np.random.Generator):
        noise: Any = rng.standard_normal(mean.shape, np.float32)
    else:
        noise = jax.random.normal(rng, mean.shape, mean.dtype) if _is_key(rng) else rng
    drawn = mean + xp.exp(0.5 * xp.clip(log_variance, -30, 20)) * noise
    latent = _by_channel("scale", scale, drawn, channel_axis) * drawn
    if not isinstance(bias, int | float) or bias:
        latent = latent + _by_channel("bias", bias, drawn, channel_axis)
    _require_order(tuple(values.shape), channel_axis)
    result: _Values = latent.astype(drawn.dtype, copy=False)
    return result


def _require_order(shape: tuple[int, ...], axis: int) -> None:
    """Raises if the channels seem to be at the other end, since a side would then be halved in their place."""
    order, other_axis = ("first", -3) if axis == -1 else ("last", -1)
    if axis in (-1, -3) and shape[axis] != _USUAL_CHANNELS and orders("latent", shape[-3:]) == (order,):
        raise ValueError(
            f"Moments of shape {shape} seem to have their channels {order}. Pass channel_axis={other_axis}, or "
            f"channel_axis={len(shape) + axis} if there are really {shape[axis]} channels."
        )


def _by_channel(name: str, numbers: Any, latent: Any, axis: int) -> Any:
    """Returns one number as it is, and a list of them along the latent's channels."""
    if isinstance(numbers, int | float):
        return numbers
    array = array_module(latent).asarray(numbers, np.promote_types(latent.dtype, np.float32))
    if array.ndim != 1:
        return array
    if len(array) not in (1, latent.shape[axis]):
        raise ValueError(
            f"{name} has {len(array)} values, but the latent {latent.shape} has {latent.shape[axis]} channels along "
            f"axis {axis}. For channels first, pass channel_axis=-3."
        )
    return array.reshape(-1, *[1] * (latent.ndim - 1 - axis % latent.ndim))


def drop_labels(
    labels: _Values,
    rng: Any,
    probability: float = 0.1,
    *,
    null_label: npt.ArrayLike | None = None,
    batch_axes: int = 1,
) -> _Values:
    """Replaces whole rows with a null one at random, for classifier-free guidance, in NumPy or inside `jax.jit`.

    Calls with the same JAX key drop the same rows, as a caption's embedding and its attention mask need.

    >>> import numpy as np
    >>> tokens = np.array([[5, 6, 7], [8, 9, 1]])
    >>> vg.transforms.drop_labels(tokens, np.random.default_rng(0), 0.5, null_label=[2, 1, 1]).tolist()
    [[5, 6, 7], [2, 1, 1]]

    Args:
        labels: A class number, a one-hot vector, or a caption's tokens or embedding for each row. A lone float vector
            is one row.
        rng: A NumPy `Generator` or a JAX key.
        probability: The chance that each row is dropped.
        null_label: What a dropped row becomes: a number, such as the number of classes, or a row, such as the empty
            caption's. Integers need it, and floats become zeros without it.
        batch_axes: How many leading axes count rows: 2 for microbatches, and 0 for one sample.
    """
    values: Any = labels
    is_vector = null_label is None and values.dtype != bool
    rows = values.shape[: max(0, min(batch_axes, values.ndim - is_vector))]
    draws = rng.random(rows) if isinstance(rng, np.random.Generator) else jax.random.uniform(rng, rows)
    dropped: _Values = _nulled(values, draws < probability, null_label)
    return dropped


def _nulled(values: Any, is_dropped: Any, null_label: Any) -> Any:
    """`is_dropped` has the leading axes of `values`."""
    null = 0 if null_label is None else null_label
    if np.issubdtype(values.dtype, np.integer):
        if null_label is None:
            raise ValueError("Class numbers and tokens need null_label=, such as the number of classes.")
        limits = np.iinfo(values.dtype)
        # Otherwise it would wrap around, to a real class.
        if not (isinstance(null, jax.Array) or limits.min <= np.min(null) <= np.max(null) <= limits.max):
            raise ValueError(f"null_label={null_label} does not fit labels of {values.dtype}. Cast them to int32.")
    if np.broadcast_shapes(np.shape(null), values.shape) != values.shape:
        raise ValueError(f"null_label of shape {np.shape(null)} does not fit labels of shape {values.shape}.")
    xp = array_module(values, is_dropped, null)
    values, is_dropped = xp.asarray(values), is_dropped[(..., *[None] * (values.ndim - is_dropped.ndim))]
    return xp.where(is_dropped, xp.asarray(null, values.dtype), values)


@dataclass(frozen=True, kw_only=True)
class SampleMoments(RandomMap):
    """Replaces `moments` (H, W, 2C) with a `latent` (H, W, C) drawn by `sample_moments`.

    Attributes:
        scale: The factor on the latent: one number, or one per channel. The default is Stable Diffusion's.
        bias: What is added after that, in the same form.
        channel_axis: -1, or -3 for channels first. It is checked against the shape, as in `sample_moments`.
    """

    scale: float | Sequence[float] = _STABLE_DIFFUSION_SCALE
    bias: float | Sequence[float] = 0.0
    channel_axis: int = -1

    def __post_init__(self) -> None:
        for name in ("scale", "bias"):
            numbers = np.asarray(getattr(self, name), float)
            settle(self, **{name: tuple(numbers.ravel().tolist()) if numbers.ndim else numbers.item()})

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        moments = array_field(sample, "moments", self)
        latent = sample_moments(moments, rng, scale=self.scale, bias=self.bias, channel_axis=self.channel_axis)
        others = {name: value for name, value in sample.items() if name != "moments"}
        return updated(View(others) if isinstance(sample, View) else others, {"latent": latent})


@dataclass(frozen=True)
class DropLabel(RandomMap):
    """Drops a sample's label or whole caption at random, for classifier-free guidance.

    >>> import numpy as np
    >>> sample = {"caption": "a cat", "embedding": np.ones((2, 3), np.float32)}
    >>> drop = vg.transforms.DropLabel(1, field=["caption", "embedding"])
    >>> dropped = drop.random_map(sample, np.random.default_rng(0))
    >>> dropped["caption"], bool(dropped["embedding"].any())
    ('', False)

    Attributes:
        probability: The chance that it is dropped.
        null_label: What it then becomes, as in `drop_labels`, or a dict with that for each field. By default text
            becomes empty, and floats zeros.
        field: The name of the label, text, tokens or embedding. Several are dropped together.
    """

    probability: float = 0.1
    _: KW_ONLY
    null_label: Any = dataclasses.field(default=None, hash=False)
    field: str | Sequence[str] = "label"

    def __post_init__(self) -> None:
        require_probability(self.probability)
        settle(self, field=self.field if isinstance(self.field, str) else tuple(self.field))
        if isinstance(self.null_label, Mapping) and (unknown := self.null_label.keys() - {*as_names(self.field)}):
            raise ValueError(f"null_label names {min(unknown)!r}, which is not among the fields {self.field!r}.")

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        is_dropped, fields = rng.random() < self.probability, {}
        for name in as_names(self.field):
            null = self.null_label.get(name) if isinstance(self.null_label, Mapping) else self.null_label
            if _is_text(text := sample.get(name)):
                fields[name] = _emptied(text, null) if is_dropped else text
            elif isinstance(text, Mapping):
                raise TypeError(f"DropLabel needs {name!r} as text or an array. Put it before the tokenizer.")
            else:
                fields[name] = _nulled(array_field(sample, name, self), np.array(is_dropped), null)
        return updated(sample, fields)


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_text, value))
    return isinstance(value, str | bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "SU")


def _emptied(text: Any, null: Any) -> Any:
    """A `null` that is no text is meant for another field."""
    if isinstance(text, np.ndarray):
        return np.array(_emptied(text.tolist(), null))
    if isinstance(text, list | tuple):
        return [_emptied(each, null) for each in text]
    return null if isinstance(null, str | bytes) else text[:0]
