"""Mixup and CutMix, on a whole batch."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from viewgrain.transforms.arguments import array_module

_MOST_CHANNELS = 4


def mixup(
    images: Any, labels: Any, rng: Any, alpha: float = 0.8, *, classes: int | None = None, smoothing: float = 0.0
) -> tuple[Any, Any]:
    """Applies Mixup as timm does, blending the batch with its reverse. It is best called inside `jax.jit`.

    Args:
        images: (..., batch, H, W, C), or with channels first. Integers become float32, without rescaling.
        labels: Class numbers (..., batch), or vectors (..., batch, classes). Since nothing can raise inside `jax.jit`,
            a number that is no class gives NaN labels, in its own row and in the row that it is mixed into.
        rng: A JAX key, the same on every host, or a NumPy `Generator`.
        alpha: One mixing weight for the whole batch is drawn from Beta(alpha, alpha).
        classes: The number of classes, needed if the labels are class numbers.
        smoothing: Label smoothing: the fraction of each label that is spread evenly over all classes.

    Returns:
        The mixed images, and float32 labels (..., batch, classes).
    """
    xp, images, targets = _prepared(images, labels, rng, classes, smoothing)
    weight, _ = _draws(rng, alpha)
    mixed = weight * images + (1 - weight) * xp.flip(images, -4)
    return mixed.astype(images.dtype), _mix_labels(xp, targets, weight)


def cutmix(
    images: Any,
    labels: Any,
    rng: Any,
    alpha: float = 1.0,
    *,
    classes: int | None = None,
    smoothing: float = 0.0,
    channel_axis: int = -1,
) -> tuple[Any, Any]:
    """Applies CutMix as timm does, pasting one random box from the reversed batch into every image.

    The labels are mixed by the area of the box that lies inside the image. The arguments and results are those of
    `mixup`. For channels first, pass `channel_axis=-3`.
    """
    if channel_axis not in (-1, -3):
        raise ValueError(f"channel_axis must be -1 or -3; got {channel_axis!r}.")
    xp, images, targets = _prepared(images, labels, rng, classes, smoothing)
    if channel_axis == -1 and images.shape[-3] <= _MOST_CHANNELS < images.shape[-1]:
        raise ValueError(f"Images of shape {images.shape} have their channels first. Pass channel_axis=-3.")
    weight, centre = _draws(rng, alpha)
    inside = []
    for side, place in zip(images.shape[-3:-1] if channel_axis == -1 else images.shape[-2:], centre, strict=True):
        length = xp.floor(side * xp.sqrt(1 - weight))
        offsets = xp.arange(side) - xp.floor(place * side) + length // 2
        inside.append((offsets >= 0) & (offsets < length))
    box = inside[0][:, None] & inside[1]
    mixed = xp.where(box[..., None] if channel_axis == -1 else box, xp.flip(images, -4), images)
    return mixed, _mix_labels(xp, targets, 1 - box.mean())


def _prepared(images: Any, labels: Any, rng: Any, classes: int | None, smoothing: float) -> tuple[Any, Any, Any]:
    """Checks the batch, and returns the array module, float images and smoothed label vectors."""
    xp, rows = array_module(images, labels, rng), images.shape[:-3]
    if not rows or labels.shape[: len(rows)] != rows or labels.ndim > len(rows) + 1:
        raise ValueError(f"Expected a batch of images and a label for each; got {images.shape} and {labels.shape}.")
    if isinstance(smoothing, int | float) and not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing must be from 0 to 1; got {smoothing!r}.")
    if labels.shape == rows:
        if not classes:
            raise ValueError("Class numbers need classes=, the number of classes.")
        matches = labels[..., None] == xp.arange(classes)
        labels = xp.where(matches.any(axis=-1, keepdims=True), matches, np.nan)
    targets = labels.astype(np.float32) * (1 - smoothing) + smoothing / labels.shape[-1]
    return xp, images.astype(np.float32) if images.dtype.kind in "iu" else images, targets


def _draws(rng: Any, alpha: float) -> tuple[Any, Any]:
    """Draws the weight that each image keeps of itself, and a uniform point in the unit square."""
    if isinstance(alpha, int | float) and not alpha > 0:
        raise ValueError(f"alpha must be above 0; got {alpha!r}.")
    if isinstance(rng, np.random.Generator):
        return rng.beta(alpha, alpha), rng.random(2)
    for_weight, for_point = jax.random.split(rng)
    return jax.random.beta(for_weight, alpha, alpha, dtype=np.float32), jax.random.uniform(for_point, (2,))


def _mix_labels(xp: Any, targets: Any, weight: Any) -> Any:
    return (weight * targets + (1 - weight) * xp.flip(targets, -2)).astype(np.float32)
