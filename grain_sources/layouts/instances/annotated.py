"""What the layouts of annotated photos share: objects in flat arrays, and the way up that a picture was annotated."""

from __future__ import annotations

import array
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from viewgrain.core import codecs
from viewgrain.core.arrays import Array, Size
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import RasterData, Stored
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import DETAILS, Catalog
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import Names, encode, pack_names
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles

_OVERSHOOT = 1.02  # Boxes are often drawn a little past the edge.


class _StatedPicture(Stored):
    """A picture whose orientation is settled, or which is refused, when its header is parsed."""

    _keeps_exif = True

    def __init__(self, data: RasterData, stated: Size) -> None:
        self.given, self._stated = data, stated

    def picture(self) -> codecs.Picture:
        picture = super().picture()
        if (picture.size[::-1] if picture.orientation > 4 else picture.size) != self._stated:
            if picture.size != self._stated:
                self.parsed = None
                raise Undecodable(
                    "it is {1}x{0}, but its annotations are for {3}x{2}".format(*picture.size, *self._stated),
                    "Restore the picture that was annotated, or correct the size.",
                )
            picture.orientation, self._keeps_exif = 1, False
        return picture

    def keeps_exif(self) -> bool:
        self.picture()
        return self._keeps_exif


def annotated_picture(data: RasterData, origin: str, stated: Size, boxes: Array | None = None) -> tuple[Image, Size]:
    """Returns a picture the way up that it was annotated, and its size that way. A view will not turn it again.

    `stated` is the (height, width) that the annotations give, with a 0 if they give none. The picture is upright unless
    that fits only the stored pixels, and it is a bad record if it fits neither. Where `boxes` (N, 4) fit only the other
    orientation, they decide, since exporters write the stored size beside upright annotations.

    The file is read here only if there is no size, or the boxes contradict it.
    """
    image = Image(data, origin=origin)
    image.is_placed = True
    height, width = stated
    if not (height and width):
        return image, image.size
    if boxes is not None and len(boxes):
        _, _, right, bottom = (boxes.max(0) / _OVERSHOOT).tolist()
        if (right > width or bottom > height) and right <= height and bottom <= width:
            header = image.picture()
            if header.orientation > 4 and stated in (header.size, header.size[::-1]):
                stated = width, height
    image.stored = _StatedPicture(image.stored.given, stated)
    return image, stated


class Record(NamedTuple):
    """One picture's annotations, for `pack_records`."""

    member: int
    """The picture's position in the store."""
    size: Size = (0, 0)
    boxes: npt.ArrayLike = ()
    classes: Iterable[int] = ()
    is_crowd: Iterable[bool] | None = None
    extra: bytes = b""
    """Whatever else the layout needs of this record, such as its polygons."""
    fault: str = ""
    """Why it is a bad record, naming the file at fault."""


def pack_records(records: Iterable[Record]) -> dict[str, Array]:
    """Returns the index entries that `AnnotatedFiles` reads."""
    members, sizes, starts = array.array("I"), array.array("i"), array.array("q", [0])
    boxes, classes, crowds = bytearray(), array.array("i"), bytearray()
    extras, faults = [], []
    for record in records:
        members.append(record.member)
        sizes.extend(record.size)
        boxes += np.asarray(record.boxes, np.float64).tobytes()
        classes.extend(record.classes)
        crowds += bytes(len(classes) - starts[-1] if record.is_crowd is None else map(bool, record.is_crowd))
        starts.append(len(classes))
        extras.append(record.extra)
        faults.append(encode(record.fault))
    annotations = {"sizes": np.asarray(sizes), "starts": np.asarray(starts), "classes": np.asarray(classes)}
    annotations |= {"boxes": np.frombuffer(boxes), "is_crowd": np.frombuffer(crowds, bool)}
    return (
        {"members": np.asarray(members)}
        | pack_names(faults, "fault")
        | signed(annotations | pack_names(extras, "extra"))
    )


def signed(annotations: Mapping[str, Array]) -> dict[str, Array]:
    """Adds the hash that puts these arrays into the fingerprint. They must hold no positions in the store."""
    return {**annotations, "signature": pack_text(digests.of_arrays(annotations.values()))}


class AnnotatedFiles(PictureFiles):
    """Pictures whose objects lie in flat arrays. A subclass defines `read`.

    Beside the entries of `PictureFiles`, the index has those that `pack_records` gives. Record `i` has the objects from
    `starts[i]` to `starts[i + 1]`.
    """

    def describe(self) -> Catalog:
        signature = digests.of_texts([self._text("signature")])
        return super().describe().amended(columns={DETAILS: lambda rows: signature.repeat(len(rows))})

    @functools.cached_property
    def _faults(self) -> Names:
        return Names(self._index, prefix="fault")

    def require_sound(self, index: int) -> None:
        if fault := self._faults[index]:
            raise DataError(self.store.where(self.name(index)), fault, "Correct that, or remove the picture.")

    def annotated(self, index: int) -> tuple[Image, Size, dict[str, Any]]:
        """Returns a record's picture, its size, and the `boxes`, `labels`, `is_crowd` and `origin` for `Instances`.

        It raises `DataError` for a record with a fault.
        """
        self.require_sound(index)
        arrays, origin = self._index, self.store.where(self.name(index))
        start, stop = arrays["starts"][index : index + 2].tolist()
        boxes = arrays["boxes"][4 * start : 4 * stop].reshape(-1, 4)
        height, width = arrays["sizes"][2 * index : 2 * index + 2].tolist()
        image, size = annotated_picture(self.picture(arrays["members"].item(index)), origin, (height, width), boxes)
        labels, is_crowd = arrays["classes"][start:stop], arrays["is_crowd"][start:stop]
        return image, size, {"boxes": boxes, "labels": labels, "is_crowd": is_crowd, "origin": origin}

    def extra(self, index: int) -> bytes:
        start, stop = self._index["extra_ends"][index : index + 2].tolist()
        return self._index["extra_text"][start:stop].tobytes()
