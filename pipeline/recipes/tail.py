"""What the options that all recipes share mean: `keep`, `normalize`, `dtype`, `steps` and `channels_first`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import viewgrain as vg
from viewgrain import transforms as T

IMAGENET_MEAN = 124, 116, 104
"""The colour that ImageNet's normalisation turns into 0."""


def kept(keep: str | Sequence[str], *, taken: Sequence[str] = ()) -> list[str]:
    """Returns `keep` as a list of distinct names. None may be among the keys that the recipe has `taken` for itself."""
    names: list[Any] = list(keep) if isinstance(keep, list | tuple) else [keep]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"keep must be a field's name, or a list of names; got {keep!r}.")
    if twice := [name for name in names if name in taken]:
        raise ValueError(f"This recipe writes its own {twice[0]!r}. To keep a field of that name, rename it first.")
    return list(dict.fromkeys(names))


def listed(name: str, steps: Any) -> list[Any]:
    if isinstance(steps, str) or not isinstance(steps, Sequence):
        raise ValueError(f"{name} must be a list of transforms or functions; got {steps!r}.")
    return list(steps)


def refuse_two_sides_as_a_list(size: Any) -> None:
    """For a recipe whose `size` may be a list of sizes."""
    if isinstance(size, list) and len(size) == 2 and not any(map(np.ndim, size)):
        raise ValueError(f"size={size} may be one size or two. Write {tuple(size)}, or a list of (height, width).")


def tail(
    pictures: Sequence[str],
    normalize: str | tuple[Any, Any] | None,
    dtype: Any,
    steps: Sequence[Any],
    channels_first: bool,
    *,
    maps: Sequence[str] = (),
    optional_maps: Sequence[str] = (),
    within: Sequence[str] = (),
    own_steps: Sequence[Any] = (),
) -> list[Any]:
    """Returns a recipe's last steps, for the rendered sample.

    Args:
        pictures: The uint8 arrays (..., H, W, C) to normalise, and to transpose for `channels_first`.
        maps: More arrays to transpose.
        optional_maps: More to transpose, if the sample has them with at least three axes.
        within: The keys of the dicts that hold those arrays, if the sample itself does not.
        own_steps: The recipe's own steps for the normalised pictures, which come before the user's.
    """
    if dtype is not None and normalize is None:
        raise ValueError("dtype is for normalised pictures. Give normalize= too, such as '[0,1]'.")
    first: list[Any] = [] if normalize is None else [T.Normalize(normalize, fields=pictures, dtype=dtype or "float32")]
    last: list[Any] = [T.ChannelsFirst([*pictures, *maps], optional=optional_maps)] if channels_first else []
    if within:
        first, last = ([_Within(within, step) for step in each] for each in (first, last))
    return [*first, *own_steps, *listed("steps", steps), *last]


@dataclass(frozen=True)
class _Within(T.BatchMap):
    keys: Sequence[str]
    step: T.BatchMap

    def map_batch(self, batch: vg.Batch) -> vg.Batch:
        return batch.replace({key: self.step.map_batch(batch.held(key)) for key in self.keys})
