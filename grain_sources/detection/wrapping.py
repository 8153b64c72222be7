"""The second stage: passes through the folders that only wrap a dataset."""

from __future__ import annotations

import itertools

from viewgrain.grain_sources.detection import choice
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.stores.store import Store

MOST_FOLDERS = 32
"""If the top level has more folders than this, they are neither splits nor kinds of files."""


def top_folders(store: Store) -> list[str]:
    """Returns the folders among the first 2,000 top-level entries, and at most `MOST_FOLDERS + 1` of them."""
    folders = (child[:-1] for child in itertools.islice(store.names.children(), 2000) if child.endswith("/"))
    return list(itertools.islice(folders, MOST_FOLDERS + 1))


def _first_children(store: Store) -> tuple[list[str], list[str]]:
    """Returns the first top-level files other than READMEs and licences, and the folders among them."""
    children = [child for child in itertools.islice(store.names.children(), 64) if not is_paperwork(child)]
    return [each for each in children if each[-1] != "/"], [each[:-1] for each in children if each[-1] == "/"]


def unwrapped(request: Request, store: Store) -> Store:
    """Descends through lone folders, such as the one that an archive wraps around a dataset."""
    files, folders = _first_children(store)
    if len(folders) != 1 or is_split_folder(folders[0]) or any(map(is_picture, files)):
        return store
    # The files beside the folder describe it, or are records for the user's function.
    if files and (request.matches(store) or (store.kind == "lmdb" and "decode" in request.options)):
        return store
    inner = store.under(folders[0])
    # A lone folder of pictures is a class, unless it is the top of an archive.
    is_wrapper = store is store.top and store.kind in ("zip", "tar") and not (files or request.wants_classes)
    return unwrapped(request, inner) if is_wrapper or top_folders(inner) or request.matches(inner) else store


def only_folder_of_pictures(request: Request, store: Store) -> str | None:
    """Returns the one top-level folder that has pictures, if other files lie beside it, as in `annotations/`.

    An empty folder beside it counts as a class, as it does in torchvision.
    """
    files, folders = _first_children(store)
    if len(folders) > MOST_FOLDERS or any(map(is_picture, files)):
        return None
    found = list(itertools.islice((each for each in folders if choice.match(request.plain, store.under(each))), 2))
    has_others = files or any(any(store.under(each).names[:1]) for each in folders if each not in found)
    return found[0] if len(found) == 1 and has_others else None


def copy_inside(store: Store) -> Store | None:
    """Returns the folder that repeats all that lies beside it, as many downloads from Kaggle have."""
    half, is_odd = divmod(len(store.names), 2)
    for name in () if is_odd else store.names[half - 1 : half + 1]:  # Half of the names include a middle one.
        if "/" in name and len((inner := store.under(name.partition("/")[0])).names) == half:
            sample = [each for each in inner.names.spaced(8) if not each.endswith("/")]
            if sample and all(each in store.names and store.read(each) == inner.read(each) for each in sample):
                return inner
    return None
