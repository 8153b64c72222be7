"""Finding the pictures that a camera file names, when they lie in another folder or are smaller copies."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.stores.store import Store

SIZES = ("", "_2", "_4", "_8", "_16")
"""The suffixes of a folder of pictures and of its downscaled copies, largest first."""


def outward(folder: str) -> Iterator[str]:
    """Yields a folder and then each of its parents, ending with "". Folders have a trailing slash."""
    parts = folder.split("/")[:-1]
    return ("".join(f"{part}/" for part in parts[:depth]) for depth in range(len(parts), -1, -1))


def _pictures(store: Store, folder: str) -> list[str]:
    return list(filter(is_picture, store.names.under(folder[:-1])))


def paired(store: Store, folder: str, names: Sequence[str]) -> dict[str, str]:
    """Maps names to files in `folder`, matching by name, or else by stem, or else by sorted order."""
    found = {name: folder + name for name in names if folder + name in store.names}
    if len(found) == len(names) or not folder:
        return found
    files = _pictures(store, folder)
    by_stem: dict[str, str | None] = {}
    for file in files:
        stem = posixpath.splitext(file)[0]
        by_stem[stem] = None if stem in by_stem else folder + file
    found = {name: copy for name in names if (copy := by_stem.get(posixpath.splitext(name)[0]))} | found
    if not found and (copies := re.fullmatch(r"(.*)_\d+(x\d+)?/", folder)):  # LLFF renames its downscaled copies.
        originals = _pictures(store, f"{copies[1]}/") or sorted(names)
        if len(files) == len(originals):
            return {name: folder + file for name, file in zip(originals, files, strict=True)}
    return found


def largest_folder(store: Store, scene: str, images: str | None) -> str:
    """Returns the scene's folder `images`, or by default the first of `images/`, `images_2/`, ... with pictures."""
    if images is not None:
        return f"{scene}{images.strip('/')}/"
    folders = (f"{scene}images{size}" for size in SIZES)
    largest = next((folder for folder in folders if any(map(is_picture, store.names.under(folder)))), f"{scene}images")
    return f"{largest}/"
