"""A folder on a file system."""

from __future__ import annotations

import os
from collections.abc import Iterable

import xxhash

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.handles import reading, unreachable
from viewgrain.grain_sources.files.index_cache import Index, file_stamp, pack_text, unpack_text
from viewgrain.grain_sources.files.names import Names, encode, is_litter, pack_names
from viewgrain.grain_sources.stores.store import Store


class DirectoryStore(Store):
    """Lists the tree once, following symbolic links. Later opens only check each folder's time stamp."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.names = Names(index_cache.cached(f"directory {path}", self._is_current, self._scan))

    def _is_current(self, index: Index) -> bool:
        try:
            stamps = unpack_text(index["folders"])
            return all(file_stamp(os.stat(self.where(folder))) == stamp for folder, stamp in stamps.items())
        except OSError:
            return False

    def _scan(self) -> dict[str, Array]:
        names: list[bytes] = []
        stamps: dict[str, str] = {}
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
        while pending:
            folder, ancestors = pending.pop()
            with reading(self.where(folder)):
                status = os.stat(self.where(folder))
                identity = status.st_dev, status.st_ino
                if identity in ancestors:  # A link back up the tree.
                    continue
                stamps[folder] = file_stamp(status)
                found = len(names) + len(pending)
                with os.scandir(self.where(folder)) as entries:
                    for entry in entries:
                        if is_litter(entry.name):
                            continue
                        if entry.is_dir():
                            pending.append((f"{folder}{entry.name}/", ancestors | {identity}))
                        elif entry.is_file() or not os.path.exists(entry):  # A broken link fails when read.
                            names.append(encode(folder + entry.name))
            if folder and found == len(names) + len(pending):
                names.append(encode(folder))
        return pack_names(sorted(names)) | {"folders": pack_text(stamps)}

    def _stamp(self, positions: Iterable[int]) -> str:
        digest = xxhash.xxh3_64()
        for position in positions:
            with reading(path := self.where(self.names[position])):
                digest.update(file_stamp(os.stat(path)).encode())
        return digest.hexdigest()

    def read_at(self, position: int) -> bytes:
        path = self.where(self.names[position])
        try:
            descriptor = os.open(path, os.O_RDONLY)  # A file object makes twice the system calls.
            try:
                self._check_size(position, size := os.fstat(descriptor).st_size)
                data = os.read(descriptor, size + 1)
                while len(data) != size and (more := os.read(descriptor, 2**20)):
                    data += more
                return data
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
            raise unreachable(path, error) from None
