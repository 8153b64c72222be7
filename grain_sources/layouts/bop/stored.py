"""A BOP dataset's converted form: a record for each frame, and tables for the annotations and meshes."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.errors import DataError
from viewgrain.core.fields.mask import Mask
from viewgrain.core.text import parse_json
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.layouts.bop.tables import (
    DETECTION,
    INSTANCE_FILES,
    RECORD,
    Chosen,
    Dataset,
    InstanceFile,
    Pixels,
    instance_rows,
)
from viewgrain.grain_sources.records.converted import ConvertedSource
from viewgrain.grain_sources.source import Source

_ROWS = ("frames", "instances", "records", "detections", "segments", "lenses")


class ForStorage(Source):
    """The source that conversion writes: the frames of the records at `indices`.

    If `indices` is None, frames without records are kept too, so that other detections can be used with them later.
    """

    def __init__(
        self,
        dataset: Dataset,
        chosen: Chosen,
        image_types: Mapping[str, str],
        source: Source,
        indices: Array | None,
    ) -> None:
        self._dataset, self._image_types = dataset, image_types
        self._about: dict[str, Any] = {"layout": "bop"}
        if corrections := source.catalog.corrections:  # The frames are stored as they are.
            self._about |= {"corrections": list(corrections)}
        self._chosen = chosen if indices is None else chosen._replace(records=chosen.records[indices])
        self._numbers = np.asarray(chosen.frames if indices is None else np.unique(self._chosen.records["frame"]))

    def __len__(self) -> int:
        return len(self._numbers)

    def name(self, index: int) -> str:
        return self._dataset.name(int(self._numbers[index]))

    def describe(self) -> Catalog:
        return Catalog(len(self), splits=self._dataset.spans(self._numbers), about=self._about, tables=self._tables)

    def read(self, index: int) -> View:
        frame = int(self._numbers[index])
        pixels, files = self._dataset.pixels(frame), {}
        for place in range(self._dataset.frames["count"][frame]):
            for kind in INSTANCE_FILES:
                if file := pixels.file(kind, place):
                    # A mask as zstd is as small as its PNG, and decodes many times faster.
                    data = file[0]() if kind == "xyz" else Zstd.encode(Mask(file[0], origin=file[1]).samples())
                    files[f"{kind} {place}"] = data
        return View(
            {} if pixels.depth is None else {"depth": pixels.depth},
            image=pixels.image,
            size=np.array(pixels.size or pixels.image.size, np.int32),
            picture_digest=self._dataset.picture_digest(frame),
            instance_files=np.frombuffer(msgpack.packb(files), np.uint8),
        )

    def _tables(self) -> Mapping[str, bytes]:
        dataset, chosen = self._dataset, self._chosen
        frames, records = dataset.frames[self._numbers], chosen.records.copy()
        instances, firsts = dataset.instances[instance_rows(frames)], np.cumsum(frames["count"]) - frames["count"]
        shifts, frames["first"] = frames["first"] - firsts, firsts
        records["frame"] = np.searchsorted(self._numbers, records["frame"])
        if chosen.detections is None:
            records["row"] -= shifts[records["frame"]]
        lenses = None if dataset.lenses is None else dataset.lenses[self._numbers]
        rows = zip(_ROWS, (frames, instances, records, chosen.detections, chosen.segments, lenses), strict=True)
        tables = {name: table.tobytes() for name, table in rows if table is not None}
        for number in sorted({*chosen.objects, *np.unique(instances["object"]).tolist()}):  # With occluders.
            if read := dataset.ply(number)[0]:
                tables[f"mesh_{number}"] = read()
        if targets := dataset.targets():
            tables["targets"] = targets[0]
        facts = {
            **dataset.facts,
            "objects": chosen.objects,
            "image_types": self._image_types,
            "frames_fingerprint": self.fingerprint,
            "tables": list(tables),
        }
        return tables | {"facts": json.dumps(facts).encode()}


class Stored(Dataset):
    """A converted dataset."""

    def __init__(self, stored: ConvertedSource) -> None:
        self.path, self._stored, self._listed = stored.folder, stored, stored.manifest.tables
        self.facts = parse_json(stored.table("facts"), stored.folder)
        # Detections come with segments. Without the other tables, the records would be read as something else.
        needed = _ROWS[: 5 if self._listed.keys() & {"detections", "segments"} else 3]
        if absent := {*needed, *self.facts.get("tables", ())} - self._listed.keys():
            raise DataError(self.path, f"its manifest lists no table {min(absent)!r}", "Copy or convert it again.")
        self.index = index_cache.cached(
            f"bop tables {self.path}",
            repr(self._listed),
            lambda: {name: np.frombuffer(stored.table(name), np.uint8) for name in _ROWS if name in self._listed},
        )

    @property
    def converted(self) -> Chosen:
        detections = self.index["detections"].view(DETECTION) if "detections" in self.index else None
        records, segments = self.index["records"].view(RECORD), self.index.get("segments")
        return Chosen(records, self.facts["objects"], detections, segments)

    def pixels(self, frame: int) -> Pixels:
        fields = self._stored.read(frame).fields
        image, files, (height, width) = (
            fields["image"],
            msgpack.unpackb(fields["instance_files"]),
            fields["size"].tolist(),
        )
        size = None if image.size == (height, width) else (height, width)
        return Pixels(image, fields.get("depth"), functools.partial(_instance_file, files, image.origin), size)

    def picture_digest(self, frame: int) -> str:
        """Returns the original picture's digest, unless the conversion was lossy."""
        try:
            fields = self._stored.read(frame).fields
        except DataError:
            return "unreadable"
        is_lossless = self._stored.manifest.fingerprint == self.facts["frames_fingerprint"]
        return str(fields["picture_digest"]) if is_lossless else super().picture_digest(frame)

    def ply(self, number: int) -> tuple[Callable[[], bytes] | None, str]:
        name = f"mesh_{number}"
        read = functools.partial(self._stored.table, name) if name in self._listed else None
        return read, f"{self.path}: the mesh of object {number}"

    def targets(self) -> tuple[bytes, str] | None:
        return (self._stored.table("targets"), self.path) if "targets" in self._listed else None

    @property
    def storage(self) -> Catalog:
        return self._stored.catalog


def _instance_file(files: Mapping[str, bytes], where: str, kind: str, place: int) -> InstanceFile | None:
    data = files.get(f"{kind} {place}")
    return None if data is None else (functools.partial(bytes, data), f"{where}, {kind} {place}")
