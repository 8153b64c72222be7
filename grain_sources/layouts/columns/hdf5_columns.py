"""Any HDF5 file of equal-length columns, SURF's among them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns.columns import Rows, chosen, detected, require_common_field
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records import matlab
from viewgrain.grain_sources.records.hdf5_file import opened_hdf5
from viewgrain.grain_sources.records.hdf5_rows import Rows as PlainRows
from viewgrain.grain_sources.source import Source


def open(path: File, *, columns: Mapping[str, str] | None = None) -> Source:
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
        for name in wanted - {*found, *variables}:  # `visititems` does not follow soft links.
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
        return chosen(path, found, {field: column.lstrip("/") for field, column in columns.items()})
    if len(found) > 1 and all(r.dtype == np.uint8 and values.is_picture_shape(r.shape) for r in found.values()):
        raise DataError(
            path, "it has a dataset for each picture, not columns", "Convert a list of its arrays with vg.convert."
        )
    return detected(path, found, *([f"MATLAB's text and cells are left out: {', '.join(texts[:6])}."] if texts else []))


LAYOUT = Layout(
    "hdf5_columns", open=open, container="hdf5", sign="it is an HDF5 file", check_parts=require_common_field
)
