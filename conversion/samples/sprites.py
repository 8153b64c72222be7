"""A generated set of sprites with their masks, shaped like Multi-dSprites."""

from __future__ import annotations

from pathlib import Path

import cv2
import h5py
import numpy as np

from viewgrain.core.arrays import Array

_SIDE, _SLOTS = 64, 6
_TURN = np.linspace(0, 2 * np.pi, 32, endpoint=False)
# A square, an ellipse and a heart, which are the shapes 1, 2 and 3.
_OUTLINES = (
    0.8 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
    np.stack([np.cos(_TURN), 0.55 * np.sin(_TURN)], 1),
    np.stack([np.sin(_TURN) ** 3, 0.3 * np.cos(2 * _TURN) + 0.13 * np.cos(3 * _TURN) - 0.8 * np.cos(_TURN)], 1),
)


def write_sprites(path: Path, count: int = 64, seed: int = 0) -> None:
    """Writes scenes of two to five coloured sprites on grey, as an HDF5 file like the datasets' PyTorch port."""
    rng = np.random.default_rng(seed)
    with h5py.File(path, "w", libver="latest") as file:
        columns = {}
        for row in range(count):
            for name, values in _scene(rng).items():
                if name not in columns:
                    shape, chunk = (count, *values.shape), (1, *values.shape)
                    columns[name] = file.create_dataset(name, shape, values.dtype, chunks=chunk, compression="gzip")
                columns[name][row] = values


def _scene(rng: np.random.Generator) -> dict[str, Array]:
    visible = np.arange(_SLOTS) <= rng.integers(2, _SLOTS)
    is_sprite = visible & (np.arange(_SLOTS) > 0)
    ranges = {"x": (0, 1), "y": (0, 1), "scale": (0.5, 1), "orientation": (0, 2 * np.pi)}
    factors: dict[str, Array] = {name: rng.uniform(*bounds, _SLOTS) * is_sprite for name, bounds in ranges.items()}
    factors |= {"shape": rng.integers(1, 4, _SLOTS) * is_sprite, "visibility": visible}
    factors["color"] = rng.random((_SLOTS, 3)) * visible[:, None]
    factors["color"][0] = rng.random()
    labels = np.zeros((_SIDE, _SIDE), np.uint8)
    for slot in np.flatnonzero(is_sprite).tolist():
        x, y, scale, angle, shape = (factors[name][slot] for name in (*ranges, "shape"))
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        outline = 14 * scale * _OUTLINES[shape - 1] @ turn + 12 + 40 * np.array([x, y])
        cv2.fillPoly(labels, [np.rint(outline).astype(np.int32)], (slot,))
    return {name: values.astype(np.float32) for name, values in factors.items()} | {
        "image": np.rint(255 * factors["color"]).astype(np.uint8)[labels].transpose(2, 0, 1),
        "mask": (labels == np.arange(_SLOTS).reshape(-1, 1, 1, 1)) * np.uint8(255),
    }
