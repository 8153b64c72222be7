"""Tells from a stored picture's or latent's shape whether its channels come first, and puts them last."""

from __future__ import annotations

import functools
import re
from typing import Any, Literal, TypeAlias

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.names import IMAGE_WORDS, Role, role
from viewgrain.core.splits import snake_case

Channels: TypeAlias = Literal["first", "last"] | None
"""Where the user says that the channels are stored. None leaves it to the shape."""

_PICTURE_CHANNELS = 1, 3, 4
_PICTURE_WORDS = (IMAGE_WORDS - {"x"}) | {"color", "colour", "pixel", "pixels", "frame", "frames", "video"}
_LATENT_WORDS = frozenset(("moments", "latent", "latents"))
_MOST_ASPECT = 4
_FEW_CHANNELS = 8


@functools.lru_cache(maxsize=4096)
def content_of(name: Any, is_uint8: bool = False) -> Literal["picture", "latent"] | None:
    """Returns what a field's name says that it holds, among the arrays that have channels and no type."""
    if not isinstance(name, str) or role(name) not in (None, Role.LATENT):
        return None
    said = re.findall("[a-z]+", snake_case(name.rpartition("/")[2]).lower().removesuffix("_values"))
    if not name:
        return "picture" if is_uint8 else None
    if not _LATENT_WORDS.isdisjoint(said):
        return "latent"
    # The last word decides, so `image_features` is no picture. `image_left` is one if its type says so too.
    return "picture" if said == ["x"] or not _PICTURE_WORDS.isdisjoint(said if is_uint8 else said[-1:]) else None


@functools.lru_cache(maxsize=4096)
def orders(content: str | None, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Returns where the channels of a picture or latent of this shape may be: "first", "last", both or neither."""
    if len(shape) == 4 and (shape[1] == 3 if content == "picture" else shape[0] <= 2):
        shape = shape[1:]  # Frames; or a batch of one latent, or one beside its mirror.
    if content is None or len(shape) != 3:
        return ()
    readings = {"first": (shape[0], *shape[1:]), "last": (shape[2], *shape[:2])}
    if content == "picture":
        fits = [order for order, (channels, _, _) in readings.items() if channels in _PICTURE_CHANNELS]
        return ("last",) if shape[2] == 3 != shape[0] else tuple(fits)

    scores = {order: score for order, reading in readings.items() if (score := _usualness(*reading)) is not None}
    return tuple(order for order, score in scores.items() if score == max(scores.values()))


def _usualness(channels: int, height: int, width: int) -> int | None:
    """Scores a reading of a latent, or returns None if no picture has such sides. Any number of channels is in use."""
    if max(height, width) > _MOST_ASPECT * min(height, width):
        return None
    are_few = channels <= _FEW_CHANNELS and (channels < min(height, width) or max(height, width) <= _FEW_CHANNELS)
    return 2 * are_few + (height == width) + (channels.bit_count() == 1)


def come_first(content: str | None, shape: tuple[int, ...], where: str, stated: Channels = None) -> bool:
    """Returns whether a picture or latent of this shape has its channels first, and raises if that cannot be told."""
    if stated not in ("first", "last", None):
        raise ValueError(f"channels must be 'first' or 'last'; got {stated!r}.")
    possible = orders(content, shape)
    if stated and (stated in possible or (content == "latent" and (possible or len(shape) == 3))):
        return stated == "first"
    if len(possible) > 1 and max(shape) > 1:
        cause = f"the shape {shape} does not show whether the channels of a {content} come first or last"
        raise DataError(where, cause, 'Pass channels="first" or channels="last".')
    return possible == ("first",)


def moved(array: Array) -> Array:
    """Returns a view of (C, H, W) or (T, C, H, W) with the channels last. `np.moveaxis` takes ten times as long."""
    return array.transpose((1, 2, 0) if array.ndim == 3 else (0, 2, 3, 1))


def channels_last(name: str, value: Any, where: str, stated: Channels = None) -> Any:
    """Returns a stored value with the channels last, if it is a picture or a latent, or a dict that holds some."""
    if type(value) is dict:
        return {key: channels_last(key, item, where, stated) for key, item in value.items()}
    if type(value) is not np.ndarray or value.ndim < 3:
        return value
    content, place = content_of(name, value.dtype == np.uint8), f"{where}, {name}" if name else where
    return moved(value) if come_first(content, value.shape, place, stated) else value
