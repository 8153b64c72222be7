"""Where a BOP dataset's splits and scenes are: in one tree, or in the several archives of its download."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

from viewgrain.core.errors import DataError, warn
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.records import containers
from viewgrain.grain_sources.stores.store import FolderStore, Store
from viewgrain.grain_sources.stores.union import UnionStore
from viewgrain.grain_sources.stores.zip import ZipStore

CAMERAS = "scene_camera"


def _folders(store: Store, most: int | None = None) -> list[str]:
    return [child[:-1] for child in itertools.islice(store.names.children(), most) if child.endswith("/")]


def scenes(split: Store, most: int | None = None) -> list[str]:
    """The scene folders, each with its slash. A lone scene's is ""."""
    if split.names.starting_with(CAMERAS):
        return [""]
    numbered = (f"{name}/" for name in _folders(split, most) if name.isascii() and name.isdigit())
    return [folder for folder in numbered if split.names.starting_with(folder + CAMERAS)]


def path_parts(store: Store) -> list[str]:
    return re.split("/|: ", store.path)


def splits(store: Store) -> dict[str, str]:
    """Each split's folder, with its slash. A split or a scene opened by itself is named by its path."""
    if own := scenes(store, 8):
        return {path_parts(store)[-1 if own[0] else -2].partition(".")[0]: ""}
    return {name: f"{name}/" for name in _folders(store, 64) if scenes(store.under(name), 8)}


def detect(store: Store) -> bool:
    return bool(splits(store))


def model_folders(store: Store) -> list[str]:
    """The plain `models` first, then the ones that T-LESS has in its place."""
    found = (name for name in _folders(store, 64) if re.fullmatch(r"models(_\w+)?", name))
    return sorted(found, key=lambda name: (name != "models", name != "models_cad", name == "models_eval", name))


def models(store: Store, given: str | os.PathLike[str] | None) -> Store | None:
    """The meshes: in one of the dataset's own folders, in a folder or archive elsewhere, or beside it."""
    own = model_folders(store)
    if given is None or given in own:
        beside = None if own else _models_beside(store)
        return store.under(str(given or own[0])) if own else FolderStore(beside) if beside else None
    path = paths.given(given)
    if path.is_file() and containers.kind_of(path) == "zip":
        folders = model_folders(archive := ZipStore(path))
        return archive.under(folders[0]) if folders else archive
    if path.is_folder() or os.sep in str(given):
        return FolderStore(path)
    raise DataError(store.path, f"it has no models folder {given!r}", f"Choose from {own}, or give a path.")


def _models_beside(store: Store) -> File | None:
    """For a split, a scene or a split's archive that is opened by itself."""
    if store.kind == "directory" and list(splits(store).values()) != [""]:
        return None
    folder = os.path.dirname(store.beside("models"))
    folder = os.path.dirname(folder) if store.kind == "directory" and scenes(store, 8) == [""] else folder
    candidates = (store.origin.at(f"{folder}/{name}") for name in ("models", "models_cad", "models_eval"))
    return next((candidate for candidate in candidates if candidate.is_folder()), None)


def gather(archives: Sequence[Store]) -> Store | None:
    """The base archive wraps its files in a folder. Those of the models and the splits do not."""
    if any(archive.kind not in ("zip", "tar") for archive in archives):
        return None
    parts = []
    for archive in archives:
        top = list(itertools.islice(archive.names.children(), 2))
        is_wrapped = len(top) == 1 and top[0].endswith("/") and not (detect(archive) or model_folders(archive))
        parts.append(archive.under(top[0][:-1]) if is_wrapped else archive)
    if not any(map(detect, parts)):
        return None
    with_models = [part.path for part in parts if "models" in model_folders(part)]
    if len(with_models) > 1:
        raise DataError(with_models[1], f"it has models, as {with_models[0]} has", "Give one dataset's archives.")
    # The shorter `_bop19` archives repeat scene files, and the first of a name is the one that is read.
    union = UnionStore(sorted(parts, key=lambda part: -len(part.names)))
    if union.has_clashes:
        warn(union.path, "several archives hold files of one name, and the largest archive's are read.")
    return union
