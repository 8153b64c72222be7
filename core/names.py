"""What a field's name says that it holds. Containers type their arrays by this, and geometric steps refuse by it."""

from __future__ import annotations

import enum
import functools
import re
from typing import Any

from viewgrain.core.splits import snake_case

IMAGE_WORDS = frozenset(("image", "images", "img", "imgs", "rgb", "x", "picture", "pictures", "photo", "photos"))
_MASKS = frozenset(("mask", "masks", "seg", "segmentation", "segmentations"))
_LABELS = frozenset(("label", "labels", "annotation", "annotations", "semantic", "panoptic"))
_BOXES = frozenset(("box", "boxes", "bbox", "bboxes", "bndbox", "xyxy", "xywh"))
_POINTS = frozenset(("keypoints", "landmarks"))
_CORNER = re.compile(r"(.*?)[/_.]?([xy])_?(min|max)", re.IGNORECASE)
_COORDINATE = re.compile(r".*[/_.]([xy][012]?|[wh]|width|height)", re.IGNORECASE)
_EDGE = re.compile(r"(|.*[/_.])([xyz]_?(?:min|max|[012])|left|top|right|bottom)", re.IGNORECASE)
_EDGES = [set(each.split()) for each in ("xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom")]
_MAP = re.compile(r"(.*/)?(masks?|(.*_)?(depth|flow|seg|segmentation)s?)(_maps?)?")


class Role(enum.Enum):
    DEPTH = enum.auto()
    MASK = enum.auto()
    LABELS = enum.auto()
    """A mask if it is a picture or has the picture's size, and otherwise anything."""
    FLOW = enum.auto()
    BOXES = enum.auto()
    COORDINATE = enum.auto()
    """One of the numbers of each box or point, such as `xmin`."""
    POINTS = enum.auto()
    INTRINSICS = enum.auto()
    LATENT = enum.auto()


def words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", snake_case(name).lower()))


def corner(name: str) -> tuple[str, str] | None:
    """Splits a name such as `bbox/x_min` into the box's name and `xmin`."""
    match = _CORNER.fullmatch(name)
    return (match[1], (match[2] + match[3]).lower()) if match and (not match[1] or words(match[1]) & _BOXES) else None


@functools.lru_cache(maxsize=1024)
def coordinates_in(names: tuple[Any, ...]) -> frozenset[str]:
    """Returns the names that are coordinates, each by itself or together, as `x1`, `y1`, `x2` and `y2` are."""
    boxes: dict[str, dict[str, str]] = {}
    for name in names:
        if isinstance(name, str) and (match := _EDGE.fullmatch(name)):
            boxes.setdefault(match[1], {})[match[2].lower().replace("_", "")] = name
    together = [name for box in boxes.values() if set(box) in _EDGES for name in box.values()]
    return frozenset(together + [name for name in names if role(name) is Role.COORDINATE])


@functools.lru_cache(maxsize=4096)
def is_map(name: str) -> bool:
    """Returns whether the name alone says that an array covers the picture, whatever its resolution.

    The last word decides, so `depth_latent` does not. Nor does `mask` after another word: it may mask tokens.
    """
    return isinstance(name, str) and bool(_MAP.fullmatch(snake_case(name).lower()))


@functools.lru_cache(maxsize=4096)
def role(name: str) -> Role | None:
    """Returns the role of a field's name. In `outer/inner` the inner name comes first."""
    if not isinstance(name, str):
        return None
    outer, _, inner = name.rpartition("/")
    if corner(name) or (words(name) & (_BOXES | _POINTS) and _COORDINATE.fullmatch(name)):
        return None if "3d" in name.lower() else Role.COORDINATE
    said = words(inner)
    if said & _BOXES and "3d" not in inner.lower() and not said & (_MASKS | _LABELS):
        return Role.BOXES
    *others, last = re.findall("[a-z]+", snake_case(inner).lower().removesuffix("2d")) or [""]
    if last in _POINTS and "3d" not in name.lower():
        return Role.POINTS
    if inner in ("K", "k") or last in ("intrinsic", "intrinsics"):
        return Role.INTRINSICS
    if last in ("moments", "latent", "latents") and (not others or role("_".join(others))):
        return Role.LATENT
    kinds = {Role.MASK: _MASKS, Role.LABELS: _LABELS, Role.DEPTH: {"depth", "depths"}, Role.FLOW: {"flow", "flows"}}
    if found := next((kind for kind, usual in kinds.items() if said & usual), None):
        return found
    return inherited if outer and (inherited := role(outer)) in kinds else None
