"""BOP: `<split>/<scene>/` with `scene_camera.json`, `scene_gt.json` and `rgb/`, beside `models/`.

A split may also be imagewise, with files such as `<scene>_<image>.gt.json`, loose or in WebDataset shards.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from viewgrain.core import splits as split_names
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.layouts.bop import tree
from viewgrain.grain_sources.layouts.bop.choice import Choice, SideFile
from viewgrain.grain_sources.layouts.bop.download import Downloaded
from viewgrain.grain_sources.layouts.bop.instances import Instances
from viewgrain.grain_sources.layouts.bop.stored import Stored
from viewgrain.grain_sources.layouts.bop.tables import Dataset
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.records.converted import ConvertedSource
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

SidePath: TypeAlias = str | os.PathLike[str]
ImageList: TypeAlias = SidePath | Sequence[int | str] | None
Detections: TypeAlias = SidePath | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


def open(
    store: Store | ConvertedSource,
    *,
    objects: Sequence[int] | None = None,
    min_visibility: float = 0.0,
    min_area: int = 3,
    image_list: ImageList = None,
    targets: bool | SidePath = False,
    detections: Detections = None,
    top_k: int | None = None,
    min_score: float = 0.0,
    image_types: Mapping[str, str] | None = None,
    models: SidePath | None = None,
    sensor: str | None = None,
    wanted_splits: Sequence[str] | None = None,
) -> Source:
    """Takes the options of `vg.open` that docs/pose.md lists.

    In a converted dataset, they select among its records, or replace them with detections.
    """
    inside = store if isinstance(store, Store) else None
    listed, quota, found = (_side_file(option, inside) for option in (image_list, targets, detections))
    choice = Choice(objects, min_visibility, min_area, listed, quota, found, top_k, min_score)
    if isinstance(store, Store):
        splits = tree.splits(store)
        chosen = _chosen_splits(list(splits), wanted_splits, choice, store.path)
        dataset: Dataset = Downloaded(store, splits, chosen, tree.models(store, splits, models), sensor)
    elif models is not None or sensor is not None:
        raise ValueError("A converted dataset takes no models and no sensor. Pass them when you convert it.")
    else:
        dataset = Stored(store)
        chosen = _chosen_splits(dataset.facts["splits"], wanted_splits, choice, dataset.path)
    return Instances(dataset, choice.apply(dataset, chosen), image_types or {})


def _side_file(option: Any, store: Store | None) -> Any:
    """Reads an option that is a path, from outside the dataset or else inside it. Other values pass through."""
    if not isinstance(option, str | os.PathLike):
        return option
    if store and (name := os.fspath(option)) in store.names and not os.path.lexists(name):
        return SideFile(store.read(name), store.where(name), store.encoding)
    return SideFile(paths.read_file(file := paths.given(option)), str(file), store.encoding if store else None)


def _chosen_splits(known: Sequence[str], wanted: Sequence[str] | None, choice: Choice, where: str) -> list[str]:
    if wanted is None:  # Scene numbers repeat between splits, and detections and targets are for the test split.
        tests = [name for name in known if name.startswith("test")]
        return tests if tests and (choice.targets or choice.detections is not None) else list(known)
    if unknown := [name for name in wanted or [""] if not split_names.found(name, known)]:
        raise DataError(where, f"it has no split {unknown[0]!r}", f"Choose from {list(known)}, or 'all'.")
    return list(dict.fromkeys(split_names.found(name, known) or name for name in wanted))


_PASSED_OVER = {
    "other models": r"([^/]+/)?models[^/]*/.*",
    "lists and facts for options or for evaluation": (
        r"(.*/)?((camera|test_targets|scene_)[^/]*|image_set/.*|(gso|shapenet)_models\.json)"
    ),
    "of other sensors, or of no annotated picture": (
        r"(.*/)?(((rgb|gray)_\w+|gray|(mask|depth|xyz|[ad]olp)\w*)/.*|\d+_\d+\.(gray|depth|mask(_visib)?)\.\w+)"
    ),
}
LAYOUT = Layout(
    "bop",
    tree.detect,
    open,
    sign="its scenes have scene_camera.json, or its images camera.json",
    passes_over=_PASSED_OVER,
    gather=tree.gather,
    holds_shards=tree.holds_shards,
    restore=functools.partial(open, min_area=0),
    evidence=Evidence.DECLARED,
    refines=("voc", "label_file"),
)
