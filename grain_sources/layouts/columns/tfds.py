"""A dataset that tensorflow-datasets prepared as ArrayRecord or TFRecord."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from viewgrain.core.channels import Channels, channels_last
from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.inference import StatedBoxes, typed_view
from viewgrain.core.text import parse_json
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import is_litter
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns.items import ArrayRecordItems, Items, TfRecordItems
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records import spool
from viewgrain.grain_sources.records.containers import TFDS_INFO
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import Rewritten

_FEATURES, _CLASSES = "features.json", "tensorflow_datasets.core.features."
_METADATA = (".json", ".txt", ".subwords", ".tokens")
_VIDEO_CLASSES = ("video_feature.Video", "sequence_feature.Sequence", "image_feature.Image")
_BY_A_GLOB = "Open the shards by a glob."
_SHARD = re.compile(r"[^-]+-(.+)\.(array_record|tfrecord)-\d+-of-\d+")


def open(folder: File, *, clips: bool = False, channels: Channels = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        clips: Gives the pictures and numbers of an episode's steps as `Clip`s, so that `SampleClip` keeps the same
            steps of each.
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
    """
    files = shard_files(folder)
    is_array_record = _format(files[0]) == "array_record"
    shards: list[Items] = spool.each(ArrayRecordItems if is_array_record else TfRecordItems, files)
    parts: Sequence[Source] = shards
    if cause := disagreement(folder, dict(zip(files, map(len, shards), strict=True))):
        if clips:
            raise DataError(folder, f"{cause}, and clips=True needs the whole dataset", "Copy the folder again.")
        warn(folder, f"{cause}, so the shards are read directly.")
    elif not (is_array_record or clips or importlib.util.find_spec("tensorflow_datasets")):
        warn(folder, "without viewgrain's extra `tfds` the shards are read directly, and tensors are flat.")
    else:
        decoder = _Decoder(folder, clips, channels)
        parts = [_Decoded(shard, decoder) for shard in shards]
    return joined(parts, list(map(split_of, files)))


def shard_files(folder: File) -> list[File]:
    """Returns a folder's shards, split by split. If it has both formats, only the ArrayRecord ones count."""
    files = [folder.child(name) for name in sorted(folder.children()) if _SHARD.fullmatch(name)]
    if not files:
        raise DataError(folder, "it has no ArrayRecord or TFRecord shards", "Prepare it again, or give the shards.")
    files = [file for file in files if _format(file) == "array_record"] or files
    splits = list(dict.fromkeys(map(split_of, files)))
    return sorted(files, key=lambda file: splits.index(split_of(file)))


def split_of(shard: File) -> str | None:
    return match[1] if (match := _SHARD.fullmatch(os.path.basename(shard))) else None


def _format(shard: File) -> str:
    return shard.rpartition(".")[2].partition("-")[0]


def disagreement(folder: File, lengths: Mapping[File, int]) -> str | None:
    """Returns what is wrong with a folder's metadata, if anything, given the length of each of its `shard_files`."""
    data = paths.read_file(folder.child(TFDS_INFO))
    try:
        info = parse_json(data, folder)
        listed = {split["name"]: list(map(int, split.get("shardLengths", ()))) for split in info["splits"]}
        formats = info.get("fileFormat", "tfrecord"), *info.get("alternativeFileFormats", ())
    except (DataError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return f"{TFDS_INFO} cannot be read"
    if _format(next(iter(lengths))) not in formats:
        return f"{TFDS_INFO} gives the format {formats[0]}"
    for name, files in itertools.groupby(lengths, split_of):
        if (found := [lengths[file] for file in files]) != (stated := listed.get(name, [])):
            return f"{name} has {sum(found)} records in {len(found)} shards, not {sum(stated)} in {len(stated)}"
    return None if folder.child(_FEATURES).is_file() else f"{_FEATURES} is absent"


def _import_tfds(folder: str) -> Any:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError:
        raise ImportError(f"Reading {folder} needs tensorflow-datasets. Install viewgrain's extra `tfds`.") from None
    gcs_utils._is_gcs_disabled = True  # There is no public switch, and a local folder needs no network.
    return tfds


def _without_video(feature: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a `Video` in features.json as a sequence of images, since TFDS needs TensorFlow to build a `Video`."""
    video, sequence, image = (_CLASSES + name for name in _VIDEO_CLASSES)
    if feature.get("pythonClassName") == video:
        length, *frame = feature["video"].get("shape", {}).get("dimensions", (-1, -1, -1, 3))
        picture = {"shape": {"dimensions": frame}, "dtype": feature["video"].get("dtype", "uint8")}
        frames = {"feature": {"pythonClassName": image, "image": picture}, "length": length}
        return {"pythonClassName": sequence, "sequence": frames}
    if feature.get("type") == video:  # The form that TFDS wrote before 4.5.
        length, *frame = feature["content"]["shape"]
        picture = {"shape": frame, "dtype": "uint8", "encoding_format": feature["content"]["encoding_format"]}
        return {"type": sequence, "content": {"feature": {"type": image, "content": picture}, "length": length}}
    return feature


class _Decoder:
    """TFDS's own parser, told to leave pictures encoded. Each process builds it from the metadata."""

    def __init__(self, folder: File, clips: bool, channels: Channels) -> None:
        names = [name for name in folder.children() if name.endswith(_METADATA) and not is_litter(name)]
        self._folder, self._metadata = str(folder), {name: paths.read_file(folder.child(name)) for name in names}
        self._clips, self._channels = clips, channels
        self.class_names = tuple(getattr(dict(self._parts[0].items()).get("label"), "names", ()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parts"}

    def _features(self, tfds: Any) -> Any:
        """Parses a local copy of the metadata. Given a remote address, TFDS would look for its own credentials."""
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self._metadata.items():
                if name == _FEATURES:
                    data = json.dumps(parse_json(data, self._folder, object_hook=_without_video)).encode()
                Path(folder, name).write_bytes(data)
            features = tfds.features.FeatureConnector.from_config(folder)
            features.load_metadata(folder, feature_name=None)
        return features

    @functools.cached_property
    def _parts(self) -> tuple[Any, dict[str, Any], dict[str, type[Raster]], dict[str, str], tuple[str, ...]]:
        """The features, their decoders, each picture's type, each box's format, and the prefixes that mean time."""
        tfds = _import_tfds(self._folder)
        pictures: dict[str, type[Raster]] = {}
        boxes: dict[str, str] = {}
        sequences: list[str] = []

        def skipping(features: Any, prefix: str, is_sequence: bool = False, is_episode: bool = False) -> dict[str, Any]:
            decoders: dict[str, Any] = {}
            for name, feature in features.items():
                inner, depth = feature, int(is_sequence)
                while isinstance(inner, tfds.features.Sequence):
                    inner, depth = inner.feature, depth + 1
                if isinstance(inner, tfds.features.FeaturesDict):
                    has_steps = is_episode or isinstance(feature, tfds.features.Dataset)
                    sequences.extend([f"{prefix}{name}/"] * bool(depth))
                    decoders[name] = skipping(inner, f"{prefix}{name}/", depth > 0, has_steps)
                elif isinstance(inner, tfds.features.BBoxFeature):
                    boxes[prefix + name] = getattr(getattr(inner, "bbox_format", None), "value", "REL_YXYX")
                elif isinstance(inner, tfds.features.Image) and inner.np_dtype != np.float32 and depth < 2:
                    decoders[name] = tfds.decode.SkipDecoding()
                    decoders[name].decode_batch_example_np = list  # `SkipDecoding` lacks this method.
                    kind = Mask if isinstance(inner, tfds.features.LabeledImage) else values.raster_type(prefix + name)
                    is_deep = kind is Image and depth and inner.np_dtype != np.uint8  # An `Image` keeps only 8 bits.
                    if self._clips or not is_episode or kind is not Image:
                        pictures[prefix + name] = Mask if is_deep else kind
            return decoders

        try:
            decoders = skipping(features := self._features(tfds), "")
        except Exception as error:  # noqa: BLE001 (TFDS raises many types on bad metadata.)
            raise DataError(self._folder, f"TFDS cannot read features.json ({error})", _BY_A_GLOB) from None
        sequences += [""] * isinstance(features, tfds.features.Sequence)
        videos = [name for name, kind in pictures.items() if kind is Image]
        timed = tuple(prefix for prefix in sequences if any(name.startswith(prefix) for name in videos))
        return features, decoders, pictures, boxes, timed

    def decode(self, record: bytes, where: str, wanted: Collection[str] | None) -> View:
        features, decoders, pictures, boxes, timed = self._parts
        try:
            example = dict(_flat(features.deserialize_example_np(record, decoders=decoders), ""))
        except Exception as error:  # noqa: BLE001 (As above.)
            raise DataError(where, f"the record does not fit features.json ({error})", _BY_A_GLOB) from None
        for name, value in example.items():
            if name in boxes:
                example[name] = _stated(value, boxes[name])
            elif name not in pictures:
                example[name] = values.narrowed(name, channels_last(name, value, where, self._channels))
            elif isinstance(value, bytes):
                example[name] = pictures[name](value, origin=where)
            elif len(value):
                example[name] = Clip(list(value), pictures[name], origin=f"{where}, {name}")
        if self.class_names and np.shape(label := example.get("label", 0)) == () and label < 0:
            del example["label"]  # TFDS's mark for an unlabelled record.
        view = typed_view(values.with_main_image(example), where, wanted)
        # The numbers of each frame become clips too, so that `SampleClip` keeps the same frames of them.
        steps = {k: v for k, v in view.fields.items() if k.startswith(timed) and _are_numbers(v)}
        return view.amended(**{name: Clip(v, np.asarray, origin=f"{where}, {name}") for name, v in steps.items()})


def _are_numbers(steps: Any) -> bool:
    return (
        isinstance(steps, np.ndarray | list)
        and len(steps) > 0
        and isinstance(steps[0], np.ndarray | np.number | np.bool_)
    )


def _stated(stored: Any, form: str) -> Any:
    """Returns a `BBoxFeature`'s values as xyxy. Ragged ones stay as they are."""
    try:
        boxes = np.asarray(stored, np.float32)
        boxes = boxes if boxes.shape[-1:] == (4,) else boxes.reshape(-1, 4)
    except ValueError:
        return stored
    if form.endswith("YXYX"):
        boxes = boxes[..., [1, 0, 3, 2]]
    elif form.endswith("XYWH"):
        boxes = np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)
    return StatedBoxes(boxes, form.startswith("REL"), stored)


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
    """Stacks a feature over an episode's steps. Text, encoded pictures and ragged values stay a list."""
    if isinstance(items[0], str | bytes):
        return [bytes(item) if isinstance(item, bytes) else str(item) for item in items]
    is_even = not isinstance(items[0], list) and len({np.shape(item) for item in items}) == 1
    return np.stack(items) if is_even else items


class _Decoded(Rewritten, values.Typing):
    inner: Items

    def __init__(self, shard: Items, decoder: _Decoder) -> None:
        super().__init__(shard)
        self._decoder = decoder

    def describe(self) -> Catalog:
        return self.inner.catalog.amended(class_names=self._decoder.class_names)

    def read(self, index: int) -> View:
        return self._decoder.decode(*self.inner.record(index), self.wanted)


LAYOUT = Layout("tfds", open=open, sign="it has dataset_info.json beside its shards")
