"""Computed records, written by one process or several. They meet only in the destination, so any may die and return."""

from __future__ import annotations

import dataclasses
import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from viewgrain.conversion.destination import Destination
from viewgrain.conversion.shards import Shard, receipt_name, written
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.serialising import type_name
from viewgrain.core.view import View
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.layouts.precomputed import MADE_BY
from viewgrain.grain_sources.records import encoding, manifest
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import label_of, spread

_log = logging.getLogger("viewgrain")

_PROBED_VALUES, _TOLERANCE, _AGREEING_SHARE = 32, 0.02, 0.9
_LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 5, 60


def signature(settings: Mapping[str, Any], first: Mapping[str, Array]) -> dict[str, Any]:
    """What tells one computation from another. Of the function, only its first result can be known."""
    kinds = {name: (array.dtype.name, array.shape) for name, array in first.items()}
    values = {name: array.ravel()[spread(array.size, _PROBED_VALUES)].astype(float) for name, array in first.items()}
    digest = xxhash.xxh3_64_hexdigest(json.dumps([settings, kinds], sort_keys=True).encode())
    return {"settings": digest, "values": {name: np.nan_to_num(each).tolist() for name, each in values.items()}}


def _is_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Accelerators need not round alike on every run."""

    def agrees(ours: list[float], theirs: list[float]) -> bool:
        is_close = np.isclose(ours, theirs, 0, _TOLERANCE * np.abs(ours).mean()) if ours else np.ones(1)
        return bool(is_close.mean() >= _AGREEING_SHARE)

    return one["settings"] == other.get("settings") and all(
        agrees(v, other["values"][k]) for k, v in one["values"].items()
    )


class Receipt(NamedTuple):
    shard: Shard
    digest: str
    """Of its records, whatever the container."""
    skipped: list[int]


@dataclasses.dataclass(frozen=True)
class SharedWriting:
    destination: Destination
    format: str
    made_by: Mapping[str, Any]
    shards: int
    overwrite: bool

    def is_published(self) -> bool:
        """Whether the destination has the finished result of this very computation."""
        target = self.destination.target.at(self.destination.target)
        return manifest.is_converted(target) and _is_alike(self.made_by, manifest.read(target).about.get(MADE_BY, {}))

    @property
    def share(self) -> range:
        number, among = self.destination.writer
        return range(-(-number * self.shards // among), -(-(number + 1) * self.shards // among))

    def receipt(self, number: int) -> Receipt | None:
        if not (file := self.destination.receipt(receipt_name(number))).is_file():
            return None
        try:
            made_by, part, fields, labels, digest, skipped = json.loads(paths.read_file(file))
            if _is_alike(self.made_by, made_by):
                return Receipt(Shard(Part(**part), fields, np.array(labels, np.int32), {}), digest, skipped)
        except (ValueError, TypeError):  # It is damaged, or `vg.convert` left it.
            return None
        if self.overwrite:
            return None
        cause = "it holds unfinished work with other data, settings or results"
        raise DataError(self.destination.target, cause, "Remove it, or choose another folder.")

    def unfinished(self) -> list[int]:
        receipts = zip(self.share, self.destination.target.overlapped(self.receipt, self.share), strict=True)
        return [number for number, done in receipts if not (done and self.destination.has(done.shard.part))]

    def write(self, number: int, records: Iterable[tuple[int, View | None, str]]) -> None:
        """Each record is its position, its fields or None to skip it, and its name."""
        fields, labels, skipped, digest = dict[str, str](), list[int](), list[int](), xxhash.xxh3_64()

        def packed() -> Iterator[bytes]:
            for position, view, name in records:
                if view is None:
                    skipped.append(position)
                    continue
                fields.update((key, type_name(value)) for key, value in view.fields.items() if key not in fields)
                labels.append(label_of(view))
                digest.update(record := encoding.pack(view, name))
                yield record

        part = written(self.destination, self.format, number, packed())
        text = json.dumps([self.made_by, dataclasses.asdict(part), fields, labels, digest.hexdigest(), skipped])
        self.destination.accept(part, receipt_name(number), text)

    def all_receipts(self) -> list[Receipt]:
        receipts = []
        for number in range(self.shards):
            host = number * self.destination.writer.among // self.shards
            for _ in self._waiting(host):
                if receipt := self.receipt(number):
                    receipts.append(receipt)
                    break
        return receipts

    def wait_until_published(self) -> None:
        for _ in self._waiting(0):
            if self.is_published():
                return

    def _waiting(self, host: int) -> Iterator[None]:
        began, has_spoken = time.monotonic(), False
        while True:
            yield
            waited = time.monotonic() - began
            if waited > _QUIET_SECONDS and not has_spoken:
                has_spoken = True
                _log.warning(
                    "Waiting for host %d to write %s. If it has stopped, start it again.", host, self.destination.target
                )
            time.sleep(min(0.05 + waited / 10, _LONGEST_PAUSE_SECONDS))
