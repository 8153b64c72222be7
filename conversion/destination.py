"""The folder that a dataset is written to, on a disk or in a bucket. Each file appears whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.records.manifest import UNFINISHED, Part

_MOST_CONDITIONAL_BYTES = 2**29  # A conditional write is held in memory.


class Host(NamedTuple):
    """One of `total` processes that write a dataset. Number 0 publishes it and cleans up."""

    number: int = 0
    total: int = 1

    def own(self, stem: str) -> str:
        """Returns a name that no other host writes."""
        return f"{stem}.{self.number}" if self.number else stem


class Destination:
    """A folder on a disk.

    Attributes:
        work: The local folder for temporary files.
        is_growing: Whether the dataset here is being extended. Its files are then neither replaced nor removed, since
            a source that is open may still read them.
    """

    is_growing = False

    def __init__(self, target: File, host: Host) -> None:
        self.target, self.host, self.work = target, host, Path(target, UNFINISHED)

    @contextlib.contextmanager
    def temporary(self) -> Iterator[Path]:
        """Yields a unique path, since a cluster may run the same task twice at once."""
        if not self.target.is_local:  # A cluster's worker then needs no shared folder.
            self.work.mkdir(parents=True, exist_ok=True)
        path = self.work / self.host.own(f"{uuid.uuid4().hex}.tmp")
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def remove_temporaries(self) -> None:
        for path in self.work.glob(self.host.own("*.tmp")):
            path.unlink(missing_ok=True)

    def stage(self, temporary: Path, stem: str, extension: str, records: int) -> Part:
        """Names a complete temporary file after its checksum, and stores it to await the manifest."""
        checksum = LocalFile(temporary).checksum()
        part = Part(manifest.part_name(stem, checksum, extension), records, temporary.stat().st_size, checksum)
        self._store(temporary, part)
        return part

    def _store(self, temporary: Path, part: Part) -> None:
        flush(temporary)
        temporary.replace(self.work / part.file)

    def has(self, part: Part) -> bool:
        """Returns whether a staged file is intact. A killed run may have moved it into place."""
        places = map(self.target.child, (unfinished(part.file), part.file))
        return any(file.is_file() and file.checksum() == part.checksum for file in places)

    def place(self, part: Part, name: str) -> None:
        """Gives a staged file its name in the dataset."""
        if not self._holds(self.target.child(name), part):
            (self.work / part.file).replace(self.target.child(name))

    def _holds(self, file: File, part: Part) -> bool:
        """A file is not written again, since a source that is open may refuse a new version of the same bytes."""
        return file.is_file() and (self.is_growing or file.checksum() == part.checksum)

    def write(self, name: str, data: bytes, **condition: Any) -> None:
        """Writes a small file. Only a bucket can test the condition, which `unchanged` gives."""
        path = Path(self.target, name)
        is_final = path.parent != self.work  # Unfinished work is checked before use, so a crash may damage it.
        with self.temporary() as temporary:
            temporary.write_bytes(data)
            if is_final:
                flush(temporary)
                flush(path.parent)
            temporary.replace(path)
        if is_final:
            flush(path.parent)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            Path(self.target, name).unlink(missing_ok=True)

    def clear(self) -> None:
        """Removes the unfinished work."""
        shutil.rmtree(self.work, ignore_errors=True)


class _Bucket(Destination):
    """Files are made in the cache, and uploaded straight to their place, since a bucket cannot rename."""

    target: Url

    def __init__(self, target: Url, host: Host) -> None:
        if target.is_web:
            raise ValueError("A web server cannot be written to. Give a folder, or a gs://, s3:// or az:// address.")
        self.target, self.host = target, host
        self.work = index_cache.folder() / "uploads" / xxhash.xxh3_64_hexdigest(os.fsencode(host.own(target)))

    def _store(self, temporary: Path, part: Part) -> None:
        file = self.target.child(part.file)
        # Host 0 and a host that restarted may both be redoing this shard.
        only_new = self.host.total > 1 and part.bytes <= _MOST_CONDITIONAL_BYTES and not file.is_file()
        if not self._holds(file, part):
            with temporary.open("rb") as content, contextlib.suppress(FileExistsError):
                file.write(content, only_new=only_new)

    def has(self, part: Part) -> bool:
        return (file := self.target.child(part.file)).is_file() and file.size == part.bytes

    def place(self, part: Part, name: str) -> None:
        if name != part.file and not self._holds(final := self.target.child(name), part):
            self.target.child(part.file).copy_to(final)

    def write(self, name: str, data: bytes, **condition: Any) -> None:
        self.target.child(name).write(io.BytesIO(data), **condition)

    def remove(self, names: Iterable[str]) -> None:
        list(self.target.overlapped(Url.remove, map(self.target.child, names)))

    def clear(self) -> None:
        self.remove(map(unfinished, self.target.child(UNFINISHED).children()))


def destination_at(target: File, inputs: Iterable[str], host: Host) -> Destination:
    """Returns the destination for `target`. Raises if it is inside one of `inputs`, the paths being read."""
    for path in inputs:
        if Path(path).resolve() in Path(target).resolve().parents:
            raise ValueError(f"The destination {target} is inside the dataset being read. Choose a folder outside it.")
    return _Bucket(target, host) if isinstance(target, Url) else Destination(target, host)


def unfinished(name: str) -> str:
    """Returns the path of a file that other hosts and later runs can find, until the dataset is published."""
    return f"{UNFINISHED}/{name}"


def unchanged(file: File) -> dict[str, Any]:
    """Returns the condition for a write that fails if `file` is no longer as it was first seen."""
    return {"replacing": file.stamp} if file.is_file() else {"only_new": True}


def lock_or_raise(file: IO[Any], where: object, if_taken: str) -> bool:
    """Returns whether the file is locked. Some network file systems have no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DataError(where, if_taken, "Wait for it to end.") from None
    except OSError:
        return False
    return True


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
