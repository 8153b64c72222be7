"""One ArrayRecord file."""

from __future__ import annotations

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

    def read(self, index: int) -> bytes:
        try:
            record: bytes = self._reader.read([index])[0]
        except RuntimeError as error:
            raise_if_io_error(error)
            raise DataError(
                f"{self._path}: record {index}", "the record fails its checksum", "Copy the file again."
            ) from None
        return record
