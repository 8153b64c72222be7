"""Fields and plain values as MessagePack, for stored records and fingerprints. docs/conversion.md has the format."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np

from viewgrain.core.arrays import is_bfloat16
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.mask import Mask
from viewgrain.core.following import LeftBehind
from viewgrain.core.kinds import field_class, is_users
from viewgrain.core.limits import MAX_NESTING
from viewgrain.core.tied import Tied, stranded, tied
from viewgrain.core.view import View

_KIND = "$"
_NESTS = frozenset((dict, list))
_TOO_DEEP = f"a field is nested more than {MAX_NESTING} levels deep, which is the limit"


def serialise(value: Any, describe: Callable[[Any], Any] | None = None) -> bytes:
    describe = describe or _describe_for_storage
    # Without strict types, an np.float64 would be packed as a Python float and come back as one.
    packed: bytes = msgpack.packb(value, default=describe, strict_types=True, unicode_errors="surrogateescape")
    return packed


def deserialise(data: bytes | memoryview) -> Any:
    """Raises `ValueError` for any bytes that `serialise` did not write."""
    try:
        value = msgpack.unpackb(data, object_hook=_build, unicode_errors="surrogateescape", strict_map_key=False)
    except msgpack.StackError:
        raise ValueError(_TOO_DEEP) from None
    except (TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError, RecursionError, SystemError) as error:
        raise ValueError(repr(error)) from None  # A field's constructor was given anything at all.
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 3):  # A record is a list, which holds the dict of its fields.
        level = [v.values() if type(v) is dict else v for nest in level for v in nest if type(v) in _NESTS]
        if not level:
            return value
    raise ValueError(_TOO_DEEP)


def escaped(value: Any, depth: int = 0) -> Any:
    """Rewrites each dict that has the reserved key "$" as a list of pairs, so that it is not read as a field."""
    if type(value) is not dict and not isinstance(value, list | tuple):
        return value
    if depth > MAX_NESTING:
        raise TypeError(f"It cannot be stored, as {_TOO_DEEP}.")
    if type(value) is not dict:
        return [escaped(item, depth + 1) for item in value]
    inner = {key: escaped(item, depth + 1) for key, item in value.items()}
    return {_KIND: "dict", "items": list(inner.items())} if _KIND in value else inner


def content(view: View) -> bytes:
    """Returns bytes that are equal for equal views. A mask's fill is no part of its data."""

    def describe(value: Any) -> Any:
        if type(value) is LeftBehind:
            return repr(value)
        return _describe(value.replace(fill=0) if isinstance(value, Mask) else value)

    return serialise(sorted(view.fields.items()), describe)


def _describe_for_storage(value: Any) -> Any:
    if type(value) is Tied:
        return _describe(value) | {"tied": "canvas" if value.follow else "picture"}
    if isinstance(value, Field) and is_users(value.KIND):
        try:  # Otherwise a whole dataset would be written that cannot be read.
            value.from_stored(**value.to_stored())
        except TypeError as error:
            name = type(value).__name__
            raise TypeError(f"{name}.to_stored must return a dict of its constructor's arguments ({error}).") from None
    return _describe(value)


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        little = np.asarray(value, value.dtype.newbyteorder("<"))
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_KIND: "array", "dtype": little.dtype.str, "shape": shape, "data": little.tobytes()}
    if isinstance(value, np.ndarray | np.generic) and is_bfloat16(value.dtype):
        return dict(_describe(value.view(np.uint16))) | {"dtype": "bfloat16"}
    if isinstance(value, Field):
        return {_KIND: value.KIND} | value.to_stored()
    if type(value) is int:  # Over 64 bits.
        return {_KIND: "integer", "digits": str(value)}
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Mapping):
        return escaped(dict(value))
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        return _describe(np.asarray(value))
    if type(value).__module__.startswith("PIL."):
        raise TypeError("A Pillow picture cannot be stored. Wrap its pixels in vg.Image, or give iter(records).")
    raise TypeError(f"A field of type {type(value).__name__} cannot be stored. Use arrays, numbers or text.")


def _build(entry: dict[str, Any]) -> Any:
    match kind := entry.pop(_KIND, None):
        case None:
            return entry
        case "array":
            dtype = importlib.import_module("ml_dtypes").bfloat16 if entry["dtype"] == "bfloat16" else entry["dtype"]
            values = np.frombuffer(entry["data"], dtype)
            array = values[0] if entry["shape"] is None else values.reshape(entry["shape"])
            return tied(array, stranded if entry["tied"] == "canvas" else None) if "tied" in entry else array
        case "dict":
            return dict(entry["items"])
        case "integer":
            return int(entry["digits"])
    return field_class(kind).from_stored(**entry)


def type_name(value: Any) -> str:
    """Returns a one-word name for a field's type, for manifests and `viewgrain info`."""
    if isinstance(value, np.ndarray | np.generic):
        return "text" if value.dtype.kind in "SU" else value.dtype.name
    return (
        value.KIND if isinstance(value, Field) else "text" if isinstance(value, str) else type(value).__name__.lower()
    )
