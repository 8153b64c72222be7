"""Rows of a `.npy` file or of a `.npz` member, read by offset where the file allows it."""

from __future__ import annotations

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_UNPACKED_ARRAY_BYTES
from viewgrain.grain_sources.files.file import File, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.stores.zip import data_start

SIGNATURE = b"\x93NUMPY"


@contextlib.contextmanager
def _stream(file: File, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with file.stream() as stream:
            if member is None:
                yield stream
            else:
                with zipfile.ZipFile(stream) as archive, archive.open(member) as inner:
                    yield inner
    except (ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise truncated(file, str(error)[:120]) from None


def _loaded(file: File, member: str | None) -> Array:
    with _stream(file, member) as stream:
        array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    return array


def members(file: File) -> list[NpyRows]:
    """Returns the arrays in a `.npz` file."""
    with _stream(file, None) as stream, zipfile.ZipFile(stream) as archive:
        listed = [each for each in archive.infolist() if each.filename.endswith(".npy")]
    return [NpyRows(file, each.filename.removesuffix(".npy"), each) for each in listed]


class NpyRows:
    """A stored array indexed along its first axis. If `dtype` has objects, it is a pickle and must not be read."""

    def __init__(self, file: File, name: str, member: zipfile.ZipInfo | None = None) -> None:
        self._file, self.name, inner = file, name, member.filename if member else None
        where, format = f"{file}: {name}" if member else file, np.lib.format
        with _stream(file, inner) as stream:
            is_first = format.read_magic(stream) == (1, 0)
            header = format.read_array_header_1_0(stream) if is_first else format.read_array_header_2_0(stream)
            (self.shape, is_fortran, self.dtype), self._start = header, stream.tell()
        size = 0 if self.dtype.hasobject else math.prod(self.shape) * self.dtype.itemsize
        if self._start + size > (member.file_size if member else file.size):
            raise truncated(where)
        self.advice, self._memory = "", None
        if is_fortran or (member and member.compress_type != zipfile.ZIP_STORED):
            self.advice = f"{name} is {'in Fortran order' if is_fortran else 'compressed'}, so it is held in memory."
            if size > MAX_UNPACKED_ARRAY_BYTES:
                cause = f"{self.advice[:-1]}, and {size:,} bytes are over the limit of {MAX_UNPACKED_ARRAY_BYTES:,}"
                raise DataError(file, cause, "Save it in C order with np.save or np.savez.")
            self._memory = Handle(_loaded, file, inner)
        elif member:
            if (start := data_start(file.read, member.header_offset)) is None:
                raise truncated(where)
            self._start += start

    def __len__(self) -> int:
        return self.shape[0]

    def _rows(self, first: int, count: int) -> Array:
        if self._memory:
            rows = self._memory.get()[first : first + count]
        else:
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            rows = np.ndarray(
                (count, *self.shape[1:]), self.dtype, self._file.read(self._start + first * size, count * size)
            )
        return rows.astype(self.dtype.newbyteorder("="))

    def __getitem__(self, index: int) -> Any:
        return self._rows(index, 1)[0]

    def whole(self) -> Array:
        return self._rows(0, len(self))
