"""Values that must not be blended."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Self

import cv2
import numpy as np
import numpy.typing as npt

from viewgrain.core import codecs, nearest
from viewgrain.core.arrays import Array
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.fields.field import Canvas
from viewgrain.core.fields.raster import Raster, RasterData, RasterInput
from viewgrain.core.undrawn import Computed, Undrawn
from viewgrain.core.warp import Warp

MOST_LABELS = 64
_LOOKED_AT, _LEAST_PIXELS_A_LABEL = 4096, 8


def ignored_among(classes: int) -> int:
    """Returns the value of ignored pixels: the largest of the narrowest type that holds it and so many classes."""
    return int(np.iinfo(np.min_scalar_type(classes)).max)


def has_transparency(pixels: Array) -> bool:
    """Returns whether a decoded picture has an alpha channel that varies."""
    return pixels.shape[2:] in ((2,), (4,)) and bool(np.ptp(pixels[..., -1]))


def is_cut_out(pixels: Array) -> bool:
    """Returns whether a decoded mask file has its mask in alpha, and not as a few colours on a clear background."""
    if not has_transparency(pixels):
        return False
    alpha = pixels[..., -1]
    colours = pixels[alpha == alpha.max()][:, :-1]
    if (colours == colours[0]).all():
        return True
    some = colours[:: 1 + len(colours) // _LOOKED_AT].astype(np.int64)
    count = len(np.unique(some @ 65536 ** np.arange(some.shape[1])))
    return count > min(MOST_LABELS, len(some) // _LEAST_PIXELS_A_LABEL)


class Mask(Raster):
    """Labels (H, W), or any values (H, W, C) that must not be blended.

    They are sampled by nearest neighbour and keep their dtype.

    Args:
        data: An array or a picture, in any form that `Image` takes. A palette gives its indices, and a cut-out, whose
            mask is in its transparency, gives its alpha channel.
        fill: What padding and rotation give it, unless the step has a `mask_fill`. Masks of classes use 255, which
            means that the pixel is ignored.
        table: The class for each stored value, from 0. The mask then has the narrowest type that holds these and
            `fill`. A stored value beyond the table makes a bad record, unless it is `fill`.
        origin: Where the data comes from, for error messages.

    >>> import numpy as np
    >>> mask = vg.Mask(np.array([[0, 1, 2]]), table=[255, 0, 1], fill=255)
    >>> vg.transforms.Render().map(vg.transforms.Pad(1).map(vg.View(mask=mask)))["mask"][1].tolist()
    [255, 255, 0, 1, 255]
    """

    KIND = "mask"
    fill: float = 0
    table: Array | None = None

    def __init__(
        self, data: RasterInput, *, fill: float = 0, table: npt.ArrayLike | None = None, origin: str = ""
    ) -> None:
        super().__init__(data, origin=origin)
        if type(fill) is not int and not isinstance(fill := np.asarray(fill).tolist(), int | float):
            raise ValueError(f"fill must be a number, such as 255; got {fill!r}.")
        self.fill, self.table = fill, None if table is None else _as_table(table, fill)

    def relabelled(self, table: npt.ArrayLike, fill: float | None = None) -> Self:
        """Returns a copy in which class c is `table[c]`. Ignored pixels stay so, as `fill` if a wider one is needed."""
        fill = self.fill if fill is None else fill
        table = _as_table(table, fill)
        if fill != self.fill and self.fill >= len(table):
            table = np.pad(table, (0, int(self.fill) + 1 - len(table)), constant_values=fill)
        copy = self.replace(table=table, fill=fill)
        return copy if self.table is None else copy.replace(table=copy._classes(self.table))

    def samples(self) -> Array:
        return self._classes(self._values())

    def undrawn(self, warps: Sequence[Warp]) -> list[Undrawn]:
        picture = self.picture()
        if (dtype := picture.plane_dtype) is not None:
            decode = functools.partial(self.decoding, picture.decode_region)
            return self._plans(nearest.Sampler(picture.size, decode, picture.source), warps, (), dtype)
        labels = self._values()  # Nothing else tells its type and channels.
        flat = labels.reshape(*picture.size, -1) if labels.ndim > 3 else labels
        plans = self._plans(nearest.of_array(flat), warps, flat.shape[2:], flat.dtype)
        if flat is labels:
            return plans
        return [Computed((*plan.shape[:2], *labels.shape[2:]), plan.dtype, _reshaped, plan) for plan in plans]

    def _plans(
        self, sampler: nearest.Sampler, warps: Sequence[Warp], channels: tuple[int, ...], dtype: np.dtype[Any]
    ) -> list[Undrawn]:
        if self.table is None:
            return sampler._replace(fill=self.fill).plans(warps, channels, dtype)
        sampler = sampler._replace(fill=self.fill, look_up=(dtype, self._write_classes))
        return sampler.plans(warps, channels, self.table.dtype)

    def _write_classes(self, values: Array, target: Array) -> None:
        target[...] = self._classes(values)

    def _classes(self, values: Array) -> Array:
        if (table := self.table) is None:
            return values
        if values.dtype.kind not in "biu":
            raise self.error(f"a table needs whole numbers, and it holds {values.dtype}", "Save it as integers.")
        beyond = values >= len(table) if values.dtype.kind == "u" else (values >= len(table)) | (values < 0)
        if (unknown := beyond & (values != self.fill)).any():
            cause = f"it holds {values[unknown][0]}, and only 0 to {len(table) - 1} have a class"
            raise self.error(cause, "Mend the file, or the list of classes.")
        if values.dtype == table.dtype == np.uint8 and values.ndim == 2 and values.size:
            full = np.full(256, self.fill, np.uint8)
            full[: len(table)] = table[:256]
            return cv2.LUT(values, full)
        classes = table.take(values, mode="clip")
        classes[beyond] = self.fill
        return classes

    def holding(self, data: RasterData, pending: Warp | None = None) -> Self:
        """`data` holds classes, as `samples` and `render` give them, so the table no longer applies."""
        return super().holding(data, pending).replace(table=None)

    def verify(self, canvas: Canvas) -> None:
        super().verify(canvas)
        if self.table is not None:  # The check above looks up one pixel.
            self.samples()

    def settings(self) -> dict[str, Any]:
        return ({"fill": self.fill} if self.fill else {}) | ({} if self.table is None else {"table": self.table})

    def stored_with_geometry(self) -> dict[str, Any]:
        return self.holding(self.whole()).to_stored()

    def _values(self) -> Array:
        return self.decoding(lambda: self._labels(self.picture()))

    def _labels(self, picture: codecs.Picture) -> Array:
        labels = picture.decode_labels()
        if labels.ndim == 2 or labels.dtype != np.uint8 or not isinstance(data := self.data, bytes):
            return labels
        # Conversion stores arrays as zstd, and their last channel may mean anything.
        return labels[..., -1] if not data.startswith(Zstd.SIGNATURE) and is_cut_out(labels) else labels


def _as_table(table: npt.ArrayLike, fill: float) -> Array:
    classes = np.asarray(table)
    if classes.ndim != 1 or not classes.size or classes.dtype.kind not in "iu" or not float(fill).is_integer():
        raise ValueError("table must list a whole number for each stored value, and fill must then be whole too.")
    low, high = min(classes.min().item(), int(fill)), max(classes.max().item(), int(fill))
    return classes.astype(np.min_scalar_type(high if low >= 0 else min(low, -high - 1)))


def _reshaped(plan: Undrawn, target: Array) -> None:
    target[...] = np.asarray(plan).reshape(target.shape)
