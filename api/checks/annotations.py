"""Tests whether objects and class masks fit their pictures and the list of classes, and if not, guesses why."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError, plain_text
from viewgrain.core.fields.boxes import has_area
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.mask import Mask
from viewgrain.core.view import View
from viewgrain.grain_sources.source import Source

# Annotators' boxes are a little off. These are shares of the picture's side, and of the box's.
_SLACK_PIXELS, _OVERSHOOT, _APART, _USUALLY_APART = 2, 0.02, 0.3, 0.04
_FEWEST, _LEAST_SIDE_WITH_PIXELS, _LARGEST_FRACTION = 5, 8, 1.5
_REMEDY = "Correct or remove the annotation."


def _shifted(boxes: Array, sides: float) -> Array:
    return np.asarray(boxes + sides * np.tile(boxes[:, 2:] - boxes[:, :2], 2))


def _turned(boxes: Array, size: Size, clockwise: bool) -> Array:
    x0, y0, x1, y1 = boxes.T
    return np.stack([size[1] - y1, x0, size[1] - y0, x1] if clockwise else [y0, size[0] - x1, y1, size[0] - x0], axis=1)


_TURNED = "the pictures are turned against their annotations, or x and y are swapped"
# Each cause with a way to undo it. The first that mends the most records is named.
_CAUSES: list[tuple[str, Callable[[Array, Size], Array]]] = [
    ("the boxes are fractions of the picture, and were read as pixels", lambda b, size: b * (size[::-1] * 2)),
    ("the boxes are xyxy, and were read as xywh", lambda b, _: np.hstack([b[:, :2], b[:, 2:] - b[:, :2]])),
    ("the boxes are xywh, and were read as xyxy", lambda b, _: np.hstack([b[:, :2], b[:, 2:] + b[:, :2]])),
    (_TURNED, lambda b, _: b[:, [1, 0, 3, 2]]),
    (_TURNED, lambda b, size: _turned(b, size, True)),
    (_TURNED, lambda b, size: _turned(b, size, False)),
    ("the boxes' centres were read as their corners", lambda b, _: _shifted(b, -0.5)),
    ("the boxes' corners were read as their centres", lambda b, _: _shifted(b, 0.5)),
]
_OTHER_CAUSE = "the boxes are shifted, or were made for other pictures or another size"


def class_mask(view: View, source: Source) -> Mask | None:
    """Returns the view's `mask` if it holds classes: its source says so, or it has a value for ignored pixels."""
    mask = view.fields.get("mask")
    return mask if isinstance(mask, Mask) and (source.catalog.about.get("class_masks") or mask.fill) else None


class _Seen(NamedTuple):
    """One picture's objects."""

    record: int
    objects: int
    gaps: Array
    """How far each box is from its mask."""
    flat: int
    unmasked: int
    causes: list[int] | None
    """Which of `_CAUSES` would mend the boxes, or None if they fit."""


class Annotations:
    """Examines records, from any thread, and then reports on them all."""

    def __init__(self, source: Source) -> None:
        self._source, self._seen = source, list[_Seen]()

    def examine(self, record: int, view: View) -> None:
        """Raises a `DataError` if the annotations of a record that decodes are wrong."""
        count = len(self._source.class_names)
        if count and (mask := class_mask(view, self._source)):
            values = mask.samples()
            if (unknown := values[((values < 0) | (values >= count)) & (values != mask.fill)]).size:
                cause = (
                    f"it holds {unknown[0]}, which is none of the {count} classes, nor {mask.fill} for ignored pixels"
                )
                raise mask.error(cause, "Mend the file or the list of classes. Smooth resizing and JPEG spoil a mask.")
        for name, objects in view.fields.items():
            if isinstance(objects, Instances) and view.main_raster:
                faults = [*self._misfits(record, objects, view.size), *_stray_keypoints(objects)]
                if count and name == "instances" and (unknown := objects.labels[objects.labels >= count]).size:
                    hint = ", so labels may count from 1" * bool(unknown.max() == count)
                    faults.append(f"it has the label {unknown[0]}, and the classes are 0 to {count - 1}{hint}")
                if faults:
                    raise DataError(objects.origin or f"record {record} ({name})", "; ".join(faults), _REMEDY)

    def _misfits(self, record: int, objects: Instances, size: Size) -> list[str]:
        boxes, extents = objects.boxes, objects.mask_boxes(size)
        faults, causes = list(_faults(boxes, extents, size)), None
        if faults:
            tried = (undo(boxes, size) for _, undo in _CAUSES)
            causes = [n for n, each in enumerate(tried) if _mends(each, boxes, extents, size)]
        gaps = _gaps(boxes, extents, size)
        flat, unmasked = int((~has_area(boxes)).sum()), int(np.isnan(extents[:, 0]).sum()) * objects.has_masks
        self._seen.append(_Seen(record, len(boxes), gaps[np.isfinite(gaps)], flat, unmasked, causes))
        return faults

    def report(self) -> bool:
        """Prints what only all records together show. Returns False if boxes are usually a little apart from masks."""
        if not (seen := sorted(self._seen, key=lambda each: each.record)):
            return True
        fullest, gaps = max(seen, key=lambda each: each.objects), np.concatenate([each.gaps for each in seen])
        lines = [f"{sum(each.objects for each in seen):,} in all, and at most {fullest.objects:,} in one picture."]
        for said, counts in {
            "box(es) have no area, and every recipe drops them": [each.flat for each in seen],
            "have no mask, which masks=True refuses": [each.unmasked for each in seen],
        }.items():
            if any(counts):
                example = self._source.name(seen[np.flatnonzero(counts)[0]].record)
                lines.append(f"{sum(counts):,} {said}, as in {example!r}.")
        if is_apart := len(gaps) >= _FEWEST and bool(np.median(gaps) > _USUALLY_APART):
            lines.append(f"boxes do not fit their masks: the median gap is {np.median(gaps):.0%} of their size.")
        if misfits := [each.causes for each in seen if each.causes is not None]:
            mended = collections.Counter(sorted(number for causes in misfits for number in causes))
            best, count = (mended.most_common(1) or [(0, 0)])[0]
            if 2 * count > len(misfits):
                lines.append(
                    f"{count:,} of the {len(misfits):,} records with misplaced boxes fit if {_CAUSES[best][0]}."
                )
            else:
                lines.append(f"no usual mistake explains the misplaced boxes. Perhaps {_OTHER_CAUSE}.")
        for line in lines:
            print(plain_text(f"Objects: {line}"))
        return not is_apart


def _gaps(boxes: Array, extents: Array, size: Size) -> Array:
    """Returns how far each box's worst edge is from its mask's, as a share of its side, or NaN if that is unknown."""
    boxes = boxes.clip(0, size[::-1] * 2)
    sides = np.tile(np.maximum(boxes[:, 2:] - boxes[:, :2], extents[:, 2:] - extents[:, :2]), 2)
    # A mask that falls short of its box says less than one that sticks out: thin parts may cover no pixel's centre.
    is_large = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > _LEAST_SIDE_WITH_PIXELS
    beyond = (extents - boxes) * (-1, -1, 1, 1)
    weights = np.where(beyond > 0, 1, is_large[:, None] / 2)
    gaps = (weights * (abs(beyond) - _SLACK_PIXELS).clip(0) / sides.clip(1)).max(axis=1)
    return np.where(extents.any(axis=1), gaps, np.where(is_large, np.inf, np.nan))


def _faults(boxes: Array, extents: Array, size: Size) -> Iterator[str]:
    def named(rows: Array) -> str:
        more = f" (and {len(rows) - 1} more)" * (len(rows) > 1)
        return f"the box {_text(boxes[rows[0]])}{more}"

    limits = np.array(size[::-1] * 2)
    if has_area(boxes).any() and boxes.max() <= _LARGEST_FRACTION < min(size) / 8:
        yield f"{named(np.arange(len(boxes)))} lies within the first pixel"
    elif len(rows := np.flatnonzero((abs(boxes - boxes.clip(0, limits)) > _SLACK_PIXELS + _OVERSHOOT * limits).any(1))):
        yield f"{named(rows)} reaches outside the picture, which is {size[1]}x{size[0]}"
    elif len(rows := np.flatnonzero(_gaps(boxes, extents, size) > _APART)):
        place = f"lies at {_text(extent)}" if (extent := extents[rows[0]]).any() else "has no pixel in the picture"
        yield f"{named(rows)} is apart from its mask, which {place}"


def _mends(tried: Array, boxes: Array, extents: Array, size: Size) -> bool:
    return bool((has_area(tried) >= has_area(boxes)).all()) and not any(_faults(tried, extents, size))


def _stray_keypoints(objects: Instances) -> Iterator[str]:
    """A few points may be outside a box, as hidden ones are, but not all of them, and far."""
    if (points := objects.keypoints) is None:
        return
    low, high, is_labelled = objects.boxes[:, None, :2], objects.boxes[:, None, 2:], points[..., 2] > 0
    is_near = (abs(points[..., :2] - (low + high) / 2) <= high - low + _SLACK_PIXELS).all(axis=-1)
    for row in np.flatnonzero((is_labelled.sum(axis=1) > 1) & ~(is_near & is_labelled).any(axis=1))[:1]:
        yield f"the keypoints of the box {_text(objects.boxes[row])} are all far from it"


def _text(box: Array) -> str:
    return f"({', '.join(f'{value:.5g}' for value in box.round(2))})"
