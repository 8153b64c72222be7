"""The manifest: the versioned JSON file that describes a converted dataset."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from viewgrain.core import kinds
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_JSON_BYTES
from viewgrain.core.serialising import escaped
from viewgrain.core.text import parse_json
from viewgrain.grain_sources.files.file import File

FILE = "manifest.json"
VERSION = 1
UNFINISHED = ".unfinished"
"""The folder in which a conversion keeps its work until it writes the manifest."""

_FORMAT = "viewgrain"
_ABOUT: dict[str, type] = {"layout": str, "corrections": list, "holdout": int, "precomputed": list, "made_by": dict}
_OWN_FILE = re.compile(
    r"(labels|groups|frames|poses|objects|column_\w+|table_\w+|shard-\d+|viewgrain-\w+)-[0-9a-f]{16}\.[\w-]+", re.ASCII
)


@dataclass(frozen=True)
class Part:
    """A file of the dataset."""

    file: str
    records: int
    bytes: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    container: str
    records: int
    fingerprint: str
    fields: dict[str, str]
    class_names: list[str]
    group_names: list[str]
    splits: dict[str, list[list[int]]]
    columns: dict[str, Part]
    shards: list[Part]
    tables: dict[str, Part] = dataclasses.field(default_factory=dict)
    about: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def parts(self) -> list[Part]:
        return [*self.shards, *self.columns.values(), *self.tables.values()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | kinds.for_other_processes()

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": VERSION} | dataclasses.asdict(self), indent=1) + "\n"


def is_converted(folder: File) -> bool:
    """Returns whether `folder` has a viewgrain manifest, even a damaged one."""
    path = folder.child(FILE)
    if not path.is_file():
        return False
    return f'"{_FORMAT}"'.encode() in path.head(2**20) or any(map(is_own_file, folder.children()))


def part_name(stem: str, checksum: str, extension: str) -> str:
    """Returns a file name with the checksum in it, so that a new dataset never alters a file of the one it replaces."""
    return f"{stem}-{checksum}.{extension}"


def column_stem(name: str) -> str:
    is_usual = name in ("labels", "groups", "frames", "poses", "objects")
    return name if is_usual else "column_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def is_own_file(name: str) -> bool:
    return _OWN_FILE.fullmatch(name) is not None


def read(folder: File) -> Manifest:
    path = folder.child(FILE)
    if path.size > MAX_JSON_BYTES or (data := path.head(MAX_JSON_BYTES)).startswith(b"\x1f"):
        raise _damaged(path, f"it is compressed, or over the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        document: dict[str, Any] = parse_json(data, path)
    except DataError as error:
        raise _damaged(path, error.cause) from None
    try:
        if document["format"] != _FORMAT:
            raise ValueError("it is another program's")
        if document["version"] > VERSION:
            raise DataError(
                path,
                f"the dataset has format version {document['version']}, and this viewgrain reads up to {VERSION}",
                "Upgrade viewgrain.",
            )
        document = {"group_names": [], "tables": {}} | document | {"about": dict(document.get("about", {}))}
        document["shards"] = [Part(**part) for part in document["shards"]]
        for kind in ("columns", "tables"):
            document[kind] = {name: Part(**part) for name, part in document[kind].items()}
        manifest = Manifest(**{field.name: document[field.name] for field in dataclasses.fields(Manifest)})
        _check(manifest)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, f"no {error}" if isinstance(error, KeyError) else str(error)) from None
    kinds.require_classes(manifest.fields.values(), folder)
    return manifest


def _damaged(path: File, detail: str) -> DataError:
    return DataError(path, f"the manifest is damaged ({detail})", "Copy or convert the dataset again.")


def _check(manifest: Manifest) -> None:
    for part in manifest.parts:
        if os.path.basename(part.file) != part.file or not part.file.isprintable():
            raise ValueError(f"{part.file!r} is not a file in its folder")
        if not (type(part.records) is type(part.bytes) is int and part.records >= 0):
            raise ValueError(f"the counts of {part.file!r} are not whole numbers")
    if any(shard.records > shard.bytes for shard in manifest.shards):  # Sizes are checked, so this bounds memory.
        raise ValueError("a shard has more records than bytes")
    counts = {
        sum(shard.records for shard in manifest.shards),
        *(c.records for c in manifest.columns.values()),
    }
    if counts != {manifest.records} or type(manifest.records) is not int:
        raise ValueError("its counts disagree")
    for start, stop in (span for spans in manifest.splits.values() for span in spans):
        if not 0 <= range(start, stop).start <= stop <= manifest.records:
            raise ValueError("a split is out of range")
    if not (type(manifest.class_names) is type(manifest.group_names) is list):
        raise ValueError("its names are not lists")
    texts = manifest.container, manifest.fingerprint, *manifest.fields.values()
    if not all(isinstance(text, str) for text in (*texts, *manifest.class_names, *manifest.group_names)):
        raise ValueError("a name is not text")
    escaped(manifest.about)  # It raises if the nesting is over the limit.
    if odd := [key for key, kind in _ABOUT.items() if not isinstance(manifest.about.get(key, kind()), kind)]:
        raise ValueError(f"{odd[0]!r} has the wrong type")
