"""Where a dataset is written. The old dataset, if any, stays valid until the new manifest replaces it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from viewgrain.conversion import tfds
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.records.manifest import Part


class Writer(NamedTuple):
    """One of `total` processes that write to a destination. Number 0 publishes the dataset and cleans up."""

    number: int
    total: int

    @property
    def suffix(self) -> str:
        return str(self.number or "")


ALONE = Writer(0, 1)


class Destination:
    """A folder on a disk.

    Attributes:
        work: The local folder for unfinished work.
        writer: This process's place among those that write here.
        is_growing: Whether the dataset here is being extended. Its files are then neither replaced nor removed, since
            a source that is open may still read them.
    """

    is_growing = False

    def __init__(self, target: File, writer: Writer = ALONE) -> None:
        self.target, self.work, self.writer = target, Path(target, manifest.UNFINISHED), writer

    @contextlib.contextmanager
    def writing(self, overwrite: bool) -> Iterator[None]:
        """Checks and locks the destination, and provides the `work` folder for the duration of the block."""
        with working_in(self.work, self.is_replacing(overwrite), self.writer):
            yield

    def is_replacing(self, overwrite: bool) -> bool:
        """Returns whether there is a dataset to replace. Raises if the folder holds files that we did not write."""
        target = self.target
        if not (target.is_folder() or target.is_file() or os.path.exists(target)):
            return False
        if target.is_folder():
            if manifest.is_converted(target):
                if not overwrite:
                    raise DataError(
                        target, "a dataset is already here", "Pass overwrite=True (--overwrite) to replace it."
                    )
                return True
            names = set(target.children()) - {manifest.UNFINISHED, "lost+found", ".DS_Store"}
            if target.child(manifest.UNFINISHED).is_folder():
                names -= set(tfds.METADATA_FILES)
            if all(map(manifest.is_own_file, names)):
                return False
        raise DataError(target, "it exists and is not a converted dataset", "Choose a new or empty folder.")

    def temporary(self) -> contextlib.AbstractContextManager[Path]:
        return _temporary_file(self.work, self.writer)

    def receipt(self, name: str) -> File:
        return self.target.child(f"{manifest.UNFINISHED}/{name}")

    def accept(self, part: Part, receipt: str, text: str) -> None:
        """Records that a shard in `work` is finished, by writing `text` as its receipt."""
        self.leave(receipt, text.encode())

    def leave(self, name: str, data: bytes) -> None:
        """Writes a file among the receipts, where other hosts and later runs find it."""
        with self.temporary() as temporary:
            temporary.write_bytes(data)
            temporary.replace(self.receipt(name))

    def discard_unfinished(self) -> None:
        """Removes what earlier runs left, so that none of it is used, even if this run is killed too."""
        for path in sorted(self.work.glob("*-*"), key=lambda path: path.suffix != ".json"):  # Receipts go first.
            path.unlink()

    def has_arrived(self, part: Part) -> bool:
        """Returns whether a shard that a cluster reports as written is visible from this machine."""
        return (self.work / part.file).exists()

    def has(self, part: Part) -> bool:
        """Returns whether the shard is intact, in `work` or in the target, where a killed run may have moved it."""
        places = LocalFile(self.work / part.file), self.target.child(part.file)
        return any(file.is_file() and file.checksum() == part.checksum for file in places)

    def publish(self, files: Mapping[str, str], texts: Mapping[str, str]) -> None:
        """Moves `files` from their present names to their final ones, then writes `texts`, the manifest last.

        Only then does it remove the files of a dataset that it replaces.
        """
        destination, was_tfds = self.work.parent, self.is_tfds()
        for name, text in texts.items():
            (self.work / f"{name}.tmp").write_text(text, encoding="utf-8", errors="surrogateescape")
            flush(self.work / f"{name}.tmp")
        for present, final in files.items():
            if ((self.work / present).exists() and not self.is_growing) or not (destination / final).exists():
                (self.work / present).replace(destination / final)
        flush(destination)
        for name in sorted(texts, key=lambda name: name == manifest.FILE):
            (self.work / f"{name}.tmp").replace(destination / name)
        flush(destination)
        for name in self.outdated(files, texts, was_tfds):
            (destination / name).unlink()

    def is_tfds(self) -> bool:
        return any(name.startswith("viewgrain-") for name in self.target.children())

    def outdated(self, files: Mapping[str, str], texts: Mapping[str, str], was_tfds: bool) -> list[str]:
        others = set(self.target.children()) - {*files.values(), *texts}
        if self.is_growing:
            others &= files.keys()  # A bucket renames by copying, which leaves the first name behind.
        return [name for name in others if manifest.is_own_file(name) or (was_tfds and name in tfds.METADATA_FILES)]


@contextlib.contextmanager
def working_in(folder: Path, replacing: bool, writer: Writer = ALONE) -> Iterator[None]:
    """Creates and locks the work folder. After a failure it is kept only if another run can use its shards."""
    destination = folder.parent
    created = not destination.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"lock{writer.suffix}").open("w") as lock:
        lock_or_raise(lock, destination, "another conversion is writing here")
        _remove_temporaries(folder, writer)
        try:
            yield
        except BaseException as error:
            _remove_temporaries(folder, writer)
            is_useless = not any(folder.glob("shard-*.json")) or (replacing and isinstance(error, DataError))
            if is_useless and writer == ALONE:
                shutil.rmtree(folder, ignore_errors=True)
                if created and destination.exists() and not any(destination.iterdir()):
                    destination.rmdir()
            raise
    if not writer.number:
        shutil.rmtree(folder, ignore_errors=True)


def lock_or_raise(file: IO[Any], where: object, if_taken: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DataError(where, if_taken, "Wait for it to end.") from None
    except OSError:  # Some network file systems have no locks.
        pass


def _remove_temporaries(folder: Path, writer: Writer) -> None:
    for path in folder.glob(f"*.tmp{writer.suffix}"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _temporary_file(folder: Path, writer: Writer) -> Iterator[Path]:
    """Yields a unique path, since a cluster may run the same task twice at once."""
    path = folder / f"{uuid.uuid4().hex}.tmp{writer.suffix}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def finish_part(temporary: Path, stem: str, extension: str, records: int) -> Part:
    """Flushes a complete temporary file to disk, and renames it after its checksum."""
    flush(temporary)
    checksum = LocalFile(temporary).checksum()
    part = Part(manifest.part_name(stem, checksum, extension), records, temporary.stat().st_size, checksum)
    temporary.replace(temporary.with_name(part.file))
    return part


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
