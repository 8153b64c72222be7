"""Writing one shard: atomic, repeatable, and skipped when an earlier run finished it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from viewgrain.conversion.recode import Recode
from viewgrain.conversion.writers import WRITERS
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.records import encoding, manifest
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import Source


class Shard(NamedTuple):
    part: Part
    fields: dict[str, str]


@dataclass(frozen=True)
class Job:
    source: Source
    folder: Path
    format: str
    recode: Recode

    def write(self, number: int, records: range) -> Shard:
        receipt = self.folder / f"shard-{number:05d}.json"
        if finished := self._finished(receipt, records):
            return finished
        inputs, fields = self._input_digest(), dict[str, str]()

        def packed() -> Iterator[bytes]:
            for index in records:
                view, name = self.source[index], self.source.name(index)
                inputs.update(record := encoding.pack(view, name))
                stored = self.recode.apply(view)
                fields.update((key, encoding.kind_of(value)) for key, value in stored.items())
                yield record if stored is view else encoding.pack(stored, name)

        writer, extension = WRITERS[self.format]
        with temporary_file(self.folder) as temporary:
            writer(str(temporary), packed())
            part = keep(temporary, f"shard-{number:05d}", extension, len(records))
        with temporary_file(self.folder) as temporary:
            temporary.write_text(json.dumps([inputs.hexdigest(), dataclasses.asdict(part), fields]))
            temporary.replace(receipt)
        return Shard(part, fields)

    def _input_digest(self) -> xxhash.xxh3_64:
        return xxhash.xxh3_64(f"{manifest.VERSION} {self.format} {self.recode}".encode())

    def _finished(self, receipt: Path, records: range) -> Shard | None:
        """The shard that `receipt` describes, if it is whole and its input has not changed since."""
        try:
            digest, described, fields = json.loads(receipt.read_text())
            part = Part(**described)
            if part.records != len(records) or manifest.checksum_of(str(self.folder / part.file)) != part.checksum:
                return None
        except (FileNotFoundError, ValueError, TypeError, DataError):
            return None
        inputs = self._input_digest()
        for index in records:
            inputs.update(encoding.pack(self.source[index], self.source.name(index)))
        return Shard(part, fields) if inputs.hexdigest() == digest else None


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
