"""Detects a path's container format, and finds the containers inside a folder."""

from __future__ import annotations

import itertools
import posixpath
import re
import zipfile
from collections.abc import Callable, Sequence

import numpy as np

from viewgrain.core import decompressing
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import is_picture, natural_order
from viewgrain.grain_sources.records import arrow_files, manifest, npy_rows, other_formats, spool, tfrecord
from viewgrain.grain_sources.stores.lmdb import DATA_FILE, LmdbStore
from viewgrain.grain_sources.stores.store import FolderStore, Store
from viewgrain.grain_sources.stores.tar import TarStore
from viewgrain.grain_sources.stores.zip import ZipStore

TFDS_INFO = "dataset_info.json"

_HDF5 = b"\x89HDF\r\n\x1a\n"
_ARRAY_RECORD = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
_LMDB = b"\xde\xc0\xef\xbe"
_BY_EXTENSION = {
    "zip": r"zip",
    "tar": r"tar|tgz|tar\.(gz|bz2|xz|zst)",
    "hdf5": r"h5|hdf5|hdf",
    "lmdb": r"lmdb|mdb",
    "arrayrecord": r"array_?records?(-\d+(-of-\d+)?)?|ar|riegeli",
    "tfrecord": r"tf_?rec(ords?)?(-\d+(-of-\d+)?)?(\.(gz|z|zz|zlib))?",
}
_NUMBERED_SHARD = re.compile(r"-\d+-of-\d+(\.gz)?$")
_NAMES_EXAMINED = 100_000


def kind_of(path: File) -> str:
    """Returns the kind of container at `path`. The content decides before the name, which can mislead."""
    if not path.is_file():  # A web server may serve a folder's files without an index page.
        if manifest.is_converted(path):
            return "converted"
        if path.child(manifest.UNFINISHED).is_folder():
            raise DataError(path, "its conversion did not finish", "Run the same conversion again.")
        if path.child(DATA_FILE).is_file():
            return "lmdb"
        if path.is_folder():
            is_tfds = path.child(TFDS_INFO).is_file() and any(map(_is_tfds_shard, path.children()))
            return "tfds" if is_tfds else "directory"

    head = path.head(4096 + len(_HDF5))
    if tfrecord.is_tfrecord(path):
        return "tfrecord"
    if head[257:262] == b"ustar":
        return "tar"
    other = other_formats.recognised(path, head)
    if head.startswith(tuple(decompressing.SIGNATURES)) and kind_by_name(path) != "tfrecord" and not other:
        return "compressed tar"
    if head.startswith(_ARRAY_RECORD):
        return "arrayrecord"
    if _LMDB in (head[16:20], head[24:28]):
        return "lmdb"
    if any(head.startswith(_HDF5, at) for at in (0, 512, 1024, 2048, 4096)):
        return "hdf5"
    if arrow_files.has_signature(head):
        return "arrow"
    if head.startswith(npy_rows.SIGNATURE) or (head.startswith(b"PK") and path.lower().endswith(".npz")):
        return "numpy"
    if head.startswith(b"PK") or _is_zip(path):
        return "zip"
    if other:
        raise DataError(path, f"it is {other[0]}", other[1])
    if head and (kind := kind_by_name(path)):  # Old tars have no signature, and a reader explains damage better.
        return kind
    if not head:
        raise DataError(path, "the file is empty", "Check the path, or copy it again.")
    cause = "it is not a ZIP, TAR, LMDB, HDF5, ArrayRecord, TFRecord, Parquet, Arrow or NumPy file"
    raise DataError(path, cause, "If it is part of a dataset, give its folder instead.")


def _is_zip(path: File) -> bool:
    with path.stream() as stream:
        try:
            return zipfile.is_zipfile(stream)
        except zipfile.BadZipFile:  # One part of several, which `ZipStore` explains.
            return True


STORES: dict[str, Callable[[File], Store]] = {
    "directory": FolderStore,
    "zip": ZipStore,
    "tar": TarStore,
    "compressed tar": spool.unpacked_tar,
    "lmdb": LmdbStore,
}
"""The kinds of container that open as a `Store`."""


def _is_tfds_shard(name: str) -> bool:
    return ".array_record-" in name or ".tfrecord-" in name


def kind_by_name(name: str) -> str | None:
    return next((kind for kind, ending in _BY_EXTENSION.items() if re.search(rf"\.({ending})$", name.lower())), None)


def inside(folder: Store) -> list[str]:
    """Returns the names of the containers that make up a folder, or [] if it holds pictures or anything else."""

    def at(name: str) -> File:
        return folder.origin.at(folder.where(name))

    found: dict[str, str] = {}
    pictures = 0
    for name in itertools.islice(folder.names, _NAMES_EXAMINED):
        parent, file = posixpath.split(name)
        if is_picture(name):
            pictures += 1
            if pictures > len(found) + 1000:
                return []
        elif file in (DATA_FILE, TFDS_INFO, manifest.FILE):
            if parent and (kind := kind_of(at(parent))) != "directory":
                found[parent] = kind
        elif file != "lock.mdb" and (named := kind_by_name(file)):
            found[name] = named
        elif _NUMBERED_SHARD.search(file) and tfrecord.is_tfrecord(at(name)):
            found[name] = "tfrecord"
    found = {name: kind for name, kind in found.items() if posixpath.dirname(name) not in found}
    # TFRecords are often left beside what was made from them.
    found = {name: kind for name, kind in found.items() if kind != "tfrecord"} or found
    if pictures > len(found) or not found:
        return []
    examples = {kind: name for name, kind in found.items()}
    versions = [name for name, kind in found.items() if kind == "tfds"]
    if len(examples) > 1 or len(versions) > 1:
        several = versions if len(versions) > 1 else list(examples.values())
        raise DataError(folder.path, f"it holds several datasets: {', '.join(several[:4])}", "Give one, or a pattern.")
    return sorted(found, key=natural_order)


def files(folder: Store, containers: Sequence[str]) -> dict[str, Array]:
    """Returns a catalog's `files` for a folder that is read as these containers."""
    names = folder.names
    own = [at for name in containers for at in (*names.starting_with(f"{name}/"), *names.starting_with(name)[:1])]
    others = np.setdiff1d(np.arange(min(len(names), _NAMES_EXAMINED)), own).tolist()
    tfrecords = [at for at in others if kind_by_name(names[at]) == "tfrecord" or _NUMBERED_SHARD.search(names[at])]
    return {"": folder.in_top(own), "TFRecords, beside what was made from them": folder.in_top(tfrecords)}
