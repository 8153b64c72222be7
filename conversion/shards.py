"""Writes one shard deterministically, and describes it in a receipt."""

from __future__ import annotations

import array
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import xxhash

from viewgrain.conversion.destination import Destination
from viewgrain.conversion.writers import WRITERS
from viewgrain.core.errors import DataError
from viewgrain.core.serialising import type_name
from viewgrain.core.text import parse_json
from viewgrain.core.view import View
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.records.tfds_encoding import Schema
from viewgrain.grain_sources.source import label_of

_MOST_SHARD_BYTES = 2**29


@dataclass
class Receipt:
    """What a finished shard holds, and what it was made from. Whatever makes the records fills in the first four."""

    input: int = 0
    """The sum of hashes that cover all of the shard's input, and its positions."""
    probe: str = ""
    """The file that identifies the function that computed the records, if one did."""
    bad: list[int] = field(default_factory=list)
    """The positions of bad records that were left out."""
    tfds_schema: Schema = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)
    labels: array.array[int] = field(default_factory=lambda: array.array("i"))
    sizes: array.array[int] = field(default_factory=lambda: array.array("i"))
    """Each record's height and then its width, if whatever makes the records notes them."""
    digest: str = ""
    """A hash of the records, which does not depend on the container."""
    part: Part = field(default_factory=lambda: Part("", 0, 0, ""))

    def to_json(self) -> bytes:
        return _with_checksum(json.dumps(dataclasses.asdict(self), default=list).encode())


def _with_checksum(text: bytes) -> bytes:
    return b'["%s", %s]' % (xxhash.xxh3_64_hexdigest(text).encode(), text)


def read_receipt(file: File) -> Receipt | None:
    """Returns None if the file is gone, damaged or of another release. Its shard is then written again."""
    try:
        data = retrying(paths.read_file, file)
        if data != _with_checksum(text := data.partition(b" ")[2][:-1]):
            return None
        listed = parse_json(text, file)
        numbers = {"labels": array.array("i", listed["labels"]), "sizes": array.array("i", listed.get("sizes", ()))}
        return Receipt(**listed | numbers | {"part": Part(**listed["part"])})
    except (DataError, KeyError, TypeError):
        return None


def records_per_shard(record_bytes: float, length: int, shards: int, least_bytes: int) -> int:
    """Aims at about `shards` shards. It returns a power of two, so that removing a bad file seldom changes it."""
    shard_bytes = min(max(record_bytes * length / shards, least_bytes), _MOST_SHARD_BYTES)
    return 1 << max(0, math.floor(math.log2(shard_bytes / record_bytes)))


def write_shard(
    destination: Destination, format: str, number: int, records: Iterable[tuple[View, bytes]], receipt: Receipt
) -> Receipt:
    """Stages a shard of `records`, each a view and its packed form. Returns `receipt`, completed."""
    (writer, extension), digest = WRITERS[format], xxhash.xxh3_64()

    def noted() -> Iterator[bytes]:
        for view, record in records:
            receipt.fields.update((key, type_name(value)) for key, value in view.fields.items())
            receipt.labels.append(label_of(view))
            digest.update(record)
            yield record

    with destination.temporary() as temporary:
        writer(str(temporary), noted())
        receipt.part = destination.stage(temporary, f"shard-{number:05d}", extension, len(receipt.labels))
    receipt.digest = digest.hexdigest()
    return receipt
