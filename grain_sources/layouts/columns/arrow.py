"""Parquet and Arrow files, as Hugging Face's `datasets` downloads, caches and saves them."""

from __future__ import annotations

import bisect
import copy
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels, channels_last
from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.image import Image
from viewgrain.core.inference import may_be_typed, typed_view
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog, spans_of
from viewgrain.grain_sources.diagnostics import Diagnostics
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import PICTURES, natural_order
from viewgrain.grain_sources.layouts import masks, values
from viewgrain.grain_sources.layouts.annotations.listing import are_splits
from viewgrain.grain_sources.layouts.columns import arrow_columns, hub_names
from viewgrain.grain_sources.layouts.columns.arrow_columns import Meaning
from viewgrain.grain_sources.layouts.columns.columns import Options
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.records import arrow_files, row_groups
from viewgrain.grain_sources.records.arrow_files import GroupedFile
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import Source, label_field
from viewgrain.grain_sources.stores.store import Store

_ENDINGS = ".parquet", ".arrow", ".feather"
_TABLES = Marker(r".*\.(parquet|arrow|feather)", *_ENDINGS)
_BY_ROW_GROUP = "It is read by row group. To shuffle much of it, use vg.shard_local."
_ILLUSTRATIONS = 32  # A dataset's card may show some pictures.


def detect(store: Store) -> bool | Fit:
    """Accepts a folder of tables. If pictures lie beside them, the tables more likely describe those."""
    if store.kind != "directory" or not (tables := _TABLES.first(store)):
        return False
    if hub_names.SPLITS in store.names or (hub_names.STATE in store.names and tables[0].endswith(".arrow")):
        return Fit(Evidence.DECLARED, "save_to_disk lists its Arrow files")
    pictures = int(store.names.ending_with(PICTURES).sum())
    fits = not pictures or (pictures <= _ILLUSTRATIONS and any(map(hub_names.is_shard, tables)))
    return fits and Fit(Evidence.STRUCTURE, LAYOUT.sign)


def open(subject: Store | File, *, columns: Mapping[str, str] | None = None, channels: Channels = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        columns: `{field: column}` to read, if not all, or if the choice of `image` and `label` is wrong.
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
    """
    if isinstance(subject, File):
        return _joined([subject], [os.path.basename(subject)], Options(columns, channels))
    tables = sorted((match[0] for match in _TABLES.every(subject)), key=natural_order)
    if subject.kind != "directory" or not (names := hub_names.counted(subject, tables)):
        raise DataError(subject.path, "it is no folder of Parquet or Arrow files", "Extract it, or leave layout= out.")
    is_saved = hub_names.SPLITS in subject.names
    if len(several := sorted({folder for folder, _ in hub_names.places(names, is_saved)})) > 1:
        raise DataError(subject.path, f"it holds several configurations: {several[:6]}", "Give the folder of one.")
    account = {"": names, "caches, and files of an earlier save": sorted({*tables} - {*names})}
    positions = {reason: subject.in_top(list(map(subject.position, each))) for reason, each in account.items()}
    files = [subject.origin.at(subject.where(name)) for name in names]
    # A partition with one value is a lone folder, which detection has already entered.
    within = [subject.top.names[at] for at in positions[""].tolist()] if "=" in subject.path and not is_saved else names
    source = _joined(files, within, Options(columns, channels), is_saved)
    doubts = tuple(hub_names.doubts(names))
    return source.amended(files=functools.partial(dict, positions), diagnostics=Diagnostics(doubts))


def open_all(
    paths: Sequence[File], *, columns: Mapping[str, str] | None = None, channels: Channels = None
) -> Source | None:
    if len(paths) < 2 or not all(path.endswith(_ENDINGS) for path in paths):
        return None
    top = os.path.commonpath(paths)
    return _joined(paths, [os.path.relpath(path, top) for path in paths], Options(columns, channels))


def _joined(paths: Sequence[File], within: Sequence[str], options: Options, has_split_folders: bool = False) -> Source:
    """Joins files. Their paths `within` the dataset give their splits and partitions."""
    meanings: dict[Any, Meaning] = {}
    parts, names = [], []
    files = paths[0].overlapped(
        lambda each: arrow_files.opened(*each), zip(paths, hub_names.partitions(within), strict=True)
    )
    for file, (_, split) in zip(files, hub_names.places(within, has_split_folders), strict=True):
        if file.starts[-1]:
            if (schema := (file.packed_schema, *map(type, file.constants.values()), *file.constants)) not in meanings:
                with file.reporting():
                    meanings[schema] = Meaning(file, options.columns)
            parts.append(_Rows(file, meanings[schema], options.channels))
            names.append(split)
    if not parts:
        raise DataError(paths[0], "it has no rows", "Check the path.")
    first, *others = meanings.values()
    # A test split may lack the label.
    if odd := next((each for each in others if (each.fields.keys() ^ first.fields.keys()) - {"label"}), None):
        cause = f"its files have different columns: {list(first.fields)[:8]} and {list(odd.fields)[:8]}"
        raise DataError(os.path.dirname(paths[0]), cause, "Give those of one table, by their folder or a pattern.")
    parts = _with_one_kind_of_label(parts) if others else parts
    source = parts[0] if names == [None] else joined(parts, names)
    return source.amended(splits=stated) if not any(names) and (stated := _stated_splits(parts)) else source


def _with_one_kind_of_label(parts: list[_Rows]) -> list[_Rows]:
    """Drops the rarer kind, if some files have names for labels and others bare numbers. Nothing relates the two."""
    named = [part for part in parts if part.meaning.labels == "names" and part.class_names]
    bare = [part for part in parts if part.meaning.labels == "numbers" and not part.class_names]
    odd = min(named, bare, key=lambda kind: sum(map(len, kind)))
    if not odd:
        return parts
    cause = f"its labels are {odd[0].meaning.labels}, unlike those of most files"
    warn(odd[0].file.file, f"{cause}. The records of {len(odd):,} such file(s) have no label.")
    return [part.unlabelled() if part in odd else part for part in parts]


def _stated_splits(parts: Sequence[_Rows]) -> dict[str, list[range]]:
    """Returns the splits that a column names, if there are several and it can be read without the pictures."""
    numbers, found = {"": 0}, []
    for part in parts:
        if not (part.meaning.split and part.file.reads_by_column):
            return {}
        index = part.numbered(part.meaning.split, are_names=True)
        if not are_splits(names := unpack_text(index["names"])):
            return {}
        found.append(
            np.array([*(numbers.setdefault(name.lower(), len(numbers)) for name in names), 0])[index["labels"]]
        )
    every = np.concatenate(found)
    return {name: spans_of(every == number) for name, number in numbers.items() if name and len(numbers) > 2}


class _Rows(Source):
    def __init__(self, file: GroupedFile, meaning: Meaning, channels: Channels) -> None:
        self.file, self.meaning, self._fields, self._channels = file, meaning, dict(meaning.fields), channels
        self._starts: list[int] = file.starts.tolist()
        self._mapped: Handle[dict[Any, dict[str, Any]]] = Handle(dict)
        self._class_names = meaning.class_names
        if meaning.labels == "names":
            self._class_names = tuple(unpack_text(self._label_index["names"]))

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        return f"{os.path.basename(self.file.file)}:{range(len(self))[index]}"

    def describe(self) -> Catalog:
        file = self.file

        def groups(rows: Array) -> Array:
            return file.starts.searchsorted(rows, "right") - 1

        def costs(rows: Array) -> Array:
            sizes = file.sizes * self.meaning.first.expansion(sorted(self.meaning.fields.values()))
            return np.stack([np.diff(file.starts), sizes.astype(np.int64)], axis=1)[groups(rows)]

        columns = {"shards": groups} | ({} if file.is_mapped else {"row_groups": costs})
        if self.meaning.labels and (file.reads_by_column or self.meaning.labels == "names"):
            columns["labels"] = lambda rows: self._label_index["labels"][rows]
        advice = Diagnostics(notes=() if file.is_mapped else (_BY_ROW_GROUP,))
        # Labels stay out of the fingerprint, since they take a read in every row group.
        slow = frozenset(["labels"])
        return Catalog(len(self), class_names=self._class_names, columns=columns, diagnostics=advice, slow_columns=slow)

    def unlabelled(self) -> _Rows:
        meaning = copy.copy(self.meaning)
        meaning.fields = {name: column for name, column in self._fields.items() if name != "label"}
        meaning.labels, meaning.class_names = None, ()
        return _Rows(self.file, meaning, self._channels)

    @functools.cached_property
    def _label_index(self) -> Index:
        return self.numbered(self.meaning.fields["label"], self.meaning.labels == "names")

    def numbered(self, column: str, are_names: bool) -> Index:
        """Reads a whole column as `labels`, with -1 for none, and the `names` that they stand for."""
        file = self.file

        def build() -> dict[str, Array]:
            tables = file.file.overlapped(lambda group: file.read(group, [column]), range(len(file.sizes)))
            cells = [cell for table in tables for cell in table[column].to_pylist()]
            if not are_names:
                return {"labels": np.array([self._label(cell) for cell in cells], np.int32)}
            numbers = {name: number for number, name in enumerate(sorted(set(cells) - {None, ""}))}
            return {
                "labels": np.array([numbers.get(c, -1) for c in cells], np.int32),
                "names": pack_text(list(numbers)),
            }

        return index_cache.cached(f"labels {column} {file.file}", file.file.stamp, build)

    def _label(self, number: int | None) -> int:
        if number is not None and number >= (len(self._class_names) or 2**31):
            cause = f"the label {number} is not the number of a class"
            raise DataError(self.file.file, cause, "Give that column another name with columns=.")
        return -1 if number is None else max(number, -1)

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._fields = {
            name: column
            for name, column in self._fields.items()
            # Pictures stay, since a mask turns off the image's EXIF rotation. A struct's fields are `name/member`.
            if column in self.meaning.pictures or any(re.match(f"{re.escape(name)}(/|$)", each) for each in fields)
        }
        return narrow

    def _group(self, number: int) -> dict[str, Any]:
        file, columns = self.file, tuple(dict.fromkeys(self._fields.values()))

        def load() -> dict[str, Any]:
            table = file.read(number, columns)
            return dict(zip(table.column_names, table.columns, strict=True))

        def sized() -> tuple[dict[str, Any], int]:
            return (group := load()), sum(column.get_total_buffer_size() for column in group.values())

        if not file.is_mapped:
            rows, key = self._starts[number + 1] - self._starts[number], (file.file, file.file.stamp, number, columns)
            return row_groups.cache.for_a_row(key, rows, file.sizes.item(number), sized)
        file.file.read(0, 0)  # Raises if the file has changed: reading past a mapped file's end is fatal.
        known = self._mapped.get()
        return known.get((number, columns)) or known.setdefault((number, columns), load())

    def read(self, index: int) -> View:
        number = bisect.bisect_right(self._starts, index) - 1
        group, row, meaning = self._group(number), index - self._starts[number], self.meaning
        fields: dict[str, Any] = {}
        for name, column in self._fields.items():
            cell = group[column][row]
            if column in meaning.pictures:
                where = f"{self.file.file}: {column}, row {index}"
                if cell.is_valid or name == "image":
                    data: Any = arrow_columns.picture_bytes(cell, where)
                    if form := meaning.forms.get(name):
                        data = functools.partial(masks.conformed, functools.partial(bytes, data), form, where)
                    fields[name] = values.raster_type(name)(data, origin=where)
            elif name == "label" and meaning.labels == "names":
                fields |= label_field(self._label_index["labels"][index])
            elif name == "label" and meaning.labels:
                fields |= label_field(self._label(cell.as_py()))
            else:
                with self.file.reporting(f"{column}, row {index}: "):
                    value = arrow_columns.value_of(cell)
                fields.update(_flat(name, channels_last(name, value, self.file.file, self._channels)))
        if isinstance(pixels := fields.get("image"), np.ndarray) and values.is_pixels(pixels):
            fields["image"] = Image(pixels, origin=f"{self.file.file}: row {index}")
        view = typed_view(fields, f"{self.file.file}: row {index}")
        # The pictures must turn alike whether or not `only` left the annotations unread.
        return view.mapped(Image, Image.as_stored) if meaning.has_annotations else view


def _files(value: Any) -> Any:
    """Returns the bytes of one of Hugging Face's pictures, or of each in a list. Otherwise None."""
    if isinstance(value, list):
        return files if all(files := list(map(_files, value))) else None
    return value["bytes"] if isinstance(value, dict) and value.keys() == {"bytes", "path"} else None


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if may_be_typed(name) and (files := _files(value)):
        yield name, files
    elif isinstance(value, dict):
        for member, inner in value.items():
            yield from _flat(f"{name}/{member}", inner)
    elif value is not None:
        yield name, value


LAYOUT = Layout(
    "arrow",
    detect,
    open,
    open_all=open_all,
    sign="it is Parquet or Arrow",
    evidence=Evidence.DECLARED,
    refines=("webdataset",),
    passes_over={
        "Hugging Face's records": r"(.*/)?((state|dataset_(dict|infos?))\.json|.*\.lock)",
        "the illustrations of its card": r"(?i).*\.(png|jpe?g|gif|webp|svg)",
    },
)
