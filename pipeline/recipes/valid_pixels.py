"""Masks of pixels to ignore, such as nerfstudio's, for the recipes that obey them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import viewgrain as vg
from viewgrain import transforms as T


def reading(source: Any, *, needs_depth: bool) -> Callable[[vg.View], vg.View]:
    """Returns a step that gives a view's mask of usable pixels as `point_mask`, and refuses a view whose file is lost.

    Any other kind of mask, such as the foreground's, is not given.
    """
    lost: dict[int, str] = {}
    for kind in ["mask", *["depth"] * needs_depth] if isinstance(source, vg.grain_sources.Source) else ():
        if (is_missing := vg.grain_sources.as_source(source).catalog.column(f"{kind}_is_missing")) is not None:
            lost |= dict.fromkeys(np.flatnonzero(is_missing).tolist(), kind)
    return functools.partial(_with_point_mask, lost)


def _with_point_mask(lost: Mapping[int, str], view: vg.View) -> vg.View:
    view = view if isinstance(view, vg.View) else T.AsView().map(view)
    if kind := lost.get(int(view["index"])):
        raise vg.DataError(view["image"].origin, f"its {kind} file is absent", "Restore it, or remove the view.")
    mask = view.fields.get("mask")
    return view.amended(point_mask=mask) if getattr(mask, "KIND", "") == "valid_mask" else view
