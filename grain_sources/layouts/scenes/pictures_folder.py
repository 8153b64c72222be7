"""Finds the pictures that a camera file names, when they lie in another folder or are smaller copies."""

from __future__ import annotations

import collections
import itertools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.stores.store import Store

_Others: TypeAlias = Callable[[str], Iterable[str]]

SIZES = ("", "_2", "_4", "_8", "_16")
"""The suffixes of a folder of pictures and of its downscaled copies, largest first."""
_ENDINGS = ("", ".png", ".jpg", ".jpeg", ".JPG", ".PNG", ".webp", ".exr")


def outward(folder: str) -> Iterator[str]:
    """Yields a folder and then each of its parents, ending with "". Folders have a trailing slash."""
    parts = folder.split("/")[:-1]
    return ("".join(f"{part}/" for part in parts[:depth]) for depth in range(len(parts), -1, -1))


def plain(folder: str, path: str) -> str:
    """Returns the name in the store that a path from `folder` means as it is written."""
    return posixpath.normpath(folder + path.replace("\\", "/"))


def located(store: Store, folder: str, paths: Collection[str], others: _Others = lambda path: ()) -> dict[str, str]:
    """Maps the paths in a camera file to files, from `folder`. `others` gives further paths to try for one."""
    found = {path: name for path in paths if (name := _found(store, folder, path, others))}
    return found if len(found) == len(paths) else moved(store, folder, paths, others) | found


def moved(store: Store, folder: str, paths: Collection[str], others: _Others = lambda path: ()) -> dict[str, str]:
    """Finds the files of the paths whose folder is not there, as when written from one folder up or elsewhere.

    A path's longest tail that names a file counts, unless another of the paths ends in the same way.
    """
    written = {path: path.replace("\\", "/").rpartition("/")[0] for path in paths}
    lost = {each for each in set(written.values()) if each and not store.names.under(plain(folder, each))}
    if not lost:
        return {}
    tails = {path: _tails(plain("", path)) for path in paths}
    counts = collections.Counter(tail.removesuffix(".png") for each in set(tails.values()) for tail in each)
    found = {}
    for path in (path for path in paths if written[path] in lost):
        unique = (tail for tail in tails[path][1:] if counts[tail.removesuffix(".png")] == 1)
        if name := next(filter(None, (_found(store, folder, tail, others) for tail in unique)), None):
            found[path] = name
    return found


def _tails(path: str) -> tuple[str, ...]:
    parts = path.split("/")
    return tuple("/".join(parts[start:]) for start in range(len(parts)))


def _found(store: Store, folder: str, path: str, others: _Others) -> str | None:
    """Returns the file at a path, which may lack its ending. macOS stores an accent apart from its letter."""
    forms = [path] if path.isascii() else [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
    stems = (plain(folder, each) for form in forms for each in itertools.chain([form], others(plain("", form))))
    return next((stem + end for stem in stems for end in _ENDINGS if stem + end in store.names), None)


def _pictures(store: Store, folder: str) -> list[str]:
    return list(filter(is_picture, store.names.under(folder[:-1])))


def paired(store: Store, folder: str, names: Sequence[str]) -> dict[str, str]:
    """Maps names to files in `folder`, matching by name, by stem, by the end of the path, or by sorted order."""
    found = {name: folder + name for name in names if folder + name in store.names}
    if len(found) == len(names) or not folder:
        return found
    files = _pictures(store, folder)
    by_stem: dict[str, str | None] = {}
    for file in files:
        stem = posixpath.splitext(file)[0]
        by_stem[stem] = None if stem in by_stem else folder + file
    found = {name: copy for name in names if (copy := by_stem.get(posixpath.splitext(name)[0]))} | found
    found = found or (moved(store, folder, names) if files else {})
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
