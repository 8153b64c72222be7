"""ArrayRecord and TFRecord files that have no manifest. Their records are pictures, `tf.Example`s, views or bytes."""

from __future__ import annotations

import abc
import functools
import os
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.inference import typed_again, typed_view
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog, each_row
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records import encoding, spool, tf_example, tfds_encoding, tfrecord
from viewgrain.grain_sources.records.array_record_file import ArrayRecordFile
from viewgrain.grain_sources.source import spread

# The names in TensorFlow's ImageNet scripts.
_USUAL_NAMES = {"image/encoded": "image", "image/class/label": "label"}
# A list of at least this many one-byte strings is a uint8 array, not text.
_LEAST_BYTES_EACH = 64


class Items(values.Typing):
    _path: str
    _length: int
    _content: str
    _pictures: list[str]

    @abc.abstractmethod
    def _bytes(self, index: int) -> bytes: ...

    def _examine(self, file: ArrayRecordFile | tfrecord.TfRecordFile) -> tuple[int, str, list[str]]:
        """Returns the length, the kind of record, and the features that hold pictures.

        A few records decide this for the whole file, so that all are read alike.
        """
        records = [file.read(index) for index in spread(len(file), 3)]
        if any(map(encoding.is_packed, records)):
            return len(file), "view", []
        if any(map(is_encoded_picture, records)):
            return len(file), "picture", []
        try:
            examples = [tf_example.parse(record, self._path) for record in records]
        except DataError:
            return len(file), "bytes", []
        if examples and tfds_encoding.FEATURE in examples[0]:
            return len(file), "tfds view", []
        lone_bytes = [(k, v[0]) for e in examples for k, v in e.items() if isinstance(v, list) and len(v) == 1]
        return len(file), "example", sorted({name for name, data in lone_bytes if is_encoded_picture(data)})

    def __len__(self) -> int:
        return self._length

    def name(self, index: int) -> str:
        return f"{os.path.basename(self._path)}:{index}"

    def record(self, index: int) -> tuple[bytes, str]:
        """Returns a record's bytes, and its location for error messages."""
        return self._bytes(index), f"{self._path}: record {index}"

    def large_record(self, index: int) -> tuple[bytes | memoryview, str]:
        """Like `record`, without a copy where that can be avoided."""
        return self.record(index)

    def read(self, index: int) -> View:
        record, where = self.record(index)
        if self._content.endswith("view"):
            view = (encoding.unpack if self._content == "view" else tfds_encoding.unpack)(record, where)[0]
            return typed_again(view, where)
        if self._content != "example":
            return View(image=Image(record, origin=where)) if self._content == "picture" else View(data=record)
        fields: dict[str, Any] = {}
        for key, stored in sorted(tf_example.parse_lazily(record, where).items()):
            items = _listed(stored, where) if isinstance(stored, bytes) else stored
            name, value = _USUAL_NAMES.get(key, key), items[0] if len(items) == 1 else items
            if key in self._pictures and isinstance(value, bytes):
                value = values.raster(name, value, where)
            fields[name] = narrowed(name, value)
        return typed_view(values.with_main_image(fields), where, self.wanted)


class ArrayRecordItems(Items):
    def __init__(self, path: File) -> None:
        self._path, self._file = path, path.handle(ArrayRecordFile)
        index = index_cache.cached(
            f"arrayrecord {path}",
            path.stamp,
            lambda: {"facts": index_cache.pack_text(self._file.use(self._examine))},
        )
        self._length, self._content, self._pictures = index_cache.unpack_text(index["facts"])

    def _bytes(self, index: int) -> bytes:
        return self._file.use(ArrayRecordFile.read, index)

    def describe(self) -> Catalog:
        return Catalog(len(self), columns={"handles": functools.partial(each_row, self._file)})


class TfRecordItems(Items):
    def __init__(self, path: File) -> None:
        self._path = path
        self._file = spool.spooled(path) if tfrecord.is_compressed(path) else tfrecord.TfRecordFile(path)
        self._length, self._content, self._pictures = self._examine(self._file)

    def _bytes(self, index: int) -> bytes:
        return self._file.read(index)

    def large_record(self, index: int) -> tuple[bytes | memoryview, str]:
        return self._file.view(index), f"{self._path}: record {index}"


class TfRecordBytes(TfRecordItems):
    """A TFRecord file whose reader already knows the kind of record, so that opening it reads none."""

    def _examine(self, file: ArrayRecordFile | tfrecord.TfRecordFile) -> tuple[int, str, list[str]]:
        return len(file), "bytes", []


def _listed(body: bytes, where: str) -> list[bytes] | Array:
    array = tf_example.bytes_each(body) if len(body) >= 3 * _LEAST_BYTES_EACH else None
    return tf_example.strings(body, where) if array is None else array


def narrowed(name: str, value: Any) -> Any:
    """Casts an integer `label` to int32, as in every other layout, and returns other values unchanged."""
    is_label = name == "label" and isinstance(value, int | np.integer) and abs(int(value)) < 2**31
    return np.int32(value) if is_label else value


ARRAY_RECORD = Layout("arrayrecord_items", open=ArrayRecordItems, sign="it is an ArrayRecord file")
TFRECORD = Layout("tfrecord_items", open=TfRecordItems, sign="it is a TFRecord file")
