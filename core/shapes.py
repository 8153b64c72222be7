"""Objects' masks as they were annotated, as polygons, run lengths or pixels, until they are drawn through a warp."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from viewgrain.core import nearest
from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.rle import encode_rle, used_columns
from viewgrain.core.errors import DataError
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.core.native import rasters
from viewgrain.core.warp import Warp

Entries = Sequence[Any] | Array | Callable[[], Sequence[Any]]
_Patch = tuple[Array, int, int]
"""A part of a mask, with its left and top."""
# An edge through a pixel's centre is moved off it before the warp, so that flips and crops agree about that pixel.
_NUDGE = np.array([-1e-6, -1.7e-8])
_FORMS = "Give each mask as a list of polygons, COCO's run lengths, or an array of the picture's size."


class _Parsed(NamedTuple):
    points: Array
    ends: Array
    owners: Array
    """The object of each ring of `points`."""
    others: dict[int, Any]
    """The objects that are no polygons."""
    is_lacking: Array


class Shapes:
    """The masks of `count` objects, which all warped copies of an `Instances` share. They are parsed on first use."""

    def __init__(self, entries: Entries, count: int, segments: Mask | None, origin: str) -> None:
        self._entries, self.count, self.segments, self._origin = entries, count, segments, origin

    def error(self, cause: str, remedy: str = _FORMS) -> DataError:
        return DataError(f"{self._origin or 'data in memory'} (instances)", cause, remedy)

    @functools.cached_property
    def parsed(self) -> _Parsed:
        entries = self._entries() if callable(self._entries) else self._entries
        if len(entries) != self.count:
            raise self.error(f"it has {len(entries)} masks for {self.count} boxes", "Give one for each box.")
        rings, owners, others, is_lacking = [np.empty((0, 2))], [], {}, np.zeros(self.count, bool)
        for number, entry in enumerate(entries):
            if not isinstance(entry, list | tuple | None):
                others[number] = entry
            elif not entry:
                is_lacking[number] = True
            else:
                own = list(map(self._ring, entry))
                if all(len(ring) == 1 for ring in own):  # They are the points of one polygon, as LabelMe lists them.
                    own = [np.concatenate(own)]
                own = [ring for ring in own if len(ring) > 2]
                rings += own
                owners += [number] * len(own)
        if not np.isfinite(points := np.concatenate(rings)).all():
            raise self.error("a polygon has a point that is not finite", "Mend or remove that annotation.")
        ends = np.cumsum([len(ring) for ring in rings])[1:]
        return _Parsed(points, ends, np.array(owners, np.int64), others, is_lacking)

    def _ring(self, given: Any) -> Array:
        try:
            if (ring := np.asarray(given, np.float64)).ndim == 1 or ring.shape[1:] == (2,):
                return ring.reshape(-1, 2)
        except (TypeError, ValueError):
            pass
        raise self.error("a mask is no list of polygons, each of them x, y, x, y and so on")

    def _pixels(self, entry: Any) -> tuple[Array, int, Size]:
        """Returns some columns of a mask, among which are all its pixels; the first one's place; and its size."""
        try:
            if isinstance(entry, Mapping):
                return *used_columns(entry), tuple(entry["size"])
            pixels = np.asarray(np.asarray(entry) != 0)
        except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
            raise self.error(f"a mask cannot be read ({error})") from None
        if pixels.ndim != 2 or not pixels.size:
            raise self.error(f"a mask has the shape {pixels.shape}")
        return pixels, 0, pixels.shape

    def _is_segment(self, entry: Any) -> bool:
        return self.segments is not None and isinstance(entry, int | np.integer)

    @functools.cached_property
    def _ids(self) -> Array:
        assert self.segments is not None
        if (ids := self.segments.whole()).ndim != 2:
            raise self.segments.error("it has colours in place of the objects' numbers", "Save it with a palette.")
        return ids

    def _from_stored(self, size: Size, warp: Warp) -> Warp:
        if not shows_one_frame(size, warp.source):
            cause = f"a mask is {size[1]}x{size[0]}, but its view is {warp.source[1]}x{warp.source[0]}"
            raise self.error(cause, "All masks of a view must show the same frame.")
        return nearest.from_stored(size, warp)

    def _patch(self, entry: Any, warp: Warp) -> _Patch:
        """Samples only the surroundings of the object, which are usually a small part of the picture."""
        pixels, first, size = self._pixels(entry)
        warp, rows, columns = self._from_stored(size, warp), _around(pixels), _around(pixels.T)
        pixels, x, y = np.ascontiguousarray(pixels[rows, columns]), first + columns.start, rows.start
        warp = Warp(pixels.shape, size, tx=x, ty=y).then(warp)
        box = np.array(warp.box((0, 0, pixels.shape[1], len(pixels)))).clip(0, warp.size[::-1] * 2)
        (left, top), (right, bottom) = map(math.floor, box[:2]), map(math.ceil, box[2:])
        if left == right or top == bottom:
            return np.zeros((1, 1), bool), 0, 0
        warp = warp.then(Warp(warp.size, (bottom - top, right - left), tx=-left, ty=-top))
        return nearest.sampled(pixels, warp), left, top

    def _other_masks(self, rows: Array, warp: Warp) -> Iterator[tuple[int, _Patch]]:
        """Yields the place in `rows` and the pixels of each object that is no polygon."""
        others, ids = self.parsed.others, None
        for place, row in enumerate(rows.tolist() if others else ()):
            if self._is_segment(entry := others.get(row)) and entry:  # Padding is 0 too.
                ids = nearest.sampled(self._ids, self._from_stored(self._ids.shape, warp)) if ids is None else ids
                yield place, (ids == entry, 0, 0)
            elif entry is not None:
                yield place, self._patch(self._ids == 0 if self._is_segment(entry) else entry, warp)

    def _fill(self, rows: Array, warp: Warp, masks: Array | None) -> Array:
        points, ends, owners, _, _ = self.parsed
        places = np.full(self.count, -1)
        places[rows] = np.arange(len(rows))
        moved, covered = warp.points(points + _NUDGE), warp.covered(*warp.borders)
        return rasters.fill_polygons(moved, ends, places[owners], len(rows), warp.size, covered, masks)

    def draw(self, rows: Array, warp: Warp, masks: Array) -> None:
        """Fills contiguous `masks`, bool (M, H, W), with the distinct objects at `rows`, and then with empty ones."""
        masks.fill(False)
        self._fill(rows, warp, masks := masks[: len(rows)])
        for border in warp.borders:
            if border.onward:
                warp.paint(border, inside := np.ones(warp.size, bool), False)
                masks &= inside
        for place, (patch, left, top) in self._other_masks(rows, warp):
            masks[place, top : top + len(patch), left : left + patch.shape[1]] = patch

    def drawn(self, rows: Array, warp: Warp) -> Array:
        self.draw(rows, warp, masks := np.empty((len(rows), *warp.size), bool))
        return masks

    def extents(self, rows: Array, warp: Warp) -> Array:
        """Returns the box around each mask's pixels, which is all zeros if it has none."""
        extents, patches = self._fill(rows, warp, None), self._other_masks(rows, warp)
        if any(border.onward for border in warp.borders):  # The kernel knows only upright borders.
            patches = enumerate((mask, 0, 0) for mask in self.drawn(rows, warp))
        for place, (patch, left, top) in patches:
            x, y, width, height = cv2.boundingRect(patch.view(np.uint8))
            extents[place] = (left + x, top + y, left + x + width, top + y + height) if width else 0
        return extents

    def stored(self, rows: Array) -> list[Any]:
        """Returns entries for the objects at `rows`: polygons, and run lengths for all others."""
        points, ends, owners, others, is_lacking = self.parsed
        entries: list[Any] = [None if each else [] for each in is_lacking]
        for owner, ring in zip(owners.tolist(), np.split(points, ends)[:-1], strict=True):
            entries[owner].append(ring)
        for row in rows.tolist():
            if self._is_segment(entry := others.get(row)):
                entries[row] = encode_rle(self._ids == entry)
            elif entry is not None:
                pixels, left, (_, width) = self._pixels(entry)
                entries[row] = encode_rle(np.pad(pixels, ((0, 0), (left, width - left - pixels.shape[1]))))
            elif entries[row] == []:  # It has a mask, though one without pixels.
                entries[row] = [np.empty((0, 2))]
        return [entries[row] for row in rows.tolist()]


def _around(pixels: Array) -> slice:
    """Returns the rows that have pixels, and one more at each end, so that sampling beyond them gives nothing."""
    is_used = np.asarray(pixels.any(axis=1))
    return slice(max(int(is_used.argmax()) - 1, 0), len(is_used) - int(is_used[::-1].argmax()) + 1)
