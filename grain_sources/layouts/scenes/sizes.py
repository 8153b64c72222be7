"""Keeps a camera from being stretched over a picture that was cropped, padded or undistorted after calibration."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from viewgrain.core import codecs
from viewgrain.core.arrays import Size
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.raster import RasterData, Stored
from viewgrain.grain_sources.layouts.scenes.reader import Reader

_REMEDY = "Use the pictures that were calibrated, or scaled copies of them."


def is_scaling(first: Size, second: Size) -> bool:
    """Returns whether one factor takes the larger size to within a pixel of the smaller, however it was rounded."""
    (height, width), (full_height, full_width) = sorted([first, second])
    return abs(height * full_width - width * full_height) < full_height + full_width


def _misfit(size: Size, calibrated: Size) -> str:
    return f"it is {size[1]}x{size[0]}, but its camera is for {calibrated[1]}x{calibrated[0]}, which is another shape"


class CalibratedPicture(Stored):
    """A picture that is refused when its header is parsed, unless it is a scaling of the size `calibrated`."""

    def __init__(self, data: RasterData, calibrated: Size) -> None:
        self.given, self._calibrated = data, calibrated

    def picture(self) -> codecs.Picture:
        picture = super().picture()
        if picture.size != self._calibrated and not is_scaling(picture.size, self._calibrated):
            self.parsed = None
            raise Undecodable(_misfit(picture.size, self._calibrated), _REMEDY)
        return picture


def refuse_stretched(reader: Reader, views: Sequence[tuple[int, Size]]) -> None:
    """Takes the positions of a few pictures, with their cameras' sizes, and raises if most of them do not fit."""
    errors: list[DataError] = []
    for number, (position, calibrated) in enumerate(views):
        if max(calibrated) <= 1 or 2 * (number - len(errors)) >= len(views):
            continue
        with contextlib.suppress(DataError):  # A bad picture is reported when its record is read.
            if not is_scaling(size := reader.header(name := reader.store.names[position]).size, calibrated):
                errors.append(reader.error(name, _misfit(size, calibrated), _REMEDY))
    if 2 * len(errors) > len(views):
        raise errors[0]
