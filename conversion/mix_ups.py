"""Compares predictions with their source, to find the mistakes that would give a results file with a wrong score."""

from __future__ import annotations

import collections

import cv2
import numpy as np
import numpy.typing as npt

from viewgrain.conversion.predictions import Prediction
from viewgrain.core.arrays import Array
from viewgrain.core.fields.boxes import has_area
from viewgrain.core.fields.image import Image
from viewgrain.core.records import view_of
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.source import Source

_OTHER_SOURCE = "Pass the very source, or subset, that the recipe was given with train=False."
_THUMBNAIL, _LEAST_CONTRAST, _LEAST_CORRELATION = (12, 12), 4, 0.5
_LARGEST_FRACTION = 1.5
_PROOF = 64  # A few pictures prove little, so a sign is judged after this many, and at the end.

_XYXY = "Give (x0, y0, x1, y1) in the pixels of image"
_TRUTH = "are still the ground truth's. Replace them, or set them to None. If they are yours, set is_instance to None."
_SIGNS = {
    "fractions": (1, f"The boxes seem to be fractions. {_XYXY}."),
    "reversed": (0.25, f"Many boxes have their corners reversed. {_XYXY}, not a width and height, or else sort them."),
    "masks": (1, f"The masks {_TRUTH}"),
    "keypoints": (1, f"The keypoints {_TRUTH}"),
}
"""Each mistake, with the share of the cases that must show it."""


class MixUps:
    """Raises ValueError for another source's batches, boxes in another form, and ground truth among predictions."""

    def __init__(self, source: Source) -> None:
        self._source, self._seen = source, set[int]()
        self._cases, self._shown = collections.Counter[str](), collections.Counter[str]()

    def checked_view(self, prediction: Prediction) -> View:
        """Returns the record that a prediction is for."""
        index, source = prediction.record, self._source
        if index in self._seen:
            raise ValueError(f"Record {index} comes twice. Give one pass of a recipe with train=False.")
        if index >= len(source):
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
        self._note_signs(prediction)
        if len(self._seen) == _PROOF:
            self.conclude()
        return view

    def conclude(self) -> None:
        for sign, (share, message) in _SIGNS.items():
            if self._shown[sign] >= share * self._cases[sign] > 0:
                raise ValueError(message)

    def _note_signs(self, prediction: Prediction) -> None:
        def note(sign: str, cases: npt.ArrayLike) -> None:
            self._cases[sign] += np.size(cases)
            self._shown[sign] += int(np.count_nonzero(cases))

        boxes, is_truth = prediction.boxes[prediction.scored], prediction.is_instance
        note("fractions", abs(boxes[boxes.any(axis=1)]).max(axis=1) <= _LARGEST_FRACTION)
        note("reversed", (boxes[:, 2:] < boxes[:, :2]).any(axis=1))
        # The ground truth is blank in its padding, also where a predicted box has taken the row.
        if is_truth is not None and has_area(boxes[~is_truth[prediction.scored]]).any():
            for name, part in {"masks": prediction.masks, "keypoints": prediction.keypoints}.items():
                if part is not None and part.any():
                    note(name, not part[~is_truth].any())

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
        shown = prediction.image() if prediction.image and len(self._seen).bit_count() == 1 else None
        if shown is not None and _differ(own, shown, prediction.back):
            raise ValueError(f"The image of record {prediction.record} is not the source's {name!r}. {_OTHER_SOURCE}")


def _differ(own: Image, shown: Array, back: Warp) -> bool:
    """Returns whether a batch's image, however normalised, is plainly not this picture resized to its top left."""
    shown = np.moveaxis(shown, 0, -1) if shown.shape == (3, *back.source) else shown
    if shown.shape != (*back.source, 3) or back.turns or back.tx or back.ty:
        return False
    height, width = size = round(back.size[0] / back.sy), round(back.size[1] / back.sx)
    both = own.warped(Warp.resize(back.size, size)).on_canvas(size), shown[:height, :width]
    one, two = (
        cv2.resize(x[..., 1].astype(np.float32), _THUMBNAIL, interpolation=cv2.INTER_AREA).ravel() for x in both
    )
    return bool(one.std() > _LEAST_CONTRAST and np.ptp(two) and abs(np.corrcoef(one, two)[0, 1]) < _LEAST_CORRELATION)
