"""`vg.convert`: writes any source as a sharded dataset."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from viewgrain.conversion import engines, extension, iterables, publishing
from viewgrain.conversion.destination import Host, destination_at
from viewgrain.conversion.engines import Job, Task
from viewgrain.conversion.recode import Recode
from viewgrain.conversion.shards import Receipt, records_per_shard
from viewgrain.conversion.writers import WRITERS
from viewgrain.conversion.writing import Writing, writing_to
from viewgrain.core.arrays import Array
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.options import checked
from viewgrain.core.serialising import content
from viewgrain.core.splits import ALL
from viewgrain.grain_sources import opening, tracing
from viewgrain.grain_sources.catalog import KEYS, SIZES
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.retries import Unreachable
from viewgrain.grain_sources.files.session import Session
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.columns.arrays import is_columns
from viewgrain.grain_sources.records import spool
from viewgrain.grain_sources.selection import subset
from viewgrain.grain_sources.source import Source, keys_from, spread
from viewgrain.grain_sources.wrappers import as_source
from viewgrain.processes.machine import usable_cores

_log = logging.getLogger("viewgrain")

# A dataset gets about this many shards, so that the work can be divided among workers.
_SHARDS, _LEAST_SHARD_BYTES = 64, 2**23
# With more extra runs than this, splits are interleaved, and cutting at each boundary would make tiny shards.
_MOST_EXTRA_RUNS = 8


@checked
def convert(
    source_or_path: Any,
    destination: str | os.PathLike[str],
    format: str = "arrayrecord",
    *,
    overwrite: bool = False,
    limit: int | None = None,
    max_side: int | None = None,
    quality: int | None = None,
    codec: str | None = None,
    shard_size: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    **open_options: Any,
) -> Source:
    """Writes a dataset as a folder of shards, and returns it opened.

    By default images keep their encoded bytes, and each is decoded once to check that it is valid. The output is the
    same for any number of workers. If a run fails or is killed, it leaves no partial dataset that could be opened, and
    repeating the call reuses the shards that were finished.

    >>> packed = vg.convert(vg.sample_data("photos"), "packed", max_side=64, workers=0)
    >>> len(packed), max(packed[0]["image"].size)
    (512, 64)
    >>> vg.open("packed").class_names
    ('blue_squares', 'gold_pentagons', 'green_triangles', 'red_discs')

    Args:
        source_or_path: What `vg.open` takes or returns, a compressed tar or TFRecord, or any sequence or
            iterable of views or dicts. An iterable passes through a temporary file in the destination.
        destination: A new or empty folder, which may be at a `gs://`, `s3://` or `az://` address.
        format: "arrayrecord", "lmdb", "hdf5", or "tfds" for `tfds.builder_from_directory`.
        overwrite: Replace a converted dataset at `destination`. It stays whole until the new one is.
        limit: Convert exactly this many records from the start. A later call with a larger limit, or none,
            extends the dataset, and does not disturb a source that has it open.
        max_side: Lossy. Shrink larger views so that their longer side is this; cameras, depth, masks and boxes follow.
        quality: Lossy. Store opaque images as JPEG of this quality, from 1 to 100.
        codec: "zstd" stores rasters, other than JPEGs, in a lossless form that decodes faster.
        shard_size: Records in each shard. The default makes shards of about 8 to 512 MB.
        workers: The number of processes, by default one for each core. 0 writes in the calling process.
        scheduler: The address of a Dask scheduler whose workers share this machine's paths.
        progress: Draw a progress bar on standard error.
        storage_options: As for `vg.open`, and for the destination too.
        class_names: The name of each label, in place of the source's own.
        **open_options: Passed to `vg.open`, if a path or a dict of arrays is given. Other inputs take only `split`,
            which names the split that their records form.
    """
    if format not in WRITERS:
        raise ValueError(f"format must be one of {list(WRITERS)}; got {format!r}.")
    if (shard_size is not None and shard_size < 1) or (workers is not None and workers < 0):
        raise ValueError("shard_size must be at least 1, and workers at least 0.")
    if limit is not None and not (isinstance(limit, int | np.integer) and limit > 0):
        raise ValueError(f"limit must be a positive integer; got {limit!r}.")
    if scheduler is not None and workers is not None:
        raise ValueError("Give workers or scheduler, not both: a cluster has its own workers.")
    if codec is not None and format == "tfds":
        raise ValueError("TFDS cannot decode codec='zstd'. Leave it out, or choose another format.")
    recode = Recode(max_side, quality, codec)
    with Session(storage_options):
        target = paths.given(destination)
        files = paths.expand(source_or_path) if _is_path(source_or_path) else None
    split = None if files else open_options.pop("split", None)
    split = None if split == ALL else split
    given: Any = None if files else _as_input(source_or_path, split, limit, open_options)
    inputs = files or (given.catalog.inputs if isinstance(given, Source) else ())
    output = destination_at(target, inputs, Host())

    # A sequential input can be read only in part if the output is a prefix of it.
    is_prefix = all(value is None for name, value in open_options.items() if name not in ("layout", "first"))
    wanted = (limit or open_options.get("first")) if is_prefix else None
    try:
        extending = output.is_growing = not overwrite and extension.may_grow(target)
        with writing_to(output, overwrite or extending) as writing:
            if files:
                with spool.spooling_into(str(output.work), wanted, progress):
                    given = opening.open(files, storage_options=storage_options, **open_options)
            if not isinstance(given, Source):
                given = iterables.spooled(given, limit, str(output.work), progress)
            records = _named(_limited(given, limit, files[0] if files else "the source"), class_names, split)
            form = records.catalog.stored_form
            source = as_source(form(records, None)) if form else records
            if extending:
                present = extension.verified_length(target, records, source, format, recode)
                if present >= len(records):
                    _log.warning("%s already has %s records, and is left as it is.", target, f"{present:,}")
                    return opening.open(target)
            ends = extension.shard_ends(target) if extending else []
            job = Job(source, output, format, recode, inputs[0] if inputs else None)
            plan, columns = _plan(source, shard_size, format, ends), publishing.columns_of(source.catalog)
            columns[KEYS] = _keys(source, recode)
            if codec and any(isinstance(f, Image) and isinstance(f.picture(), Jpeg) for f in source[0].values()):
                _log.warning("codec='zstd' leaves JPEGs as they are. To decode those faster, use max_side.")
            shards = _write_shards(writing, job, plan, workers, scheduler, progress)
            if class_names is not None and (most := max(max(s.labels) for s in shards)) >= len(class_names):
                raise ValueError(f"A record has the label {most}, and class_names has {len(class_names)} names.")
            columns[SIZES] = _sizes(source, shards)
            about = {**source.catalog.about, **({} if limit is None else {extension.LIMITED: True})}
            catalog = source.catalog.amended(about=about)
            publishing.publish(writing, format, shards, catalog, columns, _fingerprint(source, recode))
    except Unreachable as error:
        raise Unreachable(f"{error} Then run it again: finished shards are kept.") from None
    except OSError as error:
        raise DataError(
            error.filename or target,
            f"the conversion stopped ({error.strerror or error})",
            "Fix that and run it again: finished shards are kept.",
        ) from error
    return opening.open(target)


def _as_input(records: Any, split: Any, limit: int | None, open_options: Mapping[str, Any]) -> Any:
    """Returns `records` as a source, or unchanged if it is an iterable without random access."""
    if split is not None and (not isinstance(split, str) or getattr(records, "splits", None)):
        raise TypeError(
            "Without a path, split= must be one name, for records that have no splits. To choose a split, use vg.open."
        )
    if is_columns(records):
        return opening.open(records, **open_options)
    if open_options:
        raise TypeError(f"The options {list(open_options)} are for a path, and this source is already open.")
    if limit is None and iterables.is_endless(records):
        raise ValueError("The dataset is endless. Pass train=False to its recipe, or give limit=.")
    if isinstance(records, Iterable) and not iterables.is_indexable(records):
        return records
    splits = traced.splits if split is None and (traced := tracing.traced(records)) is not records else {}
    return as_source(records).amended(splits=splits) if splits else as_source(records)


def _is_path(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, str | os.PathLike)


def _limited(source: Source, limit: int | None, where: str) -> Source:
    if limit is not None and len(source) < limit:
        raise DataError(where, f"it has {len(source):,} records, fewer than the limit of {limit:,}", "Lower it.")
    return source if limit is None else subset(source, [range(limit)])


def _plan(source: Source, shard_size: int | None, format: str, ends: Sequence[int]) -> list[range]:
    """Returns each shard's records. Shards end at split boundaries, unless splits are interleaved outside TFDS.

    `ends` are those of the shards that a dataset has already. They are kept, so that it holds no record twice.
    """
    length = len(source)
    if not length:
        raise ValueError("The source has no records.")
    if shard_size is None:
        record_bytes = float(np.median([len(content(source[i])) for i in spread(length, 15)]))
        shard_size = records_per_shard(record_bytes, length, _SHARDS, _LEAST_SHARD_BYTES)
    spans = [span for spans in source.splits.values() for span in spans]
    spans = spans if format == "tfds" or len(spans) <= len(source.splits) + _MOST_EXTRA_RUNS else []
    edges = sorted({0, length, *(span.start for span in spans), *(span.stop for span in spans)})
    edges, written = sorted({*edges, *(end for end in ends if end < length)}), max(ends, default=0)
    starts = [
        start
        for begin, end in itertools.pairwise(edges)
        for start in range(begin, end, shard_size if begin >= written else length)
    ]
    return [range(*pair) for pair in itertools.pairwise([*starts, length])]


def _write_shards(
    writing: Writing, job: Job, plan: list[range], workers: int | None, scheduler: str | None, progress: bool
) -> list[Receipt]:
    """Workers only stage shards, which are named by content. One that outlives this process then does no harm."""
    receipts = writing.receipts(range(len(plan)))
    tasks = [Task(number, records, receipts.get(number)) for number, records in enumerate(plan)]
    if workers is None:
        workers = usable_cores() if len(plan) > 1 else 0
    if scheduler is not None:
        run = engines.on_dask(job, tasks, scheduler)
    elif workers:
        run = engines.in_a_pool(job, tasks, min(workers, len(plan)))
    else:
        run = ((task.number, job.write(task)) for task in tasks)
    with (
        tqdm(total=len(job.source), unit=" records", desc="Converting", disable=not progress) as bar,
        contextlib.closing(run),
    ):
        for number, receipt in run:
            if receipt:
                writing.keep(number, receipt)
                receipts[number] = receipt
            bar.update(len(plan[number]))
    return [receipts[number] for number in range(len(plan))]


def _fingerprint(source: Source, recode: Recode) -> str:
    if recode.is_lossless:
        return source.fingerprint
    return xxhash.xxh3_64_hexdigest(f"{source.fingerprint} {recode.max_side} {recode.quality}".encode())


def _keys(source: Source, recode: Recode) -> Array | None:
    """Returns a subset's record keys, so that parts of the result have the fingerprints of the same parts of it."""
    rows = np.arange(len(source))
    if not recode.is_lossless or np.array_equal(keys := source.record_keys(rows), keys_from(source.fingerprint, rows)):
        return None
    return keys


def _sizes(source: Source, shards: Sequence[Receipt]) -> Array | None:
    """Returns the sizes of the stored records, unless a layout will make other records of them."""
    if registry.owner(source.catalog.about, registry.layouts(registry.added())):
        return None
    return np.concatenate([shard.sizes for shard in shards]).astype("<i4").reshape(-1, 2)


def _named(source: Source, class_names: Sequence[str] | None, split: str | None) -> Source:
    """Returns the source with the given class names and split name."""
    changes: dict[str, Any] = {} if split is None else {"splits": {split: [range(len(source))]}}
    if class_names is not None:
        if len(source) and isinstance(source[0].get("label"), str):
            raise TypeError("With class_names, a record's label must be its number among them, not text.")
        changes["class_names"] = tuple(map(str, class_names))
    return source.amended(**changes) if changes else source
