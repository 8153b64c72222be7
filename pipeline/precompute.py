"""Runs a function over the batches of a dataset, and stores the rows that it returns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import grain
import jax
import xxhash
from tqdm import tqdm

from viewgrain.conversion import publishing
from viewgrain.conversion.bucket import destination_at
from viewgrain.conversion.destination import Writer
from viewgrain.conversion.shards import records_per_shard
from viewgrain.conversion.shared_writing import Receipt, SharedWriting
from viewgrain.core.errors import DataError
from viewgrain.core.limits import ENDLESS
from viewgrain.grain_sources import opening
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.grain_sources.files.session import Session
from viewgrain.grain_sources.layouts import precomputed
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import Source
from viewgrain.pipeline import finished, hosts
from viewgrain.pipeline.batches import every_batch
from viewgrain.pipeline.computation import Computation
from viewgrain.pipeline.fingerprint import fingerprint
from viewgrain.pipeline.loading.collate import Batch
from viewgrain.pipeline.results import RecordMaker
from viewgrain.transforms.arguments import as_names

_log = logging.getLogger("viewgrain")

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
    sharding: hosts.Shardings | jax.sharding.PartitionSpec | None = None,
    shard: tuple[int, int] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    threads: int | None = None,
    workers: int | None = None,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Runs `function` on each batch of `ds`, stores each row of its results as a record, and returns the new dataset.

    Names, labels, classes, splits and groups carry over. If the source was opened with `xflip=True`, the mirrored half
    is stored too, and the result includes it when opened with `xflip=True`.

    >>> ds = vg.recipes.classification(vg.open(vg.sample_data("photos")), size=32, train=False)
    >>> encode = lambda batch: {"colour": batch["image"].mean(axis=(1, 2))}
    >>> stored = vg.precompute(ds, encode, "colours", 64, progress=False)
    >>> len(stored), sorted(stored[0].fields), stored[0]["colour"].shape
    (512, ['colour', 'label'], (3,))

    If a run is killed, the same call resumes it, and once the dataset is complete, the call only opens it. Either way
    it first loads the batches that were done, and checks that they and the function are the same. In a job with several
    JAX processes, each makes this call, writes its share of the shards, and returns when all have finished.

    Args:
        ds: A finite dataset, such as a recipe's with `train=False`.
        function: Maps a batch to a dict of arrays with the same number of rows, or to one array, which is stored as
            `latent`. It runs on this host's batches only. At the start it is also called on up to three batches,
            whose results identify it. If they differ from an earlier run's, it is called again to measure its noise.
        destination: A new or empty folder that all hosts reach, which may be at a `gs://` or `s3://` address.
        batch_size: The number of rows in each call of `function`, on each host.
        keep: Other fields to store, taken from the batch or else from the source's record, such as a caption. An
            `image` is stored losslessly as the pixels that the function saw, before they were normalised. A mask,
            depth, boxes or a camera goes through the same crop and flip.
        format: The container format of the shards.
        overwrite: Compute everything afresh, and replace any dataset or unfinished work there. One host only.
        shard_size: Records in each shard, rounded up to whole batches.
        sharding: Places each batch on several devices of this host. Otherwise it is NumPy arrays.
        shard: (index, count) of this process among those that write. The default comes from JAX.
        on_error: "skip" logs a bad record and leaves it out, with its mirror image.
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
    sharding = hosts.resolved(sharding)
    if sharding is not None and not hosts.are_local(sharding):
        raise ValueError("Each host computes alone, so the sharding must be over jax.local_devices().")
    loading: dict[str, Any] = {"shard": (0, 1)} if sharding is None else {"sharding": sharding}
    loading |= {"on_error": "replace" if on_error == "skip" else "raise", "max_bad_records": sys.maxsize}
    load = functools.partial(every_batch, ds, batch_size, threads=threads, workers=workers, **loading)
    if not len(load()):
        raise ValueError("The dataset has no records.")
    records = RecordMaker(ds, as_names(keep), on_error == "skip")
    with Session(storage_options):
        output = destination_at(paths.given(destination), records.inputs, writer)
    target, computation = output.target, Computation(load, function, records, batch_size)

    if not overwrite and manifest.is_converted(target):
        finished.require_same(target, computation, format, progress)
        _log.warning("%s already has these results, and is left as it is. overwrite=True computes them again.", target)
        return opening.open(target)
    size = shard_size or records_per_shard(computation.record_bytes, len(ds), _SHARDS, _LEAST_SHARD_BYTES)
    size += -size % batch_size
    settings = retrying(fingerprint, ds, batch_size) | {"keep": as_names(keep), "format": format, "shard_size": size}
    writing = SharedWriting(output, format, settings, computation.probe, -(-len(ds) // size))
    run, written = _Run(computation, writing, size, progress), list[Part]()
    try:
        with output.writing(overwrite):
            if overwrite:
                output.discard_unfinished()
            written = run.write_share()
            if not writer.number:
                run.publish()
    except (DataError, OSError):
        # Host 0 may publish and clean up while a host that restarted is still checking its shards.
        if not (writer.number and writing.is_published()):
            raise
    if writer.number:
        writing.wait_until_published()
        parts = {part for part in written if part.records}
        if not (parts and parts <= {*manifest.read(target).shards}):
            finished.require_same(target, computation, format, progress)
    return opening.open(target)


class _Run:
    """One host's part in writing the shards, each of which holds the records at `size` consecutive positions."""

    def __init__(self, computation: Computation, writing: SharedWriting, size: int, progress: bool) -> None:
        self._computation, self._writing, self._size, self._progress = computation, writing, size, progress
        self._is_first = not writing.destination.writer.number

    def _steps(self, number: int) -> range:
        count = self._size // self._computation.batch_size
        return self._computation.steps[number * count : (number + 1) * count]

    def _rows(self, numbers: Collection[int]) -> int:
        return sum(min(self._size, self._computation.records.length - number * self._size) for number in numbers)

    def write_share(self) -> list[Part]:
        """Writes the shards that this host owes, and returns those and the ones that it kept.

        Host 0 also checks what the others left from an earlier run, and redoes what is stale. It cannot tell whether
        they have started yet, and would otherwise publish it.
        """
        writing = self._writing
        earlier = writing.receipts(range(writing.shards) if self._is_first else writing.share)
        kept = self._reusable(earlier)
        if not self._is_first and writing.is_published():
            return []
        written = self._write(sorted({*writing.share, *earlier} - kept), self._rows(kept & {*writing.share}))
        return [*written, *(earlier[number].shard.part for number in kept)]

    def _reusable(self, receipts: Mapping[int, Receipt]) -> set[int]:
        """Returns the shards that are intact, and whose batches are still the ones that they were made from."""
        intact = [number for number, each in receipts.items() if self._writing.destination.has(each.shard.part)]
        if not intact:
            return set()
        with (
            tqdm(desc="Checking", total=self._rows(intact), unit=" records", disable=not self._progress) as bar,
            contextlib.closing(self._computation.inputs(itertools.chain(*map(self._steps, intact)), bar)) as inputs,
        ):
            digests = {n: sum(each.digest for each in itertools.islice(inputs, len(self._steps(n)))) for n in intact}
        return {number for number in intact if digests[number] == receipts[number].input}

    def _write(self, numbers: Sequence[int], done: int = 0, unwanted: Collection[int] = ()) -> list[Part]:
        total = done + self._rows(numbers)
        with (
            tqdm(desc="Computing", total=total, initial=done, unit=" records", disable=not self._progress) as bar,
            contextlib.closing(self._computation.inputs(itertools.chain(*map(self._steps, numbers)), bar)) as inputs,
        ):
            computed = self._computation.computed(inputs, unwanted)
            return [self._writing.write(n, itertools.islice(computed, len(self._steps(n)))) for n in numbers]

    def _settled_receipts(self) -> list[Receipt]:
        """Waits for all shards. Any that holds the mirror image of a bad record is written again without it."""
        while True:
            receipts = self._writing.all_receipts()
            unwanted = self._computation.records.unpaired([position for each in receipts for position in each.bad])
            if not (wrong := unwanted ^ {position for each in receipts for position in each.dropped}):
                return receipts
            self._write(sorted({position // self._size for position in wrong}), unwanted=unwanted)

    def publish(self) -> None:
        receipts, output = self._settled_receipts(), self._writing.destination
        catalog, is_mirrored = self._computation.records.catalog([n for r in receipts for n in (*r.bad, *r.dropped)])
        if left_out := sum(len(receipt.bad) for receipt in receipts):
            _log.warning("%s: %s rows are left out, since they are bad or not `valid`.", output.target, f"{left_out:,}")
        if not catalog.length:
            raise DataError(output.target, "every record was skipped", "Repair the source.")
        about = {
            precomputed.NAME: self._computation.fields,
            precomputed.MIRRORS: is_mirrored,
            precomputed.MADE_BY: finished.made_by(self._computation, sum(receipt.input for receipt in receipts)),
        }
        digest = xxhash.xxh3_64_hexdigest("".join(receipt.digest for receipt in receipts).encode())
        shards, columns = [each.shard for each in receipts if each.shard.part.records], publishing.columns_of(catalog)
        publishing.publish(output, self._writing.format, shards, catalog.amended(about=about), columns, digest)
