"""Generated pictures in classes, and latents that stand in for an autoencoder's."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import cv2
import lmdb
import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array

_CLASSES = {
    "blue_squares": (4, (50, 100, 235)),
    "green_triangles": (3, (40, 190, 80)),
    "red_discs": (40, (230, 55, 50)),
    "gold_pentagons": (5, (245, 205, 40)),
}
_PER_CLASS, _LATENT_SIDE, _LATENT_SCALE, _LOG_VARIANCE = 128, 16, 0.18215, -4.0


def write_photos(folder: Path) -> None:
    """Writes class folders of JPEGs in many sizes: coloured shapes scattered over a cloudy background."""
    for number, (name, picture) in enumerate(_pictures()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(picture).save(folder / name / f"{number % _PER_CLASS:04d}.jpg", quality=90)


def write_latents(folder: Path) -> None:
    """Writes MaskDiT's LMDB for the same pictures. The four means are a thumbnail's red, green, blue and grey."""
    names = sorted(_CLASSES)
    with (
        lmdb.open(str(folder), map_size=2**26, lock=False, lib_version=0) as database,
        database.begin(write=True) as transaction,
    ):
        for number, (name, picture) in enumerate(_pictures()):
            small = cv2.resize(picture, (_LATENT_SIDE, _LATENT_SIDE), interpolation=cv2.INTER_AREA) / 127.5 - 1
            means = np.dstack([small, small.mean(axis=-1)]).transpose(2, 0, 1) / _LATENT_SCALE
            moments = np.concatenate([means, np.full_like(means, _LOG_VARIANCE)])
            transaction.put(b"z-%d" % number, moments.astype("<f4").tobytes())
            transaction.put(b"y-%d" % number, b"%d" % names.index(name))
        transaction.put(b"length", b"%d" % (len(names) * _PER_CLASS))


def _pictures() -> Iterator[tuple[str, Array]]:
    """Yields each class name and picture, in the order in which class folders are read."""
    rng = np.random.default_rng(0)
    for name in sorted(_CLASSES):
        for _ in range(_PER_CLASS):
            yield name, _picture(*_CLASSES[name], rng)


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
