"""Converts between rotation matrices and the forms that a network predicts, in NumPy or inside `jax.jit`."""

from __future__ import annotations

from typing import Any

import numpy as np

from viewgrain.transforms.arguments import array_module

KINDS = tuple(f"{frame}_{name}" for frame in ("ego", "allo") for name in ("quat", "rot6d", "log_quat", "lie_vec"))
_LENGTHS = {"quat": 4, "rot6d": 6, "log_quat": 3, "lie_vec": 3}
_TINY = 1e-20  # Added under a square root, it keeps values and gradients finite at zero.


def parse_kind(kind: str) -> tuple[bool, str]:
    """Returns whether `kind` is allocentric, and the name of its encoding."""
    if kind not in KINDS:
        raise ValueError(f"The rotation's kind must be one of {KINDS}; got {kind!r}.")
    return kind.startswith("allo"), kind.partition("_")[2]


def encode_rotation(rotation: Any, kind: str, translation: Any = None) -> Any:
    """Encodes rotation matrices as a network's targets, in NumPy or inside `jax.jit`.

    Args:
        rotation: Matrices (..., 3, 3), from the object's frame to the camera's.
        kind: "ego_" or "allo_", followed by an encoding, as in "allo_rot6d". An allocentric rotation is relative to
            the ray from the camera to the object.
        translation: The object's position (..., 3) in the camera's frame, with z > 0. Only "allo_" needs it.

    Returns:
        For "quat", (..., 4): (w, x, y, z) with w >= 0. For "rot6d", (..., 6): the first two columns. For "lie_vec",
        (..., 3): the axis times the angle in radians. For "log_quat", half of that.
    """
    (is_allocentric, name), xp = parse_kind(kind), array_module(rotation, translation)
    rotation = xp.asarray(rotation)
    if is_allocentric:
        rotation = _product(_ego_from_allo(translation, xp).swapaxes(-1, -2), rotation)
    if name == "rot6d":
        return xp.concatenate([rotation[..., 0], rotation[..., 1]], axis=-1)
    quaternion = _quaternion(rotation, xp)
    if name == "quat":
        return quaternion
    sine = _length(quaternion[..., 1:])
    return quaternion[..., 1:] * (xp.arctan2(sine, quaternion[..., :1]) / sine * (2 if name == "lie_vec" else 1))


def decode_rotation(values: Any, kind: str, translation: Any = None) -> Any:
    """Inverts `encode_rotation`, returning egocentric matrices (..., 3, 3). `values` need not be normalised."""
    (is_allocentric, name), xp = parse_kind(kind), array_module(values, translation)
    values = xp.asarray(values)
    if values.shape[-1:] != (_LENGTHS[name],):
        raise ValueError(f"{kind} has {_LENGTHS[name]} numbers on its last axis; got shape {values.shape}.")
    if name == "rot6d":
        first = _unit(values[..., :3])
        third = _unit(xp.cross(first, values[..., 3:]))
        rotation = xp.stack([first, xp.cross(third, first), third], axis=-1)
    else:
        if name != "quat":
            values = values / (2 if name == "lie_vec" else 1)
            half = _length(values)
            values = xp.concatenate([xp.cos(half), values * (xp.sin(half) / half)], axis=-1)
        w, x, y, z = _components(_unit(values))
        rotation = _matrix(
            xp,
            (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
            (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
            (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
        )
    return _product(_ego_from_allo(translation, xp), rotation) if is_allocentric else rotation


def _components(vectors: Any) -> list[Any]:
    return [vectors[..., i] for i in range(vectors.shape[-1])]


def _matrix(xp: Any, *rows: tuple[Any, ...]) -> Any:
    if xp is np:  # This is several times faster.
        return np.moveaxis(np.array(rows), (0, 1), (-2, -1))
    return xp.stack([xp.stack(row, axis=-1) for row in rows], axis=-2)


def _product(left: Any, right: Any) -> Any:
    """Multiplies matrices without `@`, which a TPU computes in bfloat16 by default."""
    return (left[..., None] * right[..., None, :, :]).sum(axis=-2)


def _length(vectors: Any) -> Any:
    return ((vectors * vectors).sum(axis=-1, keepdims=True) + _TINY) ** 0.5


def _unit(vectors: Any) -> Any:
    return vectors / _length(vectors)


def _ego_from_allo(translation: Any, xp: Any) -> Any:
    """Returns the smallest rotation that takes the optical axis onto the ray to the object."""
    if translation is None:
        raise ValueError("An allocentric rotation needs the translation.")
    x, y, z = _components(_unit(xp.asarray(translation)))
    g = 1 / (1 + z)
    return _matrix(xp, (1 - g * x * x, -g * x * y, x), (-g * x * y, 1 - g * y * y, y), (-x, -y, z))


def _quaternion(rotation: Any, xp: Any) -> Any:
    a, b, c, d, e, f, g, h, i = _components(rotation.reshape(*rotation.shape[:-2], 9))
    # Each row is the quaternion times four times one of its entries. The row for the largest is the most precise.
    rows = _matrix(
        xp,
        (1 + a + e + i, h - f, c - g, d - b),
        (h - f, 1 + a - e - i, b + d, c + g),
        (c - g, b + d, 1 - a + e - i, f + h),
        (d - b, c + g, f + h, 1 - a - e + i),
    )
    best = xp.diagonal(rows, axis1=-2, axis2=-1).argmax(axis=-1)
    quaternion = _unit(xp.take_along_axis(rows, best[..., None, None], axis=-2)[..., 0, :])
    return xp.where(quaternion[..., :1] < 0, -quaternion, quaternion)
