"""MATLAB 7.3 files are HDF5 with every array's axes reversed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.records.hdf5_rows import Rows

OWN_GROUPS = (b"#refs#/", b"#subsystem#/")
_CHANNELS = (1, 3, 4)


def is_array(dataset: Any) -> bool:
    return "MATLAB_class" in dataset.attrs


def is_numbers(dataset: Any) -> bool:
    """Returns whether a variable is numeric, and not text or a cell array."""
    is_text = dataset.attrs.get("MATLAB_class") in (b"char", "char")
    return dataset.dtype.kind in "biuf" and not is_text


def variables(file: File, datasets: Mapping[str, Any]) -> dict[str, Variable]:
    count = _count([dataset.shape for dataset in datasets.values()]) if datasets else 0
    return {name: Variable(file, dataset, count) for name, dataset in datasets.items()}


def _count(shapes: Sequence[tuple[int, ...]]) -> int:
    """Infers the number of records from the variables' shapes.

    Records lie along MATLAB's last axis, unless that axis looks like channels or a vector's length matches the first.
    """
    main = max(shapes, key=lambda shape: (len(shape), math.prod(shape)))
    if len(main) == 4:
        return main[-1] if main[0] in _CHANNELS and main[1] not in _CHANNELS else main[0]
    lengths = {max(shape) for shape in shapes if len(shape) == 2 and 1 in shape}
    return main[-1] if main[-1] in lengths and main[0] not in lengths else main[0]


class Variable:
    """A MATLAB variable indexed by record, like `Rows`. Each record's axes are in MATLAB's order."""

    def __init__(self, file: File, dataset: Any, count: int) -> None:
        self._rows = rows = Rows(file, dataset)
        self.name, self.dtype, self.advice, stored = rows.name, rows.dtype, rows.advice, rows.shape
        self._is_across = stored[0] != count and stored[-1] == count
        self.shape = stored[::-1] if self._is_across else (stored[0], *stored[:0:-1])
        if self._is_across and math.prod(self.shape[1:]) >= 1024:
            self.advice = f"{self.name} has its records along MATLAB's first axis, so each is spread over the file."

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: int) -> Any:
        return np.transpose(self._rows.across(index) if self._is_across else self._rows[index])

    def whole(self) -> Array:
        upright = self._rows.whole().T
        return upright if self._is_across else np.moveaxis(upright, -1, 0)
