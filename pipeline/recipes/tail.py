"""What the options that all recipes share mean: `keep`, `normalize`, `dtype`, `steps` and `channels_first`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from viewgrain import transforms as T


def kept(keep: str | Sequence[str]) -> list[str]:
    """Returns `keep` as a list of distinct names."""
    names = list(keep) if isinstance(keep, list | tuple) else [keep]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"keep must be a field's name, or a list of names; got {keep!r}.")
    return list(dict.fromkeys(names))


def tail(
    pictures: Sequence[str],
    normalize: str | tuple[Any, Any] | None,
    dtype: Any,
    steps: Sequence[Any],
    channels_first: bool,
    *,
    maps: Sequence[str] = (),
    optional_maps: Sequence[str] = (),
) -> list[Any]:
    """Returns a recipe's last steps, for the rendered sample.

    Args:
        pictures: The uint8 arrays (..., H, W, C) to normalise, and to transpose for `channels_first`.
        maps: More arrays to transpose.
        optional_maps: More to transpose, if the sample has them with at least three axes.
    """
    if dtype is not None and normalize is None:
        raise ValueError("dtype is for normalised pictures. Give normalize= too, such as '[0,1]'.")
    if isinstance(steps, str) or not isinstance(steps, Sequence):
        raise ValueError(f"steps must be a list of transforms or functions; got {steps!r}.")
    first = [] if normalize is None else [T.Normalize(normalize, fields=pictures, dtype=dtype or "float32")]
    last = [T.ChannelsFirst([*pictures, *maps], optional=optional_maps)] if channels_first else []
    return [*first, *steps, *last]
