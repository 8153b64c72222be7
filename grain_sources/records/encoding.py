"""The record format of converted datasets: a checksum, then a view's name and fields."""

from __future__ import annotations

import xxhash

from viewgrain.core.errors import DataError
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.raster import Raster
from viewgrain.core.kinds import UnknownKind
from viewgrain.core.nesting import typed_in
from viewgrain.core.serialising import deserialise, escaped, serialise
from viewgrain.core.view import View

_CHECKSUM_BYTES = 8


def pack(view: View, name: str) -> bytes:
    try:
        body = serialise([name, escaped(dict(view.fields))])
    except TypeError as error:
        raise TypeError(f"Record {name}: {error}") from None
    return xxhash.xxh3_64_digest(body) + body


def is_packed(record: bytes) -> bool:
    """Returns whether `record` starts with the right checksum, as the output of `pack` does."""
    return xxhash.xxh3_64_digest(memoryview(record)[_CHECKSUM_BYTES:]) == record[:_CHECKSUM_BYTES]


def unpack(record: bytes, where: str, is_proved: bool = True) -> tuple[View, str]:
    """Returns the view in `record` and its name. `is_proved` means its images were test-decoded before packing."""
    if not is_packed(record):
        raise DataError(where, "the record fails its checksum", "Copy or convert the dataset again.")
    try:
        name, fields = deserialise(memoryview(record)[_CHECKSUM_BYTES:])
        if not (isinstance(name, str) and isinstance(fields, dict)):
            raise TypeError("it is not a name and fields")
    except UnknownKind as error:
        raise error.at(where) from None
    except (ValueError, TypeError) as error:
        raise DataError(where, f"the record is not in viewgrain's format ({error})", "Convert it again.") from None
    origin = f"{where}, {name}"
    for field in typed_in(fields.values()):
        if isinstance(field, Clip | Instances):
            field.origin = origin
        for frame in field if isinstance(field, Clip) else (field,):
            if isinstance(frame, Raster):
                frame.origin, frame.stored.trusted = origin, is_proved
    return View.of(fields), name
