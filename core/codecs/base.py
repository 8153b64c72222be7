"""What every codec offers."""

from __future__ import annotations

import abc

from viewgrain.core.arrays import Array, Size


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

    def factor(self, reduction: float) -> int:
        """How many times smaller `decode_part` aims to decode when it is allowed `reduction`."""
        return 1

    def decode_labels(self) -> Array:
        """Like `decode`, but a palette or bilevel picture gives its indices."""
        return self.decode()


class Remembered(Picture):
    """Keeps what a picture decodes to, at each size, so that results equal those without it."""

    def __init__(self, picture: Picture) -> None:
        self._picture, self.size, self.orientation = picture, picture.size, picture.orientation
        self._decoded: dict[int, tuple[Array, int]] = {}
        self._labels: Array | None = None

    def decode(self) -> Array:
        return self.decode_part(self.size[0], 1)[0]

    def decode_part(self, rows: int, reduction: float) -> tuple[Array, int]:
        factor = self._picture.factor(reduction)
        if factor not in self._decoded:
            self._decoded[factor] = self._picture.decode_part(self.size[0], reduction)
        return self._decoded[factor]

    def decode_labels(self) -> Array:
        if self._labels is None:
            self._labels = self._picture.decode_labels()
        return self._labels


class Pixels(Picture):
    """A raster that needs no decoding."""

    def __init__(self, array: Array) -> None:
        self.size = array.shape[0], array.shape[1]
        self._array = array

    def decode(self) -> Array:
        return self._array
