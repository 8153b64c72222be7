"""Encodes a view as a `tf.Example` that TFDS can read, and that viewgrain reads back losslessly.

Each field becomes ordinary features. One extra feature, which TFDS ignores, holds the view in viewgrain's own record
format, without the images and arrays that the other features already hold.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np

from viewgrain.core.arrays import is_real
from viewgrain.core.codecs import Pixels
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.png import Png
from viewgrain.core.errors import DataError
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.fields.stack import Stack
from viewgrain.core.nesting import items_of, typed_in
from viewgrain.core.tied import Tied, tied
from viewgrain.core.view import View
from viewgrain.grain_sources.records import encoding, tf_example

FEATURE = "_viewgrain"

Schema = dict[str, dict[str, Any]]
"""Each feature's `kind` (image, text, scalar, tensor or raster), `dtype` and `shape`."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and is_real(value.dtype)


def _is_shared(raster: Raster) -> bool:
    """Returns whether one copy serves both TFDS and viewgrain. TFDS ignores flips, and misreads alpha and 16 bits."""
    if raster.pending or not isinstance(raster, Image):
        return not (raster.pending or isinstance(raster, Stack))
    picture = raster.picture()
    if raster.exif and picture.orientation != 1:
        return False
    if isinstance(picture, Jpeg):
        return True
    samples = raster.samples()
    return isinstance(picture, Png | Pixels) and samples.dtype == np.uint8 and samples.shape[2:] in ((), (3,))


def _as_json(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else np.asarray(value).tolist()


def _exported(name: str, value: Any, is_shared: bool) -> Iterator[tuple[str, str, Any]]:
    """Yields the key, kind and data of each TFDS feature for one field."""
    if isinstance(value, Raster) and not is_shared:
        shown = value.unscaled().whole()
        shown = shown if isinstance(value, Image) else shown.astype(value.samples().dtype)
        yield (
            (name, "image", bytes(imagecodecs.png_encode(shown)))
            if isinstance(value, Image)
            else (name, "raster", shown)
        )
    elif isinstance(value, Image):
        data = value.data
        yield (
            name,
            "image",
            data if isinstance(data, bytes) else bytes(imagecodecs.png_encode(np.ascontiguousarray(data))),
        )
    elif isinstance(value, Raster):
        yield name, "raster", value.samples()
    elif isinstance(value, Field):
        yield from ((key, "tensor", array) for key, array in value.tensors(name).items())
    elif typed_in([value]):
        for key, item in items_of(value):
            yield from _exported(f"{name}_{key}", item, False)
    elif _is_tensor(value):
        yield name, "tensor", value
    elif isinstance(value, str | bytes):
        yield name, "text", value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
    elif isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        yield name, "scalar", np.asarray(value)
    else:
        yield name, "text", json.dumps(value, default=_as_json).encode()


def pack(view: View, name: str) -> tuple[bytes, Schema]:
    features: dict[str, Any] = {}
    schema: Schema = {}
    emptied = dict(view.fields)
    for field, value in view.items():
        is_shared = isinstance(value, Raster) and _is_shared(value)
        for key, kind, data in _exported(field, value, is_shared):
            schema[key] = {"kind": kind}
            if isinstance(data, np.ndarray):
                schema[key] |= {"dtype": data.dtype.name, "shape": list(data.shape)}
            if kind == "raster":  # TFDS's form for a tensor with several axes of any length.
                features[f"{key}/shape"], key = np.array(data.shape), f"{key}/value"
            features[key] = (
                np.asarray(data, data.dtype.newbyteorder("<")).tobytes() if kind in ("tensor", "raster") else data
            )
            # An array with no rows keeps the dtype and the shape.
            if is_shared and kind == "image":  # Its settings may depend on the file that it loses here.
                emptied[field] = value.replace(**value.settings()).holding(b"")
            elif is_shared:
                emptied[field] = value.holding(np.empty((0, *data.shape), data.dtype))
            elif _is_tensor(value):
                empty = np.empty((0, *data.shape), data.dtype)
                emptied[field] = tied(empty, value.follow) if type(value) is Tied else empty
    return tf_example.serialise(features | {FEATURE: encoding.pack(View.of(emptied), name)}), schema


def unpack(record: bytes, where: str) -> tuple[View, str]:
    features: Any = tf_example.parse(record, where)
    try:
        view, name = encoding.unpack(features[FEATURE][0], where)
        fields = dict(view.fields)
        for key, value in view.fields.items():
            if isinstance(value, Raster) and len(value.data):
                continue
            if isinstance(value, Image):
                fields[key] = value.holding(features[key][0])
            elif isinstance(value, Raster):
                fields[key] = value.holding(_filled(value.data, features[f"{key}/value"][0]))
            elif _is_tensor(value):
                filled = _filled(value, features[key][0])
                fields[key] = tied(filled, value.follow) if type(value) is Tied else filled
    except (KeyError, IndexError, ValueError) as error:
        raise DataError(where, f"the record lacks a part ({error})", "Convert the dataset again.") from None
    return View.of(fields), name


def _filled(empty: Any, data: bytes) -> Any:
    return np.frombuffer(data, empty.dtype).reshape(empty.shape[1:])
