"""One list of classes for Pascal VOC's boxes and its masks."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.mask import Mask
from viewgrain.grain_sources.layouts.instances.voc_xml import Annotation
from viewgrain.grain_sources.layouts.masks import are_classes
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
    fill: int = 0
    table: str = ""
    """The text of CVAT's table, if the masks hold its colours."""

    def mask_maker(self) -> Callable[..., Mask]:
        if table := self.table and class_table.parsed(self.table, TABLE):
            return Matcher(table, by_colour=True, ignores_unknown=False).mask
        return functools.partial(Mask, fill=self.fill)


def settled(store: Store, named: set[str], sample: Mapping[int, Annotation], has_pascals_names: bool) -> Classes:
    """Takes the objects' names, and some masks' positions with any boxes, which show what the values mean."""
    is_pascals = named <= set(_PASCAL[1:]) and (bool(named) or has_pascals_names)
    own = _PASCAL if is_pascals else sorted(named)
    numberings = [*[_PASCAL] * is_pascals, ("background", *sorted(named - {"background"}))]
    text = store.text(TABLE) if TABLE in store.names else ""
    if table := class_table.parsed(text, store.where(TABLE)) if sample else None:
        numberings.insert(0, (*table.class_names, *sorted(named.difference(table.class_names))))
    elif named <= set(listed := re.findall(r"(?m)^([^#\n][^:\n]*):", text)) and named:  # Boxes need no colours.
        own = list(dict.fromkeys(listed))
    planes = []
    for member, annotation in sample.items():
        with contextlib.suppress(DataError, Undecodable):  # It is reported where a batch needs it.
            data = store.read_at(member)
            if table and table.has_colours and not table.clash(True) and shown(data).ndim == 3:
                return Classes(numberings[0], True, _IGNORED, text)
            planes += [] if annotation.fault else [(Mask(data).whole(), annotation)]
    if planes and all(plane.ndim == 2 for plane, _ in planes):
        for names in numberings:
            if _agree(planes, names) if named else is_pascals:
                return Classes(names, True, _IGNORED)
    # In a mask of the foreground, 255 is the object.
    return Classes(own, False, _IGNORED * are_classes(store, np.array(list(sample), np.int64)))


def _agree(planes: Sequence[tuple[Array, Annotation]], names: Sequence[str]) -> bool:
    """Returns whether most marked pixels are in a box of the class that `names` gives their value."""
    inside = marked = 0
    for plane, annotation in planes:
        agrees = np.zeros(plane.shape, bool)
        for name, box in zip(annotation.names, annotation.boxes, strict=True):
            left, top, right, bottom = map(round, box)
            agrees[top:bottom, left:right] |= plane[top:bottom, left:right] == names.index(name)
        inside, marked = inside + agrees.sum(), marked + np.isin(plane, (0, _IGNORED), invert=True).sum()
    return bool(inside > 0.8 * marked > 0)
