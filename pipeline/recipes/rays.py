"""Bundles of rays, for NeRF and its kin."""

from __future__ import annotations

from typing import Any

import grain

import viewgrain as vg
from viewgrain import transforms as T


def rays(
    source: Any,
    count: int = 1024,
    *,
    near: float | None = None,
    far: float | None = None,
    size: int | tuple[int, int] | None = None,
    background: tuple[int, int, int] | None = (255, 255, 255),
    train: bool = True,
    seed: int = 0,
) -> grain.MapDataset[Any]:
    """Gives `origins`, unit `directions` and `colours` from 0 to 1, each (count, 3); `near` and `far`, as distances
    along each ray; `pixels`, as column and row; and `index`.

    A row's rays are from one view, and follow its lens. Open the source with `cache="decoded"`, or each row decodes a
    whole picture.

    Args:
        source: Views with `image` and `camera`.
        count: The rays in a row.
        near: For every ray. By default it comes from the dataset; see `transforms.SampleRays`.
        far: Likewise.
        size: Stretches the pictures to this (height, width) first.
        background: The colour behind transparent pixels.
        train: Endless, with random pixels; or one pass in order, with all of each picture's rays, as (H, W, ...).
        seed: Decides the order and the pixels.
    """
    steps: list[Any] = [T.Composite(background), *([] if size is None else [T.Resize(size)])]
    steps.append(T.SampleRays(source, count if train else None, near=near, far=far))
    return vg.stream(source, steps, train=train, seed=seed)
