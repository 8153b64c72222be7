"""COCO's run-length masks. Runs go down the columns and start with zeros. They are a list, or packed into text."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array
from viewgrain.core.limits import MAX_PIXELS

_FIRST_CODE, _MORE, _SIGN, _BITS = 48, 32, 16, 5


def decode_rle(rle: Mapping[str, Any]) -> Array:
    """Returns the bool (H, W) mask of a COCO run-length encoding, `{"size": [H, W], "counts": a list or text}`."""
    (height, width), counts = rle["size"], rle["counts"]
    counts = counts.encode() if isinstance(counts, str) else counts
    runs = _unpacked(counts) if isinstance(counts, bytes) else list(map(operator.index, counts))
    if height * width > MAX_PIXELS:
        raise ValueError(f"The mask claims {width}x{height} pixels, and the limit is {MAX_PIXELS:,}.")
    if sum(runs) != height * width or min(runs, default=0) < 0:
        raise ValueError(f"The runs do not fill a mask of {width}x{height} pixels.")
    return np.ascontiguousarray(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T)


def encode_rle(mask: npt.ArrayLike) -> dict[str, Any]:
    """Returns the COCO run-length encoding of the nonzero pixels of an (H, W) array, with the counts as text."""
    if np.ndim(mask) != 2:
        raise ValueError(f"A mask must have shape (H, W); got {np.shape(mask)}.")
    flat = np.asarray(mask, bool).T.ravel()
    edges = [0, *np.flatnonzero(np.diff(flat, prepend=False)).tolist(), len(flat)]
    runs, codes = [stop - start for start, stop in itertools.pairwise(edges)], bytearray()
    for place, run in enumerate(runs):
        number, is_last = run - runs[place - 2] if place > 2 else run, False
        while not is_last:
            number, group = divmod(number, 2**_BITS)
            is_last = number == (-1 if group & _SIGN else 0)
            codes.append(_FIRST_CODE + group + (0 if is_last else _MORE))
    return {"size": list(np.shape(mask)), "counts": codes.decode()}


def _unpacked(text: bytes) -> list[int]:
    runs: list[int] = []
    number = shift = 0
    for group in (code - _FIRST_CODE for code in text):
        if not 0 <= group < 2 * _MORE or shift > 64:
            raise ValueError("The counts are not COCO's text.")
        number, shift = number + (group % _MORE << shift), shift + _BITS
        if group < _MORE:
            runs.append(number - (1 << shift if group & _SIGN else 0) + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
