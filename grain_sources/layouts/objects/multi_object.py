"""A multi-object dataset as a whole: its files in order, its splits, and its stored form."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.raster import Raster
from viewgrain.core.fields.stack import Stack
from viewgrain.core.serialising import content
from viewgrain.core.splits import found
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts.blame import DAMAGED
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.objects import factors
from viewgrain.grain_sources.layouts.objects.parts import (
    PortFile,
    Records,
    compressed,
    count_objects,
    schema_of_hdf5,
    schema_of_records,
)
from viewgrain.grain_sources.layouts.objects.schemas import CATER, CATER_RECORDS, OUT_OF_DISTRIBUTION, SCHEMAS, Schema
from viewgrain.grain_sources.records import containers, spool
from viewgrain.grain_sources.records.converted import ConvertedSource
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.wrappers import Rewritten

NAME = "multi_object"
"""Also the key of a catalog's `about` that names the dataset."""

_COUNTED_SPLITS, _USUAL_COUNTS = ("train", "test", "val"), (90_000, 5_000, 5_000)
_IS_USUAL = "has_usual_splits"
"""The key in `about` that says that nobody asked for the counted splits. They are then not stored."""
_SCHEMA_OF = {"tfrecord": schema_of_records, "hdf5": schema_of_hdf5}


def _recognised(paths: Sequence[File]) -> dict[File, Schema]:
    """Returns each path's schema, or an empty dict if the first is not a file of a multi-object dataset."""
    schemas: dict[File, Schema] = {}
    for path in paths:
        identify = _SCHEMA_OF.get(containers.kind_of(path))
        schema = identify(path) if identify else None
        first = next(iter(schemas.values()), schema)
        if first is None:
            break
        if schema is None or schema.dataset != first.dataset or (first.dataset == "multi_dsprites" and schema != first):
            names = ", ".join(map(os.path.basename, (paths[0], path)))
            raise DataError(os.path.dirname(path), f"it holds several datasets: {names}", "Give one, or a pattern.")
        schemas[path] = schema
    return schemas


def _official_split(schema: Schema) -> str | None:
    """Returns the split that a file was published as, or None if its records are divided by `ttv`."""
    return schema.variant if schema.dataset == CATER or schema.variant in OUT_OF_DISTRIBUTION else None


def _usual_name(split: str) -> str:
    return found(split, _COUNTED_SPLITS) or split.lower()


def open_all(given: Sequence[File], *, wanted_splits: Sequence[str] | None = None) -> Source | None:
    """Opens the files as one source, training data first. Files that `wanted_splits` do not need are skipped."""
    if not (schemas := _recognised(given)):
        return None
    ranks = {(schema.dataset, schema.variant): rank for rank, schema in enumerate(SCHEMAS)}
    paths = sorted(schemas, key=lambda path: (ranks.get(schemas[path][:2], -1), natural_order(path)))
    wanted = {"train" if name == "val" else name for name in map(_usual_name, wanted_splits or ())}
    if wanted <= {_official_split(schema) for schema in schemas.values()}:
        paths = [path for path in paths if not wanted or _official_split(schemas[path]) in wanted]
    parts: list[Source] = []
    for schema, group in itertools.groupby(paths, schemas.__getitem__):
        # CATER's test records are numbered on from its training records.
        is_continued = (schema.dataset, schema.variant) == (CATER, "test")
        first_id = (sum(map(len, parts)) or CATER_RECORDS["train"]) if is_continued else 0
        count, is_download = 0, False
        for path in _without_gaps(list(group)):
            is_download = containers.kind_of(path) == "tfrecord"
            part = Records(path, schema, first_id + count) if is_download else PortFile(path, schema)
            parts.append(part)
            count += len(part)
        if is_download and count < schema.records and not spool.has_enough():
            warn(path, f"{schema.title} was published with {schema.records:,} records, and {count:,} are here.")
    names = [_official_split(schemas[path]) if len(part) else None for path, part in zip(paths, parts, strict=True)]
    source = Scenes(parts[0] if names == [None] else joined(parts, names))
    return source.amended(about=_about(schemas[paths[0]]))


def _about(schema: Schema) -> dict[str, Any]:
    return {NAME: schema.dataset, "background_slots": 4 if schema.dataset == "objects_room" else 1}


def _without_gaps(paths: list[File]) -> list[File]:
    """Returns `paths`, but raises if a shard is missing, since that would shift every later `image_id`."""
    numbers = [int(match[1]) for path in paths if (match := re.search(r"-(\d+)-of-\d+$", path))]
    if missing := next((a + 1 for a, b in itertools.pairwise(numbers) if b > a + 1), None):
        raise DataError(paths[0], f"shard {missing} is missing from its series", "Run `viewgrain download` again.")
    return paths


class Scenes(Rewritten):
    """Gives a multi-object dataset the same fingerprint, batched reads and stored form in every container."""

    _wanted: frozenset[str] | None = None

    def describe(self) -> Catalog:
        return self.inner.catalog.amended(stored_form=_ForStorage)

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._facts = self._facts  # Measured while every field is there.
        narrow.inner = self.inner.only({*fields, *factors.NEEDED.get(self._facts[0], ())})
        narrow._wanted = frozenset(fields)
        return narrow

    @functools.cached_property
    def _facts(self) -> tuple[str, dict[str, factors.Span]]:
        """The dataset's name, and how the positions of its sprites lie on the picture."""
        dataset = self.catalog.about[NAME]
        return dataset, factors.measured_spans(self.inner) if dataset == "multi_dsprites" else {}

    def read(self, index: int) -> View:
        return factors.following(self.inner.read(index), *self._facts)

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        if (columns := self.inner.read_rows(indices)) is not None:
            return columns
        views = [self.inner.read(index).fields for index in indices.tolist()]
        if any(view.keys() != views[0].keys() for view in views):
            return None
        names = [name for name in views[0] if self._wanted is None or name in self._wanted]
        stacked = {name: _stacked([view[name] for view in views]) for name in names}
        return None if any(column is None for column in stacked.values()) else stacked

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of decoded pixels, which unlike the stored bytes are the same in every container."""
        digest = xxhash.xxh3_64(str(len(self)).encode())
        for index in spread(len(self), 8):
            try:
                fields = {k: f.samples() if isinstance(f, Raster) else f for k, f in self.inner.read(index).items()}
                digest.update(content(View(fields)))
            except DataError:
                digest.update(b"unreadable")
        return digest.hexdigest()


def restore(converted: ConvertedSource) -> Source:
    if not any(_about(schema).items() <= converted.manifest.about.items() for schema in SCHEMAS):
        raise DataError(converted.folder, *DAMAGED)
    source = Scenes(converted)
    source.fingerprint = converted.fingerprint
    return source


def _stacked(fields: Sequence[Any]) -> Array | Stack | None:
    """Stacks one field of several records, or returns None. Pixels stay unread, in case a later step drops them."""
    first = fields[0]
    if not isinstance(first, Raster):
        return np.stack(fields) if all(np.shape(field) == np.shape(first) for field in fields) else None
    shapes = {field.shape if isinstance(field, Stack) else (*field.size, 3) for field in fields}
    if len(shapes) > 1 or any(field.pending for field in fields):
        return None
    blend = not isinstance(first, Stack) or first.blend
    return Stack(lambda: np.stack([field.samples() for field in fields]), (len(fields), *shapes.pop()), blend)


class _ForStorage(Rewritten):
    """The source that conversion writes: it has compressed pictures, and the object counts as a column."""

    def __init__(self, source: Source, rows: Array | None) -> None:
        super().__init__(source)

    def describe(self) -> Catalog:
        return _undivided(self.inner).catalog.amended(columns={"objects": self._counts})

    def _counts(self, rows: Array) -> Array | None:
        listed = self.inner.catalog.column("objects", rows)
        if listed is not None or "visibility" not in self.inner[0]:
            return listed
        return np.array([count_objects(self.inner[row]["visibility"]) for row in rows.tolist()], np.int8)

    def read(self, index: int) -> View:
        return compressed(self.inner.read(index))


def divide(source: Source, names: Sequence[str], ttv: Sequence[int] | None, where: str) -> Source:
    """Returns `source` with the splits in `names`, or with all that it can have if there are none.

    Those that its files do not give are cut by the counts `ttv`.
    """
    source = _undivided(source)
    own, names = source.splits, list(map(_usual_name, names))
    if ttv is not None and not (
        np.shape(ttv) == (3,) and all(isinstance(count, int | np.integer) and count >= 0 for count in ttv)
    ):
        raise ValueError(f"ttv must be three counts of at least 0: train, test and val; got {ttv!r}.")
    if unknown := set(names) - {*_COUNTED_SPLITS, *own}:
        choices = list(dict.fromkeys([*_COUNTED_SPLITS, *own]))
        raise DataError(
            where, f"it has no split {min(unknown)!r}", f"Choose from {choices}, or open that split's file."
        )
    if names and set(names) <= (own.keys() if ttv is None else OUT_OF_DISTRIBUTION.keys()):
        return source
    usual = sum(_USUAL_COUNTS)
    if not names and ttv is None and not (_available(source) >= usual and _starts_the_dataset(source, usual)):
        return source
    if source.catalog.about[NAME] == CATER and own:
        if ttv is None and "val" in names:
            raise DataError(where, "CATER has no official val split", "Take one from train: ttv=(train, test, val).")
        spans = {} if ttv is None else _cater_spans(own, names or list(own), ttv, where)
    elif own.keys() & set(_COUNTED_SPLITS):
        remedy = "Leave ttv out and choose among those, or convert the whole dataset."
        raise DataError(where, f"it was converted from the splits {list(own)}", remedy)
    else:
        spans = _counted_spans(source, _USUAL_COUNTS if ttv is None else ttv, where)
    if empty := [name for name in names if name in spans and not spans[name]]:
        raise ValueError(f"The split {empty[0]!r} is empty with ttv={ttv}, whose order is train, test, val.")
    kept = {name: each for name, each in own.items() if ttv is None or name in OUT_OF_DISTRIBUTION}
    about = {**source.catalog.about, **({} if names or ttv is not None else {_IS_USUAL: True})}
    return source.amended(splits=kept | {name: [span] for name, span in spans.items() if span}, about=about)


def _undivided(source: Source) -> Source:
    """Removes the usual splits, if `divide` added them unasked, so that another `ttv` can apply."""
    if _IS_USUAL not in source.catalog.about:
        return source
    return source.amended(
        splits={name: spans for name, spans in source.splits.items() if name not in _COUNTED_SPLITS},
        about={key: value for key, value in source.catalog.about.items() if key != _IS_USUAL},
    )


def _too_few(where: str, found: int, kind: str, needed: int, ttv: Sequence[int]) -> DataError:
    cause = f"it has {found:,} {kind}, and the counts {tuple(ttv)} for train, test and val need {needed:,}"
    return DataError(where, cause, "Convert more records, pass a smaller ttv=, or leave split= out.")


def _available(source: Source) -> int:
    """Returns the number of records before the first that belongs to a split."""
    return min((span.start for spans in source.splits.values() for span in spans), default=len(source))


def _starts_the_dataset(source: Source, count: int) -> bool:
    """Returns whether the source's first `count` records are the dataset's."""
    try:
        return not count or bool(source[count - 1]["image_id"] == count - 1)
    except DataError:  # The batch that needs this record reports it.
        return True


def _counted_spans(source: Source, ttv: Sequence[int], where: str) -> dict[str, range]:
    if sum(ttv) > (available := _available(source)):
        raise _too_few(where, available, "records to divide", sum(ttv), ttv)
    edges = list(itertools.accumulate(map(int, ttv), initial=0))
    if not _starts_the_dataset(source, edges[-1]):
        raise DataError(where, "its records are not the dataset's first", "Convert the whole dataset, then split it.")
    return dict(zip(_COUNTED_SPLITS, itertools.starmap(range, itertools.pairwise(edges)), strict=True))


def _cater_spans(
    own: Mapping[str, Sequence[range]], names: Sequence[str], ttv: Sequence[int], where: str
) -> dict[str, range]:
    """Cuts CATER by `ttv` within its official splits: val follows train among the official training records."""
    train, test, val = map(int, ttv)
    training, testing = (next(iter(own.get(name, ())), range(0)) for name in CATER_RECORDS)
    if {"train", "val"} & set(names) and train + val > len(training):
        raise _too_few(where, len(training), "official training records", train + val, ttv)
    if "test" in names and test > len(testing):
        raise _too_few(where, len(testing), "official test records", test, ttv)
    return {"train": training[:train], "test": testing[:test], "val": training[train : train + val]}


LAYOUT = Layout(
    NAME,
    sign="its records have a multi-object dataset's features",
    open_all=open_all,
    restore=restore,
    divide=divide,
)
