"""Columns in NumPy's formats: a `.npz` file, `.npy` files side by side, or a dict of arrays in memory."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.channels import Channels
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns.columns import (
    InMemory,
    Options,
    Rows,
    chosen,
    detected,
    require_common_field,
)
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.splits import split_in, without_split
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.records import npy_rows
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

IN_MEMORY = "the dict of arrays"
_MOST_FILES = 32
_USUAL = values.IMAGE_WORDS | values.LABEL_WORDS | {"data", "latents", "moments", "features", "embeddings"}


def _title(path: str) -> str:
    """Returns the file's stem, without the number of a shard or record."""
    stem = os.path.basename(path).rpartition(".")[0] or os.path.basename(path)
    return re.sub(r"[-_. ]*\d+(-of-\d+)?$", "", stem) or "data"


def _files(store: Store) -> list[str]:
    return [name for name in itertools.islice(store.names, _MOST_FILES + 1) if name.endswith((".npy", ".npz"))]


def detect(store: Store) -> bool:
    """Accepts a folder of a few arrays named as columns or splits, but not one with a file per record or class."""
    if store.kind != "directory" or len(store.names) > _MOST_FILES or not (names := _files(store)):
        return False
    if not all("/" not in n and (n in names or is_paperwork(n) or n.endswith((".json", ".txt"))) for n in store.names):
        return False
    if all(name.endswith(".npz") for name in names):
        return len(names) == 1 or all(map(split_in, names))
    is_distinct = len(set(map(_title, names))) == len(names) and all(name.endswith(".npy") for name in names)
    return is_distinct and any(values.words(name) & _USUAL for name in names)


def open(
    subject: Store | File,
    *,
    columns: Mapping[str, str] | None = None,
    channels: Channels = None,
    encoding: str | None = None,
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        columns: `{field: array}` to read, if the choice made from names and shapes is wrong.
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
    """
    options = Options(columns, channels, encoding)
    if isinstance(subject, File):
        return _table(subject, npy_rows.columns(subject, _title(subject)), options, is_strict=False)
    if not detect(subject):
        raise DataError(subject.path, "it is not a few arrays that are named as columns", "Give the files as a list.")
    names = _files(subject)
    files = [subject.origin.at(subject.where(name)) for name in names]
    if names[0].endswith(".npy"):
        source = _side_by_side(files, options)
    else:
        parts = [open(file, **options._asdict()) for file in files]
        require_common_field(parts, files[0])
        source = joined(parts, list(map(split_in, names)))
    return source.amended(files=functools.partial(dict, {"": subject.in_top(list(map(subject.position, names)))}))


def open_all(
    paths: Sequence[File],
    *,
    columns: Mapping[str, str] | None = None,
    channels: Channels = None,
    encoding: str | None = None,
) -> Source | None:
    """Opens several `.npy` files as the columns of one table.

    Returns None if their names differ only by a number. They are then shards of one column, which detection
    concatenates.
    """
    if not all(path.endswith(".npy") for path in paths) or len(set(map(_title, paths))) == 1:
        return None
    if len(set(map(_title, paths))) < len(paths):
        raise DataError(paths[0], "these are several columns, each in parts", "Save each part's columns as one .npz.")
    return _side_by_side(paths, Options(columns, channels, encoding))


def _side_by_side(files: Sequence[File], options: Options) -> Source:
    found = [rows for file in files for rows in npy_rows.columns(file, os.path.basename(file).removesuffix(".npy"))]
    return _table(files[0][: files[0].rindex("/")], found, options, is_strict=True)


def _table(path: str, arrays: Sequence[Rows], options: Options, is_strict: bool) -> Source:
    columns = options.columns
    pickles = [rows.name for rows in arrays if rows.shape and rows.dtype.hasobject and path != IN_MEMORY]
    if refused := [name for name in pickles if columns is None or name in columns.values()]:
        remedy = "Save it as numbers or text, or choose the other arrays with columns=."
        raise DataError(path, f"{refused[0]} holds pickled objects", remedy)
    if not (found := {rows.name: rows for rows in arrays if rows.shape}):
        raise DataError(path, "it has no array with a row for each record", "Check the path.")
    if columns is not None:
        return chosen(path, found, columns, options)
    class_names = _numbered_in_place(found)
    source = detected(path, found, options, is_strict=is_strict, any_split=True)
    return source.amended(class_names=class_names) if class_names else source


def _numbered_in_place(found: dict[str, Rows]) -> tuple[str, ...]:
    """Replaces the text labels in `found` with class numbers, and returns the class names."""
    labels = (name for name, rows in found.items() if without_split(name) in ("label", "labels", "y") and len(rows))
    texts = {name: found[name].whole().astype(str) for name in labels if isinstance(found[name][0], str)}
    names = np.unique(np.concatenate([np.empty(0, str), *texts.values()]))
    found.update((name, InMemory(name, names.searchsorted(column))) for name, column in texts.items())
    return tuple(names.tolist())


def is_columns(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(key, str) for key in value)


def from_memory(arrays: Mapping[str, Any], **options: Any) -> Source:
    for name, column in arrays.items():
        if not isinstance(name, str) or not (isinstance(column, list | tuple) or np.ndim(column)):
            raise TypeError(f"Each column needs a name, and an array or list with a row for each record; see {name!r}.")
    found = [InMemory(name, column) for name, column in arrays.items()]
    return _table(IN_MEMORY, found, Options(**options), is_strict=True).amended(layout=LAYOUT.name)


LAYOUT = Layout(
    "arrays",
    detect,
    open,
    open_all=open_all,
    check_parts=require_common_field,
    sign="it is NumPy arrays",
)
