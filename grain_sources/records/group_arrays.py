"""Stores a converted dataset's `group_arrays`: one file per kind, from which a single group can be read.

The file holds a packed record for each group that has an array. Then come the offset of each group's record and the end
of the last one, and finally the count of those offsets. All these numbers are little-endian int64.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.view import View
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.records import encoding

PREFIX = "by_group_"
"""A table's name is this prefix followed by the kind of array."""


def write(file: IO[bytes], arrays: Iterable[Array | None]) -> None:
    edges = [0]
    for group, array in enumerate(arrays):
        edges.append(edges[-1] + (0 if array is None else file.write(encoding.pack(View(array=array), str(group)))))
    file.write(np.array([*edges, len(edges)], "<i8").tobytes())


def read(file: File, group: int) -> Array | None:
    count = int.from_bytes(file.read(file.size - 8, 8), "little")
    if group + 1 >= count:
        return None
    start, stop = np.frombuffer(file.read(file.size - 8 * (1 + count - group), 16), "<i8").tolist()
    if start == stop:
        return None
    view, name = encoding.unpack(file.read(start, max(stop - start, 0)), file)
    if name != str(group):
        raise truncated(file)
    return np.asarray(view["array"])
