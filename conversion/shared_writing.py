"""Writes computed records from one or more processes.

They coordinate only through files in the destination, so any of them may die and restart.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from viewgrain.conversion.destination import Destination
from viewgrain.conversion.probe import Probe
from viewgrain.conversion.shards import Shard, receipt_name, write_part
from viewgrain.core.errors import DataError
from viewgrain.core.serialising import type_name
from viewgrain.core.view import View
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.records import encoding, manifest
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import label_of

_log = logging.getLogger("viewgrain")

_LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 5, 60


class Computed(NamedTuple):
    """The outcome of one batch."""

    input: int
    """A hash of everything that its records were made from. Those of several batches are added."""
    records: Iterable[tuple[View, str]]
    bad: list[int]
    """The positions of its bad records."""
    dropped: list[int]
    """The positions of good records that were left out on request."""


class Receipt(NamedTuple):
    shard: Shard
    digest: str
    """A hash of the shard's records, which does not depend on the container."""
    input: int
    bad: list[int]
    dropped: list[int]
    settings: str
    probe: str
    """The name of the file that holds its writer's probe."""


class SharedWriting:
    def __init__(
        self, destination: Destination, format: str, settings: Mapping[str, Any], probe: Probe, shards: int
    ) -> None:
        self.destination, self.format, self.shards = destination, format, shards
        self._settings = xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())
        self._probe, self._has_left_probe = probe, False
        self._alike: set[str] = set()

    @functools.cached_property
    def _packed_probe(self) -> tuple[str, bytes]:
        data = encoding.pack(View.of(dict(self._probe.results)), "probe")
        return f"probe-{data[:8].hex()}", data

    def is_published(self) -> bool:
        return manifest.is_converted(self.destination.target)

    @property
    def share(self) -> range:
        """The numbers of the shards that this process writes."""
        number, total = self.destination.writer
        return range(-(-number * self.shards // total), -(-(number + 1) * self.shards // total))

    def _read(self, number: int) -> Receipt | None:
        if not (file := self.destination.receipt(receipt_name(number))).is_file():
            return None
        try:
            listed = json.loads(paths.read_file(file))
            part, fields, labels = listed["shard"]
            return Receipt(**listed | {"shard": Shard(Part(**part), fields, np.array(labels, np.int32), {})})
        except (ValueError, TypeError, KeyError):  # It is damaged, or of another kind of run.
            return None

    def receipts(self, numbers: Sequence[int]) -> dict[int, Receipt]:
        """Returns the receipts that these shards have. Raises if one is of other settings or another function."""
        read = zip(numbers, self.destination.target.overlapped(self._read, numbers), strict=True)
        receipts = {number: receipt for number, receipt in read if receipt}
        for receipt in receipts.values():
            if receipt.settings != self._settings:
                raise self._refusal("other data or settings")
            if receipt.probe not in self._alike and receipt.probe != self._packed_probe[0]:
                file = self.destination.receipt(receipt.probe)
                if name := self._probe.differing(encoding.unpack(paths.read_file(file), file)[0].fields):
                    raise self._refusal(f"other results for {name!r}")
                self._alike.add(receipt.probe)
        return receipts

    def _refusal(self, what: str) -> DataError:
        remedy = "To start afresh, remove it or pass overwrite=True. Or choose another folder."
        return DataError(self.destination.target, f"it holds unfinished work with {what}", remedy)

    def write(self, number: int, batches: Iterable[Computed]) -> Part:
        fields, labels, digest = dict[str, str](), list[int](), xxhash.xxh3_64()
        about: dict[str, Any] = {"input": 0, "bad": [], "dropped": []}

        def packed() -> Iterator[bytes]:
            for batch in batches:
                for key in about:
                    about[key] += getattr(batch, key)
                for view, name in batch.records:
                    fields.update((key, type_name(value)) for key, value in view.fields.items() if key not in fields)
                    labels.append(label_of(view))
                    digest.update(record := encoding.pack(view, name))
                    yield record

        part = write_part(self.destination, self.format, number, packed())
        if not self._has_left_probe:
            self.destination.leave(*self._packed_probe)
            self._has_left_probe = True
        about |= {"digest": digest.hexdigest(), "settings": self._settings, "probe": self._packed_probe[0]}
        text = json.dumps({"shard": [dataclasses.asdict(part), fields, labels], **about})
        self.destination.accept(part, receipt_name(number), text)
        return part

    def all_receipts(self) -> list[Receipt]:
        """Waits until every host has finished its shards, and returns their receipts."""
        # All are read again after any wait, since a host that restarted meanwhile may have redone some.
        while len(receipts := self.receipts(range(self.shards))) < self.shards:
            for number in sorted(set(range(self.shards)) - receipts.keys()):
                host = number * self.destination.writer.total // self.shards
                next(None for _ in self._polls(host) if self._read(number))
        return list(receipts.values())

    def wait_until_published(self) -> None:
        next(None for _ in self._polls(0) if self.is_published())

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
