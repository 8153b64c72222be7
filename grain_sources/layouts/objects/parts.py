"""One file of a multi-object dataset: a TFRecord, plain or compressed, or the PyTorch port's HDF5."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Collection
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster, RasterData
from viewgrain.core.fields.stack import Stack
from viewgrain.core.memory import contiguous
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts.objects import schemas
from viewgrain.grain_sources.layouts.objects.schemas import CATER, CATER_RECORDS, PIXELS, Schema
from viewgrain.grain_sources.records import encoding, spool, tf_example, tfrecord
from viewgrain.grain_sources.records.hdf5_file import opened_hdf5
from viewgrain.grain_sources.records.hdf5_rows import Rows
from viewgrain.grain_sources.source import Source

_ROWS_A_READ = 4096


def count_objects(visibility: Array) -> Array:
    """Counts the visible slots, less the background's."""
    return np.asarray(np.count_nonzero(visibility, axis=-1) - 1, np.int8)


def compressed(view: View) -> View:
    """Returns the view with its image compressed for storage. A `Stack` is always stored compressed."""
    image = view.fields.get("image")
    if isinstance(image, Image) and isinstance(image.data, np.ndarray):
        return View.of(view.fields | {"image": image.holding(Zstd.encode(image.data), image.pending)})
    return view


def _raster(name: str, data: RasterData, shape: tuple[int, ...], where: str) -> Raster:
    if name == "image" and shape[2:] == (3,):
        return Image(data, exif=False, origin=where)
    return Stack(data, shape, name == "image", origin=where)


class Records(Source):
    """One TFRecord file. Its records' `image_id`s count up from `first_id`."""

    def __init__(self, path: File, schema: Schema, first_id: int) -> None:
        self._path, self._schema, self._first_id = path, schema, first_id
        self._is_spooled = tfrecord.is_compressed(path)
        counts: list[Array] = []

        def packed(record: bytes, index: int) -> bytes:
            view = self._decode(record, index)
            if "visibility" in view:
                counts.append(count_objects(view["visibility"]).item())
            return encoding.pack(compressed(view), "")

        self._file = spool.spooled(path, packed) if self._is_spooled else tfrecord.TfRecordFile(path)
        self._counts = np.array(counts, np.int8) if len(counts) == len(self) else None

    def __len__(self) -> int:
        return len(self._file)

    def name(self, index: int) -> str:
        return f"{os.path.basename(self._path)}:{index}"

    def _decode(self, record: bytes, index: int) -> View:
        where = f"{self._path}: record {index}"
        stored = tf_example.parse_lazily(record, where)
        fields: dict[str, Any] = {}
        for name, feature in self._schema.features.items():
            decode = functools.partial(self._schema.decode, name, stored.get(name), where)
            fields[name] = _raster(name, decode, feature.shape, where) if name in PIXELS else decode()
        return View.of(fields | {"image_id": np.int32(self._first_id + index)})

    def read(self, index: int) -> View:
        record = self._file.read(index)
        return encoding.unpack(record, self.name(index))[0] if self._is_spooled else self._decode(record, index)

    def describe(self) -> Catalog:
        return Catalog(len(self), columns={} if self._counts is None else {"objects": self._counts})


def schema_of_records(path: File) -> Schema | None:
    """Finds the schema by the first record, or else by the file's name, so that reading it names the mismatch."""
    first = next(tfrecord.stream(path), None)
    return (None if first is None else schemas.of_record(first, path)) or schemas.named_by(path)


def schema_of_hdf5(path: File) -> Schema | None:
    import h5py

    def described(schema: Schema) -> dict[str, Any]:
        shapes = {name: feature.shape for name, feature in schema.features.items()}
        shapes |= {name: (*shapes[name][:-3], shapes[name][-1], *shapes[name][-3:-1]) for name in PIXELS}
        return {name: (shapes[name], feature.dtype) for name, feature in schema.features.items()}

    with opened_hdf5(path) as file:
        if not all(name in file for name in PIXELS):
            return None
        items = {name: file[name] for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)}
        found = {k: (v.shape[1:], v.dtype) for k, v in items.items() if isinstance(v, h5py.Dataset) and v.shape}
    return schemas.among([schema for schema in schemas.SCHEMAS if described(schema) == found], path)


class PortFile(Source):
    """The PyTorch port's HDF5 file, which has a column for each feature, a chunk for each row, and channels first."""

    def __init__(self, path: File, schema: Schema) -> None:
        self._path, self._schema, self._names = path, schema, list(schema.features)
        self._small_names: list[str] = []
        with opened_hdf5(path) as file:
            self._rows = {name: Rows(path, file[name]) for name in schema.features}
        self._length = max(map(len, self._rows.values()))
        # The port makes its columns at full size, and does not notice when its input ends early.
        if (written := min(rows.written for rows in self._rows.values())) < self._length:
            cause = f"only the first {written:,} of its {self._length:,} rows were written"
            raise DataError(path, cause, "Download the TFRecords again, and run `viewgrain convert` on them.")

    def __len__(self) -> int:
        return self._length

    def name(self, index: int) -> str:
        return f"{os.path.basename(self._path)}:{index}"

    def describe(self) -> Catalog:
        spans = range(len(self))[: CATER_RECORDS["train"]], range(len(self))[CATER_RECORDS["train"] :]
        official = {name: [span] for name, span in zip(CATER_RECORDS, spans, strict=True) if span}
        return Catalog(
            len(self),
            columns={"objects": self._counts} if "visibility" in self._rows else {},
            splits=official if self._schema.dataset == CATER else {},
        )

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._names = [name for name in self._names if name in fields]
        narrow._small_names = [name for name in narrow._names if name not in PIXELS]
        len(narrow._small_columns)  # Built once here, and not by every worker.
        return narrow

    @functools.cached_property
    def _small_columns(self) -> dict[str, index_cache.Index]:
        return {name: self._small_column(name) for name in self._small_names}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_small_columns"}

    def _small_column(self, name: str) -> index_cache.Index:
        """Caches a whole column on disk, since a chunk of a few numbers costs as much to fetch as a picture."""

        def build() -> dict[str, Array]:
            blocks = np.array_split(np.arange(len(self)), len(self) // _ROWS_A_READ + 1)
            try:
                return {"values": np.concatenate([self._rows[name].take(block).ravel() for block in blocks])}
            except DataError:  # It is raised again by the batch that needs the bad row.
                return {}

        return index_cache.cached(f"hdf5 values {self._path}: {name}", self._path.stamp, build)

    def _take(self, name: str, indices: Array) -> Array:
        if name in self._small_columns and (values := self._small_columns[name].get("values")) is not None:
            return np.asarray(values.reshape(self._rows[name].shape)[indices])
        rows = self._rows[name].take(indices)
        # Channels go last without a copy, so a later move to channels first costs nothing.
        return np.moveaxis(rows, -3, -1) if name in PIXELS else rows

    def _row(self, name: str, index: int) -> Array:
        return np.asarray(contiguous(self._take(name, np.array([index])))[0])

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        for name in self._names:
            row, shape = functools.partial(self._row, name, index), self._schema.features[name].shape
            fields[name] = _raster(name, row, shape, f"{self._path}: {name}, row {index}") if name in PIXELS else row()
        return View.of(fields | {"image_id": np.int32(index)})

    def read_rows(self, indices: Array) -> dict[str, Any]:
        columns: dict[str, Any] = {"image_id": indices.astype(np.int32)}
        for name in self._names:
            take, shape = functools.partial(self._take, name, indices), self._schema.features[name].shape
            columns[name] = Stack(take, (len(indices), *shape), name == "image") if name in PIXELS else take()
        return columns

    def _counts(self, rows: Array) -> Array | None:
        visibility = self._small_column("visibility").get("values")
        return None if visibility is None else count_objects(visibility.reshape(len(self), -1)[rows])
