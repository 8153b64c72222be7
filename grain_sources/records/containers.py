"""What kind of container a path is, and which files a folder or a pattern stands for."""

from __future__ import annotations

import glob
import itertools
import os
import posixpath
import re
import zipfile
from collections.abc import Sequence

from viewgrain.core.errors import DataError
from viewgrain.grain_sources import paths
from viewgrain.grain_sources.files.handles import OpenFile
from viewgrain.grain_sources.files.names import is_litter, natural_order
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.layouts.images.pictures import is_picture, warn
from viewgrain.grain_sources.records import manifest, tfrecord
from viewgrain.grain_sources.stores import compressed_tar
from viewgrain.grain_sources.stores.directory import DirectoryStore
from viewgrain.grain_sources.stores.lmdb import DATA_FILE
from viewgrain.grain_sources.stores.remote import RemoteStore
from viewgrain.grain_sources.stores.store import Store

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
_WILD = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}")


def kind_of(path: str) -> str:
    """By content, since names mislead."""
    # A web server may have a folder's files, and no page that lists them.
    if (not paths.is_file(path)) if isinstance(path, Url) else os.path.isdir(path):
        if manifest.is_converted(path):
            return "converted"
        if paths.is_folder(paths.join(path, manifest.UNFINISHED)):
            raise DataError(path, "its conversion did not finish", "Run the same conversion again.")
        if paths.is_file(paths.join(path, DATA_FILE)):
            return "lmdb"
        if paths.is_folder(path):
            is_tfds = paths.is_file(paths.join(path, TFDS_INFO)) and any(map(_is_tfds_shard, paths.names_in(path)))
            return "tfds" if is_tfds else "directory"

    file = OpenFile(path)
    head = file.read(0, min(file.size, 4096 + len(_HDF5)))
    if tfrecord.is_tfrecord(file):
        return "tfrecord"
    if head[257:262] == b"ustar":
        return "tar"
    if head.startswith(tuple(compressed_tar.OPENERS)) and kind_by_name(path) != "tfrecord":
        return "compressed tar"
    if head.startswith(_ARRAY_RECORD):
        return "arrayrecord"
    if _LMDB in (head[16:20], head[24:28]):
        return "lmdb"
    if any(head.startswith(_HDF5, at) for at in (0, 512, 1024, 2048, 4096)):
        return "hdf5"
    if head.startswith(b"PK") or _is_zip(path):
        return "zip"
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        raise DataError(path, "it is compressed with Zstandard, and has no random access", "Run unzstd on it first.")
    if head and (kind := kind_by_name(path)):  # Old tars have no signature, and a damaged file's reader says more.
        return kind
    cause = "it is not a ZIP, TAR, LMDB, HDF5, ArrayRecord or TFRecord file" if head else "the file is empty"
    raise DataError(
        path, cause, "Give its folder instead." if is_picture(path) else "Check the path, or copy it again."
    )


def _is_zip(path: str) -> bool:
    with paths.stream(path) as stream:
        return zipfile.is_zipfile(stream)


def folder_store(path: str) -> Store:
    return RemoteStore(path) if isinstance(path, Url) else DirectoryStore(path)


def _is_tfds_shard(name: str) -> bool:
    return ".array_record-" in name or ".tfrecord-" in name


def kind_by_name(name: str) -> str | None:
    return next((kind for kind, ending in _BY_EXTENSION.items() if re.search(rf"\.({ending})$", name.lower())), None)


def expand(given: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Absolute paths or `Url`s, with `*`, `?`, `[...]` and `{000..127}` filled in, in numeric order."""
    expanded = []
    for path in map(paths.given, given):
        if isinstance(path, Url):
            expanded += _expand_url(path)
        elif os.path.lexists(path):
            expanded.append(path)
        elif numbered := _numbered(path):
            expanded += expand(numbered)
        elif matches := [match for match in glob.glob(path, recursive=True) if not match.endswith("-lock")]:
            expanded += sorted(matches, key=natural_order)
        else:
            cause = "no file matches" if _WILD.search(path) else "no such file or folder"
            raise DataError(path, cause, "Check the path.")
    if not expanded:
        raise ValueError("No path was given.")
    if len({isinstance(path, Url) for path in expanded}) > 1:
        raise ValueError("The parts of a dataset must be all local or all remote.")
    return expanded


def _numbered(path: str) -> list[str]:
    if not (braces := _BRACES.search(path)):
        return []
    numbers = range(int(braces[1]), int(braces[2]) + 1)
    return [f"{path[: braces.start()]}{number:0{len(braces[1])}}{path[braces.end() :]}" for number in numbers]


def _expand_url(url: Url) -> list[str]:
    if numbered := _numbered(url):
        return [path for text in numbered for path in _expand_url(url.at(text))]
    wild = _WILD.search(url, len(url.origin))
    if wild is None or paths.is_file(url) or paths.is_folder(url):
        return [url]
    from fsspec.utils import glob_translate

    folder = url.at(url[: url.rindex("/", 0, wild.start())])
    pattern = url[len(folder) + 1 :]
    listed = folder.tree(is_litter) if "/" in pattern or "**" in pattern else folder.children()
    # A bucket lists no folders but the top ones, and a folder may be a part.
    names = {name[: slash.start()] for name in listed for slash in re.finditer("/|$", name) if not is_litter(name)}
    fits = re.compile(glob_translate(pattern)).fullmatch
    matches = [name for name in names if fits(name) and not name.endswith(("-lock", "/"))]
    if not matches:
        raise DataError(url, "no file matches", "Check the path.")
    return [folder.child(name) for name in sorted(matches, key=natural_order)]


def inside(folder: Store) -> list[str]:
    """The containers that make up a folder, or none if it is a folder of pictures or anything else."""

    def at(name: str) -> str:
        return paths.derived(folder.where(name))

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
        elif _NUMBERED_SHARD.search(file) and tfrecord.is_tfrecord(OpenFile(at(name))):
            found[name] = "tfrecord"
    found = {name: kind for name, kind in found.items() if posixpath.dirname(name) not in found}
    # TFRecords are often left beside what was made from them.
    found = {name: kind for name, kind in found.items() if kind != "tfrecord"} or found
    if pictures > len(found) or not found:
        if found:
            warn(
                folder.path, f"its pictures are read, and {next(iter(found))!r} beside them is not. Open that by name."
            )
        return []
    examples = {kind: name for name, kind in found.items()}
    versions = [name for name, kind in found.items() if kind == "tfds"]
    if len(examples) > 1 or len(versions) > 1:
        several = versions if len(versions) > 1 else list(examples.values())
        raise DataError(folder.path, f"it holds several datasets: {', '.join(several[:4])}", "Give one, or a pattern.")
    return [at(name) for name in sorted(found, key=natural_order)]
