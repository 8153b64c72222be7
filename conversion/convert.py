"""Any source to a sharded dataset."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from viewgrain.conversion import engines
from viewgrain.conversion.destination import publish, workspace
from viewgrain.conversion.recode import Recode
from viewgrain.conversion.shards import Job, Shard, keep, temporary_file
from viewgrain.conversion.writers import WRITERS
from viewgrain.core.errors import DataError
from viewgrain.core.processes import usable_cores
from viewgrain.grain_sources import detection
from viewgrain.grain_sources.records import encoding
from viewgrain.grain_sources.records.manifest import Manifest, Part
from viewgrain.grain_sources.source import Source, as_source, spread

# A dataset gets about this many shards, so that workers have something to share, within these sizes.
_SHARDS, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 64, 2**23, 2**29


def convert(
    source_or_path: Any,
    destination: str | os.PathLike[str],
    format: str = "arrayrecord",
    *,
    overwrite: bool = False,
    shard_size: int | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Source:
    """Writes a dataset as a folder of shards, and returns it opened.

    Pictures keep their original bytes, and each is decoded once to prove that it can be. The output is
    the same for any number of workers. If a run fails or is killed, nothing new opens as a dataset, and
    the same call again keeps the shards that were finished.

    Args:
        source_or_path: What `vg.open` takes or returns, or any sequence of views or dicts.
        destination: A new or empty folder.
        format: "arrayrecord", "lmdb" or "hdf5".
        overwrite: Replace a converted dataset at `destination`. It stays whole until the new one is.
        shard_size: Records in each shard. The default makes shards of 8 to 512 MB.
        workers: Processes, by default one a core. 0 writes in this one.
        progress: Draw a progress bar on standard error.
    """
    if format not in WRITERS:
        raise ValueError(f"format must be one of {list(WRITERS)}; got {format!r}.")
    if (shard_size is not None and shard_size < 1) or (workers is not None and workers < 0):
        raise ValueError("shard_size must be at least 1, and workers at least 0.")
    target = Path(destination).expanduser().absolute()
    if isinstance(source_or_path, str | os.PathLike):
        source_or_path = detection.open(source_or_path)
    source = as_source(source_or_path)
    for path in source._paths:
        _require_outside(target, Path(path))
    if not len(source):
        raise ValueError("The source has no records.")

    try:
        with workspace(target, overwrite) as folder:
            job = Job(source, folder, format, Recode())
            shards = _write_shards(job, _plan(source, shard_size), workers, progress)
            publish(folder, _manifest(job, shards))
    except OSError as error:
        raise DataError(
            error.filename or target,
            f"the conversion stopped ({error.strerror or error})",
            "Mend that and run it again: finished shards are kept.",
        ) from error
    return detection.open(target)


def _require_outside(target: Path, source: Path) -> None:
    if source.resolve() in target.resolve().parents:
        raise ValueError(f"The destination {target} is inside the dataset being read. Choose a folder outside it.")


def _plan(source: Source, shard_size: int | None) -> list[range]:
    length = len(source)
    if shard_size is None:
        record_bytes = float(np.median([len(encoding.content(source[i])) for i in spread(length, 15)]))
        shard_bytes = min(max(record_bytes * length / _SHARDS, _LEAST_SHARD_BYTES), _MOST_SHARD_BYTES)
        # A power of two, so that removing a bad file seldom moves the boundaries of finished shards.
        shard_size = 2 ** max(0, math.floor(math.log2(shard_bytes / record_bytes)))
    return [range(start, min(start + shard_size, length)) for start in range(0, length, shard_size)]


def _write_shards(job: Job, plan: list[range], workers: int | None, progress: bool) -> list[Shard]:
    if workers is None:
        workers = usable_cores() if len(plan) > 1 else 0
    run = engines.in_a_pool(job, plan, min(workers, len(plan))) if workers else engines.in_this_process(job, plan)
    shards = {}
    with (
        tqdm(total=len(job.source), unit=" records", desc="Converting", disable=not progress) as bar,
        contextlib.closing(run),
    ):
        for number, shard in run:
            shards[number] = shard
            bar.update(shard.part.records)
    return [shards[number] for number in range(len(plan))]


def _manifest(job: Job, shards: list[Shard]) -> Manifest:
    source = job.source
    columns: dict[str, Part] = {}
    for name, values in (("labels", source.labels), ("groups", source.groups)):
        if values is not None:
            with temporary_file(job.folder) as temporary:
                with temporary.open("wb") as file:
                    np.save(file, values)
                columns[name] = keep(temporary, name, "npy", len(values))
    return Manifest(
        container=job.format,
        records=len(source),
        fingerprint=source.fingerprint,
        fields={name: kind for shard in shards for name, kind in shard.fields.items()},
        class_names=list(source.class_names),
        splits={name: [[span.start, span.stop] for span in spans] for name, spans in source.splits.items()},
        columns=columns,
        shards=[shard.part for shard in shards],
    )
