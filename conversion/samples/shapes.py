"""Generated pictures of striped shapes, annotated as COCO's objects or with class masks."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array

# Each class's id, corners and colour. The ids have gaps, as COCO's do.
_CLASSES = {"disc": (1, 20, (220, 60, 50)), "square": (2, 4, (50, 90, 225)), "triangle": (5, 3, (50, 190, 70))}
_SPLITS = {"train": 96, "val": 24}
_SIZES = (96, 128), (96, 160), (128, 96), (108, 144)
_FINER = 8

_Objects = list[tuple[str, Array]]


def write_shapes(folder: Path) -> None:
    """Writes a COCO dataset whose objects have boxes and polygons."""
    (folder / "annotations").mkdir()
    categories = [{"id": number, "name": name, "supercategory": "shape"} for name, (number, _, _) in _CLASSES.items()]
    for split in _SPLITS:
        images, annotations = list[dict[str, Any]](), list[dict[str, Any]]()
        for number, picture, objects in _scenes(split):
            _save(picture, folder / split / (file := f"{number:06d}.jpg"))
            images.append({"id": number, "file_name": file, "height": len(picture), "width": picture.shape[1]})
            for name, outline in objects:
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": number,
                        "category_id": _CLASSES[name][0],
                        "bbox": [*outline.min(axis=0), *np.ptp(outline, axis=0)],
                        "area": cv2.contourArea(outline.astype(np.float32)),
                        "segmentation": [outline.ravel().tolist()],
                        "iscrowd": 0,
                    }
                )
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))


def write_class_masks(folder: Path) -> None:
    """Writes the same pictures with colour-coded masks, and the table of their colours."""
    colours = {"background": (0, 0, 0)} | {name: colour for name, (_, _, colour) in _CLASSES.items()}
    rows = [("name", "r", "g", "b"), *((name, *colour) for name, colour in colours.items())]
    (folder / "class_dict.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    for split in _SPLITS:
        for number, picture, objects in _scenes(split):
            mask = np.zeros_like(picture)
            for name, outline in objects:
                mask[_coverage(outline, picture) >= 0.5] = colours[name]
            _save(picture, folder / split / "images" / f"{number:06d}.jpg")
            _save(mask, folder / split / "masks" / f"{number:06d}.png")


def _save(pixels: Array, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path, quality=90)


def _scenes(split: str) -> Iterator[tuple[int, Array, _Objects]]:
    """Yields each picture's id, pixels and objects. No two objects overlap."""
    first = 1000 * list(_SPLITS).index(split) + 1
    for number in range(first, first + _SPLITS[split]):
        rng = np.random.default_rng(number)
        height, width = _SIZES[number % len(_SIZES)]
        clouds = rng.uniform(70, 190, (5, 6, 1)) + rng.uniform(-20, 20, (5, 6, 3))
        picture, objects = cv2.resize(clouds, (width, height), interpolation=cv2.INTER_CUBIC), _Objects()
        places, taken = np.indices((height, width)).transpose(1, 2, 0), list[tuple[Array, float]]()
        for name in rng.choice(list(_CLASSES), 8).tolist():
            radius = rng.uniform(12, 30)
            centre = rng.uniform(radius, (width - radius, height - radius))
            if any(np.linalg.norm(centre - other) < radius + reach for other, reach in taken):
                continue
            _, corners, colour = _CLASSES[name]
            angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, corners, endpoint=False)
            outline = np.round(4 * (centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1))) / 4
            stripes = colour + rng.normal(0, 15, 3) + 22 * np.sin(places @ rng.uniform(-1, 1, (2, 1)))
            picture += _coverage(outline, picture)[..., None] * (stripes - picture)
            taken.append((centre, radius))
            objects.append((name, outline))
        yield number, (picture + rng.normal(0, 4, picture.shape)).clip(0, 255).astype(np.uint8), objects


def _coverage(outline: Array, picture: Array) -> Array:
    """Returns the share of each pixel that lies inside `outline`."""
    height, width = picture.shape[:2]
    fine = np.zeros((height * _FINER, width * _FINER), np.uint8)
    cv2.fillPoly(fine, [np.rint(2 * _FINER * outline - 1).astype(np.int32)], (255,), shift=1)
    return np.asarray(cv2.resize(fine, (width, height), interpolation=cv2.INTER_AREA) / 255)
