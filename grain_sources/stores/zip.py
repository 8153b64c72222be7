"""A ZIP archive. `zipfile` lists it once; members are then read by offset, with no lock and no shared position."""

from __future__ import annotations

import bz2
import contextlib
import lzma
import stat
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

import imagecodecs

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import truncated
from viewgrain.grain_sources.files.names import decode
from viewgrain.grain_sources.stores.archive import ArchiveStore, Entry, link_target

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_MOST_UINT32 = 2**32 - 1
_MOST_LINK_BYTES = 4096
USUAL_HEADER_BYTES = 256
LISTING_ERRORS = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, EOFError, struct.error)
"""What `zipfile` raises when it lists a damaged archive."""


def _unlzma(data: bytes, size: int) -> bytes:
    # After ZIP's 4-byte preamble come the LZMA properties. With a length, they make a .lzma header.
    stream = data[4:9] + b"\xff" * 8 + data[9:]
    return lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=2**31).decompress(stream, size)


# Each decoder stops at the listed size, so a member cannot expand beyond the limit.
_DECOMPRESS: dict[int, Callable[[bytes, int], bytes | bytearray]] = {
    zipfile.ZIP_STORED: lambda data, size: data,
    zipfile.ZIP_DEFLATED: lambda data, size: imagecodecs.deflate_decode(data, raw=True, out=size),
    zipfile.ZIP_BZIP2: lambda data, size: bz2.BZ2Decompressor().decompress(data, size),
    zipfile.ZIP_LZMA: _unlzma,
    93: lambda data, size: imagecodecs.zstd_decode(data, out=size),
}


def data_start(read: Callable[[int, int], bytes], offset: int) -> int | None:
    """Returns the offset of the data after the local header at `offset`, or None if no header is there."""
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(read(offset, _LOCAL_HEADER.size))
    return offset + _LOCAL_HEADER.size + name_bytes + extra_bytes if signature == b"PK\3\4" else None


class ZipStore(ArchiveStore):
    kind = "zip"
    COLUMNS: ClassVar[Mapping[str, str]] = {"offset": "i8", "packed": "u4", "size": "u4", "crc": "u4", "method": "u1"}

    def entries(self) -> Iterator[Entry]:
        self._refuse_split_archive()
        try:
            with self.file.stream() as stream, zipfile.ZipFile(stream) as archive:
                for info in archive.infolist():
                    yield self._entry(archive, info)
        except LISTING_ERRORS as error:
            raise truncated(self.path, str(error)) from None

    def _refuse_split_archive(self) -> None:
        file = self.file
        tail = file.read(max(0, file.size - 2**16 - 22), min(file.size, 2**16 + 22))
        end = tail.rfind(b"PK\5\6")
        disk = int.from_bytes(tail[end + 4 : end + 6], "little") if end >= 0 else 0
        if disk not in (0, 0xFFFF) or (end < 0 and file.read(0, 4) == b"PK\7\x08"):
            raise DataError(self.path, "it is one part of a multi-part ZIP", "Join them: zip -s 0 IN.zip --out ALL.zip")

    def _entry(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Entry:
        name = info.filename
        if not info.flag_bits & _UTF8_NAME:  # macOS and Linux write UTF-8 without saying so.
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if name.endswith(("/", "\\")):
            return Entry(name)
        if info.flag_bits & _ENCRYPTED:
            raise DataError(self.where(name), "it is encrypted", "Extract the archive, and open the folder.")
        if info.compress_type not in _DECOMPRESS:
            method = "Deflate64" if info.compress_type == 9 else f"method {info.compress_type}"
            raise DataError(
                self.where(name), f"it is compressed by {method}", "Extract the archive with 7-Zip or unzip."
            )
        if not 0 <= info.header_offset < self.file.size:
            raise truncated(self.path, f"{name} lies outside it")
        sizes = min(info.compress_size, _MOST_UINT32), min(info.file_size, _MOST_UINT32)
        numbers = info.header_offset, *sizes, info.CRC, info.compress_type
        if stat.S_ISLNK(info.external_attr >> 16) and max(sizes) <= _MOST_LINK_BYTES:
            return Entry(name, link=link_target(name, decode(self._extract(name, *numbers))))
        return Entry(name, numbers)

    def start_of(self, position: int, *numbers: int) -> int | None:
        return data_start(self.file.read, numbers[0]) if numbers[-1] == zipfile.ZIP_STORED else None

    def extract(self, position: int, *numbers: int) -> bytes:
        return self._extract(self.names[position], *numbers)

    def _extract(self, name: str, offset: int, packed: int, size: int, crc: int, method: int) -> bytes:
        read = self.file.around(offset, USUAL_HEADER_BYTES + len(name) + packed)
        if (start := data_start(read, offset)) is not None:
            stored = read(start, packed)
            with contextlib.suppress(RuntimeError, ValueError, OSError, lzma.LZMAError):
                data = bytes(_DECOMPRESS[method](stored, size)) if size else b""
                if len(data) == size and imagecodecs.deflate_crc32(data) == crc:
                    return data
        raise DataError(self.where(name), "the member is corrupt (CRC mismatch)", "Copy or download the archive again.")
