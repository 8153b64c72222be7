"""Options that name a file outside the store. Layouts never touch the file system, so these are read here."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from viewgrain.grain_sources import paths
from viewgrain.grain_sources.files.handles import OpenFile
from viewgrain.grain_sources.layouts.bop import tree
from viewgrain.grain_sources.layouts.bop.choice import SideFile
from viewgrain.grain_sources.layouts.scenes import shapenet
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.records import containers
from viewgrain.grain_sources.stores.lmdb import DATA_FILE, LmdbStore
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.zip import ZipStore


def resolved(
    options: Mapping[str, Any], layout: str, store: Store | None, splits: Sequence[str] | None
) -> Mapping[str, Any]:
    """`store` is None for a converted dataset."""
    if layout == "bop":
        return _for_bop(options, store) | {"_splits": splits}
    if store is None:
        return options
    if layout == "latents" and (path := _as_path(options.get("features"))):
        same_split = paths.join(path, os.path.basename(store.path))
        has_splits = paths.is_file(paths.join(same_split, DATA_FILE))
        return {**options, "features": LmdbStore(same_split if has_splits else path)}
    if layout in ("shapenet", "srn"):
        given = options.get("object_list")
        if path := _list_beside(store) if given is None else _as_path(given):
            file = OpenFile(path)
            return {**options, "object_list": shapenet.listed_objects(file.read(0, file.size))}
    return options


def _for_bop(options: Mapping[str, Any], store: Store | None) -> dict[str, Any]:
    resolved = dict(options)
    for name in ("image_list", "targets", "detections"):
        if path := _as_path(options.get(name)):
            if store and not os.path.lexists(path) and (inner := os.fspath(options[name])) in store.names:
                resolved[name] = SideFile(store.read(inner), store.where(inner))
            else:
                file = OpenFile(path)
                resolved[name] = SideFile(file.read(0, file.size), str(path))
    if store is not None:
        own, given = tree.model_folders(store), options.get("models")
        path = (None if own else _models_beside(store)) if given is None or given in own else _as_path(given)
        if path and paths.is_file(path) and containers.kind_of(path) == "zip":
            folders = tree.model_folders(archive := ZipStore(path))
            resolved["models"] = archive._under(folders[0]) if folders else archive
        elif path and (paths.is_folder(path) or os.sep in str(given)):
            resolved["models"] = containers.folder_store(path)
    return resolved


def _models_beside(store: Store) -> str | None:
    """For a split, a scene or a split's archive that is opened by itself."""
    if store._kind == "directory" and list(tree.splits(store).values()) != [""]:
        return None
    folder = os.path.dirname(store.path.partition(": ")[0])
    folder = os.path.dirname(folder) if store._kind == "directory" and tree.scenes(store, 8) == [""] else folder
    candidates = (paths.derived(f"{folder}/{name}") for name in ("models", "models_cad", "models_eval"))
    return next(filter(paths.is_folder, candidates), None)


def _as_path(value: Any) -> str | None:
    return paths.given(value) if isinstance(value, str | os.PathLike) else None


def _list_beside(store: Store) -> str | None:
    """LN3Diff keeps `car_train_list.txt` beside `car_train`. It says nothing of `car_test`."""
    folder, name = os.path.split(store.path.partition(": ")[0])
    name = name.partition(".")[0]
    path = paths.derived(os.path.join(folder, f"{name.partition('_')[0]}_{split_in(name) or 'train'}_list.txt"))
    return path if paths.is_file(path) else None
