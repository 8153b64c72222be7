"""Questions that detection asks about a tree of folders, whatever its layout."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.pictures.pictures import has_pictures
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.records import containers, other_formats
from viewgrain.grain_sources.stores.store import Store

MOST_FOLDERS = 32
"""If the top level has more folders than this, they are neither splits nor kinds of files."""


def outside(store: Store, root: str) -> dict[str, Array]:
    """Returns the files that `root=` leaves out, in the form of a catalog's `files`."""
    inside = store.names.starting_with(f"{root}/" if root else "")
    return {"outside root=": store.in_top(np.delete(np.arange(len(store.names)), np.s_[inside.start : inside.stop]))}


def first_children(store: Store) -> tuple[list[str], list[str]]:
    """Returns the first top-level entries other than READMEs and licences, and the names of the folders among them."""
    children = [child for child in itertools.islice(store.names.children(), 64) if not is_paperwork(child)]
    return children, [child[:-1] for child in children if child.endswith("/")]


def only_folder_of_pictures(store: Store) -> str | None:
    """Returns the one top-level folder that has pictures, such as `images/` beside `annotations/`, or None.

    An empty folder beside it counts as a class, as it does in torchvision.
    """
    children, folders = first_children(store)
    if len(folders) > MOST_FOLDERS or any(map(is_picture, children)):
        return None
    found = list(itertools.islice((folder for folder in folders if has_pictures(store.under(folder))), 2))
    if len(found) != 1:
        return None
    has_other_files = any(any(store.under(folder).names[:1]) for folder in folders if folder != found[0])
    return found[0] if has_other_files or (len(children) > 1 and not roles.part(found[0]).rest) else None


def merged_splits(splits: Mapping[str, str]) -> list[str]:
    """Returns a doubt if folders that differ in more than a number, such as `trainA` and `trainB`, are one split."""
    for split in dict.fromkeys(splits.values()):
        folders = [folder for folder in splits if splits[folder] == split]
        if len({re.sub(r"[-_\d]", "", folder) for folder in folders}) > 1:
            return [f"The folders {folders} are all read as the split {split!r}. root= opens one folder."]
    return []


def nothing_fits(store: Store) -> DataError:
    """Returns the error for a store that no layout detects, naming its format if that can be recognised."""
    for name in [name for name in store.names.spaced(3) if not (is_paperwork(name) or name.endswith("/"))][:5]:
        head = store.origin.at(store.where(name)).head(512) if store.kind == "directory" else store.read(name)[:512]
        if other := other_formats.recognised(name, head):
            return DataError(store.path, f"no known layout fits what is here: {name} is {other[0]}", other[1])
    packed = (name for name in itertools.islice(store.names, 1000) if containers.kind_by_name(name))
    if store.kind in ("zip", "tar") and (inner := next(packed, None)):
        return DataError(store.path, f"no known layout fits what is here: {inner} is packed inside it", "Extract it.")
    found = ", ".join(itertools.islice(store.names.children(), 4))
    return DataError(store.path, f"no known layout fits what is here: {found}", "Check the path, or pass layout=.")


def top_folders(store: Store) -> list[str]:
    """Returns the folders among the first 2,000 top-level entries, and at most `MOST_FOLDERS + 1` of them."""
    folders = (child[:-1] for child in itertools.islice(store.names.children(), 2000) if child.endswith("/"))
    return list(itertools.islice(folders, MOST_FOLDERS + 1))
