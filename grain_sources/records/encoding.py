"""A view as bytes: the record format of converted datasets, described in docs/conversion.md."""

from __future__ import annotations

from typing import Any

import msgpack
import numpy as np
import xxhash

from viewgrain.core.camera import Camera
from viewgrain.core.errors import DataError
from viewgrain.core.fields import Boxes, Points
from viewgrain.core.image import Image
from viewgrain.core.raster import Depth, Mask, Raster
from viewgrain.core.stacks import Stack
from viewgrain.core.view import View
from viewgrain.core.warp import Warp

_KIND = "$"
_CHECKSUM_BYTES = 8


def pack(view: View, name: str) -> bytes:
    try:
        body = _serialise([name, _escaped(view._fields)])
    except TypeError as error:
        raise TypeError(f"Record {name}: {error}") from None
    return xxhash.xxh3_64_digest(body) + body


def _escaped(value: Any) -> Any:
    """A dict that happens to have our key for the kind is stored as a list of pairs."""
    if type(value) is dict:
        escaped = {key: _escaped(item) for key, item in value.items()}
        return {_KIND: "dict", "items": list(escaped.items())} if _KIND in value else escaped
    return list(map(_escaped, value)) if isinstance(value, list | tuple) else value


def content(view: View) -> bytes:
    """Bytes that are equal for equal views."""
    return _serialise(sorted(view._fields.items()))


def _serialise(value: Any) -> bytes:
    # Strict, or np.float64 would pass for a float and come back as one.
    packed: bytes = msgpack.packb(value, default=_describe, strict_types=True, unicode_errors="surrogateescape")
    return packed


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        little = np.asarray(value, value.dtype.newbyteorder("<"))
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_KIND: "array", "dtype": little.dtype.str, "shape": shape, "data": little.tobytes()}
    if isinstance(value, Raster):
        return {_KIND: value.KIND} | _raster_arguments(value)
    if isinstance(value, Camera):
        lens = {} if value.distortion is None else {"distortion": value.distortion}
        return {
            _KIND: "camera",
            "K": value.K,
            "world_from_camera": value.world_from_camera,
            "size": value.size,
        } | lens
    if isinstance(value, Boxes):
        return {_KIND: "boxes", "xyxy": value.xyxy}
    if isinstance(value, Points):
        return {_KIND: "points", "xy": value.xy}
    if type(value) is int:  # Over 64 bits.
        return {_KIND: "integer", "digits": str(value)}
    if isinstance(value, tuple):
        return list(value)
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        return _describe(np.asarray(value))
    raise TypeError(f"A field of type {type(value).__name__} cannot be stored. Use arrays, numbers or text.")


def _raster_arguments(raster: Raster) -> dict[str, Any]:
    if raster._is_only_mirrored:
        return _raster_arguments(raster._with(_pending=None)) | {"mirrored": raster.size}
    if isinstance(raster, Stack):
        return {"data": raster.compressed(), "shape": raster.shape, "blend": raster._blend}
    if raster._pending:  # Stored as it would be seen, since other geometry has no stored form.
        return {"data": raster.render(raster.size, [raster.size])[0]}
    if isinstance(raster, Image):
        return {"data": raster.data, "background": raster.background, "exif": raster.exif}
    if isinstance(raster, Depth):
        return {"data": raster.data, "scale": raster.scale} | ({"channel": raster._channel} if raster._channel else {})
    return {"data": raster.data}


def is_packed(record: bytes) -> bool:
    return xxhash.xxh3_64_digest(memoryview(record)[_CHECKSUM_BYTES:]) == record[:_CHECKSUM_BYTES]


def unpack(record: bytes, where: str) -> tuple[View, str]:
    """The view in `record`, and its name."""
    body = memoryview(record)[_CHECKSUM_BYTES:]
    if not is_packed(record):
        raise DataError(where, "the record fails its checksum", "Copy or convert the dataset again.")
    try:
        name, fields = msgpack.unpackb(body, object_hook=_build, unicode_errors="surrogateescape", strict_map_key=False)
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(where, f"the record is not in viewgrain's format ({error})", "Convert it again.") from None
    for field in fields.values():
        if isinstance(field, Raster):
            field._origin, field._stored.trusted = f"{where}, {name}", True
    return View._of(fields, None), name


def _build(entry: dict[str, Any]) -> Any:
    kind = entry.pop(_KIND, None)
    if kind is None:
        return entry
    if kind == "array":
        values = np.frombuffer(entry["data"], entry["dtype"])
        return values[0] if entry["shape"] is None else values.reshape(entry["shape"])
    if entry.get("background"):
        entry["background"] = tuple(entry["background"])
    mirrored = entry.pop("mirrored", None)
    field = _KINDS[kind](**entry)
    return field.warped(Warp.mirror(tuple(mirrored))) if mirrored else field


_KINDS: dict[str, Any] = {
    "dict": lambda items: dict(items),
    "integer": lambda digits: int(digits),
    "image": Image,
    "depth": Depth,
    "mask": Mask,
    "stack": Stack,
    "camera": Camera,
    "boxes": Boxes,
    "points": Points,
}


def kind_of(value: Any) -> str:
    """A field's type in a word, for manifests and `viewgrain info`."""
    if isinstance(value, np.ndarray | np.generic):
        return "text" if value.dtype.kind in "SU" else value.dtype.name
    if isinstance(value, Raster):
        return value.KIND
    return "text" if isinstance(value, str) else type(value).__name__.lower()
