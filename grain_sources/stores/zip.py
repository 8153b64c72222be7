"""A ZIP archive. `zipfile` lists it once; members are then read by offset, with no lock and no shared position."""

from __future__ import annotations

import bz2
import contextlib
import lzma
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import imagecodecs

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import truncated
from viewgrain.grain_sources.files.names import decode
from viewgrain.grain_sources.stores.archive import ArchiveStore, Entry, link_target
from viewgrain.grain_sources.stores.store import Store

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_MOST_UINT32 = 2**32 - 1
_MOST_LINK_BYTES = 4096
_MOST_DEFLATE_OVERHEAD = 512  # A block's code tables come before its first byte.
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


def _unwrap_offsets(members: Sequence[zipfile.ZipInfo]) -> None:
    """macOS writes archives of over 4 GiB without ZIP64, and `zipfile` takes the lost multiples for a prefix."""
    if members and members[0].header_offset and not members[0].header_offset % 2**32:
        offset = 0
        for info in members:
            info.header_offset = offset = offset + (info.header_offset - offset) % 2**32


class ZipStore(ArchiveStore):
    kind = "zip"
    COLUMNS: ClassVar[Mapping[str, str]] = {"offset": "i8", "packed": "u4", "size": "u4", "crc": "u4", "method": "u1"}

    def in_encoding(self, encoding: str | None) -> Store:
        self.encoding = encoding
        if "legacy_name" in self._index and encoding:
            self._list()
        elif "legacy_name" in self._index:
            example = index_cache.unpack_text(self._index["legacy_name"])
            cause = f"some of its names are not Unicode, and are read in ZIP's own code page, as {example!r}"
            warn(self.path, f"{cause}. Pass encoding= with the right one, such as 'gbk' or 'cp437'.")
        return self

    def indexed(self) -> dict[str, Array]:
        self._legacy_name = ""
        return super().indexed() | ({"legacy_name": index_cache.pack_text(n)} if (n := self._legacy_name) else {})

    def entries(self) -> Iterator[Entry]:
        self._refuse_split_archive()
        try:
            with self.file.stream() as stream, zipfile.ZipFile(stream) as archive:
                _unwrap_offsets(archive.infolist())
                yield from map(self._entry, archive.infolist())
        except LISTING_ERRORS as error:
            raise truncated(self.path, str(error)) from None

    def _refuse_split_archive(self) -> None:
        file = self.file
        tail = file.read(max(0, file.size - 2**16 - 22), min(file.size, 2**16 + 22))
        end = tail.rfind(b"PK\5\6")
        disk = int.from_bytes(tail[end + 4 : end + 6], "little") if end >= 0 else 0
        if disk not in (0, 0xFFFF) or (end < 0 and file.read(0, 4) == b"PK\7\x08"):
            raise DataError(self.path, "it is one part of a multi-part ZIP", "Join them: zip -s 0 IN.zip --out ALL.zip")

    def _name(self, info: zipfile.ZipInfo) -> str:
        """Decodes a name that is not marked as UTF-8. macOS and Linux write UTF-8 without saying so."""
        raw = info.orig_filename.encode("cp437")
        # Windows archivers may add the name in UTF-8, in a field that holds the CRC of the other.
        if field := re.search(rb"(?s)up(..)\x01" + re.escape(zlib.crc32(raw).to_bytes(4, "little")), info.extra):
            return decode(info.extra[field.end() : field.end(1) + int.from_bytes(field[1], "little")])
        try:
            return raw.decode(self.encoding or "utf-8")
        except UnicodeError:
            if self.encoding:
                cause = f"its name is not {self.encoding} text"
                raise DataError(self.where(info.filename), cause, "Pass the right encoding=.") from None
            self._legacy_name = info.filename
            return info.filename

    def _entry(self, info: zipfile.ZipInfo) -> Entry:
        name = info.filename if info.flag_bits & _UTF8_NAME or info.orig_filename.isascii() else self._name(info)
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

    def head(self, position: int, count: int) -> bytes:
        """Unlike a window, it takes one remote request, and inflates the start of a deflated member."""
        offset, packed, _, _, method = (self._index[column].item(position) for column in self.COLUMNS)
        if offset < 0 or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return b""
        wanted = min(packed, count + _MOST_DEFLATE_OVERHEAD * (method == zipfile.ZIP_DEFLATED))
        read = self.file.around(offset, USUAL_HEADER_BYTES + len(self.names.raw(position)) + wanted)
        data = b"" if (start := data_start(read, offset)) is None else read(start, wanted)
        with contextlib.suppress(zlib.error):
            return data if method == zipfile.ZIP_STORED else zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, count)
        return b""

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
