"""Runs a function over the batches of a dataset, and stores the rows that it returns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

import grain
import jax
import xxhash
from tqdm import tqdm

from viewgrain.conversion import publishing
from viewgrain.conversion.bucket import destination_at
from viewgrain.conversion.destination import Writer
from viewgrain.conversion.shards import records_per_shard
from viewgrain.conversion.shared_writing import Identity, SharedWriting
from viewgrain.core.errors import DataError
from viewgrain.core.limits import ENDLESS
from viewgrain.grain_sources import opening
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.session import Session
from viewgrain.grain_sources.layouts import precomputed
from viewgrain.grain_sources.source import CatalogSource
from viewgrain.pipeline import hosts
from viewgrain.pipeline.batches import batches
from viewgrain.pipeline.fingerprint import fingerprint
from viewgrain.pipeline.loading.collate import Batch
from viewgrain.pipeline.results import PendingBatch, RecordMaker
from viewgrain.transforms.arguments import as_names

# Shards are many and small, since work is divided among hosts by shard, and a killed run redoes its current one.
_SHARDS, _LEAST_SHARD_BYTES = 256, 2**20


def precompute(
    ds: grain.MapDataset[Any],
    function: Callable[[Batch], Any],
    destination: str | os.PathLike[str],
    batch_size: int,
    *,
    keep: str | Sequence[str] = (),
    format: Literal["arrayrecord", "lmdb", "hdf5"] = "arrayrecord",
    overwrite: bool = False,
    shard_size: int | None = None,
    sharding: hosts.Shardings | None = None,
    shard: tuple[int, int] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    threads: int | None = None,
    workers: int | None = None,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> CatalogSource:
    """Runs `function` on each batch of `ds`, stores each row of its results as a record, and returns the new dataset.

    Names, labels, classes, splits and groups carry over. If the source was opened with `xflip=True`, the mirrored half
    is stored too, and the result includes it when opened with `xflip=True`.

    >>> ds = vg.recipes.classification(vg.open(vg.sample_data("photos")), size=32, train=False)
    >>> encode = lambda batch: {"colour": batch["image"].mean(axis=(1, 2))}
    >>> stored = vg.precompute(ds, encode, "colours", 64, progress=False)
    >>> len(stored), sorted(stored[0].fields), stored[0]["colour"].shape
    (512, ['colour', 'label'], (3,))

    If a run is killed, the same call resumes it. Once the dataset is complete, the call only opens it. In a job with
    several JAX processes, each makes this call, writes its share of the shards, and returns when all have finished.

    Args:
        ds: A finite dataset, such as a recipe's with `train=False`.
        function: Maps a batch to a dict of arrays with the same number of rows, or to one array, which is stored as
            `latent`. It runs on this host's batches only. At the start it is also called on up to three batches,
            whose results identify it when a run is resumed.
        destination: A new or empty folder that all hosts reach, which may be at a `gs://` or `s3://` address.
        batch_size: The number of rows in each call of `function`, on each host.
        keep: Other fields to store, taken from the batch or else from the source's record, such as a caption. An
            `image` is stored losslessly as the pixels that the function saw, before they were normalised.
        format: The container format of the shards.
        overwrite: Replace the dataset at `destination`, or the unfinished work of a different run. One host only.
        shard_size: Records in each shard, rounded up to whole batches.
        sharding: Places each batch on several devices of this host. Otherwise it is NumPy arrays.
        shard: (index, count) of this process among those that write. The default comes from JAX.
        on_error: "skip" logs a bad record and leaves it out.
        threads: As for `vg.batches`.
        workers: As for `vg.batches`.
        progress: Draw a progress bar on standard error.
        storage_options: For the destination, as for `vg.open`.
    """
    if isinstance(ds, grain.MapDataset) and len(ds) >= ENDLESS:
        raise ValueError("The dataset is endless. Pass train=False to its recipe.")
    if format not in ("arrayrecord", "lmdb", "hdf5") or on_error not in ("raise", "skip"):
        raise ValueError("format must be 'arrayrecord', 'lmdb' or 'hdf5', and on_error 'raise' or 'skip'.")
    if shard_size is not None and shard_size < 1:
        raise ValueError(f"shard_size must be at least 1; got {shard_size}.")
    writer = Writer(*hosts.resolve_shard(shard))
    if overwrite and writer.total > 1:
        raise ValueError(
            "Several hosts cannot use overwrite=True, since one that restarts would overwrite again. Remove the folder."
        )
    if sharding is not None and not hosts.are_local(sharding):
        raise ValueError("Each host computes alone, so the sharding must be over jax.local_devices().")
    placing: dict[str, Any] = {"shard": (0, 1)} if sharding is None else {"sharding": sharding}
    load = functools.partial(batches, ds, batch_size, on_error="replace" if on_error == "skip" else "raise", **placing)
    last = len(load()) - 1
    if last < 0:
        raise ValueError("The dataset has no records.")
    records = RecordMaker(ds, as_names(keep))
    with Session(storage_options):
        output = destination_at(paths.given(destination), records.inputs, writer)

    probed, fields = records.probe(
        function, (next(iter(load(threads=0, start_step=n))) for n in sorted({0, last // 2, last}))
    )
    record_bytes = 64 + sum(array[0].nbytes for array in probed.values())
    size = shard_size or records_per_shard(record_bytes, len(ds), _SHARDS, _LEAST_SHARD_BYTES)
    size += -size % batch_size
    settings = fingerprint(ds, batch_size) | {"keep": as_names(keep), "format": format, "shard_size": size}
    identity = Identity(settings | {"labels": records.label_digest()}, probed)
    writing = SharedWriting(output, format, identity, -(-len(ds) // size), overwrite)

    def computed(start: int, stop: int) -> Generator[Any]:
        steps = range(start // batch_size, -(-stop // batch_size))
        with contextlib.closing(iter(load(start_step=steps.start, threads=threads, workers=workers))) as iterator:
            started = (records.start(function, batch) for batch in itertools.islice(iterator, len(steps)))
            for step, each in zip(steps, _one_ahead(started), strict=True):
                yield from records.rows(step * batch_size, each)

    try:
        if writing.is_needed():
            with output.writing(overwrite):
                _write_share(writing, computed, size, len(ds), progress)
                if not writer.number:
                    _publish(writing, records, fields)
    except (DataError, OSError):
        # Host 0 may publish and clean up while a host that restarted is still checking its shards.
        if not (writer.number and writing.is_published()):
            raise
    writing.wait_until_published()
    return opening.open(output.target)


def _one_ahead(batches: Iterator[PendingBatch]) -> Iterator[PendingBatch]:
    """Starts a JAX function on the next batch before yielding a result, so that the device works during writing."""
    pending: list[PendingBatch] = []
    for batch in batches:
        pending.append(batch)
        # Only JAX arrays are held back, since any other function may reuse its output buffer on the next call.
        held = 1 if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch.result)) else 0
        while len(pending) > held:
            yield pending.pop(0)
    yield from pending


def _write_share(
    writing: SharedWriting, computed: Callable[[int, int], Generator[Any]], size: int, length: int, progress: bool
) -> None:
    """Writes this host's unfinished shards. Consecutive shards share one iterator."""

    def rows_of(numbers: Sequence[int]) -> int:
        return sum(min(size, length - number * size) for number in numbers)

    unfinished, total = writing.unfinished(), rows_of(writing.share)
    if writing.destination.writer.number and writing.is_published():
        return
    done = total - rows_of(unfinished)
    with tqdm(desc="Computing", total=total, initial=done, unit=" records", disable=not progress) as bar:
        for _, run in itertools.groupby(enumerate(unfinished), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            with contextlib.closing(computed(numbers[0] * size, numbers[0] * size + rows_of(numbers))) as rows:
                for number in numbers:
                    writing.write(number, _counted(itertools.islice(rows, size), bar))


def _counted(rows: Iterator[Any], bar: Any) -> Iterator[Any]:
    for row in rows:
        yield row
        bar.update()


def _publish(writing: SharedWriting, records: RecordMaker, fields: list[str]) -> None:
    receipts = writing.all_receipts()
    catalog, is_mirrored = records.catalog([position for receipt in receipts for position in receipt.skipped])
    if not catalog.length:
        raise DataError(writing.destination.target, "every record was skipped", "Repair the source.")
    about = {precomputed.NAME: fields, precomputed.MIRRORS: is_mirrored, precomputed.MADE_BY: writing.identity.stored}
    digest = xxhash.xxh3_64_hexdigest("".join(receipt.digest for receipt in receipts).encode())
    shards, columns = [receipt.shard for receipt in receipts], publishing.columns_of(catalog)
    publishing.publish(writing.destination, writing.format, shards, catalog.amended(about=about), columns, digest)
