"""Generated datasets, so that the demo needs no download."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array

_CLASSES = {
    "blue_squares": (4, (50, 100, 235)),
    "green_triangles": (3, (40, 190, 80)),
    "red_discs": (40, (230, 55, 50)),
    "gold_pentagons": (5, (245, 205, 40)),
}


def write_shapes(folder: Path, per_class: int = 128, seed: int = 0) -> None:
    """Class folders of JPEGs in many sizes: coloured shapes scattered over a cloudy ground."""
    rng = np.random.default_rng(seed)
    for name, (corners, colour) in _CLASSES.items():
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            PIL.Image.fromarray(_picture(corners, colour, rng)).save(folder / name / f"{number:04d}.jpg", quality=90)


def _picture(corners: int, colour: tuple[int, int, int], rng: np.random.Generator) -> Array:
    height, width = rng.integers(120, 240, 2).tolist()
    clouds = rng.uniform(70, 190, (5, 6, 1)) + rng.uniform(-35, 35, (5, 6, 3))
    picture = cv2.resize(clouds, (width, height), interpolation=cv2.INTER_CUBIC).clip(0, 255).astype(np.uint8)
    for _ in range(rng.integers(5, 9)):
        angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, corners, endpoint=False)
        outline = rng.uniform(0, (width, height)) + rng.uniform(14, 30) * np.stack([np.cos(angles), np.sin(angles)], 1)
        shade = np.clip(colour + rng.normal(0, 22, 3), 0, 255).tolist()
        cv2.fillPoly(picture, [np.round(outline * 16).astype(np.int32)], shade, cv2.LINE_AA, shift=4)
    return np.asarray((picture + rng.normal(0, 4, picture.shape)).clip(0, 255), np.uint8)
