"""Values that must not be blended."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from viewgrain.core import codecs, nearest
from viewgrain.core.arrays import Array
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.fields.raster import Raster
from viewgrain.core.undrawn import Computed, Undrawn
from viewgrain.core.warp import Warp

MOST_LABELS = 64
_LOOKED_AT, _LEAST_PIXELS_A_LABEL = 4096, 8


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
        origin: Where the data comes from, for error messages.
    """

    KIND = "mask"

    def samples(self) -> Array:
        return self.decoding(lambda: self._labels(self.picture()))

    def undrawn(self, warps: Sequence[Warp]) -> list[Undrawn]:
        picture = self.picture()
        if (dtype := picture.plane_dtype) is not None:
            decode = functools.partial(self.decoding, picture.decode_region)
            return nearest.Sampler(picture.size, decode, picture.source, is_mask=True).plans(warps, (), dtype)
        labels = self.samples()  # Nothing else tells its type and channels.
        flat = labels.reshape(*picture.size, -1) if labels.ndim > 3 else labels
        plans = nearest.of_array(flat, is_mask=True).plans(warps, flat.shape[2:], flat.dtype)
        if flat is labels:
            return plans
        return [Computed((*plan.shape[:2], *labels.shape[2:]), plan.dtype, _reshaped, plan) for plan in plans]

    def _labels(self, picture: codecs.Picture) -> Array:
        labels = picture.decode_labels()
        if labels.ndim == 2 or labels.dtype != np.uint8 or not isinstance(data := self.data, bytes):
            return labels
        # Conversion stores arrays as zstd, and their last channel may mean anything.
        return labels[..., -1] if not data.startswith(Zstd.SIGNATURE) and is_cut_out(labels) else labels


def _reshaped(plan: Undrawn, target: Array) -> None:
    target[...] = np.asarray(plan).reshape(target.shape)
