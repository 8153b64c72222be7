"""Where a dataset is written. It holds the old dataset, or none, until the manifest makes it hold the new."""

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
    """One of `among` processes that share a destination. The first one publishes, and clears up."""

    number: int
    among: int

    @property
    def suffix(self) -> str:
        return str(self.number or "")


ALONE = Writer(0, 1)


class Destination:
    """A folder on a disk.

    Attributes:
        work: The local folder for unfinished work.
        writer: Which of the processes that write here this is.
    """

    def __init__(self, target: File, writer: Writer = ALONE) -> None:
        self.target, self.work, self.writer = target, Path(target, manifest.UNFINISHED), writer

    @contextlib.contextmanager
    def begun(self, overwrite: bool) -> Iterator[None]:
        with working_in(self.work, self.is_replacing(overwrite), self.writer):
            yield

    def is_replacing(self, overwrite: bool) -> bool:
        """Whether a dataset is there to be replaced. Files that we did not write are never touched."""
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
        """Takes a shard that is finished in `work`, and notes that."""
        with self.temporary() as temporary:
            temporary.write_text(text)
            temporary.replace(self.receipt(receipt))

    def has_arrived(self, part: Part) -> bool:
        """Whether a shard that a cluster reports can be seen from here."""
        return (self.work / part.file).exists()

    def has(self, part: Part) -> bool:
        """A run that was killed while it published has moved some shards already."""
        places = LocalFile(self.work / part.file), self.target.child(part.file)
        return any(file.is_file() and file.checksum() == part.checksum for file in places)

    def publish(self, files: Mapping[str, str], texts: Mapping[str, str]) -> None:
        """Gives `files` their final names for their present ones, then writes `texts`, the manifest last.

        Only then does it remove what the old dataset used.
        """
        destination, was_tfds = self.work.parent, self.is_tfds()
        for name, text in texts.items():
            (self.work / f"{name}.tmp").write_text(text, encoding="utf-8", errors="surrogateescape")
            flush(self.work / f"{name}.tmp")
        for present, final in files.items():
            if (self.work / present).exists() or not (destination / final).exists():
                (self.work / present).replace(destination / final)
        flush(destination)
        for name in sorted(texts, key=lambda name: name == manifest.FILE):
            (self.work / f"{name}.tmp").replace(destination / name)
        flush(destination)
        for name in self.outdated({*files.values(), *texts}, was_tfds):
            (destination / name).unlink()

    def is_tfds(self) -> bool:
        return any(name.startswith("viewgrain-") for name in self.target.children())

    def outdated(self, current: set[str], was_tfds: bool) -> list[str]:
        others = set(self.target.children()) - current
        return [name for name in others if manifest.is_own_file(name) or (was_tfds and name in tfds.METADATA_FILES)]


@contextlib.contextmanager
def working_in(folder: Path, replacing: bool, writer: Writer = ALONE) -> Iterator[None]:
    """After a failure the folder stays only if another run can use its shards."""
    destination = folder.parent
    created = not destination.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"lock{writer.suffix}").open("w") as lock:
        claim(lock, destination, "another conversion is writing here")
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


def claim(file: IO[Any], where: object, if_taken: str) -> None:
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
    """A name of its own, since a cluster may run one task twice at once."""
    path = folder / f"{uuid.uuid4().hex}.tmp{writer.suffix}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def keep(temporary: Path, stem: str, extension: str, records: int) -> Part:
    """Gives a complete file its lasting name, once it is on the disk."""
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
