"""One ArrayRecord file."""

from __future__ import annotations

import re
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.retries import raise_if_io_error


def array_record_module() -> Any:
    """Imports the library on first use, since it has no wheel for some platforms."""
    from array_record.python import array_record_module

    return array_record_module


class ArrayRecordFile:
    def __init__(self, path: File) -> None:
        self._path = path
        self._reader = array_record_module().ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
        if not self._reader.ok():
            try:
                self._reader.close()  # Only `close` raises the underlying error.
            except RuntimeError as error:
                raise_if_io_error(error)
            raise truncated(path)

    def __len__(self) -> int:
        return int(self._reader.num_records())

    def group_size(self) -> int:
        """Returns how many records are compressed together, so that reading one costs as much as reading all."""
        stated = re.search(r"group_size:([1-9]\d*)", self._reader.writer_options_string() or "")
        return int(stated[1]) if stated else 1

    def read(self, index: int) -> bytes:
        return self.read_many([index], index)[0]

    def read_many(self, indices: list[int], wanted: int) -> list[bytes]:
        """An error names the record `wanted`."""
        try:
            records: list[bytes] = self._reader.read(indices)
        except RuntimeError as error:
            raise_if_io_error(error)
            raise DataError(
                f"{self._path}: record {wanted}", "the record fails its checksum", "Copy the file again."
            ) from None
        return records
