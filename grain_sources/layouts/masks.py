"""Gives all masks of a dataset one form, whichever way each was saved."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.errors import DataError, Undecodable, warn
from viewgrain.core.fields.mask import MOST_LABELS, has_transparency, is_cut_out
from viewgrain.grain_sources.source import spread
from viewgrain.grain_sources.stores.store import Store

_PLANES = {"P": "B", "L": "B", "I;16": "H", "I": "i", "F": "f"}
_SAMPLES = 8
_LUMA = np.array([0.299, 0.587, 0.114])


class Form(NamedTuple):
    """What a dataset's masks are given as. It is all numbers, so that an index can hold it."""

    channels: int = 1
    type_code: int = ord("B")
    has_labels: bool = False
    """Whether the values are small class numbers, so that a palette's indices count, and not what it shows."""


def survey(store: Store, members: Array, most: int, budget: int = 2**24) -> Form:
    """Returns the form for the masks at these positions, from at most `most` of them."""
    places = dict.fromkeys([*spread(len(members), _SAMPLES), *spread(len(members), most)])
    return form_of(store.origin.overlapped(functools.partial(_read, store), map(members.item, places)), budget)


def form_of(files: Iterable[bytes], budget: int = 2**24) -> Form:
    """Returns the narrowest form that holds all these masks. Headers tell all but whether RGB is grey.

    After the first few, it reads at most `budget` bytes, and decodes a quarter as many pixels.
    """
    modes, looks, seen = collections.Counter[str](), set[str](), set[int]()
    dtype, size, pixels = np.dtype(np.uint8), 0, 0
    for number, data in enumerate(files):
        if (size := size + len(data)) > budget and number >= _SAMPLES:
            break
        if hash(data) in seen:  # Empty masks are all alike, and so cost one decoding.
            continue
        seen.add(hash(data))
        with contextlib.suppress(Undecodable):
            picture = codecs.parse(data)
            modes[picture.mode] += 1
            is_open = picture.mode not in _PLANES and "colour" not in looks and 4 * pixels < budget
            if is_open or modes[picture.mode] <= _SAMPLES:
                mask = picture.decode_labels()
                looks.add("indices" if picture.mode == "P" else _look(mask))
                dtype, pixels = np.promote_types(dtype, mask.dtype), pixels + mask.shape[0] * mask.shape[1]
    # Among cut-outs, a mask of everything is an opaque photo. Where all are blank, only the headers tell.
    is_colour = "colour" in looks or ("photo" in looks and "cut-out" not in looks)
    if is_colour or (looks == {"blank"} and not modes.keys() & _PLANES.keys()):
        return Form(3, ord(dtype.char))
    return Form(1, ord(dtype.char), "labels" in looks or not looks & {"bright", "cut-out"})


def are_classes(store: Store, members: Array) -> bool:
    """Returns whether these masks are planes of 8-bit class numbers, and not of the foreground, hard or soft."""
    files, seen = list(store.origin.overlapped(functools.partial(_read, store), members.tolist())), set[int]()
    if form_of(files) != Form(has_labels=True):
        return False
    for data in files:
        with contextlib.suppress(Undecodable):
            picture = codecs.parse(data)
            own = np.unique(np.atleast_3d(picture.decode_labels())[..., 0]).tolist()
            if data.startswith(Jpeg.SIGNATURE) or len(own) > MOST_LABELS:
                return False
            seen.update(own if set(own) - {0, 255} else ())
    return bool(seen - {0, 1})


def _read(store: Store, member: int) -> bytes:
    with contextlib.suppress(DataError):  # It is reported where a batch needs it.
        return store.read_at(member)
    return b""


def _look(mask: Array) -> str:
    if is_cut_out(mask):
        return "cut-out"
    if not is_grey(mask):
        return "colour" if looks_drawn(mask) else "photo"
    if not np.ptp(plane := np.atleast_3d(mask)[..., 0]):
        return "blank"
    return "bright" if plane.sum() > MOST_LABELS * np.count_nonzero(plane) else "labels"


def is_grey(mask: Array) -> bool:
    return mask.ndim == 2 or mask.shape[2] < 3 or all(np.array_equal(mask[..., 0], mask[..., c]) for c in (1, 2))


def looks_drawn(mask: Array, blur: int = 8) -> bool:
    """Returns whether a picture has few distinct values, like a mask and unlike a photo.

    Values within about `blur` of each other count as one, which allows for JPEG.
    """
    step = 1 + int(np.sqrt(mask.shape[0] * mask.shape[1])) // 256
    pixels = np.atleast_3d(mask)[::step, ::step, :3]
    if len(_counts(pixels)) <= MOST_LABELS:
        return True
    counts = _counts(np.rint(pixels / blur))
    return pixels.dtype == np.uint8 and bool(counts[-(4 if is_grey(pixels) else 16) :].sum() > 0.9 * counts.sum())


def _counts(pixels: Array) -> Array:
    """Returns how many pixels each colour has, in rising order."""
    return np.sort(np.unique(pixels @ 65536.0 ** np.arange(pixels.shape[2]), return_counts=True)[1])


def conformed(load: Callable[[], bytes | Array], form: Form, where: str) -> bytes | Array:
    """Returns the mask's file if that has this form, or else its decoded values in this form."""
    data, dtype = load(), np.dtype(chr(form.type_code))
    if isinstance(data, np.ndarray):
        return data
    try:
        picture = codecs.parse(data)
        may_be_shown = picture.mode == "P" and not form.has_labels
        if form.channels == 1 and _PLANES.get(picture.mode) == dtype.char and not may_be_shown:
            return data
        mask = stored = picture.decode_labels()
        if may_be_shown:
            mask = shown if is_grey(shown := picture.decode()) or form.channels > 1 else stored
    except Undecodable:
        return data  # `Mask` reports the error when it decodes the file.
    mask = _without_alpha(np.atleast_3d(mask), form)
    if form.channels == 1 and not is_grey(mask):
        grey = np.rint(mask @ _LUMA[:, None]).astype(mask.dtype)
        # A mask with lossy edges has many more colours than classes, and some always merge.
        if len(_counts(grey)) < len(_counts(mask)) <= MOST_LABELS:
            cause = "it is in colour among grey masks, and two of its colours are the same grey"
            raise DataError(where, cause, "Save it like the others.")
        warn(where, "this mask is in colour, and is read as grey like the others.")
        mask = grey
    mask = mask[..., 0] if form.channels == 1 else np.broadcast_to(mask, (*picture.size, 3))
    # 8 bits are stretched to 16 by repeating them. Values that would be lost stay, in an odd record.
    if mask.dtype != dtype and any(np.array_equal(mask.astype(dtype) * k, mask) for k in (1, np.uint16(257))):
        mask = mask.astype(dtype)
    return data if mask.dtype == stored.dtype and np.array_equal(mask, stored) else np.ascontiguousarray(mask)


def _without_alpha(mask: Array, form: Form) -> Array:
    """Returns the channels that hold the mask: the colours, or the alpha."""
    if mask.shape[2] not in (2, 4):
        return mask
    colours, alpha = mask[..., :-1], mask[..., -1:]
    is_blank, is_plane = (colours == colours[:1, :1]).all(), form.channels == 1
    if has_transparency(mask):
        may_be_one_label = not is_plane or (form.has_labels and is_grey(colours))
        is_in_alpha = is_blank or (is_cut_out(mask) and not (may_be_one_label and looks_drawn(colours)))
    else:  # Among cut-outs, one of nothing is all clear, and one of everything is an opaque photo.
        is_in_alpha = (is_blank and not alpha.any()) or (is_plane and _look(colours) == "photo")
    return alpha if is_in_alpha else colours
