"""`tf.Example` through protobuf, without TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError

Features = dict[str, list[bytes] | Array]

_LISTS = {"bytes_list": "TYPE_BYTES", "float_list": "TYPE_FLOAT", "int64_list": "TYPE_INT64"}


@functools.cache
def _message() -> Any:
    """The message class, from a description of the wire format."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def define(name: str, *fields: tuple[str, str, bool]) -> None:
        message = file.message_type.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, 1):
            typed: Any = {"type": kind} if kind.startswith("TYPE_") else {"type": "TYPE_MESSAGE", "type_name": kind}
            message.field.add(
                name=field, number=number, label="LABEL_REPEATED" if repeated else "LABEL_OPTIONAL", **typed
            )

    for name, kind in _LISTS.items():
        define(name.title(), ("value", kind, True))
    define("Feature", *((name, name.title(), False) for name in _LISTS))
    define("Entry", ("key", "TYPE_STRING", False), ("value", "Feature", False))
    define("Features", ("feature", "Entry", True))
    define("Example", ("features", "Features", False))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse(record: bytes, where: str) -> Features:
    from google.protobuf.message import DecodeError

    try:
        entries = _message().FromString(record).features.feature
    except DecodeError:
        entries = ()
    if not entries:
        raise DataError(where, "the record is not a tf.Example", "Write the file again.")
    features: Features = {}
    for entry in entries:
        if entry.value.HasField("float_list"):
            features[entry.key] = np.array(entry.value.float_list.value, np.float32)
        elif entry.value.HasField("int64_list"):
            features[entry.key] = np.array(entry.value.int64_list.value, np.int64)
        else:
            features[entry.key] = list(entry.value.bytes_list.value)
    return features


def serialise(features: Mapping[str, bytes | Array]) -> bytes:
    example = _message()()
    for key, value in features.items():
        feature = example.features.feature.add(key=key).value
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        else:
            target = feature.float_list if value.dtype.kind == "f" else feature.int64_list
            target.SetInParent()
            target.value.extend(
                value.ravel().tolist() if value.dtype.kind == "f" else value.astype(np.int64).ravel().tolist()
            )
    serialised: bytes = example.SerializeToString()
    return serialised
