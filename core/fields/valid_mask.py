"""A mask of the pixels that may be used."""

from __future__ import annotations

from viewgrain.core.fields.mask import Mask


class ValidMask(Mask):
    """A `Mask` that is 0 where the view must be ignored, unlike one of the foreground.

    It is a type, so that its meaning stays with the record through conversion, subsets and joins.
    """

    KIND = "valid_mask"
