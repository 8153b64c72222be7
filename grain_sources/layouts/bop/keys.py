"""The imagewise form's names: `<scene>_<image>.<kind>.<extension>`."""

from __future__ import annotations

import re
from typing import NamedTuple

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.names import PICTURES
from viewgrain.grain_sources.stores.store import Store

ANNOTATIONS = ("camera", "gt", "gt_info")
NAME = re.compile(
    r"(?P<key>0*(?P<scene>\d{1,9})_0*(?P<image>\d{1,9}))\."
    rf"(?:(?P<picture>rgb|gray|depth)(?i:{'|'.join(map(re.escape, PICTURES))})"
    rf"|(?P<json>{'|'.join(ANNOTATIONS)}|mask|mask_visib)\.json)",
    re.ASCII,
)
_NAMES_EXAMINED, _IMAGES_EXAMINED = 64, 3
BOP_FIELD = re.compile(rb'"cam_(K|model|R_m2c)"')


class KeyedImage(NamedTuple):
    """One image's files."""

    key: str
    scene: int
    number: int
    files: dict[str, int]
    """The store position of each kind of file, such as "rgb" or "gt"."""


def grouped(store: Store, positions: range, folder: str = "") -> tuple[list[KeyedImage], list[int]]:
    """Groups the files at `positions` by image. Returns the images, and the positions that belong to none."""
    images: dict[str, KeyedImage] = {}
    others, previous = [], None
    for position, name in zip(positions, store.names[positions.start : positions.stop], strict=True):
        if not (match := NAME.fullmatch(name, len(folder))):
            others.append(position)
            continue
        if name == previous:  # Only a union of archives can have a name twice.
            raise DataError(store.where(name), "another archive of its split has that file too", "Give only one.")
        if (key := match["key"]) not in images:
            images[key] = KeyedImage(key, int(match["scene"]), int(match["image"]), {})
        images[key].files.setdefault(match["picture"] or match["json"], position)
        previous = name
    listed = []
    for image in images.values():
        if "camera" in image.files or "gt" in image.files:
            listed.append(image)
        else:
            others += image.files.values()
    return listed, others


def first_images(store: Store, folder: str = "") -> list[KeyedImage]:
    """Returns a folder's first few images, going by file names alone."""
    first = store.names.starting_with(f"{folder}0").start
    positions = range(first, min(first + _NAMES_EXAMINED, store.names.starting_with(folder).stop))
    images = grouped(store, positions, folder)[0]
    return [image for image in images if image.files.keys() & {"rgb", "gray", "gt"}][:_IMAGES_EXAMINED]


def holds_images(store: Store, folder: str = "") -> bool:
    """Returns whether a folder has BOP's imagewise files. Other WebDatasets have such names, so it reads some."""
    telling = (image.files.get(kind) for image in first_images(store, folder) for kind in ("camera", "gt"))
    return any(BOP_FIELD.search(store.read_at(position)) for position in telling if position is not None)
