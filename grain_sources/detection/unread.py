"""Sorts the files that no layout read into kinds, and sets aside those that need not be read."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.names import PICTURES
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.stores.store import Store

UNKNOWN = "file(s) of no known kind"
"""The one kind that is counted, but is not worth a warning."""
_ANNOTATIONS, _DOCUMENTS = "annotation file(s)", "documents, code and logs"
_ENDINGS = {
    _ANNOTATIONS: "txt json xml jsonl csv tsv yaml yml xlsx xls cls caption geojson parquet json.gz csv.gz jgz",
    "picture(s)": " ".join(ending[1:] for ending in PICTURES),
    "array file(s)": "npy npz npy.gz pt pth mat pkl pickle safetensors bin arrow flo nii nii.gz latent",
    "picture(s) in other formats": "exr pfm hdr heic heif jxl jp2 j2k dcm dng cr2 cr3 nef arw psd tga pbm pnm svg ico",
    "video(s)": "mp4 mov avi mkv webm",
    "archive(s) or database(s)": "zip tar tgz tar.gz tar.bz2 tar.xz tar.zst rar 7z h5 hdf5 lmdb mdb tfrecord tfrecords",
    _DOCUMENTS: "md rst pdf html cff bib py ipynb sh m log md5 sha256 ini",
}
_ABOUT_SHARDS = re.compile(r"(.*/)?(\d+(_stats\.json|\.parquet)|(dataset_info|_info|sizes|wids-meta)\.json|.*\.idx)")
# A kind with more files than the first limit is only counted. Text is read only up to the second.
_MOST_EXAMINED, _MOST_READ = 10_000, 16


class Unread:
    """The files of `store` at the positions `left`, beside those that were `used` for so many `records`."""

    def __init__(self, store: Store, used: Array, left: Array, records: int) -> None:
        self._store, self._used, self._left, self._records = store, used, left, records

    def kinds(self) -> Iterator[tuple[str, Array, bool]]:
        """Yields each kind or reason, the positions of its files, and whether they need not be read."""
        names, left = self._store.names, self._left
        for kind, endings in _ENDINGS.items():
            is_such = names.ending_with([f".{ending}" for ending in endings.split()], left)
            yield from [(kind, left[is_such], True)] if kind == _DOCUMENTS else self._examined(kind, left[is_such])
            left = left[~is_such]
        is_folder = names.ending_with(["/"], left)
        yield "empty folders", left[is_folder], True
        yield from self._examined(self._by_content(left[~is_folder]), left[~is_folder])

    def _examined(self, kind: str, positions: Array) -> Iterator[tuple[str, Array, bool]]:
        if len(positions) > _MOST_EXAMINED:
            yield kind, positions, False
            return
        reasons = [self._reason(self._store.names[at], len(positions) <= _MOST_READ) for at in positions.tolist()]
        for reason in dict.fromkeys(reasons):
            yield reason or kind, positions[[each == reason for each in reasons]], bool(reason)

    def _by_content(self, positions: Array) -> str:
        """Returns the kind of files whose extensions say nothing."""
        names = [self._store.names[at] for at in positions[:: 1 + len(positions) // 100].tolist()]
        with contextlib.suppress(DataError):
            odd = [name for name in names if not re.search(r"\.[a-z]\w{1,4}$", name) and not is_paperwork(name)]
            if any(is_encoded_picture(self._store.read(name)) for name in odd[:2]):
                return "picture(s) without a picture's extension"
        return _ANNOTATIONS if any(name.rpartition("/")[2] in self._stems for name in names) else UNKNOWN

    @functools.cached_property
    def _stems(self) -> set[str]:
        """The stems of the first files that were read, and of an evenly spaced sample of the rest."""
        sample = np.append(self._used[:500], self._used[:: 1 + len(self._used) // 1000])
        return {_stem(self._store.names[at]) for at in sample.tolist()}

    def _reason(self, name: str, may_read: bool) -> str | None:
        """Returns why this file need not be read, or None if no reason is known."""
        if is_paperwork(name.rpartition("/")[2]):
            return _DOCUMENTS
        if _ABOUT_SHARDS.fullmatch(name):
            return "the records of the tool that wrote it"
        if may_read and name.endswith(".json"):
            twins = self._store.names.starting_with(name[:-4])
            if [self._store.names[at] for at in twins if at in self._used] == [f"{name[:-4]}txt"]:
                return "a list that is read in another form"
        return (
            "text that names no picture" if may_read and name.endswith(".txt") and not self._annotates(name) else None
        )

    def _annotates(self, name: str) -> bool:
        """Returns whether a text file shares a record's stem, names records, or has a line for each."""
        if _stem(name) in self._stems or len(self._store.names.starting_with(name[:-3])) > 1:
            return True
        try:
            text = self._store.text(name)
        except DataError:
            return True
        named = self._stems.intersection(_stem(word) or word for word in re.findall(r"[^\s,;/\\\"]+", text))
        return 1 < self._records <= len(text.strip().splitlines()) or any(len(s) > 2 or f"{s}." in text for s in named)


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]
