"""The one reader of `.npy` and `.npz` data. It checks a header against the bytes that follow before it allocates."""

from __future__ import annotations

import contextlib
import io
import math
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES, MAX_UNPACKED_ARRAY_BYTES
from viewgrain.grain_sources.files.file import File, streamed, too_large, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.retries import is_storage_failure
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.stores.zip import LISTING_ERRORS, data_start

SIGNATURE = b"\x93NUMPY"
_MOST_HEADER_BYTES = 10_000  # NumPy's own limit.
_PIECE = 2**24


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    start: int

    @property
    def size(self) -> int:
        return 0 if self.dtype.hasobject else math.prod(self.shape) * self.dtype.itemsize


def header(stream: IO[bytes], size: int, where: str) -> Header:
    """Reads the header at the start of `stream`, and raises unless the values fit in the stream's `size` bytes."""
    if len(magic := stream.read(8)) < 8 or magic[:7] not in [SIGNATURE + bytes([major]) for major in (1, 2, 3)]:
        raise truncated(where, "it does not start as a NumPy array does")
    width = 2 if magic[6] == 1 else 4
    if (length := int.from_bytes(stream.read(width), "little")) > _MOST_HEADER_BYTES:
        raise truncated(where, f"its header claims {length:,} bytes, and the limit is {_MOST_HEADER_BYTES:,}")
    text = stream.read(length)
    try:
        # NumPy has no public parser of version 3, whose header is UTF-8.
        text = text.decode().encode("ascii", "backslashreplace") if magic[6] == 3 else text
        fields = np.lib.format.read_array_header_2_0(io.BytesIO(len(text).to_bytes(4, "little") + text))
        found = Header(*fields, 8 + width + length)
        np.broadcast_to(0, found.shape)  # Raises for a shape that no array can have.
    except Exception as error:  # noqa: BLE001 (A bad header raises anything from MemoryError to TokenError.)
        raise truncated(where, f"its header cannot be read: {str(error)[:80]}") from None
    if found.start + found.size > size or math.prod(filter(None, found.shape)) > max(size, MAX_MEMBER_BYTES):
        raise truncated(where, f"{size:,} bytes do not hold {found.dtype} of shape {found.shape}")
    return found


def _values(stream: IO[bytes], stated: Header, where: str) -> Array:
    if stated.dtype.hasobject:
        raise DataError(where, "it holds pickled objects", "Save it again as numbers or text.")
    data = bytearray()  # It grows with what is really there, since a ZIP's sizes may be as wrong as the header.
    while len(data) < stated.size:
        if not (piece := stream.read(min(_PIECE, stated.size - len(data)))):
            raise truncated(where)
        data += piece
    return _checked(np.ndarray(stated.shape, stated.dtype, data, order="F" if stated.is_fortran else "C"), where)


def _checked(array: Array, where: str) -> Array:
    """Raises if an array of text holds numbers that are no characters, which NumPy would hand to Python unchecked."""
    if array.dtype.kind == "U" and array.nbytes:
        codes = np.frombuffer(array.tobytes(), f"{array.dtype.byteorder}u4")
        if codes.max() > sys.maxunicode:
            raise truncated(where, "its text is not Unicode")
    for name in array.dtype.names or ():
        _checked(array[name], where)
    return array


def npy(data: bytes, where: str) -> Array:
    """Returns the array in the bytes of a `.npy` file."""
    stream = io.BytesIO(data)
    return _values(stream, header(stream, len(data), where), where)


def npz(data: bytes, where: str) -> dict[str, Array]:
    """Returns the arrays in the bytes of a `.npz` file."""
    arrays = {}
    with _archive(Window(data, 0, len(data), where), where) as (archive, listed):
        if (size := sum(member.file_size for member in listed.values())) > MAX_MEMBER_BYTES:
            raise too_large(where, size)
        for name, member in listed.items():
            with archive.open(member) as stream:
                inner = f"{where}: {name}"
                arrays[name] = _values(stream, header(stream, member.file_size, inner), inner)
    return arrays


def headers(file: File | Window, where: str) -> dict[str, tuple[Header, zipfile.ZipInfo]]:
    """Lists the arrays in a `.npz` file, without reading their values."""
    found = {}
    with _archive(file, where) as (archive, listed):
        for name, member in listed.items():
            with archive.open(member) as stream:
                found[name] = header(stream, member.file_size, f"{where}: {name}"), member
    return found


@contextlib.contextmanager
def _archive(file: File | Window, where: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
    try:
        with streamed(file) as stream, zipfile.ZipFile(stream) as archive:
            listed = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
            if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in listed.values()):
                raise DataError(where, "it is compressed as NumPy's files never are", "Save it again with np.savez.")
            if any(each.compress_type == zipfile.ZIP_STORED and each.file_size > file.size for each in listed.values()):
                raise truncated(where)
            yield archive, listed
    except (*LISTING_ERRORS, OSError, RuntimeError, zlib.error) as error:
        if is_storage_failure(error):
            raise
        raise truncated(where, str(error)[:120]) from None


def _loaded(file: File, member: str | None, stated: Header) -> Array:
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(_archive(file, file))[0].open(member) if member else file.stream()
        stream = stack.enter_context(opened)
        stream.read(stated.start)
        return _values(stream, stated, file)


def columns(file: File, name: str) -> list[NpyRows]:
    """Returns the arrays in a `.npz` file, or the one in a `.npy` file under `name`."""
    if file.head(2) == b"PK":
        return [NpyRows(file, inner, *found) for inner, found in headers(file, file).items()]
    with file.stream() as stream:
        return [NpyRows(file, name, header(stream, file.size, file))]


class NpyRows:
    """A stored array indexed along its first axis. If `dtype` has objects, it is a pickle and must not be read."""

    def __init__(self, file: File, name: str, stated: Header, member: zipfile.ZipInfo | None = None) -> None:
        self._file, self.name, self.advice, self._memory = file, name, "", None
        self.shape, is_fortran, self.dtype, self._start = stated
        if is_fortran or (member and member.compress_type != zipfile.ZIP_STORED):
            self.advice = f"{name} is {'in Fortran order' if is_fortran else 'compressed'}, so it is held in memory."
            if (size := stated.size) > MAX_UNPACKED_ARRAY_BYTES:
                cause = f"{self.advice[:-1]}, and {size:,} bytes are over the limit of {MAX_UNPACKED_ARRAY_BYTES:,}"
                raise DataError(file, cause, "Save it in C order with np.save or np.savez.")
            self._memory = Handle(_loaded, file, member and member.filename, stated)
        elif member:
            if (start := data_start(file.read, member.header_offset)) is None:
                raise truncated(f"{file}: {name}")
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
        return _checked(rows.astype(self.dtype.newbyteorder("=")), self._file)

    def __getitem__(self, index: int) -> Any:
        return self._rows(index, 1)[0]

    def whole(self) -> Array:
        return self._rows(0, len(self))
