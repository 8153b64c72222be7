"""Operations on uint8 RGB images (H, W, 3) that the augmentations share. None writes to its input.

Those that Pillow also has match it to within one grey level, and are several times faster.
"""

from __future__ import annotations

from collections.abc import Mapping

import cv2
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.native.rasters import Change, jitter

LEVELS = np.arange(256.0)
# OpenCV rounds to nearest. Adding this makes it round down, as Pillow and TensorFlow do.
ROUND_DOWN = -0.4999
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def look_up(pixels: Array, levels: Array) -> Array:
    """Maps pixel values through the table `levels`, (256,) or (256, 3), which is clipped and rounded down."""
    return cv2.LUT(pixels, np.ascontiguousarray(levels.clip(0, 255), np.uint8)[None])


def _blend(start: Array, pixels: Array, factor: float) -> Array:
    """Interpolates from `start` at factor 0 to `pixels` at 1, and extrapolates beyond 1."""
    return cv2.addWeighted(start, 1 - factor, pixels, factor, ROUND_DOWN)


def grey(pixels: Array) -> Array:
    """Returns the image in grey, still with three channels."""
    return saturation(pixels, 0)


def jittered(pixels: Array, amounts: Mapping[str, float]) -> Array:
    """Scales the "brightness", "contrast" and "saturation", and turns the "hue", where 1 is a full circle, in order."""
    changes = [(Change[name.upper()], int(x * 255) % 256 if name == "hue" else x) for name, x in amounts.items()]
    return jitter(pixels, changes) if changes else pixels


def brightness(pixels: Array, factor: float) -> Array:
    return jittered(pixels, {"brightness": factor})


def contrast(pixels: Array, factor: float) -> Array:
    return jittered(pixels, {"contrast": factor})


def contrast_about(pixels: Array, factor: float, level: int) -> Array:
    return cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * level + ROUND_DOWN)


def saturation(pixels: Array, factor: float) -> Array:
    return jittered(pixels, {"saturation": factor})


def sharpness(pixels: Array, factor: float, rounding: float = 0) -> Array:
    """Blends with a smoothed copy, so a factor above 1 sharpens. The outermost pixels are unchanged."""
    smooth = cv2.filter2D(pixels, -1, _SMOOTHING, delta=rounding)
    smooth[[0, -1]], smooth[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return _blend(smooth, pixels, factor)


def blur(pixels: Array, sigma: float, side: int) -> Array:
    return cv2.GaussianBlur(pixels, (side, side), sigma)


def invert(pixels: Array) -> Array:
    return cv2.bitwise_not(pixels)


def solarize(pixels: Array, threshold: float) -> Array:
    return look_up(pixels, np.where(threshold > LEVELS, LEVELS, 255 - LEVELS))


def solarize_add(pixels: Array, addition: int) -> Array:
    return look_up(pixels, np.where(LEVELS < 128, LEVELS + addition, LEVELS))


def posterize(pixels: Array, bits: int) -> Array:
    return pixels & np.uint8(0xFF00 >> min(max(bits, 0), 8) & 0xFF)


def autocontrast(pixels: Array) -> Array:
    low, high = pixels.min(axis=0).min(axis=0), pixels.max(axis=0).max(axis=0)  # Far faster than both axes at once.
    scale = 255 / np.maximum(high - low, 1)
    return look_up(pixels, np.where(low < high, LEVELS[:, None] * scale - low * scale, LEVELS[:, None]))


def equalize(pixels: Array) -> Array:
    return look_up(pixels, np.stack([_equalized(pixels, channel) for channel in range(3)], axis=1))


def _equalized(pixels: Array, channel: int) -> Array:
    counts = cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
    step = (counts.sum() - counts[counts > 0][-1]) // 255
    return (counts.cumsum() - counts + step // 2) // step if step else LEVELS
