"""Turns a user's own record, a dict of files, arrays or Pillow images, into a view."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
import PIL.Image

from viewgrain.core.channels import channels_last
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.inference import may_be_typed, raster_type, typed_again
from viewgrain.core.names import Role, is_map, role
from viewgrain.core.view import View

_FILES = bytes, bytearray, memoryview, str, os.PathLike, PIL.Image.Image
_PICTURE_PATH = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?|p[bgp]m|gif|avif|exr|flo)$", re.IGNORECASE)
_UNTYPED = np.ndarray, bytes, list, dict
_UNDECODED = {"bytes", "path"}  # How Hugging Face's `datasets` holds a file.


def view_of(record: Mapping[str, Any], where: str = "") -> View:
    """Returns a record with its `image` typed, and its masks, depth, flow and boxes typed by their names.

    A view is returned as it is, unless its `image` is still an array or bytes. Text in a view is no path.
    """
    if is_typed(record):
        return record
    where = where or place_of(record)
    fields = _with_files(record, where)
    if _are_pixels(image := fields.get("image")):
        fields["image"] = raster_of(Image, image, where)
    return typed_again(View(fields), where)


def is_typed(record: object) -> TypeGuard[View]:
    return isinstance(record, View) and type(record.fields.get("image")) not in _UNTYPED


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
        first = value[0] if isinstance(value, list | tuple) and value else value
        if is_file(first) if name == "image" else _is_picture(name, first):
            fields[name] = raster_of(Flow if role(name) is Role.FLOW else raster_type(name), value, where)
        elif may_be_typed(name) and hasattr(value, "ndim") and not isinstance(value, np.generic | np.ndarray):
            fields[name] = np.asarray(value)
    return fields


def _is_picture(name: str, value: Any) -> bool:
    """Plain bytes are left to `typed_again`, which goes by their name and header."""
    if _is_undecoded(value):  # It could also be sound or video.
        return is_encoded_picture(value["bytes"]) if value["bytes"] else bool(_PICTURE_PATH.search(value["path"] or ""))
    if isinstance(value, str | os.PathLike):  # `mask_path` and `file_name` only say where something came from.
        return is_map(name) and bool(_PICTURE_PATH.search(os.fspath(value)))
    return isinstance(value, PIL.Image.Image) or (is_map(name) and isinstance(value, bytearray | memoryview))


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
