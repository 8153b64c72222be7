"""YOLO's boxes, polygons and poses: a text file for each picture, under `labels/` or beside it."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.instances import Instances
from viewgrain.core.text import decode_text
from viewgrain.core.view import View
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import Catalog, spans_of
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.layouts.annotations import label_file
from viewgrain.grain_sources.layouts.annotations.finder import meaning
from viewgrain.grain_sources.layouts.instances import namesakes, yolo_config, yolo_rows
from viewgrain.grain_sources.layouts.instances.namesakes import ABSENT
from viewgrain.grain_sources.layouts.instances.yolo_config import FILES, YAML, Config
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures import folders, pairs, roles
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, has_pictures, picture_members
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import FolderStore, Store

T = TypeVar("T")

_IN_LABELS = Marker(r"(?i)(.*/)?labels/(?!(.*/)?(classes|train|val|valid|test)\.txt).*\.txt", ".txt")
# A first row, with ever less doubt that it is YOLO's: beside a picture, with `labels/` or names, and with both.
_CLASS, _NUMBER = r"\d+(\.0*|\.\d+e\+\d+)?", r"[-+]?[\d.][-+\d.,eE]*"
_BARE_ROW = re.compile(
    rf"(?=.*([ \t]0?[.,]\d|[ \t]\d\d|e-)){_CLASS}(([ \t]+{_NUMBER}){{4,5}}|([ \t]+(?=-?[012]?(\D|$)){_NUMBER}){{6,}})"
)
_HINTED_ROW = re.compile(rf"{_CLASS}([ \t]+{_NUMBER}){{4}}")
_DAMAGED_ROW = re.compile(r".{1,64}?([ \t,;]+[-+]?[\d.][-+\d.eE]*){4}")
_SIGN = "its pictures have text files with rows of a class and a shape"
_SAMPLES = 200


def detect(store: Store) -> bool | Fit:
    in_labels, is_described = _IN_LABELS.first(store), bool(FILES.first(store))
    texts = [name for name in (*in_labels, *store.names.spaced(32), *store.names.sample(16)) if name.endswith(".txt")]
    if in_labels:
        texts = list(filter(_is_in_labels, texts))
    elif not is_described:
        texts = [name for name in texts if _may_label(store, name)]
    if not (texts and has_pictures(store)):
        return False
    lines = list(itertools.islice(filter(None, (_first_line(store, name) for name in dict.fromkeys(texts))), 6))
    if in_labels and is_described:
        fits = not lines or any(map(_DAMAGED_ROW.match, lines))
    else:
        fits = any(map(_HINTED_ROW.match if in_labels or is_described else _BARE_ROW.fullmatch, lines))
    # A `labels/` that matches no picture fits too, so that `open` refuses it.
    if not (fits and (in_labels or (_labels(store) != ABSENT).any())) or (not is_described and pairs.detect(store)):
        return False
    # Darknet's script adds its files to Pascal VOC, which stays that. So does a table of labels.
    has_rival = store.names.starting_with("ImageSets/") or label_file.gives_labels(store)
    return (is_described and not has_rival) or Fit(Evidence.STRUCTURE, _SIGN)


def _is_in_labels(name: str) -> bool:
    return "/labels/" in f"/{name.lower()}"


def _may_label(store: Store, name: str) -> bool:
    """Returns whether a file has a namesake beside it, or has fractions in a folder such as `annotations/`."""
    if len(store.names.starting_with(name[:-3])) > 1:
        return True
    return roles.MASK in (roles.part(each).role for each in name.split("/")[:-1]) and " 0." in _first_line(store, name)


def _first_line(store: Store, name: str) -> str:
    with contextlib.suppress(DataError):
        return "".join(store.text(name).strip()[: 2**16].splitlines()[:1]).strip()
    return ""


def _labels(store: Store) -> Array:
    """Returns the position of the label file of each of `picture_members`."""

    def by_ultralytics(folder: str) -> str:
        return re.sub(r"^(.*/)?(images|labels)(?=/|$)", r"\1*", folder)

    def build() -> dict[str, Array]:
        pictures, texts = picture_members(store), np.flatnonzero(store.names.ending_with([".txt"]))
        if _IN_LABELS.first(store):  # Any text beside the pictures is something else.
            texts = np.array([at for at in texts.tolist() if _is_in_labels(store.names[at])])
        labels = namesakes.paired(store, pictures, texts, by_ultralytics)
        # Where any are in place, those elsewhere may be a run's predictions.
        return {
            "labels": labels if (labels != ABSENT).any() else namesakes.paired(store, pictures, texts, anywhere=True)
        }

    return store.cached("yolo pairs", build)["labels"]


def open(store: Store) -> Source:
    return _opened(store, None)


def open_all(files: Sequence[File], encoding: str | None = None) -> Source | None:
    """Opens the dataset of a YAML: at its `path` if that is on this machine, and otherwise around it."""
    if len(files) > 1 or not ((file := files[0]).lower().endswith(YAML) and file.is_file()):
        return None
    if (config := yolo_config.of_yaml(decode_text(paths.read_file(file), file, encoding), file)) is None:
        raise DataError(file, "it has no names and no train, as a YOLO dataset's has", "Give the dataset's folder.")
    folder = file.at(posixpath.dirname(file))
    if file.is_local and config.path:
        stated, entries = paths.given(folder.child(config.path)), itertools.chain(*config.splits.values())
        if any(each.is_folder() or each.is_file() for each in map(stated.child, entries)):
            folder = stated
    return _opened(FolderStore(folder).in_encoding(encoding), config)


def _opened(store: Store, given: Config | None) -> Source:
    key = f"yolo {digests.of_texts([repr(given)]).item()}"
    return _Yolo(store, store.cached_from_files(key, lambda: _build(store, given)))


def _build(store: Store, given: Config | None) -> dict[str, Array]:
    pictures, labels = picture_members(store), _labels(store)
    names, has_file = [store.names[at] for at in pictures.tolist()], labels != ABSENT
    config, seen = (given, []) if given else yolo_config.read(store)
    splits, lists, doubts = yolo_config.splits(store, config, names)
    is_chosen = bool(given and given.splits)
    if is_chosen and not splits:
        raise DataError(store.path, f"it has no pictures of the YAML's {list(config.splits)}", "Correct their paths.")
    if not has_file.any():
        cause = f"no label file matches a picture: it has {[*_IN_LABELS.first(store)[:1], *names[:1]]}"
        raise DataError(store.path, cause, "Name them as images/a/7.jpg and labels/a/7.txt, or as 7.jpg and 7.txt.")
    is_kept = np.isin(np.arange(len(names)), list(set[int]().union(*splits.values())))
    parents = np.array([name.rpartition("/")[0] for name in names], object)
    labelled, stated = set(parents[has_file]), set(splits)
    own_folders = set() if is_chosen else _own_folders(set(parents), labelled, config)
    for picture, (split, _) in enumerate(folders.meanings(names)):
        if not is_kept[picture] and parents[picture] in own_folders:
            is_kept[picture] = True
            if split and meaning(split) not in stated:
                splits.setdefault(split, set()).add(picture)
    inside = {name: np.isin(np.arange(len(names)), list(own)) for name, own in splits.items()}
    # Without a file, a picture has no objects, unless nothing in its folder or its split has one.
    is_annotated = np.array([parent in labelled for parent in parents])
    for own in inside.values():
        is_annotated |= own & has_file[own].any()
    if len(bare := np.flatnonzero(is_kept & ~is_annotated)):
        doubts.append(f"{len(bare):,} picture(s) in folders without labels have no instances, as {names[bare[0]]!r}.")
    doubts += [] if stated else namesakes.unread_classes(list(itertools.compress(names, is_kept)))

    files = labels[has_file & is_kept]
    form, read = _form(store, config, files, doubts)
    described = [*map(store.position, [*lists, *config.files])]
    return ({"has_instances": is_annotated[is_kept]} if len(bare) else {}) | {
        "members": pictures[is_kept],
        "texts": labels[is_kept],
        "class_names": pack_text([config.names.get(number, str(number)) for number in form["ids"]]),
        "form": pack_text(form),
        "splits": pack_text({name: spans_of(own[is_kept]) for name, own in inside.items()}),
        "warnings" if given else "doubts": pack_text(doubts),
        "also_read": np.array([*files, *described], np.int64),
        "files": np.array([*read, *described, *seen], np.int64),
    }


def _own_folders(parents: set[str], labelled: set[str], config: Config) -> set[str]:
    """Returns the folders of the dataset's pictures, and not those of a run's plots, or beside its YAML's folder."""
    home = "".join(namesakes.common_folder([file]) for file in config.files[:1] if file.lower().endswith(YAML))
    home *= any(f"{each}/".startswith(home) for each in labelled)
    found = {each for each in parents if "/images/" in f"/{each}/" or is_split_folder(each.partition("/")[0])}
    return {each for each in labelled | found if f"{each}/".startswith(home)}


def _form(store: Store, config: Config, files: Array, doubts: list[str]) -> tuple[dict[str, Any], Array]:
    """Returns what all records share, and the files that told. Only the lack of names takes more than a sample."""
    sample = files[spread(len(files), _SAMPLES)]
    rows = list(_each(store, sample, yolo_rows.parsed))
    pose = config.pose or yolo_rows.unstated_pose(rows, store.path)
    polygons = 0 if pose else sum(len(row.values) > 5 for row in rows)
    doubts += ["Some rows are polygons and most are boxes, so all are read as boxes."] * (0 < 2 * polygons < len(rows))
    ids = list(config.names or range(1 + max(_each(store, files, yolo_rows.classes), default=-1)))
    form = {"ids": ids, "pose": pose, "flip_order": config.flip_order, "has_masks": 2 * polygons >= max(len(rows), 1)}
    return form, sample if config.names else files


def _each(store: Store, files: Array, parse: Callable[[str, str], list[T]]) -> Iterator[T]:
    def read(member: int) -> list[T]:
        with contextlib.suppress(DataError):  # It is reported where a batch needs it.
            return parse(*_text_at(store, member))
        return []

    return itertools.chain.from_iterable(store.origin.overlapped(read, files.tolist()))


def _text_at(store: Store, member: int) -> tuple[str, str]:
    where = store.where(store.names[member])
    return decode_text(store.read_at(member), where, store.encoding), where


def check_parts(parts: Sequence[Source], where: str) -> Sequence[Source] | None:
    """Gives archives that have no names the same numbers, which a join would otherwise sort as text."""
    count = max(len(part.class_names) for part in parts)
    names, ids = tuple(map(str, range(count))), {"category_ids": list(range(count))}
    if any(part.layout != "yolo" or part.class_names != names[: len(part.class_names)] for part in parts):
        return None
    return [part.amended(class_names=names, about={**part.catalog.about, **ids}) for part in parts]


class _Yolo(PictureFiles):
    """Labels are read with their record. They are fractions of the upright picture, as Ultralytics takes them."""

    _wants_objects = True

    def describe(self) -> Catalog:
        about = {"category_ids": self._form["ids"]}
        return super().describe().amended(columns=self._index.some("has_instances"), about=about)

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._wants_objects = self._wants_objects and "instances" in fields
        return narrow

    @functools.cached_property
    def _form(self) -> dict[str, Any]:
        form: dict[str, Any] = self._text("form")
        return form | {"labels": {number: label for label, number in enumerate(form["ids"])}}

    def read(self, index: int) -> View:
        view, is_annotated = super().read(index), self._index.get("has_instances")
        if not (self._wants_objects and (is_annotated is None or is_annotated[index])):
            return view
        member, form = self._index["texts"].item(index), self._form
        text, where = ("", view["image"].origin) if member == ABSENT else _text_at(self.store, member)
        rows, pose = yolo_rows.parsed(text, where), form["pose"]
        if unknown := next((row for row in rows if row.number not in form["labels"]), None):
            cause = f"it has the class {unknown.number}, which is not among the {len(form['ids'])} names"
            raise yolo_rows.error(where, unknown.line, cause, "Correct it, or add that class to the names.")
        shapes, (height, width) = [yolo_rows.shapes(row, pose, where) for row in rows], view.size
        boxes, polygons, points = zip(*shapes, strict=True) if shapes else ((), (), ())
        masks = [None if each is None else [each * (width, height)] for each in polygons]
        objects = Instances(
            np.reshape(boxes, (-1, 4)) * (width, height, width, height),
            [form["labels"][row.number] for row in rows],
            masks=masks if form["has_masks"] else None,
            keypoints=np.reshape(points, (-1, pose[0], 3)) * (width, height, 1) if pose else None,
            flip_order=form["flip_order"],
            origin=where,
        )
        return View.of({**view.fields, "instances": objects, "annotated_size": np.array(view.size, np.int32)})


LAYOUT = Layout(
    "yolo",
    detect,
    open,
    sign=f"{_SIGN}, and a file describes them",
    evidence=Evidence.DECLARED,
    refines=("label_file",),
    open_all=open_all,
    check_parts=check_parts,
    offers=lambda store, name: [{}] * (name.endswith(".txt") and bool(_HINTED_ROW.match(_first_line(store, name)))),
    passes_over={"settings and caches of training": r".*\.(cache|ya?ml|cfg)|(.*/)?notes\.json"},
)
