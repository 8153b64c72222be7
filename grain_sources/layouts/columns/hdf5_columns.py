"""Any HDF5 file of equal-length columns, SURF's among them."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np

from viewgrain.core.channels import Channels
from viewgrain.core.errors import DataError
from viewgrain.core.view import View
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts.columns.columns import (
    Options,
    Rows,
    chosen,
    detected,
    picture_and_label,
    require_common_field,
    warn_of_unread,
)
from viewgrain.grain_sources.layouts.columns.decoded import Decode, Decoded
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records import matlab
from viewgrain.grain_sources.records.hdf5_file import datasets, opened_hdf5
from viewgrain.grain_sources.records.hdf5_rows import Rows as PlainRows
from viewgrain.grain_sources.source import Source


def open(
    path: File,
    *,
    columns: Mapping[str, str] | None = None,
    channels: Channels = None,
    encoding: str | None = None,
    decode: Decode | None = None,
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        columns: `{field: column}` to read, if the choice made from names and shapes is wrong.
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
        decode: A function from a row of the column of bytes to a dict or a view. In `columns`, that column is `data`.
    """
    import h5py

    columns = columns and {field: column.lstrip("/") for field, column in columns.items()}
    options, wanted = Options(columns, channels, encoding), list((columns or {}).values())
    with opened_hdf5(path) as file:
        items, elsewhere = datasets(file, path)
        names = list(items)
        if columns is not None:  # A second name for an array is read only on request.
            items = {n: file[n] for n in wanted if isinstance(file.get(n, getlink=True), h5py.HardLink | h5py.SoftLink)}
        items = {name: item for name, item in items.items() if getattr(item, "shape", None)}
        found: dict[str, Rows] = {
            name: PlainRows(path, item) for name, item in items.items() if not matlab.is_array(item)
        }
        found |= matlab.variables(
            path, {n: item for n, item in items.items() if n not in found and matlab.is_numbers(item)}
        )
    if missing := set(wanted) - found.keys():
        raise DataError(path, f"it has no column {min(missing)!r}", f"Check columns=. It has {names[:12]}.")
    if not found:
        raise DataError(path, "it has no columns", "Check the path.")
    if decode is not None:
        return _decoded(path, found, options, decode)
    if columns is not None:
        return chosen(path, found, columns, options)
    warn_of_unread(path, [name for name in items if name not in found], "they are MATLAB's text or cells")
    warn_of_unread(path, elsewhere, "they lie in other files")
    return detected(path, found, options)


def _decoded(path: File, found: dict[str, Rows], options: Options, decode: Decode) -> Source:
    """Gives `decode` the column of bytes, and reads the others as fields beside its result."""
    fields = dict(options.columns or {})
    # Text may be JSON for `decode`, but beside bytes it is a name or a caption.
    holding = {kind: [name for name, rows in found.items() if _holds(rows) is kind] for kind in (bytes, str)}
    candidates = [fields.pop("data")] if "data" in fields else holding[bytes] or holding[str]
    if len(candidates) > 1:
        cause = f"decode= could be meant for any of {', '.join(candidates[:6])}"
        raise DataError(path, cause, 'Choose with columns={"data": name}.')
    if not candidates or not (_holds(rows := found[candidates[0]]) or (rows.dtype == np.uint8 and rows.shape[1:])):
        cause = f"decode= needs a column of variable-length bytes, and none of {list(found)[:6]} is one"
        raise DataError(path, cause, "Leave it out, and map the records with a function.")
    if options.columns is None:
        others = {name: each for name, each in found.items() if each is not rows and len(each) == len(rows)}
        warn_of_unread(path, sorted(found.keys() - {*others, *candidates}), "they do not have a row for each record")
        renamed = dict(zip(picture_and_label(path, others), ("image", "label"), strict=True))
        fields = {name if renamed.get(name) in others else renamed.get(name, name): name for name in others}
    fields = {field: name for field, name in fields.items() if name not in candidates}
    beside = chosen(path, found, fields, options) if fields else None
    if beside is not None and len(beside) != len(rows):
        raise DataError(path, f"{rows.name} has {len(rows):,} rows and the others {len(beside):,}", "Check columns=.")
    return Decoded(_Bytes(path, rows), decode, beside)


def _holds(rows: Rows) -> type | None:
    """Returns `bytes` or `str` if each row is one. Fixed-length text is neither, since it loses its final zeros."""
    import h5py

    if len(rows.shape) != 1 or rows.dtype.names:
        return None
    if (base := h5py.check_vlen_dtype(rows.dtype)) is None:
        return bytes if rows.dtype.kind == "V" else None
    return str if base is str or base is bytes else bytes if base in (np.uint8, np.int8) else None


class _Bytes(Source):
    def __init__(self, path: str, rows: Rows) -> None:
        self._path, self._rows = path, rows

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return f"{os.path.basename(self._path)}:{index}"

    def record(self, index: int) -> tuple[bytes, str]:
        cell = self._rows[index]
        return cell if isinstance(cell, bytes) else cell.tobytes(), f"{self._path}: {self._rows.name}, row {index}"

    def read(self, index: int) -> View:
        return View(data=self.record(index)[0])


LAYOUT = Layout("hdf5_columns", open=open, sign="it is an HDF5 file", check_parts=require_common_field)
