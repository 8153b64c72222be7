"""MOVi's converted form: a record for each frame, so that a clip reads only its own.

Rasters keep Kubric's names and values. The first frame's record also holds the video's other features.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.errors import DataError
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.raster import Raster
from viewgrain.core.serialising import deserialise, serialise
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.layouts.blame import DAMAGED, blaming
from viewgrain.grain_sources.layouts.objects.kubric import RARE_RASTERS
from viewgrain.grain_sources.records.converted import ConvertedSource
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import Rewritten

_LENGTH, _OTHERS = "frames_a_video", "other_features"
_reading = threading.Lock()


class ForStorage(Source):
    """The source that conversion writes: the frames of `videos` at `rows`. `source` is that selection of videos."""

    _last: tuple[int, View] | None = None

    def __init__(self, videos: Rewritten, source: Source, rows: Array | None) -> None:
        self._stored, self._source = videos.inner, source
        self._rows = np.arange(len(videos)) if rows is None else rows
        self._length = len(self._video(0)["video"])
        # Corrections are stored as options, and change the fingerprint again when they are applied.
        self.fingerprint = (videos if rows is None else source).fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last": None}

    def __len__(self) -> int:
        return len(self._rows) * self._length

    def name(self, index: int) -> str:
        return f"{self._source.name(index // self._length)}, frame {index % self._length}"

    def describe(self) -> Catalog:
        catalog, length = self._source.catalog, self._length
        splits = {k: [range(s.start * length, s.stop * length) for s in spans] for k, spans in catalog.splits.items()}
        about = {**catalog.about, _LENGTH: length, "corrections": list(catalog.corrections)}
        return Catalog(len(self), splits=splits, about=about)

    def _video(self, number: int) -> View:
        with _reading:  # Several threads ask for one video's frames at once, and should share one read.
            if self._last is None or self._last[0] != number:
                self._last = number, self._stored.read(int(self._rows[number]))
            return self._last[1]

    def read(self, index: int) -> View:
        number, time = divmod(index, self._length)
        video = self._video(number)
        if (length := len(video["video"])) != self._length:
            cause = f"it has {length} frames, and the first video has {self._length}"
            raise DataError(video["video"].origin, cause, "Convert those of each length by themselves.")
        clips = {name: field for name, field in video.items() if isinstance(field, Clip)}
        rasters = {name: clip[time] if name in RARE_RASTERS else _as_zstd(clip[time]) for name, clip in clips.items()}
        others = b"" if time else serialise({name: field for name, field in video.items() if name not in clips})
        return View.of(rasters | {_OTHERS: np.frombuffer(others, np.uint8)})


def _as_zstd(raster: Raster) -> Raster:
    """Re-encodes a raster as zstd, which is larger than PNG but decodes several times faster."""
    return raster.holding(Zstd.encode(raster.samples()))


class Reassembled(Source):
    """The videos of a converted dataset, put together from their frames' records."""

    def __init__(self, stored: ConvertedSource) -> None:
        if not isinstance(length := stored.manifest.about.get(_LENGTH), int) or length < 1 or len(stored) % length:
            raise DataError(stored.folder, *DAMAGED)
        self._stored, self._length = stored, length

    def __len__(self) -> int:
        return len(self._stored) // self._length

    def name(self, index: int) -> str:
        return self._stored.name(range(len(self))[index] * self._length).rpartition(", frame")[0]

    def describe(self) -> Catalog:
        return self._stored.catalog.take(len(self), lambda rows: rows * self._length)

    def read(self, index: int) -> View:
        first = self._stored.read(start := index * self._length)
        with blaming(self._stored.folder, *DAMAGED):
            fields: dict[str, Any] = deserialise(first[_OTHERS].data)
            if fields["metadata/num_frames"].item() != self._length:
                raise ValueError(f"its videos do not have {self._length} frames")
        records = {0: first}
        for name in (name for name in first if name != _OTHERS):
            raster = functools.partial(self._raster, records, start, name)
            fields[name] = Clip(range(self._length), raster, origin=first[name].origin)
        return View.of(fields)

    def _raster(self, records: dict[int, View], start: int, name: str, time: int) -> Any:
        """Reads a frame's record on demand, and keeps it in `records` for the video's other rasters."""
        if time not in records:
            records[time] = self._stored.read(start + time)
        return records[time][name]
