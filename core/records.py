"""Turns a user's own record, a dict of files, arrays or Pillow images, into a view."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
import PIL.Image

from viewgrain.core.channels import channels_last
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.inference import raster_type, typed_again
from viewgrain.core.names import Role, is_map, role
from viewgrain.core.view import View

_FILES = bytes, bytearray, memoryview, str, os.PathLike, PIL.Image.Image
_EXTENSION = re.compile(r"\.[a-z]\w{1,3}$", re.IGNORECASE)
_UNDECODED = {"bytes", "path"}  # How Hugging Face's `datasets` holds a file.


def view_of(record: Mapping[str, Any], where: str = "") -> View:
    """Returns a record with its `image` typed, and its masks, depth, flow and boxes typed by their names.

    A view is returned as it is, unless its `image` is still an array or a file's bytes.
    """
    if is_typed(record):
        return record
    where = where or place_of(record)
    fields = _with_files(record, where)
    if _are_pixels(image := fields.get("image")):
        fields["image"] = raster_of(Image, image, where)
    return typed_again(View(fields), where)


def is_typed(record: object) -> TypeGuard[View]:
    return isinstance(record, View) and type(record.fields.get("image")) not in (np.ndarray, bytes)


def with_files_typed(record: Mapping[str, Any], where: str) -> View:
    """Like `view_of`, but an `image` that is an array stays plain, as conversion stores it."""
    if isinstance(record, View):
        return record
    return View(_with_files(record, where)) if _are_pixels(record.get("image")) else view_of(record, where)


def raster_of(kind: type[Raster], value: Any, where: str) -> Field:
    """Returns `value` as a field of this kind, or as a clip of them if it is a list of files or an array of frames."""
    if isinstance(value, Field):
        return value
    if isinstance(value, list | tuple) and value and is_file(value[0]):
        return Clip([raster_of(kind, frame, where) for frame in value], kind, origin=where)
    if _is_undecoded(value):
        value = value["bytes"] or value["path"]
    if not (isinstance(value, _FILES) or callable(value) or value is None):
        value = np.asarray(value)
        if value.ndim == 1 and value.dtype == np.uint8:
            value = value.tobytes()
        elif kind is Image and (value := channels_last("image", value, where)).ndim == 4:
            return Clip(value, origin=where)
    return kind(value, origin="" if isinstance(value, str | os.PathLike) else where)


def _with_files(record: Mapping[str, Any], where: str) -> dict[str, Any]:
    fields = dict(record.fields if isinstance(record, View) else record)
    for name, value in fields.items():
        if name == "image":
            is_picture = is_file(value[0] if isinstance(value, list | tuple) and value else value)
        elif isinstance(value, str | os.PathLike):  # `mask_path` and `file_name` only say where something came from.
            is_picture = is_map(name) and bool(_EXTENSION.search(os.fspath(value)))
        else:  # Bytes are left to `typed_again`, which looks at their header.
            is_named = is_map(name) and is_file(value) and type(value) is not bytes
            is_picture = is_named or isinstance(value, PIL.Image.Image)
        if is_picture:
            fields[name] = raster_of(Flow if role(name) is Role.FLOW else raster_type(name), value, where)
    return fields


def is_file(value: Any) -> bool:
    return isinstance(value, _FILES) or _is_undecoded(value)


def _is_undecoded(value: Any) -> bool:
    return type(value) is dict and value.keys() == _UNDECODED


def _are_pixels(value: Any) -> bool:
    """Floats are not: they may be normalised, or a latent."""
    is_array = hasattr(value, "__array__") and not isinstance(value, Field)
    return is_array and np.asarray(value).dtype in (np.uint8, np.uint16) and 0 < np.ndim(value) < 5


def place_of(record: Mapping[str, Any]) -> str:
    return f"record {record['index']}" if isinstance(record.get("index"), int | np.integer) else "a record"
