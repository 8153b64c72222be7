"""Pascal VOC: an XML of boxes for each picture, wherever it lies, and any masks of classes and of objects."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.mask import Mask
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import ANNOTATED, Catalog, spans_of
from viewgrain.grain_sources.files.file import Changed
from viewgrain.grain_sources.files.index_cache import Index, pack_text
from viewgrain.grain_sources.layouts.annotations import label_file
from viewgrain.grain_sources.layouts.instances import namesakes, voc_classes, voc_xml
from viewgrain.grain_sources.layouts.instances.annotated import AnnotatedFiles, Record, pack_records
from viewgrain.grain_sources.layouts.instances.namesakes import ABSENT
from viewgrain.grain_sources.layouts.instances.voc_classes import TABLE
from viewgrain.grain_sources.layouts.instances.voc_lists import Lists
from viewgrain.grain_sources.layouts.instances.voc_xml import Annotation
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures import folders, pairs, roles
from viewgrain.grain_sources.layouts.pictures.pictures import beside, picture_members
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_PHOTOS, _CLASSES, _OBJECTS = "JPEGImages", "SegmentationClass", "SegmentationObject"
_AUGMENTED = "SegmentationClassAug"
_XML = Marker(r"(?i).*\.xml", ".xml")
_SAMPLES = 8


def detect(store: Store) -> bool:
    if not _XML.first(store):  # With a table of colours, it is CVAT's export of masks.
        return _has_pascals_folders(store) and TABLE not in store.names
    if _has_pascals_folders(store):
        return True
    files, pictures = _xml_files(store), picture_members(store)
    sample = [each for each in _annotations(store, files[spread(len(files), _SAMPLES)]) if not each.fault]
    if not (len(pictures) and any(each.names or any(each.size) for each in sample)):
        return False
    # A tree that gives labels or masks in another layout is left to that, unless this one keeps them.
    names = [store.names[pictures.item(i)] for i in spread(len(pictures), 1000)]
    top, is_pascals = namesakes.common_folder(names), any(f"/{_PHOTOS}/" in f"/{name}" for name in names)
    if any(map(label_file.gives_labels, [store, *[store.under(top[:-1])] * bool(top)])):
        return False
    if not is_pascals and len(classes := set(_folder_classes(names)) - {None}) > 1:
        is_apart = not any(store.names.starting_with(f"{name.rpartition('.')[0]}.xml") for name in names)
        is_apart &= not store.names[files.item(0)].startswith(tuple(f"{top}{each}/" for each in classes))
        if 2 * len(files) < len(pictures) or (is_apart and not _are_named_by(sample, store, pictures)):
            return False
    return bool((_pairs(store)["xml"] != ABSENT).any()) and (is_pascals or not pairs.detect(store))


def _xml_files(store: Store) -> Array:
    """Those of Stanford Dogs have no extension."""
    is_xml = store.names.ending_with([".xml"])
    return np.flatnonzero(is_xml if is_xml.any() else [bool(re.search("Annotation/[^.]*$", x)) for x in store.names])


def _has_pascals_folders(store: Store) -> bool:
    """DAVIS has the same folders, but its frames lie further down."""
    some = store.names.under(_PHOTOS).spaced(8)
    return bool(store.names.starting_with("ImageSets/")) and any("/" not in name for name in some)


def _folder_classes(names: Sequence[str]) -> list[str | None]:
    top = namesakes.common_folder(names)
    return [label for _, label in folders.meanings([name.removeprefix(top) for name in names])]


def _are_named_by(annotations: Sequence[Annotation], store: Store, pictures: Array) -> bool:
    """Returns whether most objects are called as class folders are."""
    classes = set(_folder_classes([store.names[at] for at in pictures.tolist()]))
    found = [name in classes for each in annotations for name in each.names]
    return len(classes - {None}) > 1 and 2 * sum(found) > len(found)


def _annotations(store: Store, files: Array) -> Iterator[Annotation]:
    def read(member: int) -> Annotation:
        if member == ABSENT:
            return Annotation()
        try:
            found = voc_xml.parsed(store.read_at(member), store.encoding)
        except Changed:
            raise
        except DataError as error:
            found = Annotation(fault=error.cause)
        return found._replace(fault=found.fault and f"{store.names[member]} is at fault: {found.fault}")

    return store.origin.overlapped(read, files.tolist())


def _pairs(store: Store) -> Index:
    """Returns the positions of the pictures, and of each one's XML and masks."""

    def build() -> dict[str, Array]:
        every = picture_members(store)
        paths = [f"/{store.names[at]}" for at in every.tolist()]

        def inside(folder: str) -> Array:
            return np.compress([f"/{folder}/" in path for path in paths], every)

        files, pictures = {folder: inside(folder) for folder in (_CLASSES, _OBJECTS, _AUGMENTED)}, inside(_PHOTOS)
        if _has_pascals_folders(store):
            pictures = pictures[np.isin(pictures, store.names.starting_with(f"{_PHOTOS}/"))]
        elif not len(pictures):  # A picture in a folder such as `trimaps/` is a mask, if it has a namesake.
            is_mask = np.array([roles.part(path.split("/")[-2]).role == roles.MASK for path in paths], bool)
            stems = np.array(list(map(roles.stem, paths)), str)
            pictures = every[~(is_mask & np.isin(stems, stems[~is_mask]))]
        if TABLE in store.names:  # CVAT's are in colour, and in another order.
            files[_OBJECTS] = every[:0]
        found = {"members": pictures, "xml": namesakes.paired(store, pictures, _xml_files(store), anywhere=True)}
        return found | {folder: namesakes.paired(store, pictures, masks) for folder, masks in files.items()}

    return store.cached("voc pairs", build)


def open(store: Store, *, image_set: str | None = None, masks: bool = False) -> Source:
    """Takes these options of `vg.open`.

    Args:
        image_set: A list in `ImageSets/Main` or else `ImageSets/Segmentation`, such as "diningtable_trainval". A
            class's list gives its positives. Pictures without a mask get that of `SegmentationClassAug`, if it has one.
        masks: Opens only the pictures that have masks, with the lists of `ImageSets/Segmentation`.
    """
    build = functools.partial(_build, store, image_set and image_set.removesuffix(".txt"), bool(masks))
    return _Voc(store, store.cached_from_files(f"voc {image_set!r} {bool(masks)}", build))


def _photos(store: Store) -> Store:
    """Returns the folder from which records are named."""
    return store.under(_PHOTOS) if _has_pascals_folders(store) else store


def _build(store: Store, image_set: str | None, masks: bool) -> dict[str, Array]:
    found = _pairs(store).some("members", "xml", _CLASSES, _OBJECTS, _AUGMENTED)
    members, augmented = found["members"], found.pop(_AUGMENTED)
    if image_set or (found[_CLASSES] == ABSENT).all():
        found[_CLASSES] = np.where(found[_CLASSES] == ABSENT, augmented, found[_CLASSES])
    has = {key: found[key] != ABSENT for key in ("xml", _CLASSES, _OBJECTS)}
    if not (np.any(list(has.values())) or (len(members) and _has_pascals_folders(store))):
        raise DataError(store.path, "no picture has an XML of its own stem", "Check the path and layout=.")
    has_mask = has[_CLASSES] if has[_CLASSES].any() else has[_OBJECTS]
    if masks and not has_mask.any():
        raise DataError(store.path, f"no picture has a mask in {_CLASSES}/ or {_OBJECTS}/", "Leave masks= out.")
    # All are read, so that the classes' numbers do not depend on the options.
    names, every = [store.names[at] for at in members.tolist()], list(_annotations(store, found["xml"]))
    lists = Lists(store, names, masks)
    splits = {} if image_set else lists.splits()
    rows = np.flatnonzero((lists.chosen(image_set) if image_set else True) & (has_mask | (not masks))).tolist()

    named = {name for each in every for name in each.names}
    masked = np.flatnonzero(has[_CLASSES] & (has["xml"] | (not named)))
    sample = {found[_CLASSES].item(row): every[row] for row in masked[spread(len(masked), _SAMPLES)].tolist()}
    has_pascals_names = all(re.fullmatch(r"20(0[7-9]|1[0-2])_\d{6}", roles.stem(name)) for name in names)
    classes, index = voc_classes.settled(store, named, sample, has_pascals_names), dict[str, Array]()
    if not sample and _are_named_by(every, store, members):
        of_folders = _folder_classes(names)
        places = {name: place for place, name in enumerate(sorted(set(filter(None, of_folders))))}
        rows.sort(key=lambda row: names[row].rpartition("/"))  # As class folders are.
        index["labels"] = np.array([places.get(of_folders[row] or "", -1) for row in rows], np.int32)
        classes = voc_classes.Classes([*places, *sorted(named.difference(places))])
    numbers = {name: number for number, name in enumerate(classes.names)}
    start = _photos(store).in_top([0]).item() - store.in_top([0]).item()

    def record(row: int) -> Record:
        size, own, boxes, difficult, fault = every[row]
        return Record(members.item(row) - start, size, boxes, map(numbers.__getitem__, own), difficult, fault=fault)

    is_for_testing = bool(splits) and all("test" in name for name in splits)  # It is downloaded without annotations.
    for column, present in (("has_instances", has["xml"][rows]), ("has_mask", has_mask[rows])):
        index |= {column: present} if (present.any() or is_for_testing) and not present.all() else {}
    index |= pack_records(map(record, rows)) | {key: found[key][rows] for key in has if has[key][rows].any()}
    others = [*lists.read, *map(store.position, [TABLE] * (TABLE in store.names))]
    read, paired = (np.concatenate([each[chosen] for each in found.values()]) for chosen in (rows, slice(None)))
    doubts = lists.doubts + ([] if "labels" in index or lists.read else namesakes.unread_classes(names))
    if sample and named and not classes.are_in_masks:
        doubts.append("Its masks do not agree with its boxes' names, so their values are as stored, and name no class.")
    return index | {
        "class_names": pack_text(classes.names),
        "naming": pack_text(classes),
        "splits": pack_text({name: spans for name, inside in splits.items() if (spans := spans_of(inside[rows]))}),
        "doubts": pack_text(doubts),
        "notes": pack_text(lists.notes),
        "read": np.array([*read[read != ABSENT], *others], np.int64),
        "not chosen": np.arange(len(store.names)) if image_set else paired[paired != ABSENT],
        "files": np.array([*found["xml"][has["xml"]], *sample, *others], np.int64),
    }


class _Voc(AnnotatedFiles):
    """`store` has the pictures, and `_tree` has all the files."""

    _wanted: Collection[str] = ("instances", "mask")

    def __init__(self, tree: Store, index: Index) -> None:
        super().__init__(_photos(tree), index)
        self._tree, self._classes = tree, voc_classes.Classes(*self._text("naming"))
        self._class_mask = self._classes.mask_maker()

    def describe(self) -> Catalog:
        files = functools.partial(_files, self._tree, self._index)
        about = {"class_masks": True} if self._classes.are_in_masks else {}
        return super().describe().amended(columns=self._index.some(*ANNOTATED), about=about, files=files)

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._wanted = [field for field in self._wanted if field in fields]
        return narrow

    def _has(self, key: str, index: int) -> bool:
        return key in self._index and self._index[key].item(index) != ABSENT

    def _mask(self, key: str, index: int, make: Callable[..., Mask] = Mask) -> Mask:
        member = self._index[key].item(index)
        return make(functools.partial(self._tree.read_at, member), origin=self._tree.where(self._tree.names[member]))

    def read(self, index: int) -> View:
        fields: dict[str, Any] = dict(super().read(index).fields)
        if self._has("xml", index) and self._wanted:
            fields["image"], size, objects = self.annotated(index)
            if self._has(_OBJECTS, index):
                objects |= {"masks": range(1, len(objects["boxes"]) + 1), "segments": self._mask(_OBJECTS, index)}
            if "instances" in self._wanted:
                fields |= {"instances": Instances(**objects), "annotated_size": np.array(size, np.int32)}
        if self._has(_CLASSES, index) and "mask" in self._wanted:
            fields["mask"] = self._mask(_CLASSES, index, self._class_mask)
            if not self._has("xml", index):
                fields["image"] = beside(fields["image"], fields["mask"])
        return View.of(fields)


def _files(tree: Store, index: Index) -> dict[str, Array]:
    return {"": tree.in_top(index["read"]), "not chosen by image_set= or masks=": tree.in_top(index["not chosen"])}


LAYOUT = Layout(
    "voc",
    detect,
    open,
    sign="its pictures have Pascal VOC's XML, or lie in JPEGImages/ beside ImageSets/",
    refines=("yolo",),
    passes_over={"lists and masks for image_set=": f"(.*/)?(ImageSets|{_AUGMENTED})/.*"},
    offers=lambda store, name: [{}] * (name.lower().endswith(".xml") or "Annotation/" in name),
)
