"""Writes computed records from one or more processes.

They coordinate only through files in the destination, so any of them may die and restart.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from viewgrain.conversion.destination import Destination
from viewgrain.conversion.shards import Shard, receipt_name, write_part
from viewgrain.core.arrays import Array, is_float
from viewgrain.core.errors import DataError
from viewgrain.core.serialising import type_name
from viewgrain.core.view import View
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.layouts.precomputed import MADE_BY
from viewgrain.grain_sources.records import encoding, manifest
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import label_of, spread

_log = logging.getLogger("viewgrain")

_PROBED_VALUES, _TOLERANCE, _AGREEING = 64, 0.02, 0.9
_LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 5, 60


@dataclasses.dataclass(frozen=True)
class Identity:
    """Identifies a computation, by its settings and by the function's results on a few batches."""

    settings: Mapping[str, Any]
    results: Mapping[str, Array]

    @functools.cached_property
    def stored(self) -> dict[str, Any]:
        kinds = {name: (array.dtype.name, array.shape) for name, array in self.results.items()}
        digest = xxhash.xxh3_64_hexdigest(json.dumps([self.settings, kinds], sort_keys=True).encode())
        return {"settings": digest, "values": {name: _probe(array) for name, array in self.results.items()}}

    def matches(self, other: Mapping[str, Any]) -> bool:
        """Compares with an earlier run's `stored`. Floats have a tolerance, since accelerators' rounding may vary."""
        if self.stored["settings"] != other.get("settings"):
            return False
        for name, (places, values) in other["values"].items():
            ours = np.nan_to_num(self.results[name].ravel()[places].astype(float))
            share = _TOLERANCE if is_float(self.results[name].dtype) else 0
            if places and np.isclose(ours, values, share, share * np.quantile(np.abs(values), 0.25)).mean() < _AGREEING:
                return False
        return True


def _probe(array: Array) -> tuple[list[int], list[float]]:
    """Returns some flat indices and their values. It skips the commonest value: padding agrees for any function."""
    values = np.nan_to_num(array.ravel().astype(np.float32 if array.itemsize < 4 else float))
    distinct, counts = np.unique(values, return_counts=True)
    places = np.flatnonzero(values != distinct[counts.argmax()]) if len(distinct) > 1 else np.arange(len(values))
    places = places[spread(len(places), _PROBED_VALUES)]
    return places.tolist(), values[places].tolist()


class Receipt(NamedTuple):
    shard: Shard
    digest: str
    """A hash of the shard's records, which does not depend on the container."""
    skipped: list[int]


@dataclasses.dataclass(frozen=True)
class SharedWriting:
    destination: Destination
    format: str
    identity: Identity
    shards: int
    overwrite: bool

    def is_published(self) -> bool:
        """Returns whether the destination holds the finished result of this same computation."""
        target = self.destination.target.at(self.destination.target)
        return manifest.is_converted(target) and self.identity.matches(manifest.read(target).about.get(MADE_BY, {}))

    def is_needed(self) -> bool:
        target = self.destination.target
        if self.overwrite or not manifest.is_converted(target):
            return True
        if not self.is_published():
            cause = "a dataset is already here, from other data, settings or results"
            raise DataError(target, cause, "Choose another folder, or pass overwrite=True to replace it.")
        _log.warning("%s already has these results, and is left as it is. overwrite=True computes them again.", target)
        return False

    @property
    def share(self) -> range:
        """The numbers of the shards that this process writes."""
        number, total = self.destination.writer
        return range(-(-number * self.shards // total), -(-(number + 1) * self.shards // total))

    def receipt(self, number: int) -> Receipt | None:
        if not (file := self.destination.receipt(receipt_name(number))).is_file():
            return None
        try:
            made_by, part, fields, labels, digest, skipped = json.loads(paths.read_file(file))
            if self.identity.matches(made_by):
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
        """Writes shard `number`. Each record is (position, view, name), and a view of None is skipped."""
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

        part = write_part(self.destination, self.format, number, packed())
        text = json.dumps([self.identity.stored, dataclasses.asdict(part), fields, labels, digest.hexdigest(), skipped])
        self.destination.accept(part, receipt_name(number), text)

    def all_receipts(self) -> list[Receipt]:
        """Waits until every host has finished its shards, and returns their receipts."""
        receipts = []
        for number in range(self.shards):
            host = number * self.destination.writer.total // self.shards
            for _ in self._polls(host):
                if receipt := self.receipt(number):
                    receipts.append(receipt)
                    break
        return receipts

    def wait_until_published(self) -> None:
        for _ in self._polls(0):
            if self.is_published():
                return

    def _polls(self, host: int) -> Iterator[None]:
        """Yields forever, with growing pauses. After a minute it logs which host is being waited for."""
        began, has_warned = time.monotonic(), False
        while True:
            yield
            waited = time.monotonic() - began
            if waited > _QUIET_SECONDS and not has_warned:
                has_warned = True
                _log.warning(
                    "Waiting for host %d to write %s. If it has stopped, start it again.", host, self.destination.target
                )
            time.sleep(min(0.05 + waited / 10, _LONGEST_PAUSE_SECONDS))
