"""HDF5 files. h5py is only used to find offsets, since all its reads share one process-wide lock."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.retries import is_storage_failure


@contextlib.contextmanager
def opened_hdf5(path: File) -> Iterator[Any]:
    import h5py

    try:
        # Through a file object, HDF5 takes no file lock and cannot clash with the user's own handle.
        with path.stream() as stream, h5py.File(stream, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, ValueError, OverflowError, TypeError, IndexError) as error:
        if is_storage_failure(error):
            raise
        raise truncated(path, str(error)) from None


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
