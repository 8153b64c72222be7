"""Classifies the files that no layout read, and finds a remedy for each kind."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.detection import remedies
from viewgrain.grain_sources.files.names import PICTURES, is_picture
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.text import decode_text, is_paperwork
from viewgrain.grain_sources.records import containers
from viewgrain.grain_sources.stores.store import Store

_ANNOTATIONS, _PICTURES, _OTHER_PICTURES = "annotation file(s)", "picture(s)", "picture(s) in other formats"
_ARRAYS, _CAMERAS, _VIDEOS, _CONTAINERS = "array file(s)", "camera file(s)", "video(s)", "archive(s) or database(s)"
_OTHERS, _MISNAMED = "file(s) of no known kind", "picture(s) without a picture's extension"
_ENDINGS = {
    _ANNOTATIONS: "txt json xml jsonl csv tsv yaml yml xlsx xls cls caption geojson parquet json.gz csv.gz jgz",
    _PICTURES: " ".join(ending[1:] for ending in PICTURES),
    _ARRAYS: "npy npz npy.gz pt pth mat pkl pickle safetensors bin arrow flo nii nii.gz latent",
    _OTHER_PICTURES: "exr pfm hdr heic heif jxl jp2 j2k dcm dng cr2 cr3 nef arw psd tga pbm pnm svg ico",
    _VIDEOS: "mp4 mov avi mkv webm",
}
_DOCUMENTS = "documents, code and logs"
_DOCUMENT_ENDINGS = "md rst pdf html cff bib py ipynb sh m log md5 sha256 ini"
_IRRELEVANT = {"empty folders": ["/"], _DOCUMENTS: [f".{ending}" for ending in _DOCUMENT_ENDINGS.split()]}
_CAMERA_FILE = re.compile(
    r"(?i)(.*/)?([^/]*(?<![a-z])(transforms|cam(era)?s?|poses?|intrinsics?|extrinsics?|calib\w*|traj\w*)(?![a-z])[^/]*"
    r"(/[^/]*)?\.(json|txt|np[yz]|bin|ya?ml|xml)|(images|points3D|rigs|frames)\.bin|points3D\.txt)"
)
_OF_A_RECONSTRUCTION = re.compile(r"(.*/)?((images|rigs|frames|bbox)\.txt|.*\.(ply|db|cfg|vis))")
_ABOUT_SHARDS = re.compile(r"(.*/)?(\d+(_stats\.json|\.parquet)|(dataset_info|_info|sizes|wids-meta)\.json|.*\.idx)")
# A kind with more files than the first limit is only sampled. Text files are read only up to the second.
_MOST_EXAMINED, _MOST_READ = 10_000, 16
_FIXED_REMEDIES = {
    _MISNAMED: "add an extension such as .jpg.",
    _VIDEOS: "extract their frames as pictures.",
    _CONTAINERS: "open each by name, or extract it.",
    _OTHERS: None,
}


@dataclasses.dataclass
class Context:
    """A store, and what was read from it."""

    store: Store
    is_used: Array
    records: int
    is_posed: bool
    layout: str | None
    fitting: Callable[[], list[str]]
    """Returns the names of the layouts that detect the store."""

    @functools.cached_property
    def stems(self) -> set[str]:
        """The stems of the first files that were read, and of an evenly spaced sample of the rest."""
        used = np.flatnonzero(self.is_used)
        return {
            roles.stem(self.store.names[at]) for at in np.append(used[:500], used[:: 1 + len(used) // 1000]).tolist()
        }


class Tally:
    """Counts files by kind, as used, irrelevant or unexplained."""

    def __init__(self) -> None:
        self.used = 0
        self._irrelevant: dict[str, dict[str, Any]] = {}
        self._unexplained: dict[str, dict[str, Any]] = {}

    def as_json(self) -> dict[str, Any]:
        lists = {"irrelevant": self._irrelevant, "unexplained": self._unexplained}
        return {"used": self.used} | {name: list(entries.values()) for name, entries in lists.items()}

    def pass_over(self, store: Store, reason: str, positions: Array) -> None:
        if len(positions):
            entry = {"kind": reason, "count": 0, "example": store.names[positions.item(0)]}
            self._irrelevant.setdefault(reason, entry)["count"] += len(positions)

    def classify(self, left: Array, context: Context) -> None:
        """Counts the unread files, whose positions in the context's store are `left`."""
        store = context.store
        for kind, endings in _ENDINGS.items():
            is_such = store.names.ending_with([f".{ending}" for ending in endings.split()], left)
            self._examine(kind, left[is_such], context)
            left = left[~is_such]
        for reason, each in _IRRELEVANT.items():
            is_such = store.names.ending_with(each, left)
            self.pass_over(store, reason, left[is_such])
            left = left[~is_such]
        self._examine(_OTHERS, left, context)

    def _examine(self, kind: str, positions: Array, context: Context) -> None:
        store, is_sampled = context.store, len(positions) > _MOST_EXAMINED
        examined = positions[:: len(positions) // 100] if is_sampled else positions
        names = list(map(store.names.__getitem__, examined.tolist()))
        if kind == _OTHERS and _are_pictures(store, [name for name in names if not containers.kind_by_name(name)]):
            kind = _MISNAMED
        elif kind == _OTHERS and any(name.rpartition("/")[2] in context.stems for name in names):
            kind = _ANNOTATIONS
        groups: dict[tuple[bool, str], list[str]] = {}
        for name in names:
            reason = _reason(store, name, context, may_read=len(names) <= _MOST_READ)
            groups.setdefault((reason is None, reason or _finer_kind(name, kind)), []).append(name)
        usual = max(groups, key=lambda key: len(groups[key]), default=None)
        for key, members in groups.items():
            is_unexplained, title = key
            entries = self._unexplained if is_unexplained else self._irrelevant
            if title not in entries:
                example = min(members, key=_rank_as_labels) if title == _ANNOTATIONS else members[0]
                remedy = {"remedy": _remedy(title, example, context)} if is_unexplained else {}
                entries[title] = {"kind": title, "count": 0, "example": example} | remedy
            entries[title]["count"] += len(members) + (len(positions) - len(names)) * (key == usual)


def _rank_as_labels(name: str) -> tuple[bool, bool]:
    """Returns a sort key that puts first the file most likely to hold the labels."""
    return "submission" in name.lower(), re.search(r"(?i)train|label", name) is None


def _are_pictures(store: Store, names: list[str]) -> bool:
    """Returns whether files with no extension, or with one that a browser made up, hold pictures."""
    with contextlib.suppress(DataError):
        odd = [name for name in names if not re.search(r"\.[a-z]\w{1,4}$", name) and not is_paperwork(name)]
        return any(is_encoded_picture(store.read(name)) for name in odd[:2])
    return False


def _reason(store: Store, name: str, context: Context, may_read: bool) -> str | None:
    """Returns why this file need not be read, or None if no reason is known."""
    if is_paperwork(name.rpartition("/")[2]):
        return _DOCUMENTS
    if _ABOUT_SHARDS.fullmatch(name):
        return "the records of the tool that wrote it"
    if _CAMERA_FILE.fullmatch(name) or _OF_A_RECONSTRUCTION.fullmatch(name):
        if context.is_posed:
            return "the same cameras in another form, and their points"
        if _CAMERA_FILE.fullmatch(name):
            return None
    twin = store.names.find(f"{name[:-5]}.txt") if name.endswith(".json") else None
    if twin is not None and context.is_used[twin] and not _picture_beside(store, name):
        return "a list that is read in another form"
    if may_read and name.lower().endswith(".txt") and not _may_annotate(store, name, context):
        return "text that names no picture"
    return None


def _may_annotate(store: Store, name: str, context: Context) -> bool:
    """Returns whether a text file shares a picture's stem, names pictures, or has a line for each record."""
    if roles.stem(name) in context.stems or _picture_beside(store, name):
        return True
    try:
        text = decode_text(store.read(name))
    except DataError:
        return True
    lines = len(text.strip().splitlines())
    named = context.stems.intersection(roles.stem(word) or word for word in re.findall(r"[^\s,;/\\\"]+", text))
    return 1 < context.records <= lines or any(len(stem) > 2 or f"{stem}." in text for stem in named)


def _picture_beside(store: Store, name: str) -> bool:
    beside = store.names.starting_with(f"{name.rpartition('.')[0]}.")[:8]
    return any(is_picture(store.names[position]) for position in beside)


def _finer_kind(name: str, kind: str) -> str:
    if kind in (_ANNOTATIONS, _ARRAYS) and _CAMERA_FILE.fullmatch(name):
        return _CAMERAS
    return _CONTAINERS if containers.kind_by_name(name) or name.lower().endswith((".rar", ".7z")) else kind


def _remedy(kind: str, example: str, context: Context) -> str | None:
    """Returns how to get such files read, or None if they deserve no warning."""
    if kind in _FIXED_REMEDIES:
        return _FIXED_REMEDIES[kind]
    if kind == _PICTURES:
        others = [name for name in context.fitting() if name != context.layout]
        return remedies.for_picture(example, context.layout, others)
    if kind == _OTHER_PICTURES and not example.lower().endswith((".exr", ".pfm", ".hdr")):
        return "save them as JPEG or PNG."
    may_be_table = kind == _ANNOTATIONS and not context.is_posed and roles.stem(example) not in context.stems
    advice = remedies.for_other_file(example, context.layout, _picture_beside(context.store, example), may_be_table)
    return advice or "a layout of your own can read them, with vg.register_layout."
