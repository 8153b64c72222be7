"""An uncompressed TAR archive. `tarfile` lists it once; members are then read by offset."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, ClassVar

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import truncated
from viewgrain.grain_sources.stores.archive import ArchiveStore, Entry, link_target

_MOST_HEADER_BYTES = 2**24
_GNU_DUMP_FOLDER = b"D"
_END_MARK_BYTES = 2 * tarfile.BLOCKSIZE


class _HeaderReader(io.BufferedReader):
    """Refuses huge reads, since `tarfile` allocates whatever length a long name or a PAX header claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MOST_HEADER_BYTES:
            raise tarfile.ReadError("a header claims an impossible length")
        return super().read(size)


class TarStore(ArchiveStore):
    kind = "tar"
    COLUMNS: ClassVar[Mapping[str, str]] = {"offset": "i8", "size": "i8"}

    @property
    def is_unclosed(self) -> bool:
        """Whether it has no end mark, and so may have lost whole members."""
        return "unclosed" in self._index

    def indexed(self) -> dict[str, Array]:
        return super().indexed() | ({"unclosed": np.ones(1, bool)} if self._zeros < _END_MARK_BYTES else {})

    def entries(self) -> Iterator[Entry]:
        self._zeros = 0
        try:
            with self.file.stream(_HeaderReader) as stream:
                # `tarfile` stops silently at a damaged header, at truncation, and where `cat` joined two archives.
                while stream.tell() < self.file.size:
                    archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")
                    yield from self._members(archive)
                    stream.seek(archive.offset)
                    self._zeros = _skip_zeros(stream)
                    if not self._zeros and archive.offset < self.file.size:
                        raise truncated(self.path, f"neither a header nor the end mark is at byte {archive.offset:,}")
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
            raise truncated(self.path, str(error)) from None

    def _members(self, archive: tarfile.TarFile) -> Iterator[Entry]:
        size = self.file.size
        while (info := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            entry = self._entry(info)
            end = info.offset_data + info.size if info.isfile() else archive.offset
            if info.size < 0 or not info.offset < archive.offset or end > size:
                raise truncated(self.path, f"it ends inside {info.name}")
            if entry:
                yield entry
            if archive.offset > size:  # Only padding is missing, for which `tarfile` would raise.
                return

    def _entry(self, info: tarfile.TarInfo) -> Entry | None:
        if info.issparse():
            raise DataError(self.where(info.name), "it is a sparse member", "Extract the archive, and open the folder.")
        if info.type == _GNU_DUMP_FOLDER:  # `tarfile` takes the times in such an archive's headers for folder names.
            raise DataError(self.path, "it is an incremental dump", "Extract the archive, and open the folder.")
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


def _skip_zeros(stream: IO[bytes]) -> int:
    """Moves to the next block that is not all zeros, and returns the number of bytes skipped."""
    start = stream.tell()
    while (block := stream.read(tarfile.BLOCKSIZE)) and not any(block):
        pass
    return stream.seek(-len(block), io.SEEK_CUR) - start


def unclosed_warning(stores: Iterable[object]) -> str | None:
    """Returns one warning about all the TARs among `stores` that have no end mark, if any."""
    paths = [store.path for store in stores if isinstance(store, TarStore) and store.is_unclosed]
    if not paths:
        return None
    return (
        f"{len(paths):,} TAR(s) have no end mark, such as {paths[0]}. Their members are whole, and are read. Either "
        "the writer never closed the file, or a copy was cut between two members: check the number of records."
    )
