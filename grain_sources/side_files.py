"""Options that name a file outside the store. Layouts never touch the file system, so these are read here."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from viewgrain.grain_sources.handles import OpenFile
from viewgrain.grain_sources.layouts import shapenet
from viewgrain.grain_sources.splits import split_in
from viewgrain.grain_sources.stores.lmdb import DATA_FILE, LmdbStore
from viewgrain.grain_sources.stores.store import Store


def resolved(
    options: Mapping[str, Any], layout: str, store: Store | None, splits: Sequence[str] | None
) -> Mapping[str, Any]:
    """`store` is None for a converted dataset."""
    if store is None:
        return options
    if layout == "latents" and (path := _as_path(options.get("features"))):
        same_split = os.path.join(path, os.path.basename(store.path))
        return {**options, "features": LmdbStore(same_split if os.path.isfile(f"{same_split}/{DATA_FILE}") else path)}
    if layout in ("shapenet", "srn"):
        given = options.get("object_list")
        if path := _list_beside(store) if given is None else _as_path(given):
            file = OpenFile(path)
            return {**options, "object_list": shapenet.listed_objects(file.read(0, file.size))}
    return options


def _as_path(value: Any) -> str | None:
    return os.path.abspath(os.path.expanduser(value)) if isinstance(value, str | os.PathLike) else None


def _list_beside(store: Store) -> str | None:
    """LN3Diff keeps `car_train_list.txt` beside `car_train`. It says nothing of `car_test`."""
    folder, name = os.path.split(store.path.partition(": ")[0])
    name = name.partition(".")[0]
    path = os.path.join(folder, f"{name.partition('_')[0]}_{split_in(name) or 'train'}_list.txt")
    return path if os.path.isfile(path) else None
