"""Any HDF5 file of equal-length columns, SURF's among them."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError, warn
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.splits import split_in, without_split
from viewgrain.grain_sources.records import matlab
from viewgrain.grain_sources.records.hdf5_file import opened_hdf5
from viewgrain.grain_sources.records.hdf5_rows import Rows as PlainRows
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import CatalogSource, spread

Rows: TypeAlias = PlainRows | matlab.Variable


def open(path: File, *, columns: Mapping[str, str] | None = None) -> CatalogSource:
    """Takes these options of `vg.open`.

    Args:
        columns: `{field: column}` to read, if the choice made from names and shapes is wrong.
    """
    import h5py

    found: dict[str, Rows] = {}
    variables: dict[str, Any] = {}
    texts: list[str] = []

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape and (columns is None or name in wanted):
            if name.startswith(matlab.OWN_GROUPS):
                return
            if not matlab.is_array(item):
                found[name] = PlainRows(path, item)
            elif matlab.is_numbers(item):
                variables[name] = item
            else:
                texts.append(name)

    wanted = {column.lstrip("/") for column in (columns or {}).values()}
    with opened_hdf5(path) as file:
        file.visititems(visit)
        for name in wanted - {*found, *variables}:  # A visit takes no soft link.
            if isinstance(file.get(name, getlink=True), h5py.SoftLink):
                visit(name, file.get(name))
        found |= matlab.variables(path, variables)
        if missing := wanted - found.keys():
            raise DataError(
                path, f"it has no column {min(missing)!r}", f"Check columns=. Its top level has {list(file)[:12]}."
            )
    if not found:
        raise DataError(path, "it has no columns", "Check the path.")
    if columns is not None:
        return _Table(path, {field: found[column.lstrip("/")] for field, column in columns.items()}, ())

    if len(found) > 1 and all(r.dtype == np.uint8 and values.is_picture_shape(r.shape) for r in found.values()):
        raise DataError(
            path, "it has a dataset for each picture, not columns", "Convert a list of its arrays with vg.convert."
        )
    lists = [name for name, rows in found.items() if _is_class_list(name, rows)]
    class_names = (
        tuple(_text(name) for name in found.pop(lists[0]).whole().tolist()) if lists and len(found) > 1 else ()
    )
    by_split: dict[str | None, dict[str, Rows]] = {}
    for name, rows in found.items():
        by_split.setdefault(split_in(name), {})[without_split(name) if split_in(name) else name] = rows
    if max(found.values(), key=_weight) in by_split.get(None, {}).values():
        notes = [f"MATLAB's text and cells are left out: {', '.join(texts[:6])}."] if texts else []
        return _table(path, found, class_names, *notes)
    by_split.pop(None, None)
    return joined([_table(path, table, class_names) for table in by_split.values()], list(by_split))


def _is_class_list(name: str, rows: Rows) -> bool:
    return (
        bool(values.words(name) & {"classes", "names", "classnames"})
        and "class" in name.lower()
        and (len(rows.shape) == 1 and len(rows) > 0 and isinstance(rows[0], bytes))
        and len(set(rows.whole().tolist())) == len(rows)  # Repeats mean a name for each record.
    )


def _text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _texts(value: Any) -> Any:
    return list(map(_texts, value)) if isinstance(value, list) else _text(value) if isinstance(value, bytes) else value


def _weight(rows: Rows) -> int:
    return int(math.prod(rows.shape) * (4096 if rows.dtype.hasobject else rows.dtype.itemsize))


def _is_encoded(rows: Rows) -> bool:
    if len(rows.shape) != 1 or rows.dtype.kind not in "OVS" or rows.dtype.names:
        return False
    return any(is_encoded_picture(bytes(rows[i])) for i in spread(len(rows), 3) if not isinstance(rows[i], str))


def _is_raster(name: str, rows: Rows, least_axes: int = 3) -> bool:
    shape = rows.shape[1:]
    if values.raster_type(name).KIND != "image" and rows.dtype.kind in "biuf":
        return (len(shape) == 2 or (len(shape) == 3 and shape[2] == 1)) and min(shape[:2]) > 4
    framed = values.is_picture_shape(shape) or values.has_channels_first(shape) or len(shape) == least_axes == 2
    return (rows.dtype.kind == "u" and rows.dtype.itemsize == 1 and framed) or _is_encoded(rows)


def _is_integers(rows: Rows) -> bool:
    if rows.shape[1:] not in ((), (1,)):
        return False
    # MATLAB keeps all numbers as doubles unless it is told otherwise.
    return rows.dtype.kind in "iu" or (isinstance(rows, matlab.Variable) and not np.modf(rows.whole())[0].any())


def _table(path: str, found: dict[str, Rows], class_names: tuple[str, ...], *notes: str) -> _Table:
    """Names the picture `image` and the class `label`, and leaves out columns of another length."""

    def closest(candidates: list[str], usual: frozenset[str]) -> list[str]:
        """`labels` beats `coarse_labels`, which ties with `fine_labels`."""
        extra = {n: len(values.words(n.rpartition("/")[2]) - usual) for n in candidates if values.words(n) & usual}
        return [name for name, count in extra.items() if count == min(extra.values())]

    colour = [name for name in found if values.raster_type(name).KIND == "image"]
    pictures = [n for n in colour if _is_raster(n, found[n])] or [n for n in colour if _is_raster(n, found[n], 2)]
    images = closest(pictures, values.IMAGE_WORDS) or pictures
    image = images[0] if len(images) == 1 else None
    # A float `y` is more often a coordinate.
    numeric = [n for n, rows in found.items() if rows.dtype.kind in "iuf" and len(rows.shape) < 3]
    numeric = [n for n in numeric if _is_integers(found[n]) or values.words(n) & (values.LABEL_WORDS - {"y"})]
    labels = closest(numeric, values.LABEL_WORDS)
    if not labels and len(found) == 2 and image:
        labels = [n for n in numeric if not values.words(n) & {"id", "ids", "index", "indices", "idx"}]
    label = labels[0] if len(labels) == 1 else None
    for role, candidates in (("image", images), ("label", labels)):
        if len(candidates) > 1:
            warn(path, f"any of {', '.join(candidates)} could be the {role}, so none is. Choose with columns=.")
    length = len(found[image] if image else max(found.values(), key=_weight))
    if label and len(found[label]) != length and not values.words(label) & values.LABEL_WORDS:
        label = None
    kept = {name: rows for name, rows in found.items() if len(rows) == length or name == label}
    renamed = {name: role for name, role in ((image, "image"), (label, "label")) if role not in kept}
    others = sorted(found.keys() - kept.keys())
    notes += (f"Columns of another length are left out: {', '.join(others[:6])}.",) if others else ()
    return _Table(path, {renamed.get(name, name): rows for name, rows in kept.items()}, class_names, *notes)


class _Table(CatalogSource):
    def __init__(self, path: str, fields: dict[str, Rows], class_names: tuple[str, ...], *notes: str) -> None:
        if len({len(rows) for rows in fields.values()}) != 1:
            lengths = ", ".join(f"{rows.name} has {len(rows):,}" for rows in fields.values())
            raise DataError(
                path, f"its columns differ in length: {lengths}", "Choose some with columns={field: column}."
            )
        self._path, self._fields, self._class_names, self._notes = path, fields, class_names, notes
        self._rasters = {name for name, rows in fields.items() if _is_raster(name, rows, 2 if name == "image" else 3)}
        self._labelled = "label" in fields and _is_integers(fields["label"])

    def describe(self) -> Catalog:
        notes = [f"{rows.advice} Convert it for speed." for rows in self._fields.values() if rows.advice]
        if self._labelled and self._fields["label"].dtype == np.uint8 and self._label_column.max(initial=0) == 255:
            notes.append("The labels are uint8 and reach 255. If there were more classes, they wrapped when written.")
        columns = {"labels": lambda rows: np.maximum(self._label_column[rows], -1)} if self._labelled else {}
        return Catalog(len(self), class_names=self._class_names, columns=columns, notes=(*notes, *self._notes))

    def __len__(self) -> int:
        return len(next(iter(self._fields.values())))

    def name(self, index: int) -> str:
        return f"{os.path.basename(self._path)}:{index}"

    @functools.cached_property
    def _label_column(self) -> Array:
        stored = self._fields["label"].whole().ravel()
        if len(stored) and not -(2**31) <= int(stored.min()) <= int(stored.max()) < 2**31:
            raise DataError(self._path, "its labels do not fit 32 bits", "Give that column another name with columns=.")
        return stored.astype(np.int32)

    def _pixels(self, name: str, index: int) -> bytes | Array:
        rows = self._fields[name]
        row = rows[index]
        if len(rows.shape) == 1:
            return bytes(row)
        return np.moveaxis(row, 0, -1) if values.has_channels_first(row.shape) else np.asarray(row)

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        for name, rows in self._fields.items():
            if name in self._rasters:
                where = f"{self._path}: {rows.name}, row {index}"
                fields[name] = values.raster(name, functools.partial(self._pixels, name, index), where)
            elif name == "label" and self._labelled:
                fields[name] = self._label_column[index]
            elif isinstance(value := rows[index], np.void) and value.dtype.names:
                fields |= {f"{name}/{part}": value[part] for part in value.dtype.names}
            else:
                is_objects = isinstance(value, np.ndarray) and value.dtype.hasobject
                fields[name] = _texts(value.tolist() if is_objects else value)
        return View(fields)


def _require_alike(parts: Sequence[CatalogSource], where: str) -> None:
    """Pictures in one file and their labels in another are columns side by side, not parts end to end."""
    fields = [set(part.read(0)) for part in parts[:2] if len(part)]
    if len(fields) == 2 and not fields[0] & fields[1]:
        cause = f"it and the next file have no field in common: {sorted(fields[0])} and {sorted(fields[1])}"
        raise DataError(where, cause, "Open each by itself, or copy the columns into one file.")


LAYOUT = Layout("hdf5_columns", open=open, container="hdf5", sign="it is an HDF5 file", check_parts=_require_alike)
