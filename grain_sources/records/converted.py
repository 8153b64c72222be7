"""Datasets written by `vg.convert`: shards of numbered records, and a manifest."""

from __future__ import annotations

import bisect
import functools
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.view import View
from viewgrain.grain_sources import paths
from viewgrain.grain_sources.files import copies
from viewgrain.grain_sources.files.handles import Handle, OpenFile, truncated
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.records import encoding, manifest, tfds_encoding
from viewgrain.grain_sources.records.array_record_file import ArrayRecordFile
from viewgrain.grain_sources.records.hdf5_file import Hdf5File
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.lmdb_file import LmdbFile


class RecordFile(Protocol):
    def __len__(self) -> int: ...
    def read(self, index: int) -> bytes: ...


def _open_shard(path: str, name: str, opener: Callable[..., RecordFile], records: int) -> RecordFile:
    shard = opener(path) if path == name else opener(path, name)
    if len(shard) != records:
        raise truncated(name, f"{len(shard)} records where the manifest lists {records}")
    return shard


class ConvertedSource(Source):
    _FILE: ClassVar[type[RecordFile]]
    _NEEDS_A_LOCAL_FILE = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = paths.given(path)
        self._manifest = manifest.read(self._folder)
        if self._manifest.container != self.layout:
            raise DataError(
                self._folder,
                f"the dataset is in {self._manifest.container}, not {self.layout}",
                "Use vg.open.",
            )
        self._files = {part.file: paths.join(self._folder, part.file) for part in self._manifest.parts}
        sizes = paths.each(paths.size, list(map(self._path, self._manifest.parts)))
        for part, size in zip(self._manifest.parts, sizes, strict=True):
            if size != part.bytes:
                raise truncated(self._path(part), f"{size:,} bytes where the manifest lists {part.bytes:,}")
        shards = self._manifest.shards
        self._starts = list(itertools.accumulate((shard.records for shard in shards), initial=0))
        self._shards = [self._handle(self._path(shard), shard.records) for shard in shards]
        self.class_names, self.group_names = tuple(self._manifest.class_names), tuple(self._manifest.group_names)
        self.fingerprint, self._about = self._manifest.fingerprint, self._manifest.about

    def _path(self, part: manifest.Part) -> str:
        return self._files[part.file]

    def _handle(self, path: str, records: int) -> Handle[RecordFile]:
        if self._NEEDS_A_LOCAL_FILE:
            return copies.handle(_open_shard, path, self._FILE, records)
        return Handle(_open_shard, path, path, self._FILE, records)

    def __len__(self) -> int:
        return self._manifest.records

    def _unpack(self, index: int) -> tuple[View, str]:
        shard = bisect.bisect_right(self._starts, index) - 1
        record = self._shards[shard].get().read(index - self._starts[shard])
        return self._decode(record, f"{self._path(self._manifest.shards[shard])}: record {index}")

    def _shard_of(self, indices: Array) -> Array:
        return np.searchsorted(self._starts, indices, "right") - 1

    def _decode(self, record: bytes, where: str) -> tuple[View, str]:
        return encoding.unpack(record, where)

    def read(self, index: int) -> View:
        return self._unpack(index)[0]

    def name(self, index: int) -> str:
        return self._unpack(range(len(self))[index])[1]

    def _damaged(self, parts: Iterable[manifest.Part]) -> Iterator[DataError]:
        failing = (part for part in parts if manifest.checksum_of(self._path(part)) != part.checksum)
        return (truncated(self._path(part), "wrong checksum") for part in failing)

    def _damaged_files(self) -> Iterator[DataError]:
        return self._damaged(self._manifest.parts)

    @functools.cached_property
    def _side_columns(self) -> dict[str, Array]:
        if isinstance(self._folder, Url):
            return {name: np.load(io.BytesIO(self._content(part))) for name, part in self._manifest.columns.items()}
        for error in self._damaged(self._manifest.columns.values()):
            raise error
        return {name: np.load(self._path(part), mmap_mode="r") for name, part in self._manifest.columns.items()}

    def _table(self, name: str) -> bytes:
        """One of the `_tables` of the source that was converted."""
        part = self._manifest.tables.get(name)
        if part is None:
            raise DataError(self._folder, f"its manifest lists no table {name!r}", "Copy or convert it again.")
        return self._content(part)

    def _content(self, part: manifest.Part) -> bytes:
        data = OpenFile(self._path(part)).read(0, part.bytes)
        if xxhash.xxh3_64_hexdigest(data) != part.checksum:
            raise truncated(self._path(part), "wrong checksum")
        return data

    def _listed_labels(self) -> Array | None:
        return self._side_columns.get("labels")

    @property
    def groups(self) -> Array | None:
        return self._side_columns.get("groups")

    def _column(self, name: str) -> Array | None:
        return self._side_columns.get(name)

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        return {name: [range(*span) for span in spans] for name, spans in self._manifest.splits.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_side_columns"}


class ArrayRecordSource(ConvertedSource):
    """The folder at `path`, as written by `vg.convert(..., format="arrayrecord")`."""

    layout = "arrayrecord"
    _FILE = ArrayRecordFile


class LMDBSource(ConvertedSource):
    """The folder at `path`, as written by `vg.convert(..., format="lmdb")`."""

    layout = "lmdb"
    _FILE = LmdbFile


class HDF5Source(ConvertedSource):
    """The folder at `path`, as written by `vg.convert(..., format="hdf5")`."""

    layout = "hdf5"
    _FILE = Hdf5File
    _NEEDS_A_LOCAL_FILE = False


class _ConvertedTfds(ConvertedSource):
    layout = "tfds"
    _FILE = ArrayRecordFile

    def _decode(self, record: bytes, where: str) -> tuple[View, str]:
        return tfds_encoding.unpack(record, where)


def open_converted(folder: str) -> ConvertedSource:
    container = manifest.read(folder).container
    for kind in (ArrayRecordSource, LMDBSource, HDF5Source, _ConvertedTfds):
        if kind.layout == container:
            return kind(folder)
    raise DataError(folder, f"the dataset is in an unknown container, {container!r}", "Upgrade viewgrain.")
