"""Kubric's MOVi: TFDS records of a video each, read without TFDS."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable, warn
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.blame import DAMAGED, blaming
from viewgrain.grain_sources.layouts.columns import tfds
from viewgrain.grain_sources.layouts.columns.items import ArrayRecordItems, Items, TfRecordItems
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.objects import kubric, stored_frames
from viewgrain.grain_sources.records import containers, spool, tf_example, tfrecord
from viewgrain.grain_sources.records.converted import ConvertedSource
from viewgrain.grain_sources.records.packed_rows import PackedRows
from viewgrain.grain_sources.selection import fingerprint_after, joined
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.wrappers import Rewritten

_NAME = "movi"

_REQUIRED_FEATURES = {
    "video",
    "camera/positions",
    "camera/quaternions",
    "metadata/num_frames",
    "metadata/num_instances",
}
_SHAPE = ("num_frames", "height", "width")
_PROBED = 5
_FEW_OBJECTS, _MANY_OBJECTS = 10, 23
_HAS_FEW_OBJECTS = re.compile("movi_[abc]-")


def open_all(given: Sequence[File], *, max_instances: int | None = None) -> Source | None:
    """Opens MOVi's TFDS folders or bare shards. Returns None for any other dataset.

    Args:
        max_instances: The number of object slots. By default it is the published dataset's maximum, and a video with
            more objects is an error. If it is given, the extra objects become background.
    """
    kind = containers.kind_of(given[0])
    if kind not in ("tfds", "tfrecord") or not _is_movi(first := _shard_files(given[0], kind)):
        return None
    listed = {given[0]: first} | {path: _shard_files(path, kind) for path in given[1:]}
    files = [file for own in listed.values() for file in own]
    shards = spool.each(_shard, files)
    lengths = dict(zip(files, map(len, shards), strict=True))
    for folder, own in listed.items() if kind == "tfds" else ():
        if disagreement := tfds.disagreement(folder, {file: lengths[file] for file in own}):
            warn(folder, f"{disagreement}. The shards that are here are read.")
    starts = itertools.accumulate(map(len, shards), initial=0)
    stored = joined(list(map(_Records, shards, starts)), list(map(tfds.split_of, files)))
    has_few = all(_HAS_FEW_OBJECTS.match(os.path.basename(file)) for file in files)
    return Videos(stored, 1 + (_FEW_OBJECTS if has_few else _MANY_OBJECTS), False).with_max_instances(max_instances)


def restore(stored: ConvertedSource, *, max_instances: int | None = None) -> Source:
    about = stored.manifest.about
    slots, drops_objects = about.get("slots"), about.get("drops_objects")
    if not (isinstance(slots, int) and 1 < slots < 256 and isinstance(drops_objects, bool)):
        raise DataError(stored.folder, *DAMAGED)
    videos = Videos(stored_frames.Reassembled(stored), slots, drops_objects)
    videos.fingerprint = stored.fingerprint
    return videos.with_max_instances(max_instances)


def _shard_files(path: File, kind: str) -> list[File]:
    if containers.kind_of(path) != kind:
        raise DataError(path, "it is not the same kind of path as the MOVi files before it", "Open them one at a time.")
    return tfds.shard_files(path) if kind == "tfds" else [path]


def _shard(file: File) -> Items:
    return (ArrayRecordItems if containers.kind_by_name(file) == "arrayrecord" else TfRecordItems)(file, as_bytes=True)


def _refuse_parts(parts: Sequence[Source], where: str) -> None:
    """Refuses to join parts, since only `open_all` gives all videos the same slots and unique ids."""
    remedy = "List MOVi's shards, or the folders that have them at their top, and nothing else."
    raise DataError(where, "MOVi cannot be joined to the other paths as they are given", remedy)


def _is_movi(files: Sequence[File]) -> bool:
    file = next((file for file in files if file.size), files[0])  # A failed download leaves an empty one.
    try:
        shard = None if tfrecord.is_compressed(file) else _shard(file)
        return bool(shard and tf_example.bodies(*shard.record(0)).keys() >= _REQUIRED_FEATURES)
    except DataError:  # The layout that opens it next reports the error.
        return False


class _Records(Rewritten):
    """One shard's videos, as `kubric.Video` takes them."""

    inner: Items

    def __init__(self, shard: Items, first_id: int) -> None:
        super().__init__(shard)
        self._first_id = first_id

    def read(self, index: int) -> View:
        record, where = self.inner.large_record(index)
        bodies = tf_example.bodies(record, where)
        if missing := _REQUIRED_FEATURES - bodies.keys():
            raise DataError(where, f"it lacks {min(missing)!r}, which MOVi has", "Open that dataset by itself.")
        fields: dict[str, Any] = {k: body.values() for k, body in sorted(bodies.items()) if k not in kubric.RASTERS}
        with blaming(where, f"it needs a positive {', '.join(_SHAPE)}", "Pass layout='tfds'."):
            length, height, width = (int(fields[f"metadata/{name}"].item()) for name in _SHAPE)
            if min(length, height, width) < 1 or length > len(record):
                raise ValueError
        for name in (name for name in kubric.RASTERS if name in bodies):
            feature = _RasterFeature(name, bodies[name], (length, height, width, 2), where)
            fields[name] = Clip(range(length), feature.raster, origin=where)
        return View.of(fields | {"image_id": np.int32(self._first_id + index)})


class _RasterFeature:
    """One feature of a record, which is parsed when one of its frames is first read."""

    def __init__(self, name: str, body: tf_example.Body, flow_shape: tuple[int, ...], where: str) -> None:
        self._name, self._body, self._flow_shape, self._where = name, body, flow_shape, where

    def raster(self, time: int) -> Raster:
        read, origin = functools.partial(self._read, time), f"{self._where}, {self._name} {time}"
        return Image(read, exif=False, origin=origin) if self._name == "video" else Mask(read, origin=origin)

    @functools.cached_property
    def _parsed(self) -> PackedRows | list[memoryview]:
        if self._name in kubric.FLOWS:
            return PackedRows(self._body.packed(), self._flow_shape)
        if len(files := self._body.strings()) != self._flow_shape[0]:
            raise Undecodable(f"it is not {self._flow_shape[0]} pictures")
        return files

    def _read(self, time: int) -> bytes | Array:
        try:
            return bytes(frame) if isinstance(frame := self._parsed[time], memoryview) else frame
        except Undecodable as error:
            raise DataError(f"{self._where} ({self._name})", str(error), "Pass layout='tfds'.") from None


class Videos(Rewritten, values.Typing):
    """Stored videos in our conventions, with `slots` for the background and the objects."""

    def __init__(self, stored: Source, slots: int, drops_objects: bool) -> None:
        super().__init__(stored)
        self._slots, self._drops_objects = slots, drops_objects

    def with_max_instances(self, max_instances: int | None) -> Videos:
        if max_instances is None:
            return self
        if not (isinstance(max_instances, int | np.integer) and 0 < max_instances < 255):
            raise ValueError(f"max_instances must be from 1 to 254; got {max_instances!r}.")
        other = Videos(self.inner, int(max_instances) + 1, True)
        is_same = other._slots == self._slots
        other.fingerprint = self.fingerprint if is_same else fingerprint_after(self, b"%d slots" % other._slots)
        return other

    def describe(self) -> Catalog:
        about = {"layout": _NAME, "background_slots": 1, "slots": self._slots, "drops_objects": self._drops_objects}
        return self.inner.catalog.amended(
            about=about | {"converts_ray_depth": True, "usual_features": self._usual_features()},
            columns={"objects": self._counts},
            stored_form=functools.partial(stored_frames.ForStorage, self),
        )

    def _usual_features(self) -> list[str]:
        """Returns the features that most of a few videos have. A bad one is reported by the batch that needs it."""
        found = []
        for index in spread(len(self), _PROBED):
            with contextlib.suppress(DataError):
                found.append(self._video(index).usual_features())
            if len(found) == 2 and found[0] == found[1]:
                break
        return max(found, key=lambda names: (found.count(names), len(names)), default=[])

    def _counts(self, rows: Array) -> Array:
        """Returns each video's number of objects, or -1 for a bad record."""
        counts = np.full(len(rows), -1, np.int32)
        for place, index in enumerate(rows.tolist()):
            with contextlib.suppress(DataError):
                counts[place] = self._video(index).count
        return counts

    def read(self, index: int) -> View:
        return self._video(index).view(self.wanted)

    def _video(self, index: int) -> kubric.Video:
        return kubric.Video(self.inner.read(index), self._slots, self._drops_objects)


LAYOUT = Layout(
    _NAME,
    sign="its records have the features of Kubric's MOVi",
    open_all=open_all,
    check_parts=_refuse_parts,
    restore=restore,
)
