"""Writes predicted objects as the JSON file that COCO's evaluation reads."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import cv2
import numpy as np

from viewgrain.conversion.mix_ups import MixUps
from viewgrain.conversion.predictions import Prediction, predictions
from viewgrain.conversion.results_file import ResultsFile
from viewgrain.core.arrays import Array
from viewgrain.core.codecs.rle import encode_rle
from viewgrain.core.errors import warn
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.catalog import ID_TABLES
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import as_source

_DECIMALS = 3


def write_coco_results(path: str | os.PathLike[str], source: Any, batches: Iterable[Mapping[str, Any]]) -> int:
    """Writes predicted objects as a COCO results file, with the dataset's own ids and pixels, and returns their number.

    It skips rows that are not `valid`, and predictions whose score is 0 or whose label is -1. Without COCO's ids, a
    picture's is its file's stem, as a number if it is one, and a category's is its label.

    An existing file is replaced only once the new one is complete. In a job with several JAX processes, every one must
    make this call, and the file has the rows of all. A picture that several hosts predicted is written once.

    >>> source = vg.open(vg.sample_data("shapes"), split="val")
    >>> ds = vg.recipes.detection(source, 64, max_instances=8, train=False)
    >>> perfect = (batch | {"scores": batch["is_instance"]} for batch in vg.batches(ds, 8))
    >>> vg.write_coco_results("results.json", source, perfect) == sum(len(view["instances"]) for view in source)
    True

    Args:
        path: The file to write.
        source: The source that was given to the recipe.
        batches: Batches of `recipes.detection(source, train=False)`, with your `boxes` (B, Q, 4) as xyxy in the pixels
            of `image`, `labels` and `scores` (B, Q), and any `keypoints` (B, Q, K, 2 or 3) and `masks` (B, Q, h, w).
            Masks span all of `image`, at any resolution, and are bool or logits. The ground truth's masks and
            keypoints are not written beside your boxes: they are left out, or refused if they have Q rows too.
    """
    source, file = as_source(source), ResultsFile(path, "write_coco_results")
    mix_ups, categories = MixUps(source), np.array(source.catalog.about.get("category_ids"), object).tolist()
    if categories is None and ID_TABLES in source.catalog.about:
        raise ValueError("The source's parts give a class different category ids. Open and evaluate one at a time.")
    is_warned = categories is not None
    for batch in batches:
        with file.failing_together():
            for prediction in predictions(batch):
                view = mix_ups.checked_view(prediction)
                image_id = _image_id(source, prediction.record, view)
                if "image_id" in view and not is_warned:
                    is_warned = True
                    warn(os.fspath(path), "the source has picture ids but no category ids, so labels stand for them.")
                rows = [json.dumps({"image_id": image_id} | each) for each in _objects(prediction, view, categories)]
                file.add(prediction.record, str(prediction.record), (prediction.record, image_id, rows))
    with file.failing_together():
        mix_ups.conclude()
    pictures = sorted(file.joined(), key=lambda picture: picture[0])
    firsts: dict[Any, int] = {}
    for index, image_id, _ in pictures:
        if (first := firsts.setdefault(image_id, index)) != index:
            raise ValueError(
                f"{source.name(first)!r} and {source.name(index)!r} both have the picture id {image_id!r}. "
                "Evaluate one split at a time, or give each record an image_id of its own."
            )
    lines = [line for _, _, rows in pictures for line in rows]
    file.write("[" + ",\n".join(lines) + "]\n")
    return len(lines)


def _image_id(source: Source, index: int, view: View) -> Any:
    if "image_id" in view:
        return np.asarray(view["image_id"]).item()
    stem = PurePosixPath(source.name(index)).stem
    return int(stem) if stem.isdecimal() else stem


def _objects(prediction: Prediction, view: View, categories: Any) -> Iterator[dict[str, Any]]:
    """Yields the scored objects, on the canvas that the annotations were made on."""
    height, width = map(int, view.get("annotated_size", prediction.back.size))
    back, rows = prediction.back.then(Warp.resize(prediction.back.size, (height, width))), prediction.scored
    first, second = np.hsplit(prediction.boxes[rows], 2)  # A box whose corners have crossed is empty.
    boxes = Boxes(np.hstack([first, np.maximum(first, second)])).warped(back).xyxy.round(_DECIMALS)
    boxes[:, 2:] -= boxes[:, :2]
    for row, box in zip(rows.tolist(), boxes.round(_DECIMALS).tolist(), strict=True):
        label, score = int(prediction.labels[row]), float(f"{prediction.scores[row]:.9g}")
        found = {"category_id": label if categories is None else categories[label], "bbox": box, "score": score}
        if prediction.masks is not None:
            mask = prediction.masks[row]
            found["segmentation"] = encode_rle(_placed(mask, Warp.resize(mask.shape, back.source).then(back)))
        if prediction.keypoints is not None:
            points = prediction.keypoints[row]
            moved = np.column_stack([back.points(points[:, :2]) - 0.5, points[:, 2]])
            found["keypoints"] = np.where(points.any(axis=1)[:, None], moved, 0).round(_DECIMALS).ravel().tolist()
        yield found


def _placed(mask: Array, warp: Warp) -> Array:
    """Interpolates a mask onto the output of `warp`. Only the part around it is computed, by columns."""
    columns, is_bool = np.zeros(warp.size[::-1], bool), mask.dtype == bool
    values = np.ascontiguousarray(mask, bool if is_bool else np.float32)
    x, y, across, down = cv2.boundingRect((values if is_bool else values > 0).view(np.uint8))
    if across:
        left, top = max(x - 1, 0), max(y - 1, 0)
        part = values[top : y + down + 1, left : x + across + 1]
        around = Boxes([left, top, left + part.shape[1], top + part.shape[0]]).warped(warp).xyxy
        x0, y0, x1, y1 = map(int, (*np.floor(around[:2]), *np.ceil(around[2:])))
        if x1 > x0 and y1 > y0:
            matrix = warp.matrix()[:2]  # OpenCV puts a pixel's centre at whole numbers.
            matrix[:, 2] += matrix[:, :2] @ (left + 0.5, top + 0.5) - (x0 + 0.5, y0 + 0.5)
            part = part.view(np.uint8) * np.uint8(255) if is_bool else part.clip(-1e30, 1e30)
            levels = cv2.warpAffine(part, matrix[::-1].copy(), (y1 - y0, x1 - x0), borderMode=cv2.BORDER_REPLICATE)
            columns[x0:x1, y0:y1] = levels > (127 if is_bool else 0)
    return columns.T
