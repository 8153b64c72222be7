"""An uncompressed TAR archive. `tarfile` lists it once; members are then read by offset."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator, Mapping
from typing import ClassVar

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import truncated
from viewgrain.grain_sources.stores.archive import ArchiveStore, Entry, link_target

_MOST_HEADER_BYTES = 2**24


class _HeaderReader(io.BufferedReader):
    """Refuses huge reads, since `tarfile` allocates whatever length a long name or a PAX header claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MOST_HEADER_BYTES:
            raise tarfile.ReadError("a header claims an impossible length")
        return super().read(size)


class TarStore(ArchiveStore):
    kind = "tar"
    COLUMNS: ClassVar[Mapping[str, str]] = {"offset": "i8", "size": "i8"}

    def entries(self) -> Iterator[Entry]:
        size = self.file.size
        try:
            with self.file.stream(_HeaderReader) as stream:
                # `tarfile` stops silently at a damaged header, at truncation, and where `cat` joined two archives.
                while stream.tell() < size:
                    archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")
                    while (info := archive.next()) is not None:
                        archive.members.clear()  # type: ignore[attr-defined]
                        if info.size < 0 or not info.offset < archive.offset <= size:
                            raise truncated(self.path, f"it ends inside {info.name}")
                        if entry := self._entry(info):
                            yield entry
                    stream.seek(archive.offset)
                    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                        raise truncated(self.path, f"neither a header nor the end mark is at byte {archive.offset:,}")
                    while block := stream.read(tarfile.BLOCKSIZE):
                        if any(block):
                            stream.seek(-len(block), io.SEEK_CUR)
                            break
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
            raise truncated(self.path, str(error)) from None

    def _entry(self, info: tarfile.TarInfo) -> Entry | None:
        if info.issparse():
            raise DataError(self.where(info.name), "it is a sparse member", "Pack the archive again without --sparse.")
        if info.isfile():
            return Entry(info.name, (info.offset_data, info.size))
        if info.islnk():
            return Entry(info.name, link=info.linkname.lstrip("/"))
        if info.issym():
            return Entry(info.name, link=link_target(info.name, info.linkname))
        return Entry(info.name) if info.isdir() else None

    def extract(self, position: int, *numbers: int) -> bytes:
        return self.file.read(*numbers)

    def start_of(self, position: int, *numbers: int) -> int:
        return numbers[0]
