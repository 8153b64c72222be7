"""One ArrayRecord file."""

from __future__ import annotations

from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.handles import OpenFile, truncated


def array_record_module() -> Any:
    """Imported on use: the library has no wheel for some platforms."""
    from array_record.python import array_record_module

    return array_record_module


class ArrayRecordFile:
    def __init__(self, path: str, name: str | None = None) -> None:
        self._path = name or path
        OpenFile(path)  # The reader below does not tell a missing file from a damaged one.
        self._reader = array_record_module().ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
        if not self._reader.ok():
            raise truncated(path)

    def __len__(self) -> int:
        return int(self._reader.num_records())

    def read(self, index: int) -> bytes:
        try:
            record: bytes = self._reader.read([index])[0]
        except RuntimeError:
            raise DataError(
                f"{self._path}: record {index}", "the record fails its checksum", "Copy the file again."
            ) from None
        return record
