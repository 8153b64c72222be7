"""`vg.open`: detection, then the options that every dataset takes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.grain_sources import containers
from viewgrain.grain_sources.combine import Doubled, InMemory, Subset
from viewgrain.grain_sources.detection import Detector
from viewgrain.grain_sources.source import Source

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def as_paths(path: Paths) -> list[str]:
    return containers.expand([path] if isinstance(path, str | os.PathLike) else path)


def open(
    path: Paths,
    layout: str | None = None,
    split: str | Sequence[str] | None = None,
    *,
    root: str | None = None,
    first: int | None = None,
    max_size: int | None = None,
    max_size_seed: int = 0,
    xflip: bool = False,
    cache: Literal["encoded", "decoded"] | None = None,
    **options: Any,
) -> Source:
    """Opens a dataset where it lies, as a Grain source of `View`s. Nothing is written beside it.

    The options from `split` to `cache` apply in the order given here.

    Args:
        path: A folder, archive, LMDB, HDF5 or ArrayRecord file. Several parts open as one source, given
            as their folder, a list, a glob, or a pattern such as `shard-{000..127}.tar`.
        layout: Overrides detection.
        split: A split's name, or a list of them. None opens every record.
        root: The folder inside the store at which the dataset starts, if detection picks another.
        first: Keep the first so many records.
        max_size: Keep a random subset of this size, in order, by StyleGAN's and MaskDiT's rule.
        max_size_seed: The seed of that subset.
        xflip: Append the mirror image of every record.
        cache: Keep records in memory once read, with their pictures "encoded" or "decoded".
        **options: The layout's own.
    """
    for name, count in (("first", first), ("max_size", max_size)):
        if count is not None and not (isinstance(count, int | np.integer) and count > 0):
            raise ValueError(f"{name} must be a positive integer; got {count!r}.")
    if cache not in (None, "encoded", "decoded"):
        raise ValueError(f"cache must be 'encoded', 'decoded' or None; got {cache!r}.")
    paths = as_paths(path)
    source = Detector(layout, options, root).open(paths)
    if not len(source):
        raise DataError(paths[0], "it has no records", "Check the path.")
    if split is not None:
        source = _splits(source, [split] if isinstance(split, str) else list(dict.fromkeys(split)), paths[0])
    if first is not None:
        source = Subset.of(source, [range(min(first, len(source)))])
    if max_size is not None and max_size < len(source):
        # Published results rest on the legacy generator's shuffle.
        kept = np.sort(np.random.RandomState(max_size_seed % 2**31).permutation(len(source))[:max_size])
        source = Subset(source, kept, np.ones_like(kept))
    if xflip:
        source = Doubled(source)
    if cache:
        source = InMemory(source, decoded=cache == "decoded")
    source._paths = tuple(paths)
    return source


def _splits(source: Source, names: Sequence[str], where: str) -> Source:
    known = source.splits
    if not names or not set(names) <= known.keys():
        remedy = f"Choose from {list(known)}." if known else "It has no splits: leave split= out."
        raise DataError(where, f"it has no split {next((n for n in names if n not in known), '')!r}", remedy)
    return Subset.of(source, [span for name in names for span in known[name]])
