"""DeepMind's multi-object datasets: their files, and what their records hold. No record states a shape."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.records import tf_example

CATER = "cater_with_masks"
CATER_RECORDS = {"train": 39_364, "test": 17_100}
CATER_SHARDS = 100
OUT_OF_DISTRIBUTION = {"empty_room": 4, "six_objects": 10, "identical_color": 10}
"""The slots in each of Objects Room's test files."""

PIXELS = ("image", "mask")


class Feature(NamedTuple):
    encoding: Literal["bytes-each", "blob", "float"]
    shape: tuple[int, ...]
    """The shape after decoding."""
    axes: tuple[int, ...] | None = None
    """The order of those axes in the record, if it differs."""

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(np.float32 if self.encoding == "float" else np.uint8)

    def values(self, stored: bytes | Array | None) -> Array | None:
        """Decodes a value from `tf_example.parse_lazily`. Returns None if it does not fit this feature."""
        if isinstance(stored, bytes):
            stored = tf_example.one_blob(stored) if self.encoding == "blob" else tf_example.bytes_each(stored)
        if stored is None or stored.dtype != self.dtype or stored.size != math.prod(self.shape):
            return None
        if self.axes is None:
            return stored.reshape(self.shape)
        return stored.reshape([self.shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes)).copy()


class Schema(NamedTuple):
    dataset: str
    variant: str | None
    stem: str
    """How the published files' names begin."""
    records: int
    features: Mapping[str, Feature]

    @property
    def title(self) -> str:
        return self.dataset + (f" ({self.variant})" if self.variant else "")

    def decode(self, name: str, stored: bytes | Array | None, where: str) -> Array:
        feature = self.features[name]
        values = feature.values(stored)
        if values is None:
            cause = "it is absent" if stored is None else f"it is not {feature.dtype} {feature.shape}"
            raise DataError(
                f"{where} ({name})",
                f"{cause}, unlike in {self.title}",
                "If the file is another dataset, rename it, or pass layout='tfrecord_items'.",
            )
        return values


def _pixels(slots: int, height: int, width: int, channels: int = 3) -> dict[str, Feature]:
    return {
        "image": Feature("bytes-each", (height, width, channels)),
        "mask": Feature("bytes-each", (slots, height, width, 1)),
    }


def _floats(names: str, *shape: int) -> dict[str, Feature]:
    return dict.fromkeys(names.split(), Feature("float", shape))


def _sprites(variant: str, slots: int, channels: int) -> Schema:
    features = _pixels(slots, 64, 64, channels) | {"mask": Feature("bytes-each", (slots, 64, 64, 1), (1, 2, 0, 3))}
    features |= _floats("x y shape orientation scale visibility", slots) | _floats("color", slots, channels)
    return Schema("multi_dsprites", variant, f"multi_dsprites_{variant}", 1_000_000, features)


# A dataset's first entry is its default variant.
SCHEMAS = (
    _sprites("colored_on_grayscale", 6, 3),
    _sprites("colored_on_colored", 5, 3),
    _sprites("binarized", 4, 1),
    Schema("objects_room", "train", "objects_room_train", 1_000_000, _pixels(7, 64, 64)),
    *(
        Schema("objects_room", variant, f"objects_room_test_{variant}", 922, _pixels(slots, 64, 64))
        for variant, slots in OUT_OF_DISTRIBUTION.items()
    ),
    Schema(
        "clevr_with_masks",
        None,
        "clevr_with_masks_train",
        100_000,
        _pixels(11, 240, 320)
        | _floats("x y z rotation visibility", 11)
        | _floats("pixel_coords", 11, 3)
        | dict.fromkeys(("size", "material", "shape", "color"), Feature("bytes-each", (11,))),
    ),
    Schema(
        "tetrominoes",
        None,
        "tetrominoes_train",
        1_000_000,
        _pixels(4, 35, 35) | _floats("x y shape visibility", 4) | _floats("color", 4, 3),
    ),
    *(
        Schema(
            CATER,
            split,
            f"{CATER}_{split}",
            records,
            {
                "image": Feature("blob", (33, 64, 64, 3)),
                "mask": Feature("blob", (33, 11, 64, 64, 1)),
                "camera_matrix": Feature("float", (33, 4, 4)),
                "object_positions": Feature("float", (33, 11, 3), (1, 0, 2)),
            },
        )
        for split, records in CATER_RECORDS.items()
    ),
)


def named_by(path: str) -> Schema | None:
    """Returns the schema of the dataset that is published under this file's name."""
    stem = re.split(r"\.tfrecords|\.hdf5", os.path.basename(path))[0]
    return next((schema for schema in SCHEMAS if schema.stem == stem), None)


def among(fitting: list[Schema], path: str) -> Schema | None:
    """Picks among the schemas that fit a file's features. If several do, the file's name decides the variant."""
    if len(fitting) < 2:
        return next(iter(fitting), None)
    named = [schema for schema in fitting if str(schema.variant) in os.path.basename(path).lower()]
    return named[0] if len(named) == 1 else fitting[0]._replace(variant=None)


def of_record(record: bytes, path: str) -> Schema | None:
    try:
        stored = tf_example.parse_lazily(record, path)
    except DataError:
        return None
    alike = (schema for schema in SCHEMAS if schema.features.keys() == stored.keys())
    return among([s for s in alike if all(f.values(stored[k]) is not None for k, f in s.features.items())], path)
