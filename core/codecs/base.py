"""The interface that every codec implements."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from viewgrain.core.arrays import Array, Colour, Region, Size
from viewgrain.core.errors import Undecodable
from viewgrain.core.native import BYTES, Job, Source

_Result = TypeVar("_Result")


class Patch(NamedTuple):
    """A rectangle of samples at (`left`, `top`) of a picture.

    A patch may be smaller than the region that was asked for. The rest of that region is zeros.
    """

    samples: Array
    left: int = 0
    top: int = 0

    def within(self, region: Region) -> Patch:
        """Returns the part of this patch that lies in `region`, which may be empty."""
        left, top = max(region[0], self.left), max(region[1], self.top)
        rows = slice(top - self.top, max(region[3] - self.top, 0))
        return Patch(self.samples[rows, left - self.left : max(region[2] - self.left, 0)], left, top)

    def covering(self, region: Region) -> Patch:
        """Returns a patch of exactly `region`, padded with zeros."""
        left, top, right, bottom = region
        samples, x, y = part = self.within(region)
        if samples.shape[:2] == (bottom - top, right - left):
            return part
        output = np.zeros((bottom - top, right - left, *samples.shape[2:]), samples.dtype)
        output[y - top :, x - left :][: len(samples), : samples.shape[1]] = samples
        return Patch(output, left, top)

    def whole(self, size: Size) -> Array:
        """Returns the contiguous picture of `size` that this is a patch of."""
        return np.ascontiguousarray(self.covering((0, 0, size[1], size[0])).samples)

    def draw(self, job: Job, size: Size, background: Colour | None) -> None:
        """Draws the outputs of `job`, treating the samples as colours in a picture of `size`."""
        samples = self.samples
        channels = samples.shape[2] if samples.ndim == 3 else 1
        if samples.dtype.kind != "u" or samples.itemsize > 2 or samples.ndim > 3 or not 1 <= channels <= 4:
            raise Undecodable(
                f"a picture must be uint8 or uint16 with 1 to 4 channels last, not {samples.dtype} {samples.shape}"
            )
        left, top = self.left, self.top
        if samples.itemsize == 2:
            samples, left, top = self.within(job.region(size))
            samples = (samples >> 8).astype(np.uint8)
        job.draw_patch(samples if samples.ndim == 3 else samples[..., None], left, top, size, background)


def reduced(size: Size, factor: int) -> Size:
    return -(-size[0] // factor), -(-size[1] // factor)


class Picture(abc.ABC):
    """A stored raster whose header has been parsed.

    Attributes:
        size: (height, width) as stored.
        orientation: The EXIF orientation, 1 to 8.
        mode: How the header says that the samples are stored, in Pillow's words. Any indices are "P".
        bits: The bits of a sample, if the header of an integer format gives them.
        plane_dtype: The samples' type, if the header shows that `decode_region` gives one plane, fit for labels.
    """

    size: Size
    orientation: int = 1
    mode: str = ""
    bits: int | None = None
    plane_dtype: np.dtype[Any] | None = None
    data: bytes = b""

    @property
    def held_bytes(self) -> int:
        """The size of the file or array behind it."""
        return len(self.data)

    @abc.abstractmethod
    def decode(self) -> Array:
        """Returns the samples at their stored bit depth: grey (H, W), or grey and alpha, RGB or RGBA (H, W, C)."""

    def decode_region(self, region: Region) -> Patch:
        """Like `decode`, but it may leave out anything outside `region`."""
        return Patch(self.decode())

    def source(self, region: Region) -> Source | None:
        """Returns how the kernels can do `decode_region` by themselves. They may still decline the file."""
        return None

    def plane_source(self, name: str | None, region: Region) -> Source | None:
        """The same for `decode_plane`."""
        return None if self.plane_dtype is None else self.source(region)

    def colour_source(self, job: Job, factor: int) -> Source | None:
        """The same for `draw`."""
        source = self.source(job.region(self.size))
        return source if source and source.dtype == BYTES and 1 <= source.channels <= 4 else None

    def factor(self, reduction: float) -> int:
        """Returns the largest factor, up to `reduction`, by which the codec can downscale while it decodes."""
        return 1

    def decode_reduced(self, factor: int) -> Array:
        """Like `decode`, but downscaled by a factor that `factor()` returned."""
        return self.decode()

    def draw(self, job: Job, factor: int, background: Colour | None) -> None:
        """Decodes the region that `job` needs, downscaled by `factor`, and draws the job."""
        self.decode_region(job.region(self.size)).draw(job, self.size, background)

    def decode_labels(self) -> Array:
        """Like `decode`, but a palette or bilevel picture gives its indices."""
        return self.decode()

    def decode_channel(self, name: str | None) -> Array:
        """Returns one plane (H, W), such as depth. Only EXR has named channels."""
        samples = self.decode()
        if samples.ndim == 3 and (samples[..., :3] == samples[..., :1]).all() and samples.shape[2] in (1, 3, 4):
            return samples[..., 0]
        if samples.ndim != 2:
            raise Undecodable(f"one channel is needed, and this has shape {samples.shape}")
        return samples

    def decode_plane(self, name: str | None, region: Region) -> Patch:
        """Like `decode_channel`, but it may leave out anything outside `region`."""
        return Patch(self.decode_channel(name)) if self.plane_dtype is None else self.decode_region(region)


class Cached(Picture):
    """Caches a picture's decoded pixels. Each reduction has its own entry, so results equal those without a cache."""

    def __init__(self, picture: Picture) -> None:
        self.picture, self.size, self.orientation = picture, picture.size, picture.orientation
        self._kept: dict[object, Any] = {}

    @property
    def held_bytes(self) -> int:
        return self.picture.held_bytes + 4 * self.size[0] * self.size[1]

    def _once(self, key: object, decode: Callable[..., _Result], *arguments: Any) -> _Result:
        if key not in self._kept:
            self._kept[key] = decode(*arguments)
        result: _Result = self._kept[key]
        return result

    def decode(self) -> Array:
        return self.decode_reduced(1)

    def factor(self, reduction: float) -> int:
        return self.picture.factor(reduction)

    def decode_reduced(self, factor: int) -> Array:
        return self._once(factor, self.picture.decode_reduced, factor)

    def draw(self, job: Job, factor: int, background: Colour | None) -> None:
        Patch(self.decode_reduced(factor)).draw(job, reduced(self.size, factor), background)

    def decode_labels(self) -> Array:
        return self._once("labels", self.picture.decode_labels)

    def decode_channel(self, name: str | None) -> Array:
        return self._once(("channel", name), self.picture.decode_channel, name)

    def decode_plane(self, name: str | None, region: Region) -> Patch:
        return self._once(("plane", name), self.picture.decode_plane, name, (0, 0, *self.size[::-1]))


class Pixels(Picture):
    """A raster that needs no decoding."""

    def __init__(self, array: Array) -> None:
        self.size = array.shape[0], array.shape[1]
        self._array = array

    @property
    def held_bytes(self) -> int:
        return self._array.nbytes

    def decode(self) -> Array:
        return self._array

    def colour_source(self, job: Job, factor: int) -> Source | None:
        is_rgb = self._array.dtype == BYTES and self._array.shape[2:] == (3,) and self._array.flags.c_contiguous
        return Source.of(self._array, 0, 0, self.size) if is_rgb else None
