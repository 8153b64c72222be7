"""Turns a mask's colours or values into the classes of a table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.mask import Mask
from viewgrain.grain_sources.layouts.masks import is_grey
from viewgrain.grain_sources.layouts.segmentation.class_table import ClassTable

TOLERANCE = 8
"""How far each channel of a colour may be from the table's."""
_MOST_STRAYS = 2
_UNKNOWN, _BLOCK, _NEARBY = 0, np.ones((3, 3), np.uint8), np.ones((5, 5), np.uint8)


def shown(data: bytes | Array) -> Array:
    """Returns a mask's grey values (H, W) or its colours (H, W, 3). A palette gives colours, and clear is black."""
    pixels = np.atleast_3d(data if isinstance(data, np.ndarray) else codecs.parse(data).decode())
    if pixels.shape[2] in (2, 4):
        pixels = pixels[..., :-1] if pixels[..., -1].all() else pixels[..., :-1] * (pixels[..., -1:] > 0)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def runs(values: Array) -> tuple[Array, Array]:
    """Returns the start and the length of each run of equal values. A mask has few, so they are quick to look up."""
    flat = values.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return starts, np.diff(starts, append=len(flat))


class Matcher:
    """Matches colours, or else the values of a plane, which are a palette's indices."""

    def __init__(self, table: ClassTable, by_colour: bool, ignores_unknown: bool) -> None:
        self._by_colour, self._ignores_unknown, self._fill = by_colour, ignores_unknown, (fill := table.fill)
        # A code is twice a place in `_classes`, plus one if the colour is not exact. Unknown and void come first.
        self._classes: Array = np.array([fill, fill, *range(len(table.class_names))], np.min_scalar_type(fill))
        codes: dict[Any, int] = {} if by_colour else {fill: 2}
        for row, number in zip(table.rows, table.classes, strict=True):
            codes[row.colour if by_colour else row.value] = 2 if number == fill else 2 * (number + 2)
        self._codes = tuple(codes.items())

    def mask(self, load: Callable[[], bytes | Array], origin: str) -> Mask:
        return Mask(functools.partial(self._matched, load, origin), fill=self._fill, origin=origin).unpacked()

    def _matched(self, load: Callable[[], bytes | Array], where: str) -> Array:
        try:
            values = _colours(load()) if self._by_colour else _plane(load())
        except Undecodable as error:
            raise DataError(where, str(error), error.remedy) from None
        keys = cv2.cvtColor(values, cv2.COLOR_RGB2RGBA).view("<u4") if self._by_colour else values
        starts, lengths = runs(keys)
        codes = _look_up(self._codes, self._by_colour).take(keys.ravel()[starts] & np.uint32(0xFFFFFF))
        if codes.all() and not (codes & 1).any():
            return np.asarray(self._classes[codes >> 1].repeat(lengths).reshape(values.shape[:2]))
        may_blend = self._by_colour and (self._ignores_unknown or codes.all())
        suspects = _suspects(keys, codes, starts, lengths) if may_blend else np.False_
        codes = codes.repeat(lengths).reshape(values.shape[:2])
        if suspects.any():
            codes[_blends(values, codes >> 1, suspects.repeat(lengths).reshape(codes.shape))] = _UNKNOWN
        if not (self._ignores_unknown or codes.all()):
            y, x = np.unravel_index(codes.argmin(), codes.shape)
            count, example = codes.size - np.count_nonzero(codes), values[y, x].tolist()
            cause = f"{count:,} pixel(s) have no class in the table, such as {example} at x={x}, y={y}"
            raise DataError(where, cause, "Mend the table, or pass unknown_colours='ignore'.")
        return np.asarray(self._classes.take(codes >> 1))


def _colours(data: bytes | Array) -> Array:
    pixels = shown(data)
    if pixels.dtype == np.uint16 and np.array_equal(pixels >> 8, pixels & 255):  # 8 bits, stretched to 16.
        pixels = pixels.astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (3,)) or not pixels.size:
        raise Undecodable(f"it is {pixels.dtype} {pixels.shape}, and the table has 8-bit colours")
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else np.ascontiguousarray(pixels)


def _plane(data: bytes | Array) -> Array:
    values = data if isinstance(data, np.ndarray) else codecs.parse(data).decode_labels()
    if values.ndim not in (2, 3) or not values.size or not is_grey(values):
        raise Undecodable("it is not one plane of class numbers", "Save it as one, or pass class_table= with colours.")
    plane = np.atleast_3d(values)[..., 0]
    if not np.can_cast(plane.dtype, np.uint16) and not np.array_equal(
        plane, np.nan_to_num(plane).round().clip(0, 65535)
    ):
        raise Undecodable("it holds more than whole numbers from 0 to 65535")
    return plane if plane.dtype == np.uint8 else plane.astype(np.uint16)


@functools.lru_cache(maxsize=4)
def _look_up(codes: tuple[tuple[Any, int], ...], by_colour: bool) -> Array:
    """Returns the code of every value, or of every colour packed with red in the lowest byte."""
    if not by_colour:
        table = np.zeros(2**16, np.uint16)
        table[[key for key, _ in codes]] = [code for _, code in codes]
        return table
    cube = np.zeros((256, 256, 256), np.uint16)
    for reach in range(TOLERANCE, -1, -1):  # The nearest is painted last.
        for colour, code in codes:
            cube[tuple(slice(max(each - reach, 0), each + reach + 1) for each in colour[::-1])] = code + (reach > 0)
    return cube.ravel()


def _suspects(keys: Array, codes: Array, starts: Array, lengths: Array) -> Array:
    """Returns the runs that may be blends: all in a smoothed mask, else those of inexact colours that fill no area.

    A mask is smoothed if it has several unknown colours and most fill no area, unlike classes that a table leaves out.
    """
    own, above, below = (keys.take(starts + lengths // 2 + step * keys.shape[1], mode="clip") for step in (0, -1, 1))
    areas, unknown = np.unique(own[(lengths > 2) & (own == above) & (own == below)]), np.unique(own[codes == _UNKNOWN])
    if len(unknown) > max(2 * np.isin(unknown, areas).sum(), _MOST_STRAYS):
        return np.asarray(codes != _UNKNOWN)
    return np.asarray((codes & 1 == 1) & ~np.isin(own, areas))


def _blends(colours: Array, places: Array, suspects: Array) -> tuple[Array, Array]:
    """Returns the rows and columns of the suspects that may be near a class only as a mixture of others.

    They are in lines under three pixels wide, which lie near unknown colours or are a mixture of those on both sides.
    """
    is_solid = cv2.erode(places, _BLOCK) == cv2.dilate(places, _BLOCK)
    y, x = np.divmod(np.flatnonzero(suspects & (cv2.dilate(is_solid.view(np.uint8), _BLOCK) == 0)), places.shape[1])
    is_blend = cv2.erode(places, _NEARBY)[y, x] == _UNKNOWN
    own, colour = places[y, x], colours[y, x].astype(np.float32)
    for down, across in ((0, 1), (1, 0)):
        before = np.maximum(y - down, 0), np.maximum(x - across, 0)
        after = np.minimum(y + down, len(places) - 1), np.minimum(x + across, places.shape[1] - 1)
        offset, span = colour - colours[before], colours[after].astype(np.float32) - colours[before]
        share = (offset * span).sum(1) / np.maximum((span * span).sum(1), 1)
        is_mixture = (abs(offset - share.clip(0, 1)[:, None] * span) <= TOLERANCE).all(axis=1)
        is_blend |= is_mixture & (places[before] != own) & (places[after] != own) & (places[before] != places[after])
    return y[is_blend], x[is_blend]
