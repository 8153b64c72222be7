"""Tells what a COCO file annotates, and packs it into an index, one annotation at a time."""

from __future__ import annotations

import array
import collections
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from viewgrain.core.arrays import Array, Size
from viewgrain.core.codecs.rle import decode_rle
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts.instances.annotated import Record, pack_records, signed
from viewgrain.grain_sources.layouts.instances.coco_json import lists_in
from viewgrain.grain_sources.layouts.instances.coco_pictures import ABSENT, Pictures, names_of
from viewgrain.grain_sources.stores.store import Store

TASKS = "instances", "keypoints", "panoptic", "captions"
EMPTY, BARE, ELSEWHERE = "empty", "bare", "elsewhere"
"""In place of a task: its list of annotations is empty; it has none; none of its pictures is here."""
CLASS_FIELDS = "neg_category_ids", "not_exhaustive_category_ids"

_SIGNS = {"segments_info": "panoptic", "keypoints": "keypoints", "bbox": "instances", "segmentation": "instances"}
_LOOKED_AT, _PASSED_OVER, _MOST_KEYPOINTS = 100, 10_000, 1000
_BROKEN = LookupError, TypeError, ValueError, AttributeError, ArithmeticError


def task_of(store: Store, file: str, pictures: Pictures) -> str | None:
    """Returns one of the words above, or None if this is no COCO file. It reads little more than the pictures' list."""
    task, has_pictures = None, False
    try:
        for key, items in lists_in(store, file, errors="replace"):
            if key == "images":
                first = list(itertools.islice(items, _LOOKED_AT))
                if not any(any(names_of(each)) and "id" in each for each in first):
                    return None
                has_pictures, names = True, itertools.chain.from_iterable(map(names_of, itertools.chain(first, items)))
                if not any(pictures.ending(name.rpartition("/")[2]) for name in names):
                    return ELSEWHERE
            elif key == "annotations":
                first = list(itertools.islice(items, _LOOKED_AT))
                keys = {key for each in first if type(each) is dict and "image_id" in each for key in each if each[key]}
                task = next((_SIGNS[key] for key in _SIGNS if key in keys), "captions" * ("caption" in keys))
                if not (task := task if first else EMPTY):
                    return None
            if task and has_pictures:
                return task
            if key not in ("images", "categories") and list(itertools.islice(items, _PASSED_OVER, _PASSED_OVER + 1)):
                return task if key == "annotations" else None
    except DataError:  # If it began as COCO's, the fault is reported when it is read.
        return task or (TASKS[0] if has_pictures else None)
    return BARE if has_pictures else None


def _key(identifier: Any) -> str:
    """Makes 7, 7.0 and "7" one id."""
    if type(identifier) not in (int, str, float):
        raise TypeError(f"an id is {identifier!r:.40}")
    return str(identifier).removesuffix(".0") if type(identifier) is float else str(identifier)


def _side(number: Any) -> int:
    try:
        return side if 0 < (side := round(float(number))) < 2**31 else 0
    except _BROKEN:
        return 0


def _extent(shape: Any) -> tuple[float, ...]:
    """Returns the box around a segmentation, in COCO's form."""
    if type(shape) is dict:
        points, pixel = np.argwhere(decode_rle(shape))[:, ::-1], 1
    else:
        points, pixel = np.concatenate(shape).astype(float).reshape(-1, 2), 0
    return *points.min(0), *np.ptp(points, axis=0) + pixel


def in_id_order(identifier: Any) -> tuple[Any, ...]:
    return (0, identifier) if type(identifier) is int else (1, natural_order(str(identifier)))


def _numbering() -> collections.defaultdict[str, int]:
    return collections.defaultdict(itertools.count().__next__)


class _Picture(NamedTuple):
    """What is needed of an entry of `images`."""

    id: Any
    names: tuple[str, str]
    size: Size
    class_fields: dict[str, Any] | None

    @classmethod
    def of(cls, entry: dict[str, Any]) -> _Picture:
        size = _side(entry.get("height")), _side(entry.get("width"))
        return cls(entry.get("id"), names_of(entry), size, {k: entry[k] for k in CLASS_FIELDS if k in entry} or None)


class _Objects:
    """A file's annotations in their own order. Pictures and categories are numbered as they are first met."""

    def __init__(self, file: str) -> None:
        self.file, self.pictures, self.categories, self.unattached = file, _numbering(), _numbering(), 0
        self.numbers, self.boxes, self.keys = array.array("q"), array.array("d"), array.array("Q")
        self.shapes = bytearray()
        self.keypoints: list[array.array[float]] = []
        self.faults: dict[int, str] = {}
        self.pngs: dict[int, str] = {}
        self.captions = collections.defaultdict[int, list[str]](list)
        self._pack = msgpack.Packer(use_single_float=True).pack

    def add(self, annotation: Any) -> None:
        try:
            picture = self.pictures[_key(annotation["image_id"])]
        except _BROKEN:
            self.unattached += 1
            return
        try:
            if "segments_info" in annotation:
                self.pngs[picture] = names_of(annotation)[0]
                for segment in annotation["segments_info"]:
                    self._add_object(picture, segment, int(segment["id"]))
            elif "caption" in annotation and "category_id" not in annotation:
                self.captions[picture].append(annotation["caption"].strip())
            else:
                if type(shape := annotation.get("segmentation") or None) not in (list, dict, type(None)):
                    raise TypeError("its segmentation is neither polygons nor run lengths")
                is_one_ring = type(shape) is list and type(shape[0]) in (int, float)
                self._add_object(picture, annotation, [shape] if is_one_ring else shape if shape != [[]] else None)
        except _BROKEN as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            self.faults.setdefault(picture, f"annotation {annotation.get('id')!r:.40} of {self.file}: {cause:.200}")

    def _add_object(self, picture: int, annotation: Any, shape: Any) -> None:
        if len(box := annotation.get("bbox") or (_extent(shape) if type(shape) in (list, dict) else ())) != 4:
            raise ValueError("its bbox is not four numbers")
        left, top, width, height = map(float, box)
        if not (width >= 0 and height >= 0 and math.isfinite(left + width + top + height)) or type(box) is str:
            raise ValueError(f"its bbox, {box}, is no box")
        category, is_crowd = self.categories[_key(annotation["category_id"])], bool(int(annotation.get("iscrowd") or 0))
        packed, pose = b"" if shape is None else self._pack(shape), -1
        if given := annotation.get("keypoints"):
            points = array.array("f", map(float, given))
            if len(points) % 3 or len(points) > 3 * _MOST_KEYPOINTS or not math.isfinite(sum(points)):
                raise ValueError("its keypoints are not x, y and v for each")
            pose = len(self.keypoints)
            self.keypoints.append(points)
        self.keys.append(xxhash.xxh3_64_intdigest(ascii(str(annotation.get("id"))).encode()))
        self.numbers.extend((picture, category, is_crowd, pose, len(self.shapes), len(self.shapes) + len(packed)))
        self.boxes.extend((left, top, left + width, top + height))
        self.shapes += packed


def _parsed(store: Store, file: str) -> tuple[_Objects, list[_Picture], list[dict[str, Any]]]:
    """Returns a file's annotations, its pictures, and its categories in the order of their ids."""
    objects, listed, entries = _Objects(file), [], list[Any]()
    for key, items in lists_in(store, file):
        if key == "annotations":
            collections.deque(map(objects.add, items), 0)
        elif key == "images":
            listed += [_Picture.of(each) for each in items if type(each) is dict]
        elif key == "categories":
            entries += items
    met = [{"id": int(key) if re.fullmatch("0|[1-9][0-9]{,17}", key) else key} for key in objects.categories]
    return objects, listed, _categories(entries or met, store.where(file))


def index_of(store: Store, file: str, pictures: Pictures, pngs: Pictures) -> dict[str, Array]:
    """Returns the index of those pictures of a file that are here, in the order of their names.

    Beside the entries of `AnnotatedFiles`, each object has `keys`, a hash of its id; two `spans` in `shapes`, which
    holds MessagePack; and `poses`, its row of `keypoints` and `pose_classes`. Those end with a blank row, for -1.
    """
    objects, listed, categories = _parsed(store, file)
    labels = {_key(each["id"]): number for number, each in enumerate(categories)}
    owners, met, crowds, poses, *spans = np.asarray(objects.numbers).reshape(-1, 6).T
    classes = np.array([labels.get(key, -1) for key in objects.categories], np.int32)[met]
    for row in np.flatnonzero(classes < 0).tolist():
        objects.faults.setdefault(int(owners[row]), f"{file} gives it an object of a category that is not listed")
    keypoints = _keypoints(objects, categories, classes[poses >= 0], owners[poses >= 0])

    members, split, is_astray = pictures.find(file, *([each.names[kind] for each in listed] for kind in (0, 1)))
    slots = [objects.pictures[_key(each.id)] if type(each.id) in (int, str, float) else -1 for each in listed]
    uses, masks = collections.Counter(slots), [ABSENT] * len(listed)
    if objects.pngs:
        masks = pngs.without(members).find(file, [objects.pngs.get(slot, "") for slot in slots], are_masks=True).members
        if max(masks, default=ABSENT) == ABSENT and max(members, default=ABSENT) != ABSENT:
            raise DataError(store.where(file), "none of its PNGs is here", "Extract them beside it.")
        members = [ABSENT if mask == ABSENT else member for member, mask in zip(members, masks, strict=True)]
    here = sorted((row for row, member in enumerate(members) if member != ABSENT), key=members.__getitem__)
    order, boxes, chosen = np.argsort(owners, kind="stable"), np.asarray(objects.boxes).reshape(-1, 4), [owners[:0]]
    edges = owners[order].searchsorted(np.arange(len(objects.pictures) + 1)).tolist()

    def records() -> Iterator[Record]:
        for row in here:
            picture, slot = listed[row], slots[row]
            fields = {"image_id": picture.id} | ({"captions": objects.captions[slot]} if objects.captions else {})
            has_own_id, given = slot >= 0 and uses[slot] == 1, picture.class_fields or {}
            fault = objects.faults.get(slot, "") if has_own_id else f"{file} gives it no id of its own"
            try:
                fields |= {name: [labels[_key(each)] for each in given.get(name, ())] for name in class_fields}
            except _BROKEN:
                fault = f"{file} gives it a category that is not listed"
            chosen.append(own := order[:0] if fault else order[edges[slot] : edges[slot + 1]])
            parts = boxes[own], classes[own].tolist(), crowds[own].tolist()
            yield Record(members[row], picture.size, *parts, json.dumps(fields).encode(), fault)

    class_fields = [name for name in CLASS_FIELDS if any(name in (each.class_fields or ()) for each in listed)]
    index, rows = pack_records(records()), np.concatenate(chosen)
    index |= {"pngs": np.array([masks[row] for row in here], np.int64)} if objects.pngs else {}
    arrays = {
        "signature": index["signature"],
        "keys": np.asarray(objects.keys)[rows],
        "spans": np.stack(spans, 1)[rows].ravel(),
        "shapes": np.frombuffer(objects.shapes, np.uint8),
        "poses": poses[rows].astype(np.int32),
        "keypoints": keypoints.ravel(),
        "pose_classes": np.append(classes[poses >= 0], np.int32(0)),
    }
    absent = [max(listed[row].names, key=bool) for row, member in enumerate(members) if member == ABSENT]
    warnings, lack = [], "are not here" + " or have no PNG" * bool(objects.pngs)
    if absent:
        warnings.append(f"{len(absent):,} picture(s) of {file} {lack}, such as {absent[0]!r:.200}.")
    if orphans := objects.unattached + sum(slot not in uses for slot in objects.pictures.values()):
        warnings.append(f"{file} has annotations for {orphans:,} picture(s) that it does not list.")
    if is_astray:
        warnings.append(f"the pictures of {file} are taken from another split's folder. images= names the right one.")
    facts = {"categories": categories, "class_fields": class_fields, "split": split, "is_astray": is_astray}
    index |= {"facts": pack_text(facts | {"warnings": warnings}), "files": np.array([store.position(file)])}
    return index | signed(arrays)


def unannotated(members: Sequence[int]) -> dict[str, Array]:
    """Returns the index of pictures that no file lists."""
    facts = pack_text({"categories": [], "class_fields": [], "split": None, "is_astray": False})
    return pack_records(Record(member, extra=b"{}") for member in members) | {"facts": facts}


def _categories(entries: list[Any], where: str) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        try:
            own = {"id": entry["id"], "name": str(entry.get("name", entry["id"]))}
            own |= {"isthing": bool(int(entry["isthing"]))} if "isthing" in entry else {}
            own |= {"keypoints": list(map(str, entry["keypoints"]))} if entry.get("keypoints") else {}
            if found.setdefault(_key(entry["id"]), own)["name"] != own["name"]:
                raise ValueError("another has its id")
        except _BROKEN as error:
            raise DataError(where, f"the category {entry!r:.200} is not valid ({error!r})", "Correct it.") from None
    return sorted(found.values(), key=lambda each: in_id_order(each["id"]))


def _keypoints(objects: _Objects, categories: list[dict[str, Any]], classes: Array, owners: Array) -> Array:
    """Returns the keypoints in our pixels. Those of a category that has fewer than another are padded."""
    counts = {number: len(each["keypoints"]) for number, each in enumerate(categories) if "keypoints" in each}
    width = max(map(len, objects.keypoints), default=0)
    table = np.zeros((len(objects.keypoints) + 1, width), np.float32)
    rows = zip(table, objects.keypoints, classes.tolist(), owners.tolist(), strict=False)
    for row, points, label, owner in rows:
        if len(points) == 3 * counts.setdefault(label, len(points) // 3):
            row[: len(points)] = points
        else:
            cause = f"{objects.file} gives an object {len(points) // 3} keypoints, and its category {counts[label]}"
            objects.faults.setdefault(owner, cause)
    most = max((counts[label] for label in set(classes.tolist())), default=0)
    table = table.reshape(len(table), width // 3, 3)[:, :most]
    table[..., :2] += 0.5  # They are the indices of pixels.
    table[table[..., 2] <= 0] = 0
    return table
