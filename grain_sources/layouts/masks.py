"""Gives all masks of a dataset one number of channels, whichever way each was saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.mask import MOST_LABELS, Mask, has_transparency, is_cut_out
from viewgrain.grain_sources.stores.store import Store

GREY = 1


def sampled(store: Store, members: Iterable[int]) -> Iterator[Array]:
    """Yields the decoded files at these positions, with all their channels, and skips those that cannot be read."""
    for member in members:
        try:
            yield decoded(store.read_at(member))
        except DataError:  # It is reported where a batch needs it.
            continue


def decoded(data: bytes | Array) -> Array:
    file = Mask(data)
    return file.decoding(file.picture().decode_labels)


def channels(masks: Iterable[Array]) -> int:
    """Returns the smallest number of channels among these masks, in which a cut-out has one."""
    masks = list(masks)
    if coded := [mask for mask in masks if has_transparency(mask) and not is_cut_out(mask)]:
        # The others may show one label alone, and so look like cut-outs.
        return int(min(mask.shape[2] for mask in coded))
    return min((GREY if mask.ndim == 2 or is_cut_out(mask) else mask.shape[2] for mask in masks), default=GREY)


def are_in_colour(masks: Iterable[Array]) -> bool:
    return any(not is_grey(mask) and not is_cut_out(mask) for mask in masks)


def is_grey(mask: Array) -> bool:
    return mask.ndim == 2 or mask.shape[2] < 3 or bool((mask[..., :3] == mask[..., :1]).all())


def looks_drawn(mask: Array) -> bool:
    """Returns whether a picture has few distinct values, like a mask and unlike a photo. It allows for JPEG blur."""
    step = 1 + int(np.sqrt(mask.shape[0] * mask.shape[1])) // 256
    pixels = np.atleast_3d(mask)[::step, ::step, :3]
    if len(np.unique(pixels)) <= MOST_LABELS:
        return True
    if pixels.dtype != np.uint8:
        return False
    levels = (pixels.astype(np.int32) + 4) // 8
    counts = np.sort(np.bincount((levels @ 33 ** np.arange(levels.shape[2])).ravel()))
    return bool(counts[-(4 if is_grey(pixels) else 16) :].sum() > 0.9 * counts.sum())


def conformed(load: Callable[[], bytes | Array], count: int, where: str) -> bytes | Array:
    """Returns the mask's file if that has `count` channels, or else its decoded values with `count` channels."""
    data = load()
    if isinstance(data, np.ndarray):
        return data
    try:
        picture = codecs.parse(data)
        if picture.has_one_plane and count == GREY:
            return data
        mask = np.atleast_3d(picture.decode_labels())
    except Undecodable:
        return data  # `Mask` reports the error when it decodes the file.
    colours, has_alpha = mask[..., : 3 if mask.shape[2] > 2 else 1], mask.shape[2] in (2, 4)
    if mask.shape[2] == count:
        return mask if is_cut_out(mask) else data  # `Mask` would keep only the alpha of such a file.
    if has_alpha and _is_in_alpha(mask, colours, count):
        colours = mask[..., -1:]
    if count < 3 and not is_grey(colours):
        raise DataError(where, "this mask is in colour, and others of its dataset are grey", "Save them all alike.")
    if count == GREY:
        return colours[..., 0]
    planes = np.broadcast_to(colours[..., : 1 if count < 3 else 3], (*picture.size, 1 if count < 3 else 3))
    return np.dstack([planes, np.full_like(planes[..., :1], 255)] if count in (2, 4) else [planes])


def _is_in_alpha(mask: Array, colours: Array, count: int) -> bool:
    """Returns whether a file's mask is its alpha channel, in a dataset whose masks have `count` channels."""
    is_blank = bool((colours == colours[:1, :1]).all())
    if has_transparency(mask):
        return is_blank or (is_cut_out(mask) and (count == GREY or not looks_drawn(mask)))
    # Among cut-outs, one of nothing is all clear, and one of everything is an opaque photo.
    is_photo = count == GREY and not is_grey(colours) and not looks_drawn(colours)
    return is_photo or (is_blank and not mask[..., -1].any() and count == GREY)
