"""COCO's JSON files beside their pictures: instances, keypoints, panoptic segments and captions, also as LVIS's."""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Iterable, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.splits import overlaps_by_name
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.layouts.instances import coco_index, coco_splits, namesakes
from viewgrain.grain_sources.layouts.instances.coco_index import BARE, ELSEWHERE, EMPTY, TASKS
from viewgrain.grain_sources.layouts.instances.coco_pictures import Pictures, split_of
from viewgrain.grain_sources.layouts.instances.coco_splits import Part
from viewgrain.grain_sources.layouts.layout import LEFT_OUT, Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, has_pictures, incomplete, picture_members
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import FilesStore, FolderStore, Store, shared_folder
from viewgrain.grain_sources.stores.union import UnionStore
from viewgrain.grain_sources.stores.zip import ZipStore

_FILES = Marker(r"(?i)([^/]+/){0,2}(?!scene_gt|\d+\.)[^/]*\.json", ".json")
_ZIPS = Marker(r"([^/]+/)?[^/]*\.zip", ".zip")
_LIKELY = re.compile(r"(?i)coco|lvis|annotation|instances|keypoints|panoptic|captions|train|val|test")
_OFFICIAL = re.compile(r"(.*/)?(instances|person_keypoints|panoptic|captions)_[^/]*")
_STUFF = r"(.*/)?stuff_(train|val)\d{4}(\.json|_pixelmaps/.*)"
_KEYS = re.compile(rb'[^\w[{]*\{.*"(images|annotations|categories|info|licenses|videos)"', re.DOTALL)
_HEAD_BYTES, _MOST_MISSES, _MOST_ARCHIVES = 2**12, 16, 16
_SAMPLED_NAMES = 64
_SIGN = "a JSON file lists its pictures and their annotations"


def _is_like_coco(head: bytes) -> bool:
    return _KEYS.match(head.replace(b"\0", b"")) is not None


def _candidates(store: Store) -> list[str]:
    """Returns the JSON files near the top, the likeliest first. Numbered ones, as LabelMe's, would use up the tries."""
    series = {match[0]: re.sub(r"\d+", "0", match[0]) for match in _FILES.every(store)}
    sizes = collections.Counter(series.values())
    return sorted(series, key=lambda file: (sizes[series[file]] > 2, not _LIKELY.search(file.rpartition("/")[2])))


def _tasks(store: Store, files: Sequence[str] | None = None, pictures: Pictures | None = None) -> dict[str, str]:
    """Returns the task of each COCO file among `files`, which are by default those near the top."""

    def build() -> dict[str, Array]:
        found, seen, known = dict[str, str](), list[int](), pictures or Pictures(store)
        for file in files or _candidates(store):
            if not files and len(seen) - len(found) > _MOST_MISSES:
                break
            seen.append(store.position(file))
            head = store.head(seen[-1], _HEAD_BYTES)
            if (files or not head or _is_like_coco(head)) and (task := coco_index.task_of(store, file, known)):
                found[file] = task
        return {"tasks": pack_text(dict(sorted(found.items()))), "files": np.array(seen, np.int64)}

    if not (files or _FILES.first(store)):
        return {}
    return dict(unpack_text(store.cached_from_files(f"coco files {files}", build)["tasks"]))


def _with_zips(store: Store) -> Store | None:
    """Returns a folder of extracted annotations together with the ZIPs in it, if those hold the pictures."""
    zips = _ZIPS.first(store) if store.kind == "directory" and store is store.top else []
    if zips and {*_tasks(store).values()} == {ELSEWHERE} and len(every := _ZIPS.every(store)) <= _MOST_ARCHIVES:
        with contextlib.suppress(DataError):  # One may be damaged, or still downloading.
            archives = (ZipStore(store.origin.at(store.where(match[0]))) for match in every)
            return _merged([*(archive.in_encoding(store.encoding) for archive in archives), store])
    return None


def detect(store: Store) -> bool | Fit:
    store = _with_zips(store) or store
    tasks = _tasks(store) if _FILES.first(store) and has_pictures(store) else {}
    if any(task == "panoptic" or (task in TASKS and re.fullmatch(_STUFF, file)) for file, task in tasks.items()):
        return True  # Their PNGs would otherwise be read as the masks of pairs.
    fits = any(task in (*TASKS, EMPTY) or (task == BARE and "image_info" in file) for file, task in tasks.items())
    return fits and Fit(Evidence.EXPORTED, _SIGN)


def open(
    store: Store, *, annotations: str | os.PathLike[str] | Sequence[str] | None = None, images: str | None = None
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        annotations: Read only "instances", "keypoints", "panoptic" or "captions", or only the JSON files of this name,
            pattern or list of names. One file may also be given by a path or address outside the dataset.
        images: The folder under which the pictures lie, if several have files of their names.
    """
    if outside := _outside(store, annotations):
        union, name = UnionStore([store, FilesStore([outside])]), posixpath.basename(outside)
        return _opened(union, [name], None, images).amended(files=store.every_file)
    task = str(annotations) if annotations in TASKS else None
    named = None if annotations is None or task else _named(store, annotations)
    if with_zips := _with_zips(store):
        return _opened(with_zips, named, task, images).amended(files=store.every_file)
    return _opened(store, named, task, images)


def _opened(store: Store, named: Sequence[str] | None, task: str | None, images: str | None) -> Source:
    tasks, files = _tasks(store, named, pictures := Pictures(store)), []
    inside = Pictures(store, posixpath.normpath(f"/{images}").strip("/")) if images else pictures
    for file in _chosen(tasks, task, are_named=bool(named)):
        build = functools.partial(coco_index.index_of, store, file, inside, pictures)
        files.append(Part(file, tasks[file], store.cached_from_files(f"coco index {file} {images}", build)))
    if not (parts := coco_splits.parts_of(store, files)):
        cause = f"it has no COCO file{f' of {task}' * bool(task)} whose pictures are here"
        found = "".join(f" {file} has {tasks[file]}." for file in tasks if tasks[file] in TASKS)
        raise DataError(store.path, cause, f"Open the pictures' folder, with the file's path as annotations=.{found}")
    account, checks = {"not chosen by annotations= or images=": np.arange(len(store.names))}, dict[str, Array]()
    if not (named or images):
        account = _skipped(store, tasks, files, parts)
        others = np.setdiff1d(picture_members(store), np.concatenate([_read(parts), *account.values()]))
        folders, unlisted = coco_splits.unlisted(store, parts, others.tolist())
        parts, account[LEFT_OUT] = parts + folders, unlisted
        checks = incomplete(unlisted, sum(len(part.members) for part in parts), "entry in a COCO file")
        for name in map(store.names.__getitem__, unlisted[:1].tolist()):
            warn(store.path, f"{len(unlisted):,} picture(s) have no annotations and are left out, such as {name!r}.")
    source = coco_splits.source_of(store, parts)
    diagnostics = PictureFiles(store, Index({"members": np.arange(0)} | checks)).catalog.diagnostics
    doubts = namesakes.unread_classes([source.name(index) for index in spread(len(source), _SAMPLED_NAMES)])
    return source.amended(
        files={reason: store.in_top(positions) for reason, positions in ({"": _read(parts)} | account).items()}.copy,
        diagnostics=diagnostics._replace(doubts=(*diagnostics.doubts, *doubts)),
    )


def _read(parts: Sequence[Part]) -> Array:
    indexes = [each.index for part in parts for each in (part, *part.joined.values())]
    return np.concatenate([own for index in indexes for own in index.some("members", "pngs", "files").values()])


def _skipped(store: Store, tasks: dict[str, str], files: Sequence[Part], parts: Sequence[Part]) -> dict[str, Array]:
    """Returns the files that go unread for good reason: JSON files, and the PNGs in folders of their names."""

    def with_pngs(names: Iterable[str]) -> Array:
        spans = [store.names.starting_with(f"{file[:-5]}{end}") for file in names for end in "./"]
        return np.concatenate([np.arange(0), *(np.arange(span.start, span.stop) for span in spans)])

    other_tasks = {*TASKS} - {file.task for file in files} | {EMPTY}
    return {
        "annotations of pictures that are not here": with_pngs(f for f in tasks if tasks[f] == ELSEWHERE),
        "other tasks, which annotations= chooses": with_pngs(f for f in tasks if tasks[f] in other_tasks),
        "masks of pictures that are not here": with_pngs(part.name for part in parts if part.task == "panoptic"),
    }


def _outside(store: Store, annotations: object) -> File | None:
    """Returns the file that `annotations` names, if that is a path or address outside the store."""
    if not isinstance(annotations, str | os.PathLike) or "/" not in (name := os.fspath(annotations)):
        return None
    if name in store.names or (file := paths.given(name)).startswith(f"{store.path}/") or not file.is_file():
        return None
    if posixpath.basename(file) in store.names:
        raise DataError(file, f"{store.path} has a file of the same name", "Rename one of them.")
    return file


def _named(store: Store, annotations: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    every = list(map(store.names.__getitem__, np.flatnonzero(store.names.ending_with([".json"])).tolist()))
    files = []
    for given in [annotations] if isinstance(annotations, str | os.PathLike) else annotations:
        name = os.fspath(given).removeprefix("./")
        exact = [each for each in (name, paths.given(given).removeprefix(f"{store.path}/")) if each in every]
        if not (found := exact[:1] or [file for file in every if fnmatch.fnmatchcase(f"/{file}", f"*/{name}")]):
            remedy = f"annotations= takes one of {list(TASKS)}, or names such as {every[:4]}."
            raise DataError(store.path, f"it has no JSON file {name!r}", remedy)
        files += found
    return files


def _chosen(tasks: dict[str, str], wanted: str | None, are_named: bool) -> list[str]:
    """Returns the files to read. COCO's own stand for their task and split, beside `stuff_val2017.json` or LVIS's."""

    def gives_way(file: str) -> bool:
        own = split_of(file)
        rivals = [split_of(each) or "" for each in tasks if tasks[each] == tasks[file] and _OFFICIAL.fullmatch(each)]
        return not _OFFICIAL.fullmatch(file) and any(not own or overlaps_by_name(own, split) for split in rivals)

    kinds = set(tasks.values()) - {ELSEWHERE}
    if wanted:
        kinds = {wanted, EMPTY, BARE} if wanted in kinds else set()
    elif kinds & {"instances", "keypoints"}:
        kinds.discard("panoptic")
    return [file for file, task in tasks.items() if task in kinds and (are_named or not gives_way(file))]


def open_all(files: Sequence[File], *, images: str | None = None, encoding: str | None = None) -> Source | None:
    """Opens JSON files that were given themselves. The pictures lie under their folder, or beside `annotations/`."""
    if not all(
        file.lower().endswith(".json") and file.is_file() and _is_like_coco(file.head(_HEAD_BYTES)) for file in files
    ):
        return None
    top = re.sub(r"(?i)/annotations?[^/]*/$|/$", "", shared_folder(files))
    store = FolderStore(files[0].at(top or "/")).in_encoding(encoding)
    return open(store, annotations=[file[len(top) + 1 :] for file in files], images=images)


def gather(archives: Sequence[Store]) -> Store | None:
    """Joins archives of annotations with those of their pictures."""
    if any(archive.kind not in ("zip", "tar") for archive in archives) or len(archives) > _MOST_ARCHIVES:
        return None
    tasks = zip(archives, map(_tasks, archives), strict=True)
    is_apart = any(own and (ELSEWHERE in own.values() or not has_pictures(archive)) for archive, own in tasks)
    return _merged(archives) if is_apart else None


def _merged(archives: Sequence[Store]) -> Store | None:
    """Returns one tree of the archives, if that has this layout. One that has no folders gets one of its name."""
    stems = [posixpath.basename(archive.origin).partition(".")[0] for archive in archives]
    are_flat = [
        not any("/" in name for name in archive.names.spaced(8)) and has_pictures(archive) for archive in archives
    ]
    union = UnionStore(archives, [stem * is_flat for stem, is_flat in zip(stems, are_flat, strict=True)])
    return union if not union.has_clashes and detect(union) else None


LAYOUT = Layout(
    "coco",
    detect,
    open,
    sign=_SIGN,
    passes_over={"other annotations, which annotations= chooses": rf"(.*/)?image_info_[^/]*\.json|{_STUFF}"},
    open_all=open_all,
    gather=gather,
    holds_shards=lambda store: _with_zips(store) is not None,
)
