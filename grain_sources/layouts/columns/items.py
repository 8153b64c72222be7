"""ArrayRecord and TFRecord files that have no manifest. A record is a picture, `tf.Example`, dict, view or bytes."""

from __future__ import annotations

import abc
import functools
import os
import sys
from typing import Any

from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.inference import typed_again, typed_view
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog, each_row
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns.decoded import Decode, Decoded
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records import encoding, pickles, row_groups, spool, tf_example, tfds_encoding, tfrecord
from viewgrain.grain_sources.records.array_record_file import ArrayRecordFile
from viewgrain.grain_sources.source import Source, spread

# The names in TensorFlow's ImageNet scripts.
_USUAL_NAMES = {"image/encoded": "image", "image/class/label": "label"}
# A list of at least this many one-byte strings is a uint8 array, not text.
_LEAST_BYTES_EACH = 64
_COSTLY_GROUP_BYTES = 2**20


class Items(values.Typing):
    _path: str
    _length: int
    _content: str
    _pictures: list[str]
    channels: Channels = None

    @classmethod
    def open(cls, path: File, *, channels: Channels = None, decode: Decode | None = None) -> Source:
        """Takes these options of `vg.open`.

        Args:
            channels: "first" or "last", if the shape of the pictures or latents in stored dicts does not show it.
            decode: A function from a record's bytes to a dict or a view.
        """
        if decode is not None:
            values.refuse_beside_decode(channels)
            return Decoded(cls(path, as_bytes=True), decode)
        items = cls(path)
        items.channels = channels
        if items._content == "other pickle":
            cause = "its records are pickles of more than plain dicts, so each is given as the bytes `data`"
            values.warn_once(path, f"{cause}. If you trust the file, pass decode=pickle.loads, or your own function.")
        return items

    @abc.abstractmethod
    def __init__(self, path: File, as_bytes: bool = False) -> None:
        """`as_bytes` is for a reader that already knows the kind of record, so that opening reads none."""

    @abc.abstractmethod
    def _bytes(self, index: int) -> bytes: ...

    def _examine(self, file: ArrayRecordFile | tfrecord.TfRecordFile, as_bytes: bool) -> tuple[int, str, list[str]]:
        """Returns the length, the kind of record, and the features that hold pictures.

        A few records decide this for the whole file, so that all are read alike.
        """
        if as_bytes:
            return len(file), "bytes", []
        records = [file.read(index) for index in spread(len(file), 3)]
        if any(map(encoding.is_packed, records)):
            return len(file), "view", []
        if any(map(is_encoded_picture, records)):
            return len(file), "picture", []
        if packing := values.packing_of(records):
            return len(file), packing, []
        try:
            examples = [tf_example.parse(record, self._path) for record in records]
        except DataError:
            return len(file), "other pickle" if all(map(pickles.looks_pickled, records)) else "bytes", []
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
        if self._content in ("pickle", "msgpack"):
            return typed_view(values.packed_fields(record, self._content, where, self.channels), where, self.wanted)
        if self._content != "example":
            return View(image=Image(record, origin=where)) if self._content == "picture" else View(data=record)
        fields: dict[str, Any] = {}
        for key, stored in sorted(tf_example.parse_lazily(record, where).items()):
            items = _listed(stored, where) if isinstance(stored, bytes) else stored
            name, value = _USUAL_NAMES.get(key, key), items[0] if len(items) == 1 else items
            if key in self._pictures and isinstance(value, bytes):
                value = values.raster(name, value, where)
            fields[name] = values.narrowed(name, value)
        return typed_view(values.with_main_image(fields), where, self.wanted)


class ArrayRecordItems(Items):
    _group: int

    def __init__(self, path: File, as_bytes: bool = False) -> None:
        self._path, self._file, self._stamp = path, path.handle(ArrayRecordFile), path.stamp

        def facts(file: ArrayRecordFile) -> dict[str, Array]:
            return {"facts": index_cache.pack_text([*self._examine(file, as_bytes), file.group_size()])}

        index = index_cache.cached(f"arrayrecord {as_bytes} {path}", self._stamp, lambda: self._file.use(facts))
        self._length, self._content, self._pictures, self._group = index_cache.unpack_text(index["facts"])
        self._group_bytes = path.size * self._group // max(self._length, self._group)
        if min(self._group, self._length) > 1 and self._group_bytes >= _COSTLY_GROUP_BYTES:
            cause = f"it was written with group_size:{self._group}, so a shuffled read decompresses that many records"
            remedy = "write it with group_size:1, or convert it"
            values.warn_once(path, f"{cause}. Unless the data fit {row_groups.VARIABLE}, {remedy}.")

    def _bytes(self, index: int) -> bytes:
        if self._group == 1:
            return self._file.use(ArrayRecordFile.read, index)
        start = index - index % self._group
        group = range(start, min(start + self._group, self._length))

        def load() -> tuple[list[bytes], int]:
            records = self._file.use(ArrayRecordFile.read_many, list(group), index)
            return records, sum(map(sys.getsizeof, records))

        key = self._path, self._stamp, start
        return row_groups.cache.for_a_row(key, len(group), self._group_bytes, load)[index - start]

    def describe(self) -> Catalog:
        return Catalog(len(self), columns={"handles": functools.partial(each_row, self._file)})


class TfRecordItems(Items):
    def __init__(self, path: File, as_bytes: bool = False) -> None:
        self._path = path
        self._file = spool.spooled(path) if tfrecord.is_compressed(path) else tfrecord.TfRecordFile(path)
        self._length, self._content, self._pictures = self._examine(self._file, as_bytes)

    def _bytes(self, index: int) -> bytes:
        return self._file.read(index)

    def large_record(self, index: int) -> tuple[bytes | memoryview, str]:
        return self._file.view(index), f"{self._path}: record {index}"


def _listed(body: bytes, where: str) -> list[bytes] | Array:
    array = tf_example.bytes_each(body) if len(body) >= 3 * _LEAST_BYTES_EACH else None
    return tf_example.strings(body, where) if array is None else array


ARRAY_RECORD = Layout("arrayrecord_items", open=ArrayRecordItems.open, sign="it is an ArrayRecord file")
TFRECORD = Layout("tfrecord_items", open=TfRecordItems.open, sign="it is a TFRecord file")
