"""What every codec offers."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import Undecodable

_Result = TypeVar("_Result")

Region: TypeAlias = tuple[int, int, int, int]
"""Whole pixels (left, top, right, bottom): inside the picture, and not empty."""


class Patch(NamedTuple):
    """Samples at (`left`, `top`) of a picture that was decoded `factor` times smaller than stored."""

    samples: Array
    left: int = 0
    top: int = 0
    factor: int = 1

    def within(self, region: Region) -> Patch:
        """What it has of `region`, which may be nothing."""
        left, top = max(region[0], self.left), max(region[1], self.top)
        rows = slice(top - self.top, max(region[3] - self.top, 0))
        return Patch(self.samples[rows, left - self.left : max(region[2] - self.left, 0)], left, top, self.factor)

    def covering(self, region: Region) -> Patch:
        """Exactly `region`, with zeros where it has nothing."""
        left, top, right, bottom = region
        samples, x, y, _ = part = self.within(region)
        if samples.shape[:2] == (bottom - top, right - left):
            return part
        output = np.zeros((bottom - top, right - left, *samples.shape[2:]), samples.dtype)
        output[y - top :, x - left :][: len(samples), : samples.shape[1]] = samples
        return Patch(output, left, top, self.factor)


class Picture(abc.ABC):
    """A stored raster whose header is read.

    Attributes:
        size: (height, width) as stored.
        orientation: The EXIF orientation, 1 to 8.
    """

    size: Size
    orientation: int = 1

    @abc.abstractmethod
    def decode(self) -> Array:
        """The samples at their stored depth: grey (H, W), or grey and alpha, RGB or RGBA (H, W, C)."""

    def decode_part(self, rows: int, reduction: float) -> tuple[Array, int]:
        """Decodes at least the first `rows` rows, at most `reduction` times smaller than stored.

        Returns the samples and how many times smaller they are.
        """
        return self.decode(), 1

    def decode_region(self, region: Region, reduction: float) -> Patch:
        """Like `decode_part`, for `region` of the stored picture. What the patch leaves out of it is all zeros."""
        samples, factor = self.decode_part(region[3], reduction)
        return Patch(samples, factor=factor)

    def factor(self, reduction: float) -> int:
        """How many times smaller `decode_part` aims to decode when it is allowed `reduction`."""
        return 1

    def decode_labels(self) -> Array:
        """Like `decode`, but a palette or bilevel picture gives its indices."""
        return self.decode()

    def decode_channel(self, name: str | None) -> Array:
        """One plane (H, W), such as depth. Only EXR has named channels."""
        samples = self.decode()
        if samples.ndim == 3 and (samples[..., :3] == samples[..., :1]).all() and samples.shape[2] in (1, 3, 4):
            return samples[..., 0]
        if samples.ndim != 2:
            raise Undecodable(f"one channel is needed, and this has shape {samples.shape}")
        return samples

    def decode_rows(self, name: str | None, rows: Array) -> Array:
        """`decode_channel(name)[rows]`."""
        return self.decode_channel(name).take(rows, axis=0)


class Remembered(Picture):
    """Keeps what a picture decodes to, at each size, so that results equal those without it."""

    def __init__(self, picture: Picture) -> None:
        self.picture, self.size, self.orientation = picture, picture.size, picture.orientation
        self._kept: dict[object, Any] = {}

    def _once(self, key: object, decode: Callable[..., _Result], *arguments: Any) -> _Result:
        if key not in self._kept:
            self._kept[key] = decode(*arguments)
        result: _Result = self._kept[key]
        return result

    def decode(self) -> Array:
        return self.decode_part(self.size[0], 1)[0]

    def decode_part(self, rows: int, reduction: float) -> tuple[Array, int]:
        return self._once(self.picture.factor(reduction), self.picture.decode_part, self.size[0], reduction)

    def decode_labels(self) -> Array:
        return self._once("labels", self.picture.decode_labels)

    def decode_channel(self, name: str | None) -> Array:
        return self._once(("channel", name), self.picture.decode_channel, name)


class Pixels(Picture):
    """A raster that needs no decoding."""

    def __init__(self, array: Array) -> None:
        self.size = array.shape[0], array.shape[1]
        self._array = array

    def decode(self) -> Array:
        return self._array
