"""Rotates, shears and translates an image without changing its size."""

from __future__ import annotations

import math
from typing import TypeAlias

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from viewgrain.core.arrays import Array, Colour, Size
from viewgrain.core.warp import Warp
from viewgrain.transforms.colours import ROUND_DOWN

Matrix: TypeAlias = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f): the output at (x, y) is the input at (a x + b y + c, d x + e y + f)."""

INTERPOLATIONS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
# Pillow and TensorFlow round a half-way position up, and OpenCV to even.
_ROUND_HALF_UP = 1e-4


def rotation(degrees: float, x: float, y: float) -> Matrix:
    """Returns the matrix of an anticlockwise rotation about (x, y)."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y


def as_warp(matrix: Matrix, size: Size) -> Warp:
    """Returns what `warp` does with `matrix` to a canvas of `size`."""
    a, b, c, d, e, f = matrix
    return Warp(size, size, a, e, c + (1 - a - b) / 2, f + (1 - d - e) / 2, kx=b, ky=d).inverse()


def warp(pixels: Array, matrix: Matrix, interpolation: str, fill: Colour) -> Array:
    """Resamples `pixels` by `matrix`, with the first pixel's centre at (0, 0).

    Pixels that come from outside the image are `fill`, with a hard edge.
    """
    size, affine = pixels.shape[1::-1], np.reshape(matrix, (2, 3))
    nearest, flags = affine + np.array([0, 0, _ROUND_HALF_UP]), cv2.WARP_INVERSE_MAP
    if interpolation == "nearest":
        return cv2.warpAffine(pixels, nearest, size, flags=flags | cv2.INTER_NEAREST, borderValue=fill)
    inside = cv2.warpAffine(np.ones(pixels.shape[:2], np.uint8), nearest, size, flags=flags | cv2.INTER_NEAREST)
    a, b, c, d, e, f = matrix
    if interpolation == "bicubic" and (a, d, e, f) == (1, 0, 1, 0):
        sampled = _shift_rows(pixels, b, c)
    elif interpolation == "bicubic" and (a, b, c, e) == (1, 0, 0, 1):
        sampled = cv2.transpose(_shift_rows(cv2.transpose(pixels), d, f))
    else:
        flags |= INTERPOLATIONS[interpolation]
        sampled = cv2.warpAffine(pixels, affine, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    output = np.empty(pixels.shape, np.uint8)
    output.reshape(len(output), -1)[:] = np.tile(np.array(fill, np.uint8), size[0])
    return cv2.copyTo(sampled, inside, output)


def _shift_rows(pixels: Array, slope: float, start: float) -> Array:
    """Resamples each row y bicubically at x + `slope * y + start`.

    All pixels of a row share their filter weights, which makes this far faster than a general warp.
    """
    height, width, channels = pixels.shape
    whole, t = np.divmod(slope * np.arange(height) + start, 1)
    margin, s, row_length = int(abs(whole).max()) + 2, 1 - t, width * channels
    padded = cv2.copyMakeBorder(pixels, 0, 0, margin, margin, cv2.BORDER_REPLICATE).reshape(height, -1)
    firsts = (whole.astype(np.intp) + margin - 1) * channels
    rows = sliding_window_view(padded, row_length + 3 * channels, axis=1)[np.arange(height), firsts]
    taps = sliding_window_view(rows.astype(np.float32), row_length, axis=1)[:, ::channels]
    # Pillow's affine transform takes Keys's cubic with a = -1.
    weights = np.array([-t * s * s, s * (1 + t * s), t * (1 + t * s), -t * t * s], np.float32)
    sums = np.einsum("ky,ykx->yx", weights, taps)
    return np.reshape(cv2.addWeighted(sums, 1, sums, 0, ROUND_DOWN, dtype=cv2.CV_8U), pixels.shape)
