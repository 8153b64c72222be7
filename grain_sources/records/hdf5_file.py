"""HDF5 files. h5py is only used to find offsets, since all its reads share one process-wide lock."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.core.text import decode_text
from viewgrain.grain_sources.files.file import File, streamed, truncated
from viewgrain.grain_sources.files.retries import is_storage_failure
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.records.matlab import OWN_GROUPS

_MOST_LEVELS = 64


@contextlib.contextmanager
def opened_hdf5(path: File | Window) -> Iterator[Any]:
    import h5py

    try:
        # Through a file object, HDF5 takes no file lock and cannot clash with the user's own handle.
        with streamed(path) as stream, h5py.File(stream, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, ValueError, OverflowError, TypeError, IndexError) as error:
        if is_storage_failure(error):
            raise
        raise truncated(path.where if isinstance(path, Window) else path, str(error)) from None


def datasets(file: Any, where: str) -> tuple[dict[str, Any], list[str]]:
    """Returns an open file's datasets by name, and the names of its links to other files, which are not followed."""
    import h5py

    links: dict[bytes, int] = {}

    def visit(name: bytes, link: Any) -> bool | None:
        links[name] = link.type
        return name.count(b"/") > _MOST_LEVELS or None  # HDF5 recurses, and would run out of stack.

    if file.id.links.visit(visit, info=True):
        raise DataError(where, f"its groups are nested over {_MOST_LEVELS} deep, which is the limit", "Check the file.")
    hard = (name for name, kind in links.items() if kind == h5py.h5l.TYPE_HARD and not name.startswith(OWN_GROUPS))
    items = {file[name]: name for name in reversed(list(hard))}  # An array with several names gets its first.
    found = {decode_text(name, where): item for item, name in reversed(items.items()) if isinstance(item, h5py.Dataset)}
    return found, [repr(name)[2:-1] for name, kind in links.items() if kind == h5py.h5l.TYPE_EXTERNAL]


class Hdf5File:
    """A converted HDF5 shard: one contiguous uint8 dataset `records`, which `offsets` divides into records."""

    def __init__(self, path: File) -> None:
        self._file = path
        with opened_hdf5(path) as file:
            self._offsets = file["offsets"][:]
            self._start = int(file["records"].id.get_offset())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, index: int) -> bytes:
        start, stop = self._offsets[index : index + 2].tolist()
        return self._file.read(self._start + start, stop - start)
