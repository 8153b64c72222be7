"""Writes one shard atomically and deterministically, or skips it if an earlier run finished it."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from viewgrain.conversion import tfds
from viewgrain.conversion.destination import Destination, finish_part
from viewgrain.conversion.recode import Recode
from viewgrain.conversion.writers import WRITERS
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.serialising import type_name
from viewgrain.core.view import View
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.retries import Denied
from viewgrain.grain_sources.records import encoding, manifest, tfds_encoding
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import Source, label_of

_T = TypeVar("_T")

_MOST_SHARD_BYTES = 2**29


class Shard(NamedTuple):
    part: Part
    fields: dict[str, str]
    labels: Array
    tfds_schema: tfds_encoding.Schema


def receipt_name(number: int) -> str:
    """Returns the name of the shard's receipt: the file that records that it is finished, and from which input."""
    return f"shard-{number:05d}.json"


def records_per_shard(record_bytes: float, length: int, shards: int, least_bytes: int) -> int:
    """Aims at about `shards` shards. It returns a power of two, so that removing a bad file seldom changes it."""
    shard_bytes = min(max(record_bytes * length / shards, least_bytes), _MOST_SHARD_BYTES)
    return 1 << max(0, math.floor(math.log2(shard_bytes / record_bytes)))


def write_part(destination: Destination, format: str, number: int, records: Iterable[bytes]) -> Part:
    (writer, extension), count = WRITERS[format], itertools.count()
    with destination.temporary() as temporary:
        writer(str(temporary), (record for record, _ in zip(records, count, strict=False)))
        return finish_part(temporary, f"shard-{number:05d}", extension, next(count))


@dataclass(frozen=True)
class Job:
    source: Source
    destination: Destination
    format: str
    recode: Recode
    storage: File | None
    """One of the source's files, if it has any. It decides whether reads are overlapped."""

    def _map(self, function: Callable[[int], _T], records: range) -> Iterator[_T]:
        return self.storage.overlapped(function, records) if self.storage else map(function, records)

    def write(self, number: int, records: range) -> Shard:
        receipt = receipt_name(number)
        if finished := self._finished(receipt, records):
            return finished
        inputs = self._input_digest()
        fields: dict[str, str] = {}
        labels: list[int] = []
        schema: tfds_encoding.Schema = {}

        def load(index: int) -> tuple[View, str, bytes, View]:
            view, name = self.source[index], self.source.name(index)
            return view, name, encoding.pack(view, name), self.recode.apply(view)

        def packed() -> Iterator[bytes]:
            for index, (view, name, record, stored) in zip(records, self._map(load, records), strict=True):
                inputs.update(record)
                fields.update((key, type_name(value)) for key, value in stored.fields.items())
                labels.append(label_of(view))
                if self.format == "tfds":
                    record, features = tfds_encoding.pack(stored, name)
                    tfds.merge(schema, features, f"record {index} ({name})")
                elif stored is not view:
                    record = encoding.pack(stored, name)
                yield record

        part = write_part(self.destination, self.format, number, packed())
        text = json.dumps([inputs.hexdigest(), dataclasses.asdict(part), fields, labels, schema])
        self.destination.accept(part, receipt, text)
        return Shard(part, fields, np.array(labels, np.int32), schema)

    def _input_digest(self) -> xxhash.xxh3_64:
        return xxhash.xxh3_64(f"{manifest.VERSION} {self.format} {self.recode}".encode())

    def _finished(self, receipt: str, records: range) -> Shard | None:
        """Returns the shard that `receipt` describes, if it is intact and its input has not changed since."""
        if not (file := self.destination.receipt(receipt)).is_file():
            return None
        try:
            digest, described, fields, labels, schema = json.loads(paths.read_file(file))
            part = Part(**described)
            if part.records != len(records) or not self.destination.has(part):
                return None
        except (ValueError, TypeError, DataError, Denied):
            return None
        inputs = self._input_digest()
        for record in self._map(lambda index: encoding.pack(self.source[index], self.source.name(index)), records):
            inputs.update(record)
        return Shard(part, fields, np.array(labels, np.int32), schema) if inputs.hexdigest() == digest else None
