"""Writing one shard: atomic, repeatable, and skipped when an earlier run finished it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from viewgrain.conversion import bucket, tfds
from viewgrain.conversion.recode import Recode
from viewgrain.conversion.writers import WRITERS
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.serialising import type_name
from viewgrain.core.view import View
from viewgrain.grain_sources.files import urls
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.records import encoding, manifest, tfds_encoding
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import Source, label_of

T = TypeVar("T")


class Shard(NamedTuple):
    part: Part
    fields: dict[str, str]
    labels: Array
    tfds_schema: tfds_encoding.Schema


@dataclass(frozen=True)
class Job:
    source: Source
    folder: Path
    format: str
    recode: Recode
    bucket: Url | None = None
    """Where finished shards go, if they do not stay in `folder`."""
    is_source_remote: bool = False

    def _each(self, function: Callable[[int], T], records: range) -> Iterator[T]:
        return urls.overlapped(function, records) if self.is_source_remote else map(function, records)

    def write(self, number: int, records: range) -> Shard:
        receipt = self.folder / f"shard-{number:05d}.json"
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
            for index, (view, name, record, stored) in zip(records, self._each(load, records), strict=True):
                inputs.update(record)
                fields.update((key, type_name(value)) for key, value in stored.fields.items())
                labels.append(label_of(view))
                if self.format == "tfds":
                    record, features = tfds_encoding.pack(stored, name)
                    tfds.merge(schema, features, f"record {index} ({name})")
                elif stored is not view:
                    record = encoding.pack(stored, name)
                yield record

        writer, extension = WRITERS[self.format]
        if self.bucket:  # A cluster's worker then needs no shared folder.
            self.folder.mkdir(parents=True, exist_ok=True)
        with temporary_file(self.folder) as temporary:
            writer(str(temporary), packed())
            part = keep(temporary, f"shard-{number:05d}", extension, len(records))
        text = json.dumps([inputs.hexdigest(), dataclasses.asdict(part), fields, labels, schema])
        if self.bucket:
            bucket.move_up(self.folder / part.file, self.bucket)
            bucket.write(bucket.note(self.bucket, receipt.name), text.encode())
        else:
            with temporary_file(self.folder) as temporary:
                temporary.write_text(text)
                temporary.replace(receipt)
        return Shard(part, fields, np.array(labels, np.int32), schema)

    def _input_digest(self) -> xxhash.xxh3_64:
        return xxhash.xxh3_64(f"{manifest.VERSION} {self.format} {self.recode}".encode())

    def _is_whole(self, part: Part) -> bool:
        if self.bucket:  # An object appears whole or not at all.
            return self.bucket.child(part.file).facts.size == part.bytes
        return manifest.checksum_of(str(self.folder / part.file)) == part.checksum

    def _finished(self, receipt: Path, records: range) -> Shard | None:
        """The shard that `receipt` describes, if it is whole and its input has not changed since."""
        try:
            text = bucket.note(self.bucket, receipt.name).read_all() if self.bucket else receipt.read_bytes()
            digest, described, fields, labels, schema = json.loads(text)
            part = Part(**described)
            if part.records != len(records) or not self._is_whole(part):
                return None
        except (FileNotFoundError, ValueError, TypeError, DataError):
            return None
        inputs = self._input_digest()
        for record in self._each(lambda index: encoding.pack(self.source[index], self.source.name(index)), records):
            inputs.update(record)
        return Shard(part, fields, np.array(labels, np.int32), schema) if inputs.hexdigest() == digest else None


@contextlib.contextmanager
def temporary_file(folder: Path) -> Iterator[Path]:
    """A name of its own, since a cluster may run one task twice at once."""
    path = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def keep(temporary: Path, stem: str, extension: str, records: int) -> Part:
    """Gives a complete file its lasting name, once it is on the disk."""
    flush(temporary)
    checksum = manifest.checksum_of(str(temporary))
    part = Part(manifest.part_name(stem, checksum, extension), records, temporary.stat().st_size, checksum)
    temporary.replace(temporary.with_name(part.file))
    return part


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
