"""The records of one COCO file, joined with the keypoints and captions that other files give its pictures."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.fields.instances import Instances, flip_order_of
from viewgrain.core.fields.mask import Mask, ignored_among
from viewgrain.core.view import View
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import DETAILS, Catalog
from viewgrain.grain_sources.files.index_cache import Index, unpack_text
from viewgrain.grain_sources.layouts.instances.annotated import AnnotatedFiles
from viewgrain.grain_sources.layouts.instances.coco_index import CLASS_FIELDS
from viewgrain.grain_sources.stores.store import Store


def categories_of(index: Index) -> list[dict[str, Any]]:
    return list(unpack_text(index["facts"])["categories"])


def twins(objects: Index, posed: Index) -> dict[str, Array]:
    """Matches the objects of a keypoints file to those of the same picture, id and place.

    It returns each object's row of keypoints as `poses`, and `counts`: how many rows there are, and have no object.
    """
    own, theirs = (each["keys"] + each["members"].repeat(np.diff(each["starts"])) for each in (objects, posed))
    rows = np.flatnonzero(np.isin(posed["members"], objects["members"]).repeat(np.diff(posed["starts"])))
    rows, poses = rows[posed["poses"][rows] >= 0], np.full(len(own), -1, np.int32)
    if len(own):
        order = np.argsort(own)
        first, last = (own[order].searchsorted(theirs[rows], side) for side in ("left", "right"))
        found, boxes = order[np.minimum(first, len(own) - 1)], posed["boxes"].reshape(-1, 4)[rows]
        shift = np.abs(objects["boxes"].reshape(-1, 4)[found] - boxes).max(1)
        is_twin = (last == first + 1) & (shift <= (boxes[:, 2:] - boxes[:, :2]).max(1) / 2)
        poses[found[is_twin]] = posed["poses"][rows[is_twin]]
    return {"poses": poses, "counts": np.array([len(rows), len(rows) - (poses >= 0).sum()])}


class Coco(AnnotatedFiles):
    """The pictures of a file's index, whose labels index `categories`.

    Args:
        has_objects: Whether the records have `instances`.
        has_masks: Whether those have masks.
        posed: The index that holds the keypoints, and the one whose `poses` are each object's row there.
        captions: The index of a file of captions.
    """

    def __init__(
        self,
        store: Store,
        index: Index,
        categories: Sequence[dict[str, Any]],
        *,
        has_objects: bool,
        has_masks: bool,
        posed: tuple[Index, Index] | None,
        captions: Index | None,
    ) -> None:
        super().__init__(store, index)
        self._categories, self._has_objects, self._has_masks = categories, has_objects, has_masks
        self._posed, self._captions = posed, captions
        numbers = {str(each["id"]): number for number, each in enumerate(categories)}
        self._labels = np.array([numbers.get(str(each["id"]), -1) for each in categories_of(index)], np.int32)
        self._flip_orders = _flip_orders(posed[0]) if posed else None

    def describe(self) -> Catalog:
        others = [each for each in (self._posed and self._posed[0], self._captions) if each]
        signature = digests.of_texts([repr([unpack_text(each["signature"]) for each in (self._index, *others)])])
        about: dict[str, Any] = {"category_ids": [each["id"] for each in self._categories]} if self._categories else {}
        if "pngs" in self._index:
            about |= {"class_masks": True, "is_thing": [each.get("isthing", True) for each in self._categories]}
        if fields := self._text("facts")["class_fields"]:
            about["class_fields"] = fields
        names, columns = tuple(each["name"] for each in self._categories), {DETAILS: lambda r: signature.repeat(len(r))}
        return super().describe().amended(class_names=names, about=about, columns=columns)

    def read(self, index: int) -> View:
        image, size, objects = self.annotated(index)
        fields: dict[str, Any] = {"image": image}
        if self._has_objects:
            start, stop = self._index["starts"][index : index + 2].tolist()
            objects["labels"] = self._labels[objects["labels"]]
            if self._has_masks:
                objects["masks"] = _Shapes(self._index["shapes"], self._index["spans"][2 * start : 2 * stop])
            if self._posed:
                table, rows = self._posed[0], self._posed[1]["poses"][start:stop]
                objects["keypoints"] = table["keypoints"].reshape(len(table["pose_classes"]), -1, 3)[rows]
                if (orders := self._flip_orders) is not None:
                    objects["flip_order"] = orders if orders.ndim == 1 else orders[table["pose_classes"][rows]]
            if "pngs" in self._index:
                objects["segments"], fields["mask"] = self._panoptic(index, objects["masks"], objects["labels"])
            fields["instances"] = Instances(**objects)
        fields |= json.loads(self.extra(index)) | {"annotated_size": np.array(size, np.int32)}
        if self._captions:
            fields["captions"] = self._captions_of(index, self._captions)
        if fields.get("captions"):
            fields["caption"] = fields["captions"][0]
        for name in filter(fields.__contains__, CLASS_FIELDS):
            fields[name] = self._labels[fields[name]]
        return View.of(fields)

    def _captions_of(self, index: int, captions: Index) -> list[str]:
        members, member = captions["members"], self._index["members"][index]
        if (row := int(members.searchsorted(member))) == len(members) or members[row] != member:
            return []
        self._captioned.require_sound(row)
        return list(json.loads(self._captioned.extra(row)).get("captions", ()))

    @functools.cached_property
    def _captioned(self) -> AnnotatedFiles:
        assert self._captions is not None
        return AnnotatedFiles(self.store, self._captions)

    def _panoptic(self, index: int, segments: _Shapes, labels: Array) -> tuple[Mask, Mask]:
        member = self._index["pngs"].item(index)
        origin, fill = self.store.where(self.store.names[member]), ignored_among(len(self._categories))
        ids = Mask(functools.partial(_ids, Mask(self.picture(member), origin=origin)), origin=origin)
        return ids, Mask(functools.partial(_classes, ids, segments, labels, fill), fill=fill, origin=origin).unpacked()


class _Shapes:
    """Unpacks the objects' segmentations when their masks are first needed."""

    def __init__(self, packed: Array, spans: Array) -> None:
        edges = spans.tolist()
        self._each = [packed.data[start:stop].tobytes() for start, stop in zip(edges[::2], edges[1::2], strict=True)]

    def __call__(self) -> list[Any]:
        return [msgpack.unpackb(each) if each else None for each in self._each]


def _flip_orders(posed: Index) -> Array | None:
    """Returns the keypoints' order in a mirror: (K,) if all categories agree, or else a row for each category."""
    categories, used = categories_of(posed), np.unique(posed["pose_classes"][:-1])
    orders = np.tile(np.arange(len(posed["keypoints"]) // (3 * len(posed["pose_classes"]))), (len(categories), 1))
    for label in (used := used[used >= 0]).tolist():
        if (order := flip_order_of(categories[label].get("keypoints", ()))) is None or len(order) > orders.shape[1]:
            return None
        orders[label, : len(order)] = order
    return orders[used[0]] if len(np.unique(orders[used], axis=0)) == 1 else orders


def _ids(png: Mask) -> Array:
    colours = png.decoding(png.picture().decode)
    if colours.ndim != 3 or colours.shape[2] < 3 or colours.dtype != np.uint8:
        raise png.error("a panoptic mask must be 8-bit RGB", "Save it as panopticapi does.")
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return red | green << 8 | blue << 16


def _classes(ids: Mask, segments: _Shapes, labels: Array, fill: int) -> Array:
    numbers = ids.samples()
    classes = np.full(numbers.shape, fill, np.min_scalar_type(fill))
    for number, label in zip(segments(), labels.tolist(), strict=True):
        if type(number) is int:
            classes[numbers == number] = label
    return classes
