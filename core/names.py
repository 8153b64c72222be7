"""What a field's name says that it holds. Containers type their arrays by this, and geometric steps refuse by it."""

from __future__ import annotations

import enum
import functools
import re

from viewgrain.core.splits import snake_case

_MASKS = frozenset(("mask", "masks", "seg", "segmentation", "segmentations"))
_LABELS = frozenset(("label", "labels", "annotation", "annotations"))
_BOXES = frozenset(("box", "boxes", "bbox", "bboxes", "bndbox", "xyxy", "xywh"))
_CORNER = re.compile(r"(.*?)[/_.]?([xy])_?(min|max)", re.IGNORECASE)
_COORDINATE = re.compile(r".*[/_.]([xy][012]?|[wh]|width|height)", re.IGNORECASE)


class Role(enum.Enum):
    DEPTH = enum.auto()
    MASK = enum.auto()
    LABELS = enum.auto()
    """A mask if it is a picture or has the picture's size, and otherwise anything."""
    FLOW = enum.auto()
    BOXES = enum.auto()
    COORDINATE = enum.auto()
    """One of the four numbers of each box, such as `xmin`."""
    LATENT = enum.auto()


def words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", snake_case(name).lower()))


def corner(name: str) -> tuple[str, str] | None:
    """Splits a name such as `bbox/x_min` into the box's name and `xmin`."""
    match = _CORNER.fullmatch(name)
    return (match[1], (match[2] + match[3]).lower()) if match and (not match[1] or words(match[1]) & _BOXES) else None


@functools.lru_cache(maxsize=4096)
def role(name: str) -> Role | None:
    """Returns the role of a field's name. In `outer/inner` the inner name comes first."""
    if not isinstance(name, str):
        return None
    outer, _, inner = name.rpartition("/")
    if corner(name) or (words(name) & _BOXES and _COORDINATE.fullmatch(name)):
        return None if "3d" in name.lower() else Role.COORDINATE
    said = words(inner)
    if said & _BOXES and "3d" not in inner.lower() and not said & (_MASKS | _LABELS):
        return Role.BOXES
    if inner in ("moments", "latent", "latents"):
        return Role.LATENT
    kinds = {Role.MASK: _MASKS, Role.LABELS: _LABELS, Role.DEPTH: {"depth", "depths"}, Role.FLOW: {"flow", "flows"}}
    if found := next((kind for kind, usual in kinds.items() if said & usual), None):
        return found
    return inherited if outer and (inherited := role(outer)) in kinds else None
