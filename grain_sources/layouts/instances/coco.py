"""COCO's JSON files beside their pictures: instances, keypoints, panoptic segments and captions, also as LVIS's."""

from __future__ import annotations

import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.layouts.instances import coco_index, coco_splits
from viewgrain.grain_sources.layouts.instances.coco_index import BARE, ELSEWHERE, EMPTY, TASKS
from viewgrain.grain_sources.layouts.instances.coco_pictures import Pictures
from viewgrain.grain_sources.layouts.instances.coco_splits import Part
from viewgrain.grain_sources.layouts.layout import LEFT_OUT, Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, has_pictures, incomplete, picture_members
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import FilesStore, FolderStore, Store, shared_folder
from viewgrain.grain_sources.stores.union import UnionStore

_FILES = Marker(r"(?i)([^/]+/){0,2}(?!scene_gt|\d+\.)[^/]*\.json", ".json")
_LIKELY = re.compile(r"(?i)coco|lvis|annotation|instances|keypoints|panoptic|captions|train|val|test")
_OFFICIAL = re.compile(r"(.*/)?(instances|person_keypoints|panoptic|captions)_[^/]*")
_KEYS = re.compile(rb'[^\w[{]*\{.*"(images|annotations|categories|info|licenses)"', re.DOTALL)
_HEAD_BYTES, _MOST_MISSES, _MOST_ARCHIVES = 2**12, 16, 16
_SIGN = "a JSON file lists its pictures and their annotations"


def _is_like_coco(head: bytes) -> bool:
    return _KEYS.match(head.replace(b"\0", b"")) is not None


def _tasks(store: Store, files: Sequence[str] | None = None, pictures: Pictures | None = None) -> dict[str, str]:
    """Returns the task of each COCO file among `files`, which are by default those near the top."""

    def build() -> dict[str, Array]:
        among = files or sorted((match[0] for match in _FILES.every(store)), key=lambda file: not _LIKELY.search(file))
        found, seen, known = dict[str, str](), list[int](), pictures or Pictures(store)
        for file in among:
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


def detect(store: Store) -> bool | Fit:
    tasks = _tasks(store) if _FILES.first(store) and has_pictures(store) else {}
    if "panoptic" in tasks.values():  # Its PNGs would otherwise be read as the masks of pairs.
        return True
    fits = any(task in (*TASKS, EMPTY) or (task == BARE and "image_info" in file) for file, task in tasks.items())
    return fits and Fit(Evidence.EXPORTED, _SIGN)


def open(
    store: Store,
    *,
    annotations: str | os.PathLike[str] | Sequence[str] | None = None,
    images: str | None = None,
    wanted_splits: Sequence[str] | None = None,
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        annotations: Read only "instances", "keypoints", "panoptic" or "captions", or only the JSON files of this name,
            pattern or list of names. One file may also be given by a path or address outside the dataset.
        images: The folder under which the pictures lie, if several have files of their names.
    """
    if outside := _outside(store, annotations):
        union = UnionStore([store, FilesStore([outside])])
        source = open(union, annotations=posixpath.basename(outside), images=images, wanted_splits=wanted_splits)
        return source.amended(files=store.every_file)
    named = None if annotations is None or annotations in TASKS else _named(store, annotations)
    tasks, files = _tasks(store, named, pictures := Pictures(store)), []
    inside = Pictures(store, posixpath.normpath(f"/{images}").strip("/")) if images else pictures
    for file in _chosen(tasks, None if named else annotations, are_named=bool(named)):
        build = functools.partial(coco_index.index_of, store, file, inside, pictures)
        files.append(Part(file, tasks[file], store.cached_from_files(f"coco index {file} {images}", build)))
    if not (parts := coco_splits.parts_of(store, files)):
        cause = f"it has no COCO file{f' of {annotations}' * (annotations in TASKS)} whose pictures are here"
        found = ", ".join(f"{file} has {task}" for file, task in tasks.items() if task in TASKS)
        raise DataError(store.path, cause, f"Check the path, annotations= and images=. {found and found + '.'}".strip())
    read = [each.index for part in parts for each in (part, *part.joined.values())]
    account = {"": np.concatenate([own for each in read for own in each.some("members", "pngs", "files").values()])}
    checks: dict[str, Array] = {}
    if named or images:
        account["not chosen by annotations= or images="] = np.arange(len(store.names))
    else:
        used = {part.task for part in files}
        for reason, skipped in {
            "annotations of pictures that are not here": [f for f in tasks if tasks[f] == ELSEWHERE],
            "other tasks, which annotations= chooses": [f for f in tasks if tasks[f] in {*TASKS} - used],
            "masks of pictures that are not here": [part.name for part in parts if part.task == "panoptic"],
        }.items():  # A panoptic file's PNGs lie in a folder of its name.
            spans = [store.names.starting_with(f"{file[:-5]}{end}") for file in skipped for end in (".", "/")]
            account[reason] = np.concatenate([np.arange(0), *(np.arange(span.start, span.stop) for span in spans)])
        others = np.setdiff1d(picture_members(store), np.concatenate(list(account.values())))
        folders, unlisted = coco_splits.unlisted(store, parts, others.tolist())
        account |= {"": np.concatenate([account[""], *(part.members for part in folders)]), LEFT_OUT: unlisted}
        parts, checks = [*parts, *folders], incomplete(unlisted, len(account[""]), "entry in a COCO file")
        for name in map(store.names.__getitem__, unlisted[:1].tolist()):
            warn(store.path, f"{len(unlisted):,} picture(s) have no annotations and are left out, such as {name!r}.")
    return coco_splits.source_of(store, parts, wanted_splits).amended(
        files={reason: store.in_top(positions) for reason, positions in account.items()}.copy,
        diagnostics=PictureFiles(store, Index({"members": np.arange(0)} | checks)).catalog.diagnostics,
    )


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


def _chosen(tasks: dict[str, str], wanted: object, are_named: bool) -> list[str]:
    """Returns the files to read. COCO's own come first, beside such as `stuff_val2017.json` or LVIS's."""
    kinds = set(tasks.values()) - {ELSEWHERE}
    if wanted:
        kinds = {str(wanted), EMPTY, BARE} if wanted in kinds else set()
    elif kinds & {"instances", "keypoints"}:
        kinds.discard("panoptic")
    official = {task for file, task in tasks.items() if _OFFICIAL.fullmatch(file) and task in TASKS and not are_named}
    return [f for f, task in tasks.items() if task in kinds and (task not in official or _OFFICIAL.fullmatch(f))]


def open_all(
    files: Sequence[File],
    *,
    images: str | None = None,
    encoding: str | None = None,
    wanted_splits: Sequence[str] | None = None,
) -> Source | None:
    """Opens JSON files that were given themselves. The pictures lie under their folder, or beside `annotations/`."""
    if not all(
        file.lower().endswith(".json") and file.is_file() and _is_like_coco(file.head(_HEAD_BYTES)) for file in files
    ):
        return None
    top = re.sub(r"(?i)/annotations?[^/]*/$|/$", "", shared_folder(files))
    store = FolderStore(files[0].at(top or "/")).in_encoding(encoding)
    return open(store, annotations=[file[len(top) + 1 :] for file in files], images=images, wanted_splits=wanted_splits)


def gather(archives: Sequence[Store]) -> Store | None:
    """Joins archives of annotations with those of their pictures. One that has no folders gets one of its name."""
    if any(archive.kind not in ("zip", "tar") for archive in archives) or len(archives) > _MOST_ARCHIVES:
        return None
    if not any(ELSEWHERE in _tasks(archive).values() or _is_apart(archive) for archive in archives):
        return None
    stems = [posixpath.basename(archive.origin).partition(".")[0] for archive in archives]
    are_flat = [
        not any("/" in name for name in archive.names.spaced(8)) and has_pictures(archive) for archive in archives
    ]
    union = UnionStore(archives, [stem * is_flat for stem, is_flat in zip(stems, are_flat, strict=True)])
    return union if not union.has_clashes and detect(union) else None


def _is_apart(archive: Store) -> bool:
    return bool(_tasks(archive)) and not has_pictures(archive)


LAYOUT = Layout(
    "coco",
    detect,
    open,
    sign=_SIGN,
    passes_over={"other annotations, which annotations= chooses": r"(.*/)?(image_info|stuff)_[^/]*\.json"},
    open_all=open_all,
    gather=gather,
)
