"""The folder being written. It holds the old dataset, or none, until one rename makes it hold the new."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from viewgrain.conversion import bucket, tfds
from viewgrain.conversion.shards import flush
from viewgrain.core.errors import DataError
from viewgrain.grain_sources import paths
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.records import manifest


@contextlib.contextmanager
def workspace(destination: str, overwrite: bool) -> Iterator[Path]:
    """The local folder for unfinished work."""
    replacing = _check(destination, overwrite)
    if isinstance(destination, Url):
        with _working_in(bucket.staging(destination), False) as folder, bucket.begun(destination, folder):
            yield folder
    else:
        with _working_in(Path(destination), replacing) as folder:
            yield folder


@contextlib.contextmanager
def _working_in(destination: Path, replacing: bool) -> Iterator[Path]:
    """After a failure the folder stays only if another run can use its shards."""
    created = not destination.exists()
    folder = destination / manifest.UNFINISHED
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(destination, "another conversion is writing here", "Wait for it to end.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        _remove_temporaries(folder)
        try:
            yield folder
        except BaseException as error:
            _remove_temporaries(folder)
            if not any(folder.glob("shard-*.json")) or (replacing and isinstance(error, DataError)):
                shutil.rmtree(folder, ignore_errors=True)
                if created and destination.exists() and not any(destination.iterdir()):
                    destination.rmdir()
            raise
    shutil.rmtree(folder, ignore_errors=True)


def _check(destination: str, overwrite: bool) -> bool:
    """Whether a dataset is there to be replaced. Files that we did not write are never touched."""
    if not (paths.is_folder(destination) or paths.is_file(destination) or os.path.exists(destination)):
        return False
    if paths.is_folder(destination):
        if manifest.is_converted(destination):
            if not overwrite:
                raise DataError(
                    destination,
                    "a dataset is already here",
                    "Pass overwrite=True (--overwrite) to replace it.",
                )
            return True
        names = set(paths.names_in(destination)) - {manifest.UNFINISHED, "lost+found", ".DS_Store"}
        if paths.is_folder(paths.join(destination, manifest.UNFINISHED)):
            names -= set(tfds.METADATA_FILES)
        if all(map(manifest.is_own_file, names)):
            return False
    raise DataError(destination, "it exists and is not a converted dataset", "Choose a new or empty folder.")


def _remove_temporaries(folder: Path) -> None:
    for path in folder.glob("*.tmp"):
        path.unlink(missing_ok=True)


def publish(folder: Path, files: Mapping[str, str], texts: Mapping[str, str]) -> None:
    """Moves `files` up, from their present to their final names, then writes `texts`, the manifest last.

    Only then does it remove what the old dataset used.
    """
    destination = folder.parent
    outdated = tfds.METADATA_FILES if any(destination.glob("viewgrain-*.array_record-*")) else ()
    for name, text in texts.items():
        (folder / f"{name}.tmp").write_text(text, encoding="utf-8", errors="surrogateescape")
        flush(folder / f"{name}.tmp")
    for present, final in files.items():
        (folder / present).replace(destination / final)
    flush(destination)
    for name in sorted(texts, key=lambda name: name == manifest.FILE):
        (folder / f"{name}.tmp").replace(destination / name)
    flush(destination)
    for name in set(os.listdir(destination)) - {*files.values(), *texts}:
        if manifest.is_own_file(name) or name in outdated:
            (destination / name).unlink()
