"""One list of classes for Pascal VOC's boxes and its masks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.mask import Mask
from viewgrain.grain_sources.layouts.instances.voc_xml import Annotation
from viewgrain.grain_sources.layouts.segmentation import class_table
from viewgrain.grain_sources.layouts.segmentation.matching import Matcher, shown
from viewgrain.grain_sources.stores.store import Store

TABLE = "labelmap.txt"
_PASCAL = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_IGNORED = 255


class Classes(NamedTuple):
    names: Sequence[str]
    are_in_masks: bool = False
    table: str = ""
    """The text of CVAT's table, if the masks hold its colours."""

    def mask_maker(self) -> Callable[..., Mask]:
        if table := self.table and class_table.parsed(self.table, TABLE):
            return functools.partial(_matched, Matcher(table, True, False), table.fill)
        return functools.partial(Mask, fill=_IGNORED if self.are_in_masks else 0)  # Otherwise 255 may be the object.


def _matched(matcher: Matcher, fill: int, load: Callable[[], bytes], origin: str) -> Mask:
    return Mask(functools.partial(matcher.classes, load, origin), fill=fill, origin=origin).unpacked()


def settled(store: Store, named: set[str], sample: Mapping[int, Annotation]) -> Classes:
    """Takes the objects' names, and some masks' positions with their boxes, which show what the values mean."""
    own = _PASCAL if named and named <= set(_PASCAL[1:]) else sorted(named)
    numberings = [*[_PASCAL] * (own is _PASCAL), ("background", *sorted(named - {"background"}))]
    text = store.text(TABLE) if sample and TABLE in store.names else ""
    if table := text and class_table.parsed(text, store.where(TABLE)):
        numberings.insert(0, (*table.class_names, *sorted(named.difference(table.class_names))))
    planes = []
    for member, annotation in sample.items():
        with contextlib.suppress(DataError, Undecodable):  # It is reported where a batch needs it.
            data = store.read_at(member)
            if table and table.has_colours and not table.clash(True) and shown(data).ndim == 3:
                return Classes(numberings[0], True, text)
            planes += [] if annotation.fault else [(Mask(data).whole(), annotation)]
    for names in numberings:
        inside = marked = 0
        for plane, annotation in planes:
            agrees = np.zeros(plane.shape, bool)
            for name, box in zip(annotation.names, annotation.boxes, strict=True):
                left, top, right, bottom = map(round, box)
                agrees[top:bottom, left:right] |= plane[top:bottom, left:right] == names.index(name)
            inside, marked = inside + agrees.sum(), marked + np.isin(plane, (0, _IGNORED), invert=True).sum()
        if inside > 0.8 * marked > 0 and all(plane.ndim == 2 for plane, _ in planes):
            return Classes(names, True)
    return Classes(own)
