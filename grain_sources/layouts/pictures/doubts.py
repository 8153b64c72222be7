"""Looks for signs that a tree is not plain pictures or class folders, since nearly any tree fits those layouts."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.stores.store import Store

_MOST_FOLDERS, _NAMES_A_FOLDER = 12, 100
_COMPANION = re.compile(r"(?i)(.+?)[-_.](masks?|depth|seg|segmentation|label|gt|normal|albedo|disp)(?![a-z])[^/]*")
_COMPANION_ENDINGS = ("mask.png", "depth.png", "_seg.png", "mask.jpg", "mask.tif", "mask.gif", "normal.png", "_gt.png")
_COUNTER = re.compile(r"(.*?)\(?(\d{1,18})\)?|[a-z]", re.IGNORECASE)
_OF_A_SEQUENCE = re.compile(r"(?i)frame|scene|view|pair|shot|tile|patch|slice")
_SERIES = re.compile(r"(?i)(shard|part|chunk|batch|seq|sequence|scene|scan|video|vid|clip|take|cam|camera)[-_ ]?\d+")
# What the two sides of a pair are often called.
_SIDES = re.compile(
    r"(?i)(?<![a-z])(left|right|[hl][rq]|blur(ry|red)?|sharp|noisy|clean|haz[ey]|clear|low|high|rainy?|source"
    r"|before|after|original|output|degraded|thermal|infrared|ir|nir|visible|sketch(es)?|edges?|view|x[2348])(?![a-z])"
    r"|(?<![a-z])(day|night|flash|ambient|raw|enhanced|ref|reference|denoised|fog(gy)?)(?![a-z])|^(?-i:[AB])$"
)


def pictures_called(store: Store, path: str) -> list[str]:
    """Returns the pictures whose names are `path` plus an extension."""
    beside = map(store.names.__getitem__, store.names.starting_with(f"{path}.")[:8])
    return [name for name in beside if is_picture(name) and name.rpartition(".")[0] == path]


def of_pictures(store: Store) -> list[str]:
    """Returns a doubt if a picture is named like the companion of another, as `7_mask.png` is of `7.jpg`."""
    names = store.names
    ending = np.flatnonzero(names.ending_with(_COMPANION_ENDINGS))
    for name in filter(is_picture, [*map(names.__getitem__, ending[:100].tolist()), *names.sample(64)]):
        stem = match[1] if (match := _COMPANION.fullmatch(name)) else name.rpartition(".")[0]
        for other in pictures_called(store, stem):
            if other != name:
                return [f"{name!r} is a record, but may go with {other!r}. If so, try layout='pairs'."]
    return []


def of_classes(store: Store, classes: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the doubts that these folders are classes, and notes on signs that are too weak for a warning."""
    doubts, notes = of_pictures(store), []
    pictures = {}
    for folder in classes[:_MOST_FOLDERS]:
        names = filter(is_picture, store.names.under(folder)[: 3 * _NAMES_A_FOLDER])
        pictures[folder] = {name.rpartition(".")[0]: f"{folder}/{name}" for name in names}
    shared = {
        (one, other): stems
        for one, other in itertools.combinations(pictures, 2)
        if (stems := sorted(pictures[one].keys() & pictures[other].keys()))
        and len(stems) >= 0.8 * min(len(pictures[one]), len(pictures[other]))
    }
    kinds = {kind: folder for folder in classes[:_MOST_FOLDERS] if (kind := _kind(folder))}
    splits = {split: folder for folder in classes[:_MOST_FOLDERS] if (split := split_in(folder))}
    if alike := next((pair for pair, stems in shared.items() if _are_sides(store, pair, pictures, stems)), None):
        doubts.append(
            f"The files of {alike[0]!r} and {alike[1]!r} share their stems, such as {shared[alike][0]!r}, "
            "so they may be pairs and not classes. root= opens one folder."
        )
    elif roles.IMAGE in kinds and len(kinds) > 1:
        doubts.append(f"The folders {sorted(kinds.values())} are named for kinds of files, not for classes.")
    elif len(splits) > 1 and 2 * len(splits) > len(classes):
        doubts.append(f"The folders {sorted(splits.values())} may be splits, not classes. root= opens one folder.")
    elif len(classes) > 1 and all(map(_SERIES.fullmatch, classes)):
        doubts.append(f"Folders such as {classes[0]!r} may be no classes: layout='pictures' gives no labels.")
    elif shared:
        notes.append("{!r} and {!r} have files of the same names, but are read as classes.".format(*next(iter(shared))))
    firsts = (name for names in pictures.values() for name in itertools.islice(names.values(), 1))
    if inner := next((name for names in pictures.values() for name in names.values() if name.count("/") > 1), None):
        notes.append(f"Folders inside a class, such as {inner.rpartition('/')[0]!r}, give no labels.")
    if deep := next((name for name in firsts if _has_over_8_bits(store, name)), None):
        doubts.append(f"{deep!r} has 16 bits or more, as depth does. As a picture it keeps only the high 8.")
    return doubts, notes


def _kind(folder: str) -> str | None:
    return roles.part(folder).role or (None if roles.without_other_maps(folder) else "another map")


def _has_over_8_bits(store: Store, name: str) -> bool:
    with contextlib.suppress(DataError):
        return not name.lower().endswith((".jpg", ".jpeg")) and _image(store, name).samples().itemsize > 1
    return False


def _image(store: Store, name: str) -> Image:
    return Image(store.read(name))


def _are_counted(stems: Sequence[str], classes: int) -> bool:
    """Returns whether the stems look like a running count, which unrelated classes may share."""
    matches = [_COUNTER.fullmatch(stem.rpartition("/")[2]) for stem in stems]
    if not all(match and not _OF_A_SEQUENCE.search(match[1] or "") for match in matches):
        return False
    numbers = [int(match[2] or 0) for match in matches if match]
    return min(numbers) <= 1 or (classes > 2 and max(numbers) - min(numbers) < len(numbers))


def _is_side(folder: str) -> bool:
    return bool(_SIDES.search(folder) or not roles.without_other_maps(roles.part(folder).rest))


def _are_sides(
    store: Store, folders: tuple[str, str], pictures: Mapping[str, Mapping[str, str]], stems: Sequence[str]
) -> bool:
    """Returns whether two folders hold the two sides of pairs, such as `blurry/` and `sharp/`.

    Shared stems alone prove nothing, because many datasets number each class's files from 0 or 1.
    """
    pairs = [[pictures[folder][stem] for folder in folders] for stem in stems]
    if all(any(map(_is_side, name.split("/")[:-1])) for name in pairs[0]):
        return True
    if len(stems) > 1 and not _are_counted(stems, len(pictures)):
        return True
    formats = [{name.rpartition(".")[2].lower() for name in side} for side in zip(*pairs, strict=True)]
    return (len(stems) > 1 and not formats[0] & formats[1]) or _look_alike(store, pairs[:4])


def _look_alike(store: Store, pairs: Sequence[Sequence[str]]) -> bool:
    """Returns whether pictures of one stem correlate more than those of different stems, without being copies."""
    try:
        images = [[_image(store, name) for name in pair] for pair in pairs]
        if len(pairs) < 2 or any(one.data == other.data for one, other in images):
            return False
        small = np.array([[image.render(image.size, [(16, 16)])[0].ravel() for image in pair] for pair in images])
    except DataError:
        return False
    with np.errstate(all="ignore"):
        likeness = np.corrcoef(small[:, 0], small[:, 1])[: len(pairs), len(pairs) :]
    own = np.eye(len(pairs), dtype=bool)
    return bool(likeness[own].min() > max(0.6, likeness[~own].max()))
