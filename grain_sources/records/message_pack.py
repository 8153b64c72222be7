"""Reads other people's MessagePack as plain values, with arrays as msgpack-numpy and Flax encode them."""

from __future__ import annotations

import contextlib
from typing import Any

import msgpack
import numpy as np

from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import MAX_NESTING
from viewgrain.grain_sources.records.pickles import plain_array

_FLAX_ARRAY, _FLAX_SCALAR = 1, 3
_NESTS = frozenset((dict, list, msgpack.ExtType))
_TOO_DEEP = f"the MessagePack is nested more than {MAX_NESTING} levels deep, which is the limit"


def load(data: bytes) -> Any:
    """Keys that are stored as bytes become text."""
    try:
        return _load(data, 0)
    except msgpack.StackError:
        raise Undecodable(_TOO_DEEP) from None
    except (msgpack.UnpackException, ValueError, TypeError, LookupError, OverflowError) as error:
        raise Undecodable(f"the MessagePack is damaged ({type(error).__name__}: {str(error)[:80]})") from None


def _load(data: bytes, depth: int) -> Any:
    # The library allocates each list at its claimed length. Skipping builds nothing, and proves those lengths.
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    unpacker.skip()
    try:
        return _plain(msgpack.unpackb(data, strict_map_key=False, timestamp=1), depth, False)
    except UnicodeDecodeError:  # Before version 1.0, the library wrote bytes as if they were text.
        return _plain(msgpack.unpackb(data, strict_map_key=False, timestamp=1, raw=True), depth, True)


def _plain(value: Any, depth: int, is_raw: bool) -> Any:
    if type(value) not in _NESTS:
        return _text(value) if is_raw else value
    if depth >= MAX_NESTING:
        raise Undecodable(_TOO_DEEP)
    if type(value) is list:
        return [_plain(item, depth + 1, is_raw) for item in value]
    if type(value) is not dict:
        if value.code not in (_FLAX_ARRAY, _FLAX_SCALAR):
            raise Undecodable(f"the MessagePack has the extension type {value.code}, which is not read")
        shape, dtype, content = _load(value.data, depth + 1)
        return _array(content, dtype, shape if value.code == _FLAX_ARRAY else None)
    fields = {_text(key): _plain(item, depth + 1, is_raw) for key, item in value.items()}
    if type(fields.get("nd")) is bool and "type" in fields and "data" in fields:
        return _array(fields["data"], fields["type"], fields["shape"] if fields["nd"] else None)
    return fields


def _text(value: Any) -> Any:
    if type(value) is bytes:
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return value


def _array(data: bytes | str, dtype: Any, shape: Any) -> Any:
    """Returns a scalar if there is no `shape`."""
    name = _text(dtype)
    code = np.dtype(name).str if isinstance(name, str) and name.isalnum() else name  # Flax gives `float32`.
    return plain_array(data, code, ())[()] if shape is None else plain_array(data, code, shape)
