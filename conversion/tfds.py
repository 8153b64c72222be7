"""The names and metadata by which `tfds.builder_from_directory` reads our shards. TFDS is not needed to write them."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.records.tfds_encoding import Schema

METADATA_FILES = _INFO, _FEATURES, _CLASS_NAMES = "dataset_info.json", "features.json", "label.labels.txt"

_CLASSES = "tensorflow_datasets.core.features."
_OTHER_FORMAT = "Convert to another format."


def merge(schema: Schema, other: Schema, where: str) -> None:
    """Widens `schema` to cover `other`. An axis whose length varies becomes -1."""
    for name, feature in other.items():
        known = schema.setdefault(name, dict(feature))
        ours, theirs = known.get("shape", []), feature.get("shape", [])
        if (known["kind"], known.get("dtype"), len(ours)) != (feature["kind"], feature.get("dtype"), len(theirs)):
            raise DataError(where, f"the type of {name!r} varies, which TFDS cannot hold", _OTHER_FORMAT)
        known["shape"] = [a if a == b else -1 for a, b in zip(ours, theirs, strict=True)]
        if known["kind"] == "tensor" and known["shape"].count(-1) > 1:
            raise DataError(where, f"{name!r} varies along several axes, which TFDS cannot hold", _OTHER_FORMAT)


def describe(
    shards: Sequence[Part], splits: Sequence[str], schema: Schema, class_names: Sequence[str]
) -> tuple[list[Part], dict[str, str]]:
    """Returns the shards renamed as TFDS expects, and the text of each metadata file. `splits` has one per shard."""
    renamed, listed = list(shards), []
    for split in dict.fromkeys(splits):
        numbers = [number for number, other in enumerate(splits) if other == split]
        name = re.sub(r"\W", "_", split, flags=re.ASCII)
        digest = xxhash.xxh3_64_hexdigest("".join(shards[number].checksum for number in numbers).encode())
        for position, number in enumerate(numbers):
            file = f"viewgrain-{name}-{digest}.array_record-{position:05d}-of-{len(numbers):05d}"
            renamed[number] = dataclasses.replace(shards[number], file=file)
        listed.append(
            {
                "name": name,
                "filepathTemplate": "{DATASET}-{SPLIT}-" + digest + ".{FILEFORMAT}-{SHARD_X_OF_Y}",
                "shardLengths": [str(shards[number].records) for number in numbers],
                "numBytes": str(sum(shards[number].bytes for number in numbers)),
            }
        )
    features = {name: _feature(name, feature, len(class_names)) for name, feature in schema.items()}
    documents = {
        _INFO: {"name": "viewgrain", "version": "1.0.0", "fileFormat": "array_record", "splits": listed},
        _FEATURES: {"pythonClassName": _CLASSES + "features_dict.FeaturesDict", "featuresDict": {"features": features}},
    }
    texts = {file: json.dumps(document, indent=1) + "\n" for file, document in documents.items()}
    return renamed, texts | ({_CLASS_NAMES: "\n".join(class_names) + "\n"} if class_names else {})


def _feature(name: str, feature: Mapping[str, Any], classes: int) -> dict[str, Any]:
    kind, shape = feature["kind"], feature.get("shape", [])
    if kind == "image":
        content = {"dtype": "uint8", "shape": {"dimensions": ["-1", "-1", "3"]}}
        return {"pythonClassName": _CLASSES + "image_feature.Image", "image": content}
    if kind == "text":
        return {"pythonClassName": _CLASSES + "text_feature.Text", "text": {}}
    if name == "label" and kind == "scalar" and classes:
        return {
            "pythonClassName": _CLASSES + "class_label_feature.ClassLabel",
            "classLabel": {"numClasses": str(classes)},
        }
    dimensions = [str(side) for side in ([-1, -1, *shape[2:]] if kind == "raster" else shape)]
    content = {
        "dtype": feature["dtype"],
        "shape": {"dimensions": dimensions},
        "encoding": "none" if kind == "scalar" else "bytes",
    }
    return {"pythonClassName": _CLASSES + "tensor_feature.Tensor", "tensor": content}
