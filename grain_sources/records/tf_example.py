"""Parses and writes `tf.Example` records with protobuf, without TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError

Features = dict[str, list[bytes] | Array]

_LISTS = {"bytes_list": "TYPE_BYTES", "float_list": "TYPE_FLOAT", "int64_list": "TYPE_INT64"}


@functools.cache
def _message(name: str = "Example") -> Any:
    """Returns a protobuf message class, built from a description of the wire format."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def define(name: str, *fields: tuple[str, str, bool]) -> None:
        message = file.message_type.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, 1):
            typed: Any = {"type": kind} if kind.startswith("TYPE_") else {"type": "TYPE_MESSAGE", "type_name": kind}
            message.field.add(
                name=field, number=number, label="LABEL_REPEATED" if repeated else "LABEL_OPTIONAL", **typed
            )

    for field, kind in _LISTS.items():
        define(field.title(), ("value", kind, True))
    # A message and its bytes look alike on the wire, so a LazyExample leaves each BytesList unparsed.
    for prefix, kinds in (("", {}), ("Lazy", {"bytes_list": "TYPE_BYTES"})):
        define(f"{prefix}Feature", *((field, kinds.get(field, field.title()), False) for field in _LISTS))
        define(f"{prefix}Entry", ("key", "TYPE_STRING", False), ("value", f"{prefix}Feature", False))
        define(f"{prefix}Features", ("feature", f"{prefix}Entry", True))
        define(f"{prefix}Example", ("features", f"{prefix}Features", False))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _parsed(name: str, data: bytes | memoryview, where: str) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _message(name).FromString(data)
    except DecodeError:
        raise _not_an_example(where) from None


def parse_lazily(record: bytes, where: str) -> dict[str, bytes | Array]:
    """Returns numeric features as arrays, and string lists unparsed, for `strings`, `bytes_each` or `one_blob`."""
    entries = _parsed("LazyExample", record, where).features.feature
    if not entries:
        raise _not_an_example(where)
    return {e.key: e.value.bytes_list if (numbers := _numbers(e.value)) is None else numbers for e in entries}


def parse(record: bytes, where: str) -> Features:
    return {k: strings(v, where) if isinstance(v, bytes) else v for k, v in parse_lazily(record, where).items()}


class Body(NamedTuple):
    """One unparsed feature, as a byte range of its record."""

    record: bytes | memoryview
    start: int
    stop: int
    where: str

    def values(self) -> list[bytes] | Array:
        feature = _parsed("Feature", memoryview(self.record)[self.start : self.stop], self.where)
        numbers = _numbers(feature)
        return list(feature.bytes_list.value) if numbers is None else numbers

    def strings(self) -> list[memoryview]:
        """Returns the items of a list of bytes, without copying them."""
        return self._runs(1)

    def packed(self) -> bytes | memoryview:
        """Returns the undecoded varints of an integer list."""
        return runs[0] if len(runs := self._runs(3)) == 1 else b"".join(runs)

    def _runs(self, kind: int) -> list[memoryview]:
        record, lists = memoryview(self.record), (span for number, *span in _parts(*self) if number == kind)
        return [record[start:stop] for span in lists for _, start, stop in _parts(record, span[0], span[1], self.where)]


def bodies(record: bytes | memoryview, where: str) -> dict[str, Body]:
    """Locates each feature without parsing it. protobuf would copy them all, megabytes of unwanted video included."""
    found = {}
    for _, start, stop in _parts(record, 0, len(record), where):
        for _, first, last in _parts(record, start, stop, where):
            entry = {number: (begin, end) for number, begin, end in _parts(record, first, last, where)}
            key = str(record[slice(*entry.get(1, (0, 0)))], errors="replace")
            found[key] = Body(record, *entry.get(2, (0, 0)), where)
    return found


def _parts(record: bytes | memoryview, start: int, stop: int, where: str) -> Iterator[tuple[int, int, int]]:
    """Yields the number, start and stop of each field of a message. All of an example's are length-delimited."""
    while start < stop:
        tag, length = record[start], 0
        for place, byte in enumerate(record[start + 1 : start + 6]):
            length |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                start += place + 2
                break
        else:
            raise _not_an_example(where)
        if tag & 0x87 != 2 or start + length > stop:
            raise _not_an_example(where)
        yield tag >> 3, start, (start := start + length)


def _not_an_example(where: str) -> DataError:
    return DataError(where, "the record is not a tf.Example", "Write the file again.")


def _numbers(feature: Any) -> Array | None:
    if feature.HasField("float_list"):
        return np.array(feature.float_list.value, np.float32)
    return np.array(feature.int64_list.value, np.int64) if feature.HasField("int64_list") else None


def strings(body: bytes, where: str) -> list[bytes]:
    return list(_parsed("Bytes_List", body, where).value)


def bytes_each(body: bytes) -> Array | None:
    """Returns a list of one-byte strings as uint8, or None for any other list. Each is stored as 0a 01 and its byte."""
    if not body or len(body) % 3:
        return None
    tags, lengths, values = cv2.split(np.frombuffer(body, np.uint8).reshape(1, -1, 3))
    return values.ravel() if (tags == 0x0A).all() and (lengths == 1).all() else None


def one_blob(body: bytes) -> Array | None:
    """Returns a list of exactly one string as uint8, or None for any other list."""
    try:
        (blob,) = strings(body, "")
    except (DataError, ValueError):
        return None
    return np.frombuffer(blob, np.uint8).copy()


def serialise(features: Mapping[str, bytes | Array]) -> bytes:
    example = _message()()
    for key, value in features.items():
        feature = example.features.feature.add(key=key).value
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        else:
            target = feature.float_list if value.dtype.kind == "f" else feature.int64_list
            target.SetInParent()
            target.value.extend((value if value.dtype.kind == "f" else value.astype(np.int64)).ravel().tolist())
    serialised: bytes = example.SerializeToString()
    return serialised
