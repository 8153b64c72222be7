"""A view as a `tf.Example` that TFDS reads, and that we read back with nothing lost.

Each field becomes ordinary features. One more, which TFDS ignores, holds the view in our own record
format with its pictures and arrays emptied, since those are in the other features already.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np

from viewgrain.core.camera import Camera
from viewgrain.core.errors import DataError
from viewgrain.core.fields import Boxes, Points
from viewgrain.core.image import Image
from viewgrain.core.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.records import encoding, tf_example

FEATURE = "_viewgrain"

Schema = dict[str, dict[str, Any]]
"""Each feature's `kind` (image, text, scalar, tensor or raster), `dtype` and `shape`."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biuf"


def _exported(name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, Image):
        data = value.data
        yield name, "image", data if isinstance(data, bytes) else imagecodecs.png_encode(np.ascontiguousarray(data))
    elif isinstance(value, Raster):
        yield name, "raster", value._samples()
    elif isinstance(value, Camera):
        yield f"{name}_K", "tensor", value.K
        yield f"{name}_world_from_camera", "tensor", value.world_from_camera
    elif isinstance(value, Boxes | Points):
        yield name, "tensor", value.xyxy if isinstance(value, Boxes) else value.xy
    elif _is_tensor(value):
        yield name, "tensor", value
    elif isinstance(value, str | bytes):
        yield name, "text", value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
    elif isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        yield name, "scalar", np.asarray(value)
    else:
        yield name, "text", json.dumps(value, default=lambda other: np.asarray(other).tolist()).encode()


def pack(view: View, name: str) -> tuple[bytes, Schema]:
    features: dict[str, Any] = {}
    schema: Schema = {}
    emptied = dict(view)
    for field, value in view.items():
        for key, kind, data in _exported(field, value):
            schema[key] = {"kind": kind}
            if isinstance(data, np.ndarray):
                schema[key] |= {"dtype": data.dtype.name, "shape": list(data.shape)}
            if kind == "raster":  # TFDS's form for a tensor with several axes of any length.
                features[f"{key}/shape"], key = np.array(data.shape), f"{key}/value"
            features[key] = (
                np.asarray(data, data.dtype.newbyteorder("<")).tobytes() if kind in ("tensor", "raster") else data
            )
            # An array with no rows keeps the dtype and the shape.
            if isinstance(value, Raster):
                emptied[field] = value._holding(b"" if kind == "image" else np.empty((0, *data.shape), data.dtype))
            elif _is_tensor(value):
                emptied[field] = np.empty((0, *data.shape), data.dtype)
    return tf_example.serialise(features | {FEATURE: encoding.pack(View._of(emptied, None), name)}), schema


def unpack(record: bytes, where: str) -> tuple[View, str]:
    features: Any = tf_example.parse(record, where)
    try:
        view, name = encoding.unpack(features[FEATURE][0], where)
        fields = dict(view)
        for key, value in view.items():
            if isinstance(value, Image):
                fields[key] = value._holding(features[key][0])
            elif isinstance(value, Raster):
                fields[key] = value._holding(_filled(value.data, features[f"{key}/value"][0]))
            elif _is_tensor(value):
                fields[key] = _filled(value, features[key][0])
    except (KeyError, IndexError, ValueError) as error:
        raise DataError(where, f"the record lacks a part ({error})", "Convert the dataset again.") from None
    return View._of(fields, None), name


def _filled(empty: Any, data: bytes) -> Any:
    return np.frombuffer(data, empty.dtype).reshape(empty.shape[1:])
