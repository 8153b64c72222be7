"""Takes a detector's predictions out of the batches of `recipes.detection`, and refuses those that make no sense."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from viewgrain.conversion.held_rows import HeldRows, whole
from viewgrain.core.arrays import Array, Size, is_float
from viewgrain.core.warp import Warp

_OF_THE_RECIPE = "index", "original_size", "original_from_image"
_PREDICTED = "boxes", "labels", "scores"
_ANY_SIDE = 1 << 20


class Prediction(NamedTuple):
    """One picture's Q objects, in the pixels of `image`."""

    record: int
    back: Warp
    """From `image` to the record's picture."""
    scored: Array
    """The objects that count. Others may hold anything."""
    boxes: Array
    labels: Array
    scores: Array
    masks: Array | None
    keypoints: Array | None
    is_instance: Array | None
    """The ground truth's, if it has Q rows too."""
    image: Callable[[], Array | None] | None
    """Returns the batch's picture, if this host has it."""


def predictions(batch: Mapping[str, Any]) -> Iterator[Prediction]:
    """Yields the valid rows that this host answers for. Hosts exchange what they must before the first."""
    given = _given(batch)
    leading, canvas = np.shape(given["index"]), _canvas(given)
    masks, images = (HeldRows(given[key], len(leading)) if key in given else None for key in ("masks", "image"))
    own = (masks or HeldRows(given["index"], len(leading))).shared_out()
    small = (key for key in (*_OF_THE_RECIPE, *_PREDICTED, "valid", "keypoints", "is_instance") if key in given)
    arrays = {key: whole(given[key]) for key in small}
    for row in own:
        one = {key: np.asarray(array[np.unravel_index(row, leading)]) for key, array in arrays.items()}
        if one.get("valid", True) and one["index"] >= 0:
            image = functools.partial(images.get, row) if images else None
            yield _checked(one, masks.get(row) if masks else None, canvas, image)


def _given(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the batch without the ground truth that has another number of rows than the predictions."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"Expected an iterable of batches, each a dict; got a {type(batch).__name__} in it.")
    given = {key: value for key, value in batch.items() if value is not None}
    if missing := [key for key in (*_OF_THE_RECIPE, *_PREDICTED) if key not in given]:
        raise ValueError(
            f"The batch lacks {missing}. Add your predictions to a batch of vg.recipes.detection(train=False), as in "
            'batch | {"boxes": ..., "labels": ..., "scores": ...}.'
        )
    leading, objects = np.shape(given["index"]), np.shape(given["scores"])
    if not leading or objects[:-1] != leading:
        raise ValueError(f"scores must be (B, Q), with the axes of index first, which is {leading}; got {objects}.")
    if (truth := np.shape(given.get("is_instance", 0))) and truth != objects:
        for key in ("masks", "keypoints", "is_instance"):
            if np.shape(given.get(key, 0))[: len(truth)] == truth:
                del given[key]
    for key, last in {"boxes": "4", "labels": "", "masks": "h, w", "keypoints": "K, 2 or 3"}.items():
        rest = (shape := np.shape(given.get(key, 0)))[len(objects) :]
        fits = {
            "boxes": rest == (4,),
            "labels": not rest,
            "masks": len(rest) == 2,
            "keypoints": rest[1:] in ((2,), (3,)),
        }
        if key in given and not (shape[: len(objects)] == objects and fits[key] and all(rest)):
            wanted = ", ".join([*map(str, objects), last]).rstrip(", ")
            raise ValueError(f"{key} must be ({wanted}), to fit scores; got {shape}.")
    return given


def _canvas(given: Mapping[str, Any]) -> Size:
    """Returns the size of `image`, which only masks need."""
    if shape := np.shape(given.get("pixel_mask", 0)):
        return shape[-2], shape[-1]
    if len(shape := np.shape(given.get("image", 0))) > 2 and 3 in (shape[-1], shape[-3]):
        return (shape[-3], shape[-2]) if shape[-1] == 3 else (shape[-2], shape[-1])
    if "masks" in given:
        raise ValueError("Masks span the batch's image, so keep its image or its pixel_mask, to tell the size.")
    return _ANY_SIDE, _ANY_SIDE


def _checked(one: dict[str, Array], masks: Array | None, canvas: Size, image: Any) -> Prediction:
    index, (height, width) = int(one["index"]), one["original_size"].tolist()
    boxes, labels, scores = one["boxes"].astype(float), one["labels"], one["scores"].astype(float)
    if labels.dtype.kind not in "iu":
        raise ValueError(f"labels must be integers; got {labels.dtype}.")
    if one["original_from_image"].dtype.itemsize < 4:
        raise ValueError("original_from_image was rounded to 16 bits. Pass the batch's own, and cast only its image.")
    scored, keypoints = np.flatnonzero((scores != 0) & (labels != -1)), None
    if "keypoints" in one:
        keypoints = one["keypoints"].astype(float)
        keypoints = np.pad(keypoints, [(0, 0), (0, 0), (0, 3 - keypoints.shape[-1])], constant_values=1)
    for name, values in {"scores": scores, "boxes": boxes, "keypoints": keypoints}.items():
        if values is not None and not np.isfinite(values[scored]).all():
            raise ValueError(f"The predicted {name} of record {index} are not finite.")
    if masks is not None:
        masks = _bool_or_logits(masks, scored, index)
    back = Warp.of(canvas, (height, width), one["original_from_image"].astype(float))
    if keypoints is not None and back.mirrors:
        raise ValueError(f"Record {index} is mirrored, which swaps its keypoints. Make the batches with train=False.")
    is_instance = one["is_instance"].astype(bool) if "is_instance" in one else None
    return Prediction(index, back, scored, boxes, labels, scores, masks, keypoints, is_instance, image)


def _bool_or_logits(masks: Array, scored: Array, index: int) -> Array:
    if masks.dtype == bool:
        return masks
    masks = masks.astype(np.float32, copy=False) if is_float(masks.dtype) else masks
    ends = [(masks[row].min(), masks[row].max()) for row in scored.tolist()]
    low, high = (np.min(ends), np.max(ends)) if ends else (0, 0)
    if np.isnan(low):
        raise ValueError(f"The predicted masks of record {index} hold NaN.")
    if masks.dtype.kind in "iu" and 0 <= low <= high <= 1:
        return masks.astype(bool)
    if masks.dtype.kind in "iu" or (low >= 0 and 0 < high <= 1):
        raise ValueError(
            f"The masks of record {index} run from {low:.3g} to {high:.3g}, and must be bool, or logits that are "
            "positive inside. For probabilities, pass masks - 0.5."
        )
    return masks
