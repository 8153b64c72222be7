"""Rotating, shearing and shifting a picture within its own frame."""

from __future__ import annotations

import math
from typing import TypeAlias

import cv2
import numpy as np

from viewgrain.core.arrays import Array, Colour
from viewgrain.transforms.colours import DOWN

Matrix: TypeAlias = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f): the output at (x, y) is the input at (a x + b y + c, d x + e y + f)."""

INTERPOLATIONS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
# Pillow and TensorFlow round a position's half up, and OpenCV to even.
_UP = 1e-4


def rotation(degrees: float, x: float, y: float) -> Matrix:
    """Anticlockwise about (x, y)."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y


def moved(pixels: Array, matrix: Matrix, interpolation: str, fill: Colour) -> Array:
    """The first pixel's centre is at (0, 0). What comes from outside is `fill`, with a hard edge."""
    size, affine = pixels.shape[1::-1], np.reshape(matrix, (2, 3))
    nearest, flags = affine + np.array([0, 0, _UP]), cv2.WARP_INVERSE_MAP
    if interpolation == "nearest":
        return cv2.warpAffine(pixels, nearest, size, flags=flags | cv2.INTER_NEAREST, borderValue=fill)
    inside = cv2.warpAffine(np.ones(pixels.shape[:2], np.uint8), nearest, size, flags=flags | cv2.INTER_NEAREST)
    if interpolation == "bicubic" and matrix[:2] + matrix[3:5] == (1, 0, 0, 1):
        sampled = _shifted(pixels, matrix[2], matrix[5])
    else:
        flags |= INTERPOLATIONS[interpolation]
        sampled = cv2.warpAffine(pixels, affine, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    output = np.empty(pixels.shape, np.uint8)
    output.reshape(len(output), -1)[:] = np.tile(np.array(fill, np.uint8), size[0])
    return cv2.copyTo(sampled, inside, output)


def _shifted(pixels: Array, x: float, y: float) -> Array:
    """Every pixel has the same weights, so this is a filter and a move by whole pixels."""
    (left, across), (top, down) = divmod(x, 1), divmod(y, 1)
    kernel = np.outer(_cubic(down), _cubic(across))
    padded = cv2.copyMakeBorder(pixels, 1, 0, 1, 0, cv2.BORDER_REPLICATE)  # A pixel may lie before the first centre.
    filtered = cv2.filter2D(padded, -1, kernel, anchor=(1, 1), delta=DOWN, borderType=cv2.BORDER_REPLICATE)
    whole = np.array([[1, 0, left + 1], [0, 1, top + 1]])
    return cv2.warpAffine(filtered, whole, pixels.shape[1::-1], flags=cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST)


def _cubic(t: float) -> tuple[float, ...]:
    """The weights of the samples at -1, 0, 1 and 2. Pillow's affine transform takes Keys's cubic with a = -1."""
    s = 1 - t
    return -t * s * s, s * (1 + t * s), t * (1 + t * s), -t * t * s
