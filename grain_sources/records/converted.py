"""Datasets written by `vg.convert`: shards of numbered records, and a manifest."""

from __future__ import annotations

import bisect
import copy
import functools
import io
import itertools
import os
from collections.abc import Callable, Iterator
from typing import ClassVar, Protocol

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, UnsafeToRead
from viewgrain.core.inference import may_need_typing, typed_again
from viewgrain.core.splits import as_ranges
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import KEYS, Catalog
from viewgrain.grain_sources.diagnostics import Diagnostics
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.records import encoding, group_arrays, manifest, npy_rows, tfds_encoding
from viewgrain.grain_sources.records.array_record_file import ArrayRecordFile
from viewgrain.grain_sources.records.hdf5_file import Hdf5File
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.lmdb_file import LmdbFile, structural_damage


class _RecordFile(Protocol):
    def __init__(self, path: File) -> None: ...
    def __len__(self) -> int: ...
    def read(self, index: int) -> bytes: ...


def _open_shard(path: File, opener: Callable[[File], _RecordFile], records: int) -> _RecordFile:
    shard = opener(path)
    if len(shard) != records:
        raise truncated(path, f"{len(shard)} records where the manifest lists {records}")
    return shard


class ConvertedSource(Source):
    """The base class of the sources that read a folder written by `vg.convert`."""

    container: ClassVar[str]
    _OPENER: ClassVar[type[_RecordFile]]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = paths.given(path)
        self.manifest = manifest.read(self.folder)
        self._files = {part.file: self.folder.child(part.file) for part in self.manifest.parts}
        list(self.folder.overlapped(self._check_size, self.manifest.parts))
        shards = self.manifest.shards
        self._starts = list(itertools.accumulate((shard.records for shard in shards), initial=0))
        self._shards = [self._handle(self._files[shard.file], shard.records) for shard in shards]
        self.fingerprint = self.manifest.fingerprint
        self._types_arrays = may_need_typing(self.manifest.fields)

    def _check_size(self, part: manifest.Part) -> None:
        file = self._files[part.file]
        file.expected_checksum = part.checksum  # Rerunning the same conversion then does not disturb readers.
        if file.size != part.bytes:
            raise truncated(file, f"{file.size:,} bytes where the manifest lists {part.bytes:,}")

    def _handle(self, file: File, records: int) -> Handle[_RecordFile]:
        return file.handle(_open_shard, self._OPENER, records)

    def describe(self) -> Catalog:
        listed, load, handles = self.manifest, functools.cache(self._column), np.array(self._shards, object)

        def shards(rows: Array) -> Array:
            return np.searchsorted(self._starts, rows, "right") - 1

        return Catalog(
            len(self),
            layout=listed.container,
            class_names=tuple(listed.class_names),
            group_names=tuple(listed.group_names),
            columns={name: lambda rows, name=name: load(name)[rows] for name in listed.columns if name != KEYS}
            | {"shards": shards, "handles": lambda rows: handles[shards(rows)]},
            splits=as_ranges(listed.splits),
            group_arrays={
                name.removeprefix(group_arrays.PREFIX): functools.partial(group_arrays.read, self._files[part.file])
                for name, part in listed.tables.items()
                if name.startswith(group_arrays.PREFIX)
            },
            about=listed.about,
            diagnostics=Diagnostics(checks=(self._damage,)),
        )

    def record_keys(self, indices: Array) -> Array:
        return self._column(KEYS)[indices] if KEYS in self.manifest.columns else super().record_keys(indices)

    def __len__(self) -> int:
        return self.manifest.records

    def _unpack(self, index: int) -> tuple[View, str]:
        number = bisect.bisect_right(self._starts, index) - 1
        where = f"{self._files[self.manifest.shards[number].file]}: record {index}"
        return self._shards[number].use(lambda shard: self._decode(shard.read(index - self._starts[number]), where))

    def _decode(self, record: bytes, where: str) -> tuple[View, str]:
        return encoding.unpack(record, where)

    def read(self, index: int) -> View:
        view = self._unpack(index)[0]
        return typed_again(view, f"{self.folder}: record {index}") if self._types_arrays else view

    def name(self, index: int) -> str:
        return self._unpack(range(len(self))[index])[1]

    def _damage(self) -> Iterator[DataError]:
        for part, handle in itertools.zip_longest(self.manifest.parts, self._shards):
            if (file := self._files[part.file]).checksum() != part.checksum:
                faults = structural_damage(handle, file) if handle and self._OPENER is LmdbFile else ()
                yield next((f for f in faults if isinstance(f, UnsafeToRead)), truncated(file, "wrong checksum"))

    def _column(self, name: str) -> Array:
        part = self.manifest.columns[name]
        data, file = self._content(part), self._files[part.file]
        shape, is_fortran, dtype, start = npy_rows.header(io.BytesIO(data[: 2**14]), len(data), file)
        if dtype.hasobject or shape[:1] != (part.records,):
            raise truncated(file, f"{dtype} of shape {shape} where the manifest lists {part.records:,} records")
        return np.ndarray(shape, dtype, data, start, order="F" if is_fortran else "C")

    def table(self, name: str) -> bytes:
        """Returns the content of a file that conversion stored from the original catalog's `tables`."""
        part = self.manifest.tables.get(name)
        if part is None:
            raise DataError(self.folder, f"its manifest lists no table {name!r}", "Copy or convert it again.")
        return bytes(self._content(part))

    def _content(self, part: manifest.Part) -> memoryview:
        file = self._files[part.file]
        if xxhash.xxh3_64_hexdigest(data := file.mapped()) != part.checksum:
            raise truncated(file, "wrong checksum")
        return data


def as_written(source: ConvertedSource) -> ConvertedSource:
    """Returns a copy of the source that types no plain array."""
    plain = copy.copy(source)
    plain._types_arrays = False
    return plain


class _ConvertedArrayRecord(ConvertedSource):
    container = "arrayrecord"
    _OPENER = ArrayRecordFile


class _ConvertedLmdb(ConvertedSource):
    container = "lmdb"
    _OPENER = LmdbFile


class _ConvertedHdf5(ConvertedSource):
    container = "hdf5"
    _OPENER = Hdf5File

    def _handle(self, file: File, records: int) -> Handle[_RecordFile]:
        return Handle(_open_shard, file, Hdf5File, records)  # HDF5 is read by offset, so it needs no local copy.


class _ConvertedTfds(ConvertedSource):
    container = "tfds"
    _OPENER = ArrayRecordFile

    def _decode(self, record: bytes, where: str) -> tuple[View, str]:
        return tfds_encoding.unpack(record, where)


CONVERTED = {kind.container: kind for kind in (_ConvertedArrayRecord, _ConvertedLmdb, _ConvertedHdf5, _ConvertedTfds)}


def open_converted(folder: File) -> ConvertedSource:
    if (container := manifest.read(folder).container) in CONVERTED:
        return CONVERTED[container](folder)
    raise DataError(folder, f"the dataset is in an unknown container, {container!r}", "Upgrade viewgrain.")
