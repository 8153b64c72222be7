"""The TFRecord format: each record has a length and two CRCs, and the file may be GZIP- or ZLIB-compressed."""

from __future__ import annotations

import array
import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.decompressing import GZIP_OR_ZLIB, Decompressing
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File

_HEADER, _CRC = struct.Struct("<QI"), struct.Struct("<I")
_FRAME_BYTES = _HEADER.size + _CRC.size
_HEAD_BYTES = 4096


def _crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(record: bytes) -> bytes:
    """Returns a record with its length and CRCs, as it is stored in a file."""
    return _HEADER.pack(len(record), _crc(len(record).to_bytes(8, "little"))) + record + _CRC.pack(_crc(record))


def _is_header(data: bytes) -> bool:
    return len(data) >= _HEADER.size and _crc(data[:8]) == _HEADER.unpack_from(data)[1]


def is_tfrecord(file: File) -> bool:
    head = file.head(_HEAD_BYTES)
    try:
        return _is_header(head) or _is_header(zlib.decompressobj(GZIP_OR_ZLIB).decompress(head, _HEADER.size))
    except zlib.error:
        return False


def is_compressed(file: File) -> bool:
    """Returns whether the file is GZIP or ZLIB. The CRC is tried first, since a length may look like either."""
    head = file.head(_HEAD_BYTES)
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return not _is_header(head) and (is_zlib or head.startswith(b"\x1f\x8b"))


def _damaged(path: str, number: int, cause: str) -> DataError:
    return DataError(f"{path}: record {number}", cause, "Copy or download the file again.")


def _cut(path: str, number: int) -> DataError:
    return _damaged(path, number, f"the file is cut short, after {number:,} whole records")


def _length(header: bytes, path: str, number: int) -> int:
    if len(header) < _HEADER.size:
        raise _cut(path, number)
    if not _is_header(header):
        raise _damaged(path, number, "its length fails its checksum")
    length: int = _HEADER.unpack_from(header)[0]
    if length > MAX_MEMBER_BYTES:
        raise _damaged(path, number, f"it claims {length:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}")
    return length


def _checked(record: bytes, crc: bytes, path: str, number: int) -> bytes:
    if _CRC.pack(_crc(record)) != crc:
        raise _damaged(path, number, "the record fails its checksum")
    return record


def stream(path: File) -> Iterator[bytes]:
    """Yields each record in turn, with both CRCs checked. Only one record is in memory at a time."""
    with path.stream() as file:
        read = Decompressing(file.read).read if is_compressed(path) else file.read
        for number in itertools.count():
            try:
                if not (header := read(_HEADER.size)):
                    return
                record, crc = read(_length(header, path, number)), read(_CRC.size)
            except EOFError:
                raise _cut(path, number) from None
            except Undecodable as error:
                raise _damaged(path, number, str(error)) from None
            if len(crc) < _CRC.size:
                raise _cut(path, number)
            yield _checked(record, crc, path, number)


class TfRecordFile:
    """An uncompressed TFRecord file, read by index. `offsets` holds each record's start, then the file's size."""

    def __init__(self, path: File, offsets: Array | None = None) -> None:
        self._path = path
        if offsets is None:
            self._index = index_cache.cached(f"tfrecord {path}", path.stamp, lambda: {"offsets": self._scan()})
        else:
            self._index = index_cache.Index({"offsets": offsets})

    def _scan(self) -> Array:
        file, offsets = self._path, array.array("q", [0])
        while (at := offsets[-1]) < file.size:
            header = file.read(at, min(_HEADER.size, file.size - at))
            offsets.append(at + _FRAME_BYTES + _length(header, self._path, len(offsets) - 1))
        if offsets[-1] > file.size:
            raise _cut(self._path, len(offsets) - 2)
        return np.asarray(offsets)

    def __len__(self) -> int:
        return len(self._index["offsets"]) - 1

    def read(self, index: int) -> bytes:
        return bytes(self.view(index))

    def view(self, index: int) -> memoryview:
        """Like `read`, without a copy."""
        start, stop = self._index["offsets"][index : index + 2].tolist()
        data = self._path.read(start, stop - start)
        _length(data, self._path, index)
        record: Any = np.frombuffer(data, np.uint8)[_HEADER.size : -_CRC.size]  # The checksum takes no memoryview.
        _checked(record, data[-_CRC.size :], self._path, index)
        return memoryview(record)
