"""Reads masks that do not say what their values mean as class numbers, by one rule for the whole dataset."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes import probing

# More masks are looked at only while all are blank.
_PROBES, _MOST_PROBES = 32, 1024
_WHITE, _WIDE_FILL = 255, 65535
_SAY = "Say what the values mean with vg.Mask(..., fill=255), which ignores that value, or with its table=."
_LEAST_GREY_STEP, _ROUNDING = 16, 2
_LEVELS = "say what they mean: pass class_table={name: level, ...} to vg.open, or table= or fill=255 to vg.Mask."
_GREY = "The masks hold only %s, which are taken as class numbers, with 255 ignored. If they are grey levels, %s"
_log = logging.getLogger("viewgrain")


@dataclass(frozen=True)
class ClassNumbers(T.BatchMap):
    """Gives a `mask` that has no fill one class for each pixel, and `fill` for those that are ignored."""

    is_binary: bool = False
    fill: int = _WHITE

    def map_batch(self, batch: vg.Batch) -> vg.Batch:
        return batch.each(self._numbered)

    def _numbered(self, record: Any) -> vg.View:
        view = record if isinstance(record, vg.View) and isinstance(record["mask"], vg.Mask) else _typed(record)
        if (mask := view["mask"]).fill:
            return view
        values = _plane(mask)
        if self.is_binary:
            is_white = values > 127 if (top := values.max()) > 1 else values == 1
            if top > 1 and np.count_nonzero(values) != np.count_nonzero(values == _WHITE) and not _is_soft(values):
                raise mask.error("it holds more than 0 and 255, unlike the other masks", _SAY)
            values = is_white.view(np.uint8)
        elif values.dtype != (dtype := np.min_scalar_type(self.fill)):
            is_ignored = (values < 0) | (values == _WIDE_FILL)
            if (top := values.max(initial=0, where=~is_ignored)) > self.fill:
                remedy = "Give each vg.Mask a fill= above all the classes."
                raise mask.error(f"it holds {top}, and the other masks fit {dtype}", remedy)
            values = values.astype(dtype)
            values[is_ignored] = self.fill
        return view.amended(mask=mask.holding(values, mask.pending).replace(fill=self.fill))


def class_numbers(source: Any) -> ClassNumbers:
    """Returns the step for this source, from a few of its masks. Raises if it has no masks of classes."""
    seen, is_binary, has_classes = set[int](), False, False
    for number, values in enumerate(_planes(source)):
        own = set(np.unique(values[np.diff(values, prepend=values[:, :1] + 1) != 0]).tolist())
        is_two_tone = own <= {0, _WHITE} or _is_soft(values)
        is_binary |= is_two_tone and own != {0}
        has_classes |= not (is_two_tone or own <= {0, 1})
        seen |= own
        if number + 1 >= _PROBES and seen != {0}:
            break
    named, classes = len(getattr(source, "class_names", ())), sorted(value for value in seen if 0 <= value < _WHITE)
    is_wide = any(_WHITE < value < _WIDE_FILL for value in seen) or named > _WHITE
    if is_binary and not has_classes:
        _log.warning("The masks are black and white, so they give the classes 0 and 1.")
    elif classes and not (is_wide or named) and classes[-1] >= _LEAST_GREY_STEP * len(classes):
        if np.allclose(levels := sorted(seen), np.linspace(0, _WHITE, len(levels)), rtol=0, atol=_ROUNDING):
            raise ValueError(f"The masks hold the grey levels {levels}. White may be a class or ignored, so {_LEVELS}")
        _log.warning(_GREY, levels, _LEVELS)
    return ClassNumbers(not has_classes and (is_binary or seen == {0}), _WIDE_FILL if is_wide else _WHITE)


def _planes(source: Any) -> Iterator[NDArray[Any]]:
    """Yields the values of some masks, until one has a fill or a table, and so says what they mean."""
    refusal: Exception | None = None
    has_found = False
    for count in (_PROBES, _MOST_PROBES):
        for view in (each for each in probing.samples(source, count) if isinstance(each, vg.View)):
            if view.get("mask") is None:
                refusal = refusal or _lack(view)
                continue
            try:
                values = _plane(mask := _typed(view)["mask"])
            except vg.DataError as error:  # It is reported by the batch that needs it, unless all are like it.
                refusal = error
                continue
            if mask.fill or mask.table is not None:
                return
            has_found = True
            yield values
        if refusal and not has_found:
            raise refusal
        if len(source) <= count:
            return


def _lack(view: vg.View) -> ValueError:
    if "instances" in view:
        return ValueError(
            "This source has objects, and no `mask` of classes. For a mask of each object, use "
            "vg.recipes.detection(source, masks=True). COCO's panoptic annotations have masks of classes."
        )
    return ValueError(f"Segmentation needs a `mask`, and the records have {list(view)}. Rename it with a map.")


def _typed(record: Any) -> vg.View:
    view: vg.View = T.AsView().map(record)
    if isinstance(planes := view["mask"], vg.Clip) and len(planes) == 1:  # torch's masks are (1, H, W).
        view = view.amended(mask=planes[0])
    if not isinstance(view["mask"], vg.Mask):
        found = f"{type(view['mask']).__name__} {getattr(view['mask'], 'shape', '')}".strip()
        where = f"record {view['index']}" if "index" in view else "a record"
        raise vg.DataError(
            where, f"its mask is a {found}", "It must be one picture or array (H, W) of its image's shape."
        )
    return view


def _plane(mask: vg.Mask) -> NDArray[Any]:
    values = mask.samples()
    if values.ndim > 2:
        if values.shape[2:] not in ((1,), (3,), (4,)) or (values[..., :3] != values[..., :1]).any():
            raise mask.error(
                f"it has the shape {values.shape}, and nothing says which class each colour is",
                "Put a class_dict.csv (name,r,g,b) beside the folders, or pass class_table= to vg.open. "
                "Your own records need class numbers (H, W).",
            )
        values = values[..., 0]
    if values.dtype.kind == "f":
        with contextlib.suppress(FloatingPointError), np.errstate(invalid="raise"):
            if ((whole := values.astype(np.int32)) == values).all():
                return whole
        raise mask.error("it holds fractions", "Give a class number for each pixel.")
    return values.view(np.uint8) if values.dtype == bool else values


def _is_soft(values: NDArray[Any]) -> bool:
    """Whether it is black and white but for smoothed edges or JPEG, which leave several levels just below white."""
    if values.dtype != np.uint8:
        return False
    counts = np.bincount(values.ravel(), minlength=256)
    return bool(np.count_nonzero(counts[224:_WHITE]) > 2 and counts[32:224].sum() < values.size / 4)
