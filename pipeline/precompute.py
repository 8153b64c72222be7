"""Runs a function over the batches of a dataset, and stores the rows that it returns."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import json
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import grain
import jax
import xxhash

from viewgrain.conversion import publishing
from viewgrain.conversion.destination import Host, destination_at, unfinished
from viewgrain.conversion.lease import wait_for
from viewgrain.conversion.shards import Receipt, records_per_shard, write_shard
from viewgrain.conversion.writing import Writing, writing_to
from viewgrain.core.errors import DataError
from viewgrain.core.limits import ENDLESS
from viewgrain.core.options import checked
from viewgrain.core.view import View
from viewgrain.grain_sources import opening, tracing
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.grain_sources.files.session import Session
from viewgrain.grain_sources.layouts import precomputed
from viewgrain.grain_sources.records import encoding, manifest
from viewgrain.grain_sources.records.manifest import Part
from viewgrain.grain_sources.source import Source
from viewgrain.pipeline import finished, hosts
from viewgrain.pipeline.batches import every_batch
from viewgrain.pipeline.computation import Computation
from viewgrain.pipeline.fingerprint import fingerprint
from viewgrain.pipeline.kept import WithoutText
from viewgrain.pipeline.order.stream import Stream
from viewgrain.pipeline.results import PendingBatch, RecordMaker
from viewgrain.transforms.arguments import as_names

_log = logging.getLogger("viewgrain")

# Shards are many and small, since work is divided among hosts by shard, and a killed run redoes its current one.
_SHARDS, _LEAST_SHARD_BYTES = 256, 2**20


@checked
def precompute(
    ds: grain.MapDataset[Any],
    function: Callable[[dict[str, Any]], Any],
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
    is stored too, and the result includes it when opened with `xflip=True`. So do aspect buckets, with each row's
    `original_size` and `crop_top_left`; the function is then called with batches of each shape.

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
        destination: A new or empty folder that all hosts reach, which may be at a `gs://`, `s3://` or `az://` address.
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
    if shard_size is not None and shard_size < 1:
        raise ValueError(f"shard_size must be at least 1; got {shard_size}.")
    host = Host(*hosts.resolve_shard(shard))
    if overwrite and host.total > 1:
        raise ValueError(
            "Several hosts cannot use overwrite=True, since one that restarts would overwrite again. Remove the folder."
        )
    sharding = hosts.resolved(sharding)
    if sharding is not None and not hosts.are_local(sharding):
        raise ValueError("Each host computes alone, so the sharding must be over jax.local_devices().")
    loading: dict[str, Any] = {"shard": (0, 1)} if sharding is None else {"sharding": sharding}
    loading |= {"on_error": "replace" if on_error == "skip" else "raise", "max_bad_records": sys.maxsize}
    stream = tracing.behind_slices(ds)[0] if keep and isinstance(ds, grain.MapDataset) else None
    numeric = ds.map(WithoutText(stream.records, as_names(keep))) if isinstance(stream, Stream) else ds
    load = functools.partial(every_batch, numeric, batch_size, threads=threads, workers=workers, **loading)
    if not len(load()):
        raise ValueError("The dataset has no records.")
    records = RecordMaker(ds, batch_size, as_names(keep), on_error == "skip")
    with Session(storage_options):
        output = destination_at(paths.given(destination), records.inputs, host)
    target, computation = output.target, Computation(load, function, records, batch_size, progress)

    if not overwrite and manifest.is_converted(target):
        finished.require_same(target, computation, format)
        _log.warning("%s already has these results, and is left as it is. overwrite=True computes them again.", target)
        return opening.open(target)
    size = shard_size or records_per_shard(computation.record_bytes, len(ds), _SHARDS, _LEAST_SHARD_BYTES)
    size += -size % batch_size
    settings = retrying(fingerprint, ds, batch_size) | {"keep": as_names(keep), "format": format, "shard_size": size}
    parts: set[Part] = set()
    try:
        with writing_to(output, overwrite) as writing:
            if overwrite:
                writing.discard()
            run = _Run(computation, writing, settings)
            receipts = run.write_share()
            parts = {receipt.part for receipt in receipts.values() if receipt.part.records}
            if not host.number:
                run.publish(receipts)
    except (DataError, OSError):
        # Host 0 may publish and clean up while a host that restarted is still checking its shards.
        if not (host.number and manifest.is_converted(target)):
            raise
    if host.number:
        wait_for(output, lambda: [] if manifest.is_converted(target) else [0])
        if not (parts and parts <= {*manifest.read(target).shards}):
            finished.require_same(target, computation, format)
    return opening.open(target)


class _Run:
    """One host's part in writing the shards, each of which holds the records of consecutive batches.

    Hosts coordinate only through files in the destination, so any of them may die and restart.
    """

    def __init__(self, computation: Computation, writing: Writing, settings: Mapping[str, Any]) -> None:
        self._computation, self._writing, self._output = computation, writing, writing.destination
        self._format, self._batches = settings["format"], settings["shard_size"] // computation.batch_size
        self._shards = range(-(-len(computation.steps) // self._batches))
        self._settings = xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())
        self._probe = encoding.pack(View.of(dict(computation.probe.results)), self._settings)
        self._probe_name = self._output.host.own(f"probe-{self._probe[:8].hex()}")
        self._probes_alike = set[str]()

    def _owner(self, number: int) -> int:
        return number * self._output.host.total // len(self._shards)

    def _steps(self, *numbers: int) -> list[int]:
        count = self._batches
        return [step for number in numbers for step in self._computation.steps[number * count : (number + 1) * count]]

    def _alike(self, receipts: Mapping[int, Receipt]) -> dict[int, Receipt]:
        """Raises if a receipt is of other settings or another function. Leaves out those whose probe is lost."""
        for probe in {receipt.probe for receipt in receipts.values()} - self._probes_alike:
            try:
                file = self._output.target.child(unfinished(probe))
                results, settings = encoding.unpack(paths.read_file(file), file)
            except DataError:
                continue
            if settings != self._settings:
                raise self._refusal("other data or settings")
            if name := self._computation.probe.differing(results.fields):
                raise self._refusal(f"other results for {name!r}")
            self._probes_alike.add(probe)
        return {number: receipts[number] for number in sorted(receipts) if receipts[number].probe in self._probes_alike}

    def _refusal(self, what: str) -> DataError:
        remedy = "To start afresh, remove it or pass overwrite=True. Or choose another folder."
        return DataError(self._output.target, f"it holds unfinished work with {what}", remedy)

    def write_share(self) -> dict[int, Receipt]:
        """Writes the shards that this host owes, and returns the receipts of those and the ones that it kept.

        Host 0 also checks what the others left from an earlier run, and redoes what is stale. It cannot tell whether
        they have started yet, and would otherwise publish it.
        """
        host = self._output.host.number
        share = {number for number in self._shards if self._owner(number) == host}
        earlier = self._writing.receipts(share if host else self._shards)
        receipts = self._reusable(self._alike(earlier))
        if host and manifest.is_converted(self._output.target):
            return {}
        done = self._computation.rows(self._steps(*share & {*receipts}))
        for number, receipt in self._written(sorted({*share, *earlier} - {*receipts}), done):
            if self._probe_name not in self._probes_alike:
                self._output.write(unfinished(self._probe_name), self._probe)
                self._probes_alike.add(self._probe_name)
            self._writing.keep(number, receipt)
            receipts[number] = receipt
        return receipts

    def _reusable(self, receipts: Mapping[int, Receipt]) -> dict[int, Receipt]:
        """Returns those whose shards are intact, and whose batches are still the ones that they were made from."""
        intact = [number for number, each in receipts.items() if self._output.has(each.part)]
        with contextlib.closing(self._computation.inputs(self._steps(*intact), "Checking")) as inputs:
            digests = {n: sum(each.digest for each in itertools.islice(inputs, len(self._steps(n)))) for n in intact}
        return {number: receipts[number] for number in intact if digests[number] == receipts[number].input}

    def _written(self, numbers: list[int], done: int, unwanted: Collection[int] = ()) -> Iterator[tuple[int, Receipt]]:
        """Stages these shards, without the records of the ranks `unwanted`."""

        def packed(batches: Iterable[PendingBatch], receipt: Receipt) -> Iterator[tuple[View, bytes]]:
            for batch in batches:
                receipt.input += batch.input.digest
                receipt.bad += batch.input.bad
                for error in batch.input.errors:
                    _log.warning("Skipped a bad record. %s", error)
                for view, name in batch.records([r for r in batch.input.rows if batch.input.first + r not in unwanted]):
                    yield view, encoding.pack(view, name)

        with contextlib.closing(self._computation.inputs(self._steps(*numbers), "Computing", done)) as inputs:
            computed = self._computation.computed(inputs)
            for number in numbers:
                receipt = Receipt(probe=self._probe_name)
                records = packed(itertools.islice(computed, len(self._steps(number))), receipt)
                yield number, write_shard(self._output, self._format, number, records, receipt)

    def publish(self, receipts: dict[int, Receipt]) -> None:
        """Waits for the other hosts' shards, and publishes them with host 0's `receipts`."""

        def awaited() -> set[int]:
            receipts.update(self._alike(self._writing.receipts({*self._shards} - {*receipts})))
            return {self._owner(number) for number in self._shards if number not in receipts}

        wait_for(self._output, awaited, self._writing.lease)
        # A host that restarted meanwhile may have redone some.
        receipts |= self._alike(self._writing.receipts({*filter(self._owner, self._shards)}))
        records, target = self._computation.records, self._output.target
        bad = [rank for number in self._shards for rank in receipts[number].bad]
        unwanted = records.unpaired(bad)  # Shards that hold the mirror image of a bad record are staged without it.
        again = {(bisect.bisect_right(records.starts, rank) - 1) // self._batches for rank in unwanted}
        receipts.update(self._written(sorted(again), 0, unwanted))
        catalog, is_mirrored = records.catalog([*bad, *unwanted])
        if bad:
            _log.warning("%s: %s rows are left out, since they are bad or not `valid`.", target, f"{len(bad):,}")
        if not catalog.length:
            raise DataError(target, "every record was skipped", "Repair the source.")
        ordered = [receipts[number] for number in self._shards]
        if bad != [rank for receipt in ordered for rank in receipt.bad]:
            raise DataError(target, "records changed while they were being computed", "Run it again.")
        about = {
            precomputed.NAME: self._computation.fields,
            precomputed.MIRRORS: is_mirrored,
            precomputed.MADE_BY: finished.made_by(self._computation, sum(receipt.input for receipt in ordered)),
        }
        digest = xxhash.xxh3_64_hexdigest("".join(receipt.digest for receipt in ordered).encode())
        shards, columns = [each for each in ordered if each.part.records], publishing.columns_of(catalog)
        publishing.publish(self._writing, self._format, shards, catalog.amended(about=about), columns, digest)
