"""Turns columns of equal length into records, from any container. Names and shapes identify the picture and label."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels, channels_last, come_first, content_of, moved, orders
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.codecs.pillow import pillow_file
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.following import LEAST_MAP_SIDE
from viewgrain.core.inference import may_be_typed, typed_view
from viewgrain.core.names import is_map
from viewgrain.core.text import decode_text
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.diagnostics import Diagnostics
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.splits import split_in, without_split
from viewgrain.grain_sources.records import matlab
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import Source, probed, spread

_BUFFERS = bytes, bytearray, np.ndarray, np.void


class Rows(Protocol):
    """One column of a table, which is read a row at a time or whole."""

    name: str
    shape: Any
    dtype: Any
    advice: Any
    """Why reading is slow, if it is."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Any: ...
    def whole(self) -> Array: ...


class InMemory:
    advice = ""

    def __init__(self, name: str, column: Any) -> None:
        if isinstance(column, list | tuple) and not all(
            isinstance(v, int | float | np.number | np.bool_) for v in column
        ):
            column = np.fromiter(column, object, len(column))
        self.name, self._array = name, np.asarray(column).view()
        self._array.flags.writeable = False  # A step that wrote to a row would change later epochs.
        self.shape, self.dtype = self._array.shape, self._array.dtype

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: int) -> Any:
        row = self._array[index]
        return pillow_file(row) if isinstance(row, PIL.Image.Image) else row

    def whole(self) -> Array:
        return self._array


class Options(NamedTuple):
    """The options of `vg.open` that every container of columns takes."""

    columns: Mapping[str, str] | None = None
    channels: Channels = None
    encoding: str | None = None


def chosen(path: str, found: Mapping[str, Rows], columns: Mapping[str, str], options: Options) -> Source:
    """Returns a source of some columns, given as `{field: column}`."""
    if missing := set(columns.values()) - found.keys():
        raise DataError(path, f"it has no column {min(missing)!r}", f"Check columns=. It has {list(found)[:12]}.")
    return _Table(path, {field: found[column] for field, column in columns.items()}, options)


def detected(
    path: str, found: dict[str, Rows], options: Options, is_strict: bool = False, any_split: bool = False
) -> Source:
    """Returns a source of all columns, with the picture, the label and the splits guessed from names and shapes.

    Names such as `x_train` give splits, and with `any_split` so does `x_extra` beside them. Columns of another length
    are left out with a warning, or refused if `is_strict`.
    """
    _require_columns(path, found)
    lists = [name for name, rows in found.items() if _is_class_list(name, rows)][: len(found) > 1]
    class_names = [_texts(found.pop(name).whole().tolist(), f"{path}: {name}", options.encoding) for name in lists]
    by_split: dict[str | None, dict[str, Rows]] = {}
    for name, rows in found.items():
        by_split.setdefault(split_in(name), {})[without_split(name) if split_in(name) else name] = rows
    known = {name: rows for split, table in by_split.items() if split for name, rows in table.items()}
    for (name, rows), (column, model) in itertools.product(by_split.get(None, {}).copy().items(), known.items()):
        if any_split and rows.shape[1:] == model.shape[1:] and (split := _split_beside(column, name)):
            by_split.setdefault(split, {})[column] = by_split[None].pop(name, rows)
    if max(found.values(), key=_size) in by_split.get(None, {}).values():
        source = _table(path, found, options, is_strict)
    else:
        warn_of_unread(path, list(by_split.pop(None, {})), "they belong to no split")
        source = joined([_table(path, table, options, is_strict) for table in by_split.values()], list(by_split))
    return source.amended(class_names=tuple(class_names[0])) if class_names else source


def warn_of_unread(path: str, names: Sequence[str], reason: str) -> None:
    if names:
        values.warn_once(path, f"{len(names):,} array(s) are left out, since {reason}: {', '.join(names[:6])}.")


def _require_columns(path: str, found: Mapping[str, Rows]) -> None:
    """Raises for arrays that are each one picture, whose rows or channels would pass for records."""
    pictures = [n for n, r in found.items() if r.dtype == np.uint8 and len(r.shape) == 3 and orders("picture", r.shape)]
    main = max(found.values(), key=_size)
    planes = {rows.shape for rows in found.values() if len(rows.shape) == 2}
    is_by_rows = main.name in pictures and main.shape[2] <= 4 < min(main.shape[:2])
    if is_by_rows or any(len(found[name]) <= 4 and found[name].shape[1:] in planes for name in pictures):
        what = "it has a dataset for each picture" if pictures[1:] else f"{pictures[0]} looks like one picture"
        remedy = "Stack the pictures along a first axis, or choose the columns with columns=."
        raise DataError(path, f"{what}, and not columns with a row for each record", remedy)


def _split_beside(column: str, name: str) -> str:
    """Returns what `name` adds to `column`, such as `extra` for `x` and `x_extra`, or else an empty string."""
    rest = name.removeprefix(f"{column}_").removesuffix(f"_{column}")
    return "" if rest == name else rest


def _is_class_list(name: str, rows: Rows) -> bool:
    return (
        bool(values.words(name) & {"classes", "names", "classnames"})
        and "class" in name.lower()
        and (len(rows.shape) == 1 and len(rows) > 0 and isinstance(rows[0], bytes | str))
        and len(set(rows.whole().tolist())) == len(rows)  # Repeats mean a name for each record.
    )


def _texts(value: Any, where: str, encoding: str | None) -> Any:
    """Decodes bytes, also in lists. No text has a zero byte, so such a value stays as it is."""
    if isinstance(value, list):
        return [_texts(item, where, encoding) for item in value]
    return decode_text(value, where, encoding) if isinstance(value, bytes) and b"\0" not in value else value


def _size(rows: Rows) -> int:
    """Estimates a column's size in bytes."""
    return int(math.prod(rows.shape) * (4096 if rows.dtype.hasobject else rows.dtype.itemsize))


def _is_pixels(cell: Any) -> bool:
    return getattr(cell, "dtype", None) == np.uint8 and cell.ndim == 3 and bool(orders("picture", cell.shape))


def _has_picture_cells(rows: Rows) -> bool:
    if len(rows.shape) != 1 or rows.dtype.kind not in "OVS" or rows.dtype.names:
        return False
    cells: list[Any] = [cell for i in spread(len(rows), 3) if isinstance(cell := rows[i], _BUFFERS)]
    return any(_is_pixels(cell) or is_encoded_picture(bytes(cell)) for cell in cells)


def _is_raster(name: str, rows: Rows, least_axes: int = 3) -> bool:
    shape = rows.shape[1:]
    if values.raster_type(name).KIND != "image" and rows.dtype.kind in "biuf":
        return False  # `typed_view` decides.
    framed = (len(shape) == 3 and bool(orders("picture", shape))) or len(shape) == least_axes == 2
    framed &= math.prod(shape) > 1  # PatchCamelyon's labels have the shape (1, 1, 1).
    return (rows.dtype.kind == "u" and rows.dtype.itemsize == 1 and framed) or _has_picture_cells(rows)


def _is_integers(rows: Rows) -> bool:
    if math.prod(rows.shape[1:]) != 1:
        return False
    # MATLAB keeps all numbers as doubles unless it is told otherwise.
    return rows.dtype.kind in "iu" or (isinstance(rows, matlab.Variable) and not np.modf(rows.whole())[0].any())


def picture_and_label(path: str, found: Mapping[str, Rows]) -> tuple[str | None, str | None]:
    """Returns the columns that become `image` and `label`."""
    colour = [name for name in found if values.raster_type(name).KIND == "image"]
    pictures = [n for n in colour if _is_raster(n, found[n])] or [n for n in colour if _is_raster(n, found[n], 2)]
    image = values.sole("image", values.closest(pictures, values.IMAGE_WORDS) or pictures, path)
    # A float `y` is more often a coordinate.
    numeric = [n for n, rows in found.items() if rows.dtype.kind in "iuf" and math.prod(rows.shape[2:]) == 1]
    numeric = [n for n in numeric if _is_integers(found[n]) or values.words(n) & (values.LABEL_WORDS - {"y"})]
    labels = values.closest(numeric, values.LABEL_WORDS)
    if not labels and len(found) == 2 and image:
        labels = [n for n in numeric if not values.words(n) & {"id", "ids", "index", "indices", "idx"}]
    return image, values.sole("label", labels, path)


def _table(path: str, found: dict[str, Rows], options: Options, is_strict: bool) -> Source:
    image, label = picture_and_label(path, found)
    length = len(found[image] if image else max(found.values(), key=_size))
    if label and len(found[label]) != length and not values.words(label) & values.LABEL_WORDS:
        label = None
    kept = {name: rows for name, rows in found.items() if len(rows) == length or name == label or is_strict}
    renamed = {name: role for name, role in ((image, "image"), (label, "label")) if role not in kept}
    warn_of_unread(path, sorted(found.keys() - kept.keys()), "they do not have a row for each record")
    return chosen(path, kept, {renamed.get(name, name): name for name in kept}, options)


class _Table(values.Typing):
    def __init__(self, path: str, fields: dict[str, Rows], options: Options) -> None:
        if len({len(rows) for rows in fields.values()}) != 1:
            lengths = ", ".join(f"{rows.name} has {len(rows):,}" for rows in fields.values())
            raise DataError(
                path, f"its columns differ in length: {lengths}", "Choose some with columns={field: column}."
            )
        self._path, self._fields, self._channels, self._encoding = path, fields, options.channels, options.encoding
        self._rasters = {
            name: values.raster_type(name)
            for name, rows in fields.items()
            if _is_raster(name, rows, 2 if name == "image" else 3)
        }
        """The columns that are typed whatever a row holds, and so can be read lazily."""
        contents = {name: "picture" if name in self._rasters else content_of(name) for name in fields}
        self._turned = {
            n for n, r in fields.items() if come_first(contents[n], r.shape[1:], f"{path}: {r.name}", options.channels)
        }
        """The columns that are stored with their channels first."""
        self._maps = {n: r.shape[1:] for n, r in fields.items() if len(r.shape) > 2 and may_be_typed(n)}
        planes = (s[:2] for n, s in self._maps.items() if is_map(n) and s[2:] in ((), (1,)))
        self._canvas = None if self._rasters else next((s for s in planes if min(s) >= LEAST_MAP_SIDE), None)
        self._labelled = "label" in fields and _is_integers(fields["label"])

    def describe(self) -> Catalog:
        notes = [f"{rows.advice} Convert it for speed." for rows in self._fields.values() if rows.advice]
        if self._labelled and self._fields["label"].dtype == np.uint8 and self._label_column.max(initial=0) == 255:
            notes.append("The labels are uint8 and reach 255. If there were more classes, they wrapped when written.")
        columns = {"labels": lambda rows: np.maximum(self._label_column[rows], -1)} if self._labelled else {}
        return Catalog(len(self), columns=columns, diagnostics=Diagnostics(notes=tuple(notes)))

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

    def _cell(self, name: str, index: int) -> Any:
        rows = self._fields[name]
        if name in self._turned:
            return moved(rows[index])
        if not rows.dtype.hasobject:
            return rows[index]
        return channels_last("image" if name in self._rasters else name, rows[index], self._path, self._channels)

    def _pixels(self, name: str, index: int) -> bytes | Array:
        return bytes(cell) if np.ndim(cell := self._cell(name, index)) < 2 else np.asarray(cell)

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        for name, rows in self._fields.items():
            if name in self._rasters:
                where = f"{self._path}: {rows.name}, row {index}"
                fields[name] = self._rasters[name](functools.partial(self._pixels, name, index), origin=where)
            elif name == "label" and self._labelled:
                fields[name] = self._label_column[index]
            elif name in self._maps and self.wanted is not None and name not in self.wanted:
                continue
            elif isinstance(value := self._cell(name, index), np.void) and value.dtype.names:
                fields |= {f"{name}/{part}": value[part] for part in value.dtype.names}
            elif rows.dtype.kind in "OSU":
                where = f"{self._path}: {rows.name}, row {index}"
                is_listed = isinstance(value, np.str_) or (isinstance(value, np.ndarray) and value.dtype.hasobject)
                fields[name] = _texts(value.tolist() if is_listed else value, where, self._encoding)
            else:
                fields[name] = value
        if not (self._rasters or self._canvas):
            return View.of(fields)
        view = typed_view(fields, f"{self._path}: row {index}", self.wanted, self._canvas)
        # The pictures must turn alike whether or not the maps were read.
        return view.mapped(Image, Image.as_stored) if self._maps else view


def require_common_field(parts: Sequence[Source], where: str) -> None:
    """Raises if the first two parts share no field, as with pictures in one file and their labels in another."""
    fields = [set(next(probed(part))[1]) for part in parts[:2] if len(part)]
    if len(fields) == 2 and parts[0].layout == parts[1].layout and not fields[0] & fields[1]:
        cause = f"it and the next file have no field in common: {sorted(fields[0])} and {sorted(fields[1])}"
        raise DataError(where, cause, "Open each by itself, or copy the columns into one file.")
