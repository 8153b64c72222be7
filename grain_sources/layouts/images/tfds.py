"""A dataset that tensorflow-datasets prepared as ArrayRecord or TFRecord."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from viewgrain.core.errors import DataError, warn
from viewgrain.core.limits import MAX_JSON_BYTES
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import is_litter
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.images.items import ArrayRecordItems, Items, TfRecordItems, narrowed
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records import spool
from viewgrain.grain_sources.records.containers import TFDS_INFO
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import CatalogSource
from viewgrain.grain_sources.wrappers import Rewritten

_METADATA = (".json", ".txt", ".subwords", ".tokens")
_SHARD = re.compile(r"[^-]+-(.+)\.(array_record|tfrecord)-\d+-of-\d+")


def open(folder: File) -> CatalogSource:
    matches = [match for name in sorted(folder.children()) if (match := _SHARD.fullmatch(name))]
    if not matches:
        raise DataError(folder, "it has no ArrayRecord or TFRecord shards", "Prepare it again, or give the shards.")
    format = "array_record" if any(match[2] == "array_record" for match in matches) else "tfrecord"
    opener = ArrayRecordItems if format == "array_record" else TfRecordItems
    shards: dict[str, list[Items]] = {}
    matches = [match for match in matches if match[2] == format]
    for match, shard in zip(matches, spool.each(opener, [folder.child(m[0]) for m in matches]), strict=True):
        shards.setdefault(match[1], []).append(shard)
    parts: list[CatalogSource] = [shard for split in shards.values() for shard in split]
    if disagreement := _disagreement(folder, format, shards):
        warn(folder, f"{disagreement}, so the shards are read directly.")
    elif format == "tfrecord" and not importlib.util.find_spec("tensorflow_datasets"):
        warn(folder, "without viewgrain's extra `tfds` the shards are read directly, and tensors are flat.")
    else:
        decoder = _Decoder(folder)
        parts = [_Decoded(shard, decoder) for split in shards.values() for shard in split]
    return joined(parts, [name for name, split in shards.items() for _ in split])


def _disagreement(folder: File, format: str, shards: Mapping[str, list[Items]]) -> str | None:
    try:
        info = json.loads(folder.child(TFDS_INFO).head(MAX_JSON_BYTES))
        listed = {split["name"]: list(map(int, split.get("shardLengths", ()))) for split in info["splits"]}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return f"{TFDS_INFO} cannot be read"
    if format not in (info.get("fileFormat", "tfrecord"), *info.get("alternativeFileFormats", ())):
        return f"{TFDS_INFO} gives the format {info.get('fileFormat')}"
    for name, files in shards.items():
        if (lengths := list(map(len, files))) != (stated := listed.get(name, [])):
            return f"{name} has {sum(lengths)} records in {len(lengths)} shards, not {sum(stated)} in {len(stated)}"
    return None if folder.child("features.json").is_file() else "features.json is absent"


def _import_tfds(folder: str) -> Any:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError:
        raise ImportError(f"Reading {folder} needs tensorflow-datasets. Install viewgrain's extra `tfds`.") from None
    gcs_utils._is_gcs_disabled = True  # There is no public switch, and a local folder needs no network.
    return tfds


class _Decoder:
    """TFDS's own parser, told to leave pictures encoded. Each process builds it from the metadata."""

    def __init__(self, folder: File) -> None:
        names = [name for name in folder.children() if name.endswith(_METADATA) and not is_litter(name)]
        self._folder, self._metadata = str(folder), {name: paths.read_file(folder.child(name)) for name in names}
        self.class_names = tuple(getattr(dict(self._parts[0].items()).get("label"), "names", ()))

    def __getstate__(self) -> dict[str, Any]:
        return {"_folder": self._folder, "_metadata": self._metadata, "class_names": self.class_names}

    @contextlib.contextmanager
    def _local_folder(self) -> Iterator[str]:
        """Given an address, TFDS would look for credentials of its own."""
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self._metadata.items():
                Path(folder, name).write_bytes(data)
            yield folder

    @functools.cached_property
    def _parts(self) -> tuple[Any, dict[str, Any], set[str]]:
        tfds = _import_tfds(self._folder)
        pictures: set[str] = set()

        def skipping(features: Any, prefix: str) -> dict[str, Any]:
            decoders = {}
            for name, feature in features.items():
                if isinstance(feature, tfds.features.FeaturesDict):
                    decoders[name] = skipping(feature, f"{prefix}{name}/")
                elif isinstance(feature, tfds.features.Dataset) and hasattr(feature.feature, "items"):
                    decoders[name] = skipping(feature.feature, f"{prefix}{name}/")
                elif isinstance(feature, tfds.features.Image) and feature.np_dtype != np.float32:
                    decoders[name] = tfds.decode.SkipDecoding()
                    pictures.add(prefix + name)
            return decoders

        try:
            with self._local_folder() as folder:
                features = tfds.features.FeatureConnector.from_config(folder)
                features.load_metadata(folder, feature_name=None)
            return features, skipping(features, ""), pictures
        except Exception as error:  # noqa: BLE001 (TFDS raises many types on bad metadata.)
            raise DataError(
                self._folder, f"TFDS cannot read features.json ({error})", "Open the shards by a glob."
            ) from None

    def decode(self, record: bytes, where: str) -> View:
        features, decoders, pictures = self._parts
        try:
            example = dict(_flat(features.deserialize_example_np(record, decoders=decoders), ""))
        except Exception as error:  # noqa: BLE001 (As above.)
            raise DataError(
                where, f"the record does not fit features.json ({error})", "Open the shards by a glob."
            ) from None
        lone = {name for name in pictures & example.keys() if not isinstance(example[name], list)}
        fields = {n: values.raster(n, v, where) if n in lone else narrowed(n, v) for n, v in example.items()}
        return View(values.with_main_image(fields))


def _flat(example: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in example.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}/")
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes | list):  # An episode's steps.
            steps = [dict(_flat({name: step}, prefix)) for step in value]
            yield from ((key, _over_steps([step[key] for step in steps])) for key in (steps[0] if steps else ()))
        else:
            yield prefix + name, value


def _over_steps(items: list[Any]) -> Any:
    """Numbers of one shape as an array. Text and encoded pictures as a list."""
    if isinstance(items[0], str | bytes):
        return [bytes(item) if isinstance(item, bytes) else str(item) for item in items]
    is_even = not isinstance(items[0], list) and len({np.shape(item) for item in items}) == 1
    return np.stack(items) if is_even else items


class _Decoded(Rewritten):
    inner: Items

    def __init__(self, shard: Items, decoder: _Decoder) -> None:
        super().__init__(shard)
        self._decoder = decoder

    def describe(self) -> Catalog:
        return self.inner.catalog.amended(class_names=self._decoder.class_names)

    def read(self, index: int) -> View:
        return self._decoder.decode(*self.inner.record(index))


LAYOUT = Layout("tfds", open=open, container="tfds", sign="it has dataset_info.json beside its shards")
