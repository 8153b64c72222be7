"""Compares predictions with their source, to find the mistakes that would give a results file with a wrong score."""

from __future__ import annotations

import collections

import cv2
import numpy as np

from viewgrain.conversion.predictions import Prediction
from viewgrain.core.arrays import Array
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.instances import Instances
from viewgrain.core.records import view_of
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.source import Source

_OTHER_SOURCE = "Pass the very source, or subset, that the recipe was given with train=False."
_THUMBNAIL, _LEAST_CONTRAST, _LEAST_CORRELATION = (12, 12), 4, 0.5
_LARGEST_FRACTION = 1.5
# One picture proves little: a model may get it exactly right. This many, with none to the contrary, are enough.
_PROOF = 16


class MixUps:
    """Raises ValueError for another source's batches, boxes as fractions, and ground truth left among predictions."""

    def __init__(self, source: Source) -> None:
        self._source, self._seen = source, set[int]()
        self._signs, self._refuted = collections.Counter[str](), set[str]()

    def checked_view(self, prediction: Prediction) -> View:
        """Returns the record that a prediction is for."""
        index, source = prediction.record, self._source
        if index in self._seen:
            raise ValueError(f"Record {index} comes twice. Give one pass of a recipe with train=False.")
        if not 0 <= index < len(source):
            raise ValueError(f"A batch has record {index}, and the source has {len(source)}. {_OTHER_SOURCE}")
        self._seen.add(index)
        view = view_of(source[index])
        self._require_its_picture(prediction, view)
        labels, count = prediction.labels[prediction.scored], len(source.class_names)
        if len(unknown := labels[(labels < 0) | (labels >= (count or np.inf))]):
            raise ValueError(
                f"The label {unknown[0]} is predicted for record {index}, and the source has {count} classes. Labels "
                "number source.class_names from 0, and are not COCO's ids. Give 'no object' a score of 0."
            )
        if (boxes := prediction.boxes[prediction.scored]).any():
            self._note("fractions", abs(boxes).max() <= _LARGEST_FRACTION)
        if isinstance(truth := view.get("instances"), Instances) and prediction.is_instance is not None:
            self._compare(prediction, np.flatnonzero(prediction.is_instance), truth)
        self.conclude(_PROOF)
        return view

    def conclude(self, least: int = 1) -> None:
        """Raises for what `least` pictures suggest, and none refutes."""
        found = {sign for sign, count in self._signs.items() if count >= least} - self._refuted
        if "fractions" in found:
            raise ValueError("The boxes seem to be fractions. Give (x0, y0, x1, y1) in the pixels of image.")
        if (left := sorted(found & {"masks", "keypoints"})) and self._refuted & {"boxes", "masks", "keypoints"}:
            raise ValueError(
                f"The {left[0]} are still the ground truth's. Replace them with your predictions, or with None. "
                "If they are your predictions, set is_instance to None."
            )

    def _note(self, sign: str, is_shown: bool | np.bool) -> None:
        if is_shown:
            self._signs[sign] += 1
        else:
            self._refuted.add(sign)

    def _require_its_picture(self, prediction: Prediction, view: View) -> None:
        name, size = self._source.name(prediction.record), prediction.back.size
        if view.size != size:
            sizes = "{1}x{0} in the source and {3}x{2} in the batch".format(*view.size, *size)
            raise ValueError(f"Record {prediction.record} ({name!r}) is {sizes}. {_OTHER_SOURCE}")
        if not isinstance(own := view.get("image"), Image):
            return
        if own.is_only_mirrored:
            raise ValueError(f"{name!r} is a mirror image, which has no annotations to score. Open without xflip.")
        # Many datasets have one size, so pixels are compared too: of the 1st, 2nd, 4th, 8th... picture.
        if len(self._seen).bit_count() == 1 and prediction.image and (shown := prediction.image()) is not None:
            green = own.warped(Warp.resize(size, _THUMBNAIL)).on_canvas(_THUMBNAIL)[..., 1]
            if green.std() > _LEAST_CONTRAST and _correlation(green, shown, prediction.back) < _LEAST_CORRELATION:
                raise ValueError(
                    f"The image of record {prediction.record} is not the source's {name!r}. {_OTHER_SOURCE}"
                )

    def _compare(self, prediction: Prediction, rows: Array, truth: Instances) -> None:
        """Notes which of the boxes, masks and keypoints at `rows` are the record's own."""
        given = {"masks": prediction.masks, "keypoints": prediction.keypoints}
        if not (parts := {name for name, part in given.items() if part is not None} - self._refuted):
            return
        truth = truth.warped((back := prediction.back).inverse())
        if not 0 < len(rows) == len(truth):
            return
        self._note("boxes", _are_near(prediction.boxes[rows], truth.boxes))
        if "keypoints" in parts and (points := prediction.keypoints) is not None:
            own = truth.keypoints
            if own is None or own.shape != points[rows].shape:
                self._refuted.add("keypoints")
            elif own.any():
                self._note("keypoints", _are_near(points[rows], own))
        if "masks" in parts and (masks := prediction.masks) is not None:
            if masks.dtype != bool or not truth.has_masks:
                self._refuted.add("masks")
            elif (drawn := truth.warped(Warp.resize(back.source, size := masks.shape[1:])).drawn_masks(size)).any():
                self._note("masks", np.count_nonzero(masks[rows] ^ drawn) <= 0.02 * np.count_nonzero(drawn))


def _are_near(values: Array, truth: Array) -> bool:
    return np.allclose(values, truth, rtol=2**-8, atol=0.01)  # It allows for bfloat16.


def _correlation(green: Array, image: Array, back: Warp) -> float:
    """Compares a thumbnail's green with a batch's image, however normalised. It is NaN if that has another form."""
    image = np.moveaxis(image, 0, -1) if image.shape == (3, *back.source) else image
    if image.shape != (*back.source, 3):
        return np.nan
    restored = cv2.warpAffine(
        image[..., 1].astype(np.float32), back.matrix()[:2], back.size[::-1], borderMode=cv2.BORDER_REPLICATE
    )
    small = cv2.resize(restored, _THUMBNAIL, interpolation=cv2.INTER_AREA)
    return float(np.corrcoef(green.ravel(), small.ravel())[0, 1]) if small.std() > 0 else np.nan
