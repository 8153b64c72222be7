"""The one place where layouts are listed."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any

from viewgrain.core.errors import warn
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.stores.store import Store

_ENTRY_POINTS = "viewgrain.layouts"

_MODULES = (
    *("columns.record_files", "columns.latents", "bop", "instances.voc", "scenes.ln3diff", "pictures.edm2"),
    *("pictures.stylegan", "columns.caffe", "columns.lmdb_items"),
    *("columns.numbered_keys", "scenes.srn", "scenes.shapenet", "scenes.dl3dv", "scenes.transforms_json"),
    *("scenes.gobjaverse", "scenes.colmap", "scenes.realestate10k", "scenes.co3d", "scenes.pixelsplat"),
    *("scenes.wai", "scenes.scannet", "scenes.mvsnet", "scenes.llff", "scenes.idr", "scenes.tum"),
    *("scenes.seven_scenes", "scenes.replica", "scenes.tartanair", "scenes.zero123", "scenes.incomplete"),
    *("columns.webdataset", "pictures.captions", "annotations.label_file", "instances.yolo", "instances.coco"),
    *("columns.arrow", "columns.arrays", "pictures.pairs", "pictures.class_folders", "pictures.pictures"),
    *("segmentation.cityscapes", "segmentation.ade20k", "segmentation.class_masks"),
    *("precomputed", "objects.multi_object", "objects.movi", "columns.hdf5_columns", "columns.items", "columns.tfds"),
)
OF_CONTAINER = {
    "numpy": "arrays",
    "arrow": "arrow",
    "hdf5": "hdf5_columns",
    "arrayrecord": "arrayrecord_items",
    "tfrecord": "tfrecord_items",
    "tfds": "tfds",
}
"""The layout for each kind of container that holds records, not files. Its `open` takes the path."""
IMPLIED_BY = {
    "label_file": "label_file",
    "class_masks": "class_table",
    "pairs": "masks",
    "lmdb_items": "decode",
    "coco": "annotations",
}
"""The option that selects each of these layouts, unless another that takes it is detected."""
_registered: dict[str, Layout] = {}


def register_layout(name: str, *, detect: Callable[[Store], bool], open: Callable[..., Any], **hooks: Any) -> None:
    """Adds a layout to `vg.open`. It is tried before the built-in ones and those registered earlier.

    A layout reads through a `Store`, so it works alike on a folder, an archive, an LMDB or a bucket.

    >>> def read_reds(store):
    ...     names = [name for name in store.names if name.startswith("red_discs/")]
    ...     return [vg.View(image=vg.Image(store.read(name))) for name in names[:10]]
    >>> vg.register_layout("reds", detect=lambda store: "red_discs/" in store.names.children(), open=read_reds)
    >>> source = vg.open(vg.sample_data("photos"))
    >>> source.layout, len(source), list(source[0])
    ('reds', 10, ['image'])

    Args:
        name: The name for `vg.open(path, layout=...)`. Any existing layout of that name is replaced.
        detect: Takes a `Store`, and returns whether it holds this layout.
        open: Takes the store and any keyword options given to `vg.open`. Returns a `Source`, or any
            picklable sequence of `View`s.
        **hooks: Optional hooks, such as `restore` or `open_all`. docs/extending.md lists them.
    """
    layout = _from_outside(name, detect, open, hooks)
    _registered.pop(name, None)
    _registered[name] = layout


def _from_outside(name: str, detect: Any, open: Any, hooks: Mapping[str, Any]) -> Layout:
    return Layout(name, detect, open, **{"evidence": Evidence.REGISTERED, **hooks})


@functools.cache
def built_in() -> dict[str, Layout]:
    modules = (importlib.import_module(f"{__package__}.{name}") for name in _MODULES)
    return {layout.name: layout for module in modules for layout in vars(module).values() if isinstance(layout, Layout)}


@functools.cache
def _installed() -> dict[str, Layout]:
    layouts = {}
    for entry in sorted(importlib.metadata.entry_points(group=_ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            module = entry.load()
            hooks = {f.name: getattr(module, f.name) for f in dataclasses.fields(Layout)[3:] if hasattr(module, f.name)}
            layouts[entry.name] = _from_outside(entry.name, module.detect, module.open, hooks)
        except Exception as error:  # noqa: BLE001 (Another package's fault must not stop every dataset from opening.)
            warn(entry.value, f"the layout {entry.name!r} is left out, since it does not load ({error!r}).")
    return layouts


def added() -> dict[str, Layout]:
    """Returns the layouts from outside the package, in the order in which they are tried."""
    installed = _installed()  # Loading one may register others.
    return dict(reversed(_registered.items())) | {k: v for k, v in installed.items() if k not in _registered}


def layouts(first: Mapping[str, Layout]) -> dict[str, Layout]:
    """Returns `first`, followed by the built-in layouts that it does not replace."""
    return {**first, **{name: layout for name, layout in built_in().items() if name not in first}}


def owner(about: Mapping[str, Any], among: Mapping[str, Layout]) -> Layout | None:
    """Returns the layout that a catalog's or a manifest's `about` names, if any."""
    return among.get(about.get("layout", "")) or next(
        (among[key] for key in about if key in among and among[key].restore), None
    )
