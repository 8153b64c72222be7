"""Lens distortion on the normalised image plane (x / z, y / z), in NumPy or JAX.

A lens is nine numbers: OpenCV's k1, k2, p1, p2, k3, k4, k5, k6, then 1 for a fisheye and 0 otherwise.
A fisheye uses k1 to k4 as OpenCV's fisheye model does. Because the model is a number, lenses of both
kinds can share a batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array

NAMES = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "fisheye")
_NEWTON_STEPS = 10


def from_names(values: Mapping[str, float]) -> Array:
    if unknown := values.keys() - set(NAMES):
        raise ValueError(f"A lens has the coefficients {NAMES}; got {sorted(unknown)}.")
    return np.array([values.get(name, 0) for name in NAMES], np.float64)


def distort(x: Any, y: Any, lens: Any, xp: Any = np) -> tuple[Any, Any]:
    """Returns the distorted position of the ideal point (x, y). `lens[..., i]` must broadcast against x and y."""
    k1, k2, p1, p2, k3, k4, k5, k6, fisheye = (lens[..., i] for i in range(9))
    r2 = x * x + y * y
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)) * (1 - fisheye))
    if xp is not np or fisheye.any():  # Under `jax.jit` the kind of lens is not known.
        radius = xp.sqrt(r2 + 1e-20)
        radial = xp.where(fisheye > 0, _fisheye_radius(xp.arctan(radius), k1, k2, k3, k4) / radius, radial)
    return x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


def _fisheye_radius(angle: Any, k1: Any, k2: Any, k3: Any, k4: Any) -> Any:
    a2 = angle * angle
    return angle * (1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * k4))))


def undistort(x: Any, y: Any, lens: Any, xp: Any = np) -> tuple[Any, Any, Any]:
    """Inverts `distort`, returning the direction (x, y, z) in the camera's frame that the lens maps to (x, y).

    z is 1, except for a fisheye, which can see past 90 degrees.
    """
    k1, k2, p1, p2, k3, k4, k5, k6, fisheye = (lens[..., i] for i in range(9))
    seen = xp.sqrt(x * x + y * y + 1e-20)
    angle, u, v = seen, x, y
    for _ in range(_NEWTON_STEPS):
        a2 = angle * angle
        slope = 1 + a2 * (3 * k1 + a2 * (5 * k2 + a2 * (7 * k3 + a2 * 9 * k4)))
        angle = angle - fisheye * (_fisheye_radius(angle, k1, k2, k3, k4) - seen) / xp.maximum(slope, 0.05)

        r2 = u * u + v * v
        above, below = 1 + r2 * (k1 + r2 * (k2 + r2 * k3)), 1 + r2 * (k4 + r2 * (k5 + r2 * k6)) * (1 - fisheye)
        radial = above / below
        growth = 2 * (k1 + r2 * (2 * k2 + r2 * 3 * k3) - radial * (k4 + r2 * (2 * k5 + r2 * 3 * k6))) / below
        error_u = u * radial + 2 * p1 * u * v + p2 * (r2 + 2 * u * u) - x
        error_v = v * radial + 2 * p2 * u * v + p1 * (r2 + 2 * v * v) - y
        du, dv = radial + u * u * growth + 2 * p1 * v + 6 * p2 * u, radial + v * v * growth + 2 * p2 * u + 6 * p1 * v
        mixed = u * v * growth + 2 * p1 * u + 2 * p2 * v
        step = (1 - fisheye) / xp.maximum(du * dv - mixed * mixed, 0.01)
        u, v = u - step * (dv * error_u - mixed * error_v), v - step * (du * error_v - mixed * error_u)
    shrink = xp.sin(angle) / seen
    return (
        xp.where(fisheye > 0, x * shrink, u),
        xp.where(fisheye > 0, y * shrink, v),
        xp.where(fisheye > 0, xp.cos(angle), 1),
    )


def directions(u: Any, v: Any, K: Any, lens: Any = None, xp: Any = np) -> tuple[Any, Any, Any]:
    """Returns the rays through the pixel positions (u, v), in the camera's frame. `K[..., i, j]` must broadcast."""
    y = (v - K[..., 1, 2]) / K[..., 1, 1]
    x = (u - K[..., 0, 2] - K[..., 0, 1] * y) / K[..., 0, 0]
    y = xp.broadcast_to(y, x.shape)
    return (x, y, xp.ones_like(x)) if lens is None else undistort(x, y, lens, xp)
