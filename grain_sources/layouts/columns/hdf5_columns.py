"""Any HDF5 file of equal-length columns, SURF's among them."""

from __future__ import annotations

from collections.abc import Mapping

from viewgrain.core.channels import Channels
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts.columns.columns import (
    Options,
    Rows,
    chosen,
    detected,
    require_common_field,
    warn_of_unread,
)
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records import matlab
from viewgrain.grain_sources.records.hdf5_file import datasets, opened_hdf5
from viewgrain.grain_sources.records.hdf5_rows import Rows as PlainRows
from viewgrain.grain_sources.source import Source


def open(
    path: File, *, columns: Mapping[str, str] | None = None, channels: Channels = None, encoding: str | None = None
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        columns: `{field: column}` to read, if the choice made from names and shapes is wrong.
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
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
    if columns is not None:
        return chosen(path, found, columns, options)
    warn_of_unread(path, [name for name in items if name not in found], "they are MATLAB's text or cells")
    warn_of_unread(path, elsewhere, "they lie in other files")
    return detected(path, found, options)


LAYOUT = Layout("hdf5_columns", open=open, sign="it is an HDF5 file", check_parts=require_common_field)
