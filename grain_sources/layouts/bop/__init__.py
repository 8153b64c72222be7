"""BOP: `<split>/<scene>/` with `scene_camera.json`, `scene_gt.json` and `rgb/`, beside `models/`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.bop import tree
from viewgrain.grain_sources.layouts.bop.choice import Selection, SideFile
from viewgrain.grain_sources.layouts.bop.download import Files
from viewgrain.grain_sources.layouts.bop.instances import Instances
from viewgrain.grain_sources.layouts.bop.stored import Stored
from viewgrain.grain_sources.layouts.bop.tree import detect, gather
from viewgrain.grain_sources.records.converted import ConvertedSource
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

__all__ = ["detect", "gather", "open", "restore"]


def open(
    store: Store,
    *,
    objects: Sequence[int] | None = None,
    min_visibility: float = 0.0,
    min_area: int = 3,
    image_list: SideFile | Sequence[int | str] | None = None,
    targets: bool | SideFile = False,
    detections: SideFile | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    top_k: int | None = None,
    min_score: float = 0.0,
    image_types: Mapping[str, str] | None = None,
    models: str | Store | None = None,
    sensor: str | None = None,
    _splits: Sequence[str] | None = None,
) -> Source:
    """Takes the options of `vg.open` that docs/pose.md lists."""
    selection = Selection(objects, min_visibility, min_area, image_list, targets, detections, top_k, min_score)
    folders = tree.splits(store)
    chosen = _chosen(list(folders), _splits, selection, store.path)
    files = Files(store, {name: folders[name] for name in chosen}, models, sensor)
    return Instances(files, selection.apply(files, chosen), image_types or {})


def restore(
    stored: ConvertedSource,
    *,
    objects: Sequence[int] | None = None,
    min_visibility: float = 0.0,
    min_area: int = 0,
    image_list: SideFile | Sequence[int | str] | None = None,
    targets: bool | SideFile = False,
    detections: SideFile | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    top_k: int | None = None,
    min_score: float = 0.0,
    image_types: Mapping[str, str] | None = None,
    _splits: Sequence[str] | None = None,
) -> Source:
    """A converted dataset has the records that were converted. The options narrow them, or give detections."""
    selection = Selection(objects, min_visibility, min_area, image_list, targets, detections, top_k, min_score)
    frames = Stored(stored)
    chosen = _chosen(frames.facts["splits"], _splits, selection, frames.path)
    source = Instances(frames, selection.apply(frames, chosen), image_types or {})
    source.layout = stored.layout
    return source


def _chosen(known: Sequence[str], wanted: Sequence[str] | None, selection: Selection, where: str) -> list[str]:
    if wanted is None:  # Scene numbers repeat between splits, and detections and targets are for the test split.
        tests = [name for name in known if name.startswith("test")]
        return tests if tests and (selection.targets or selection.detections is not None) else list(known)
    if unknown := [name for name in wanted or [""] if name not in known]:
        raise DataError(where, f"it has no split {unknown[0]!r}", f"Choose from {list(known)}.")
    return list(wanted)
