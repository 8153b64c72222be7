"""Where a BOP dataset's splits and scenes are: in one tree, or in the several archives of its download."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from viewgrain.core.errors import DataError, warn
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import encode
from viewgrain.grain_sources.layouts.bop import keys, shards
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.records import containers
from viewgrain.grain_sources.stores.store import FolderStore, Store
from viewgrain.grain_sources.stores.union import UnionStore
from viewgrain.grain_sources.stores.zip import ZipStore

CAMERAS = "scene_camera"


class Split(NamedTuple):
    folder: str
    """The folder with a trailing slash, or "" for the top."""
    is_imagewise: bool = False
    shards: Sequence[int] = ()
    """The shards' store positions. It is empty if the split's files are loose."""

    def files(self, store: Store) -> Sequence[int]:
        return store.names.starting_with(self.folder) if self.folder or not self.shards else self.shards


def _folders(store: Store, most: int | None = None) -> list[str]:
    return [child[:-1] for child in itertools.islice(store.names.children(), most) if child.endswith("/")]


def scenes(split: Store, most: int | None = None) -> list[str]:
    """Returns the scene folders, each with its slash, or [""] if the store is itself one scene."""
    if _is_scene(split, ""):
        return [""]
    numbered = (f"{name}/" for name in _folders(split, most) if name.isascii() and name.isdigit())
    return [folder for folder in numbered if _is_scene(split, folder)]


def _is_scene(store: Store, folder: str) -> bool:
    """Poses and pictures without cameras count too, so that opening them names the file that is absent."""
    has = store.names.starting_with
    return bool(has(folder + CAMERAS) or (has(f"{folder}scene_gt.json") and has(f"{folder}rgb/")))


def path_parts(store: Store) -> list[str]:
    return re.split("/|: ", store.path)


def splits(store: Store) -> dict[str, Split]:
    """Returns the splits by name, preferring extracted files to shards. A lone split is named from its path."""
    if own := scenes(store, 8):
        return {path_parts(store)[-1 if own[0] else -2].partition(".")[0]: Split("")}
    if keys.holds_images(store):
        name = path_parts(store)[-1]
        is_folder = store.kind == "directory" or (store is not store.top and split_in(name))
        return {name if is_folder else shards.split_of(store.top.path): Split("", True)}
    found = {}
    for name, positions in shards.by_split(store).items():
        folder, slash, _ = store.names[positions[0]].rpartition("/")
        found[name] = Split(folder + slash, True, positions)
    for name in _folders(store, 64):
        if (has_scenes := bool(scenes(store.under(name), 8))) or keys.holds_images(store, f"{name}/"):
            found[name] = Split(f"{name}/", not has_scenes)
    return dict(sorted(found.items(), key=lambda item: encode(f"{item[0]}/")))


def detect(store: Store) -> bool:
    return bool(splits(store))


def holds_shards(store: Store) -> bool:
    return bool(shards.by_split(store))


def _model_folders(store: Store) -> list[str]:
    """Returns the mesh folders, best first: `models`, then T-LESS's `models_cad`, with `models_eval` last."""
    span = store.names.starting_with("models")  # A million imagewise files may come before.
    children = itertools.islice(store.names[span.start : span.stop].children(), 64)
    found = (child[:-1] for child in children if re.fullmatch(r"models(_\w+)?/", child))
    return sorted(found, key=lambda name: (name != "models", name != "models_cad", name == "models_eval", name))


def models(store: Store, found: Mapping[str, Split], given: str | os.PathLike[str] | None) -> Store | None:
    """Returns the store of meshes: one of the dataset's folders, the `given` path, or a folder outside the store."""
    own = _model_folders(store)
    if given is None or given in own:
        if own:
            return store.under(str(given or own[0]))
        return FolderStore(beside).in_encoding(store.encoding) if (beside := _models_beside(store, found)) else None
    path = paths.given(given)
    if path.is_file() and containers.kind_of(path) == "zip":
        folders = _model_folders(archive := ZipStore(path).in_encoding(store.encoding))
        return archive.under(folders[0]) if folders else archive
    if path.is_folder() or os.sep in str(given):
        return FolderStore(path).in_encoding(store.encoding)
    raise DataError(store.path, f"it has no models folder {given!r}", f"Choose from {own}, or give a path.")


def _models_beside(store: Store, found: Mapping[str, Split]) -> File | None:
    """Finds the meshes outside the store, for a split, scene, archive or shard that is opened by itself."""
    if store.kind == "directory" and {split.folder for split in found.values()} != {""}:
        return None
    folder = os.path.dirname(store.beside("models"))
    if store.kind == "directory":
        return _models_in(store, os.path.dirname(folder) if scenes(store, 8) == [""] else folder)
    # An archive may lie in its split's folder.
    is_deeper = any(split.is_imagewise for split in found.values()) and (
        shards.is_numbered(store.origin) or posixpath.basename(folder) in found
    )
    return _models_in(store, folder) or (_models_in(store, os.path.dirname(folder)) if is_deeper else None)


def _models_in(store: Store, folder: str) -> File | None:
    candidates = (store.origin.at(f"{folder}/{name}") for name in ("models", "models_cad", "models_eval"))
    return next((candidate for candidate in candidates if candidate.is_folder()), None)


def gather(archives: Sequence[Store]) -> Store | None:
    """Joins a download's archives. The base archive wraps its files in a folder, and the others do not."""
    if any(archive.kind not in ("zip", "tar") for archive in archives):
        return None
    imagewise = _imagewise(archives)
    parts = []
    for archive in (archive for archive in archives if archive not in imagewise):
        folder = shards.lone_folder(archive)
        parts.append(archive if folder is None or detect(archive) or _model_folders(archive) else archive.under(folder))
    if not (imagewise or any(map(detect, parts))):
        return None
    with_models = [part.path for part in parts if "models" in _model_folders(part)]
    homes = {posixpath.dirname(posixpath.dirname(archive.origin)): archive for archive in imagewise}
    if not with_models and len(homes) > 1:
        with_models = [found for home, archive in homes.items() if (found := _models_in(archive, home))]
    if len(with_models) > 1:
        raise DataError(with_models[1], f"it has models, as {with_models[0]} has", "Give one dataset's archives.")
    # The shorter `_bop19` archives repeat scene files, and the first of a name is the one that is read.
    parts.sort(key=lambda part: -len(part.names))
    if not imagewise:
        union = UnionStore(parts)
    else:
        union = UnionStore([*map(shards.as_part, imagewise), *parts], [*imagewise.values(), *[""] * len(parts)])
    if union.has_clashes and parts:
        warn(union.path, "several archives hold files of one name, and the largest archive's are read.")
    return union


def _imagewise(archives: Sequence[Store]) -> dict[Store, str]:
    """Maps each archive of imagewise files to its split. It checks the content of at most two for each split."""
    groups: dict[str, list[Store]] = {}
    for archive in archives:
        if keys.first_images(shards.contents(archive)):
            groups.setdefault(shards.split_of(archive.path), []).append(archive)
    return {
        archive: split
        for split, group in groups.items()
        if any(keys.holds_images(shards.contents(each)) for each in group[:2])
        for archive in group
    }
