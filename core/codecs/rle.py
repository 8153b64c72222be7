"""COCO's run-length masks. Runs go down the columns and start with zeros. They are a list, or packed into text."""

from __future__ import annotations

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
    return np.ascontiguousarray(_columns(_runs(rle), *rle["size"]))


def used_columns(rle: Mapping[str, Any]) -> tuple[Array, int]:
    """Returns the columns of a mask that have pixels, with an empty one on either side, and the first one's place."""
    runs, (height, width) = _runs(rle), rle["size"]
    left = max(runs[0] // height - 1, 0)
    runs[0] -= left * height
    right = max(runs[-1] // height - 1, 0) if len(runs) % 2 else 0
    runs[-1] -= right * height
    return _columns(runs, height, width - left - right), left


def _columns(runs: list[int], height: int, width: int) -> Array:
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def _runs(rle: Mapping[str, Any]) -> list[int]:
    (height, width), counts = rle["size"], rle["counts"]
    counts = counts.encode() if isinstance(counts, str) else counts
    runs = _unpacked(counts) if isinstance(counts, bytes) else list(map(operator.index, counts))
    if height * width > MAX_PIXELS:
        raise ValueError(f"The mask claims {width}x{height} pixels, and the limit is {MAX_PIXELS:,}.")
    if sum(runs) != height * width or min(runs, default=0) < 0:
        raise ValueError(f"The runs do not fill a mask of {width}x{height} pixels.")
    return runs


def encode_rle(mask: npt.ArrayLike) -> dict[str, Any]:
    """Returns the COCO run-length encoding of the nonzero pixels of an (H, W) array, with the counts as text."""
    if np.ndim(mask) != 2:
        raise ValueError(f"A mask must have shape (H, W); got {np.shape(mask)}.")
    flat = np.asarray(mask, bool).T.ravel()
    runs = np.diff(np.concatenate([[0] * (1 + flat[:1].any()), np.flatnonzero(flat[1:] != flat[:-1]) + 1, [len(flat)]]))
    runs[3:] -= runs[1:-2].copy()
    rest = runs[:, None] >> _BITS * np.arange(len(flat).bit_length() // _BITS + 1)
    has_more = (rest < -_SIGN) | (rest >= _SIGN)
    is_used = np.ones_like(has_more)
    is_used[:, 1:] = has_more[:, :-1]
    codes = _FIRST_CODE + (rest & (_MORE - 1)) + _MORE * has_more
    return {"size": list(np.shape(mask)), "counts": codes[is_used].astype(np.uint8).tobytes().decode()}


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
