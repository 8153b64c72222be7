"""`vg.batches` and its iterator: this host's part of a resumable sequence of global batches."""

from __future__ import annotations

import atexit
import functools
import logging
import math
import operator
import os
import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any, Literal, cast

import grain
import jax

from viewgrain.core.limits import ENDLESS
from viewgrain.core.options import checked
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.pipeline import agreement, hosts, states
from viewgrain.pipeline.chaining import Chainable
from viewgrain.pipeline.fingerprint import Fingerprint
from viewgrain.pipeline.loading import parallel, rereading
from viewgrain.pipeline.loading.loader import Loaded, Loader
from viewgrain.pipeline.loading.progress import BadRecords, Progress
from viewgrain.pipeline.loading.threads import CLOSED, Threads, in_a_loading_thread, wait_for_all_threads
from viewgrain.pipeline.order import graph, held_out
from viewgrain.processes import machine

_BATCHES_ON_DEVICE = 2
# How long to wait for a step that may be stuck: after an error or garbage collection, and at exit.
_CLOSE_SECONDS, _EXIT_SECONDS = 5.0, 2.0


@checked
def batches(
    ds: grain.MapDataset[Any],
    global_batch_size: int,
    *,
    sharding: hosts.Shardings | jax.sharding.PartitionSpec | None = None,
    shard: tuple[int, int] | None = None,
    start_step: int = 0,
    threads: int | None = None,
    workers: int | None = None,
    on_error: Literal["raise", "replace"] = "raise",
    max_bad_records: int = 1000,
    epochs: float | None = None,
    microbatches: int | None = None,
) -> Batches:
    """Returns an iterable of batches of `ds`, loaded in the background.

    Row r at step n is element `n * global_batch_size + r` of `ds`, for any number of hosts, devices, workers and
    threads. Each host loads only its own rows. A batch is a dict of arrays with fixed shapes and dtypes of at most 32
    bits. Its `valid` field is False in the rows that pad the last batch of a finite dataset. In a dataset with
    buckets, each batch takes the next elements of one bucket, and a bucket's last batch in an epoch is padded too.

    >>> ds = vg.recipes.classification(vg.open(vg.sample_data("photos")), size=32)
    >>> batches = vg.batches(ds, 8, epochs=2)
    >>> len(batches), batches.steps_per_epoch
    (128, 64)
    >>> batch = next(iter(batches))
    >>> sorted(batch), batch["image"].shape
    (['image', 'index', 'label', 'valid'], (8, 32, 32, 3))

    One pass over a source that has both training and held-out records is refused, unless it was opened with `split=`.

    The result is a `grain.IterDataset`. Its iterator has `get_state()` and `set_state()` for checkpoints, and `stats()`
    for the loading rate, the time spent waiting and the faults.

    In a job with several JAX processes, this call and `set_state()` check that all hosts load the same stream. Every
    process must therefore make these calls, unless `shard` is given or the sharding leaves some hosts out.

    Args:
        ds: A recipe's result, a `vg.stream`, or any `grain.MapDataset`. An element that is not a dict
            becomes the field `data`.
        global_batch_size: The number of rows over all hosts. With a `PerBatch` step, a batch may have a multiple of it.
        sharding: If given, batches are global `jax.Array`s, prefetched to the devices. An array with fewer axes than
            the partition spec uses the spec's leading entries. A dict gives a sharding for each key; keys that it
            omits are split along the batch axis like its first entry. A bare `PartitionSpec` refers to the mesh of
            `jax.set_mesh` at the time of this call.
        shard: (index, count). Without `sharding`, batches are NumPy arrays that hold block `index` of `count`
            contiguous blocks of rows. The default is this JAX process's index and the number of processes.
        start_step: The first step. Earlier steps are not loaded.
        threads: Loading threads in each process; 0 loads in the caller's thread. The default suits the machine.
        workers: Worker processes; 0 for none. The default suits the machine.
        on_error: "raise" stops at a bad record. "replace" logs it and substitutes another, chosen by the seed
            and position alone; in a finite dataset its row is marked invalid instead.
        max_bad_records: With "replace", this host raises once it has seen more distinct bad records than this.
        epochs: Ends a training stream after this many epochs. The rest of the last batch is marked invalid.
        microbatches: Splits each global batch into this many equal parts along a new leading axis, for gradient
            accumulation or `scan`. The second axis is then the sharded one.
    """
    if isinstance(ds, grain.MapDataset):
        held_out.require_named_splits(ds)
        if refusal := next(filter(None, (stream.refusal_to_evaluate for stream in graph.streams(ds))), None):
            raise ValueError(refusal)
    return every_batch(
        ds,
        global_batch_size,
        sharding=hosts.resolved(sharding),
        shard=shard,
        start_step=start_step,
        threads=threads,
        workers=workers,
        on_error=on_error,
        max_bad_records=max_bad_records,
        epochs=epochs,
        microbatches=microbatches,
    )


def every_batch(
    ds: grain.MapDataset[Any],
    global_batch_size: int,
    *,
    threads: int | None,
    workers: int | None,
    on_error: Literal["raise", "replace"],
    max_bad_records: int,
    sharding: hosts.Shardings | None = None,
    shard: tuple[int, int] | None = None,
    start_step: int = 0,
    epochs: float | None = None,
    microbatches: int | None = None,
) -> Batches:
    """Like `batches`, for a pass that evaluates nothing, and so may take training and held-out records together."""
    if not isinstance(ds, grain.MapDataset):
        raise TypeError(
            f"Expected a grain.MapDataset, not a {type(ds).__name__}. Pass a source through a recipe or vg.stream."
        )
    batch_size = _checked_integer(1, "global_batch_size", global_batch_size)
    if sharding is not None and shard is not None:
        raise ValueError("Give sharding or shard, not both: the sharding decides this host's rows.")
    parts = None if microbatches is None else _checked_integer(1, "microbatches", microbatches)
    if sharding is None:
        rows = hosts.rows_of_block(batch_size, shard, parts or 1)
        compares_hosts = shard is None and jax.process_count() > 1
    else:
        rows = hosts.rows_of_shardings(batch_size, sharding, parts or 1)
        compares_hosts = jax.process_count() > 1 and hosts.span_all_hosts(sharding)
    loader = Loader(ds, batch_size, rows, replace=on_error == "replace", length=_length(ds, epochs))
    rereading.check(ds, rows)
    return Batches(
        loader,
        sharding,
        parts,
        _checked_integer(0, "start_step", start_step),
        None if workers is None else _checked_integer(0, "workers", workers),
        None if threads is None else _checked_integer(0, "threads", threads),
        BadRecords(_checked_integer(0, "max_bad_records", max_bad_records)),
        compares_hosts,
        jax.process_count() if shard is None else shard[1],
    )


def _length(ds: grain.MapDataset[Any], epochs: float | None) -> int:
    """Returns the number of elements to load."""
    if epochs is None or (epochs == 1 and len(ds) < ENDLESS):
        return len(ds)
    if not 0 < epochs < math.inf:
        raise ValueError(f"epochs must be a positive number; got {epochs!r}.")
    if len(ds) < ENDLESS:
        raise ValueError("A finite dataset is one epoch. For more, pass train=True to the recipe, or call repeat().")
    return max(1, round(epochs * _epoch_length(ds)))


def _epoch_length(ds: grain.MapDataset[Any]) -> int:
    if (length := graph.epoch_length(ds)) is None:
        raise ValueError(f"{ds} has no epochs of its own. Count steps instead, as with itertools.islice.")
    return length


def _checked_integer(least: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return operator.index(value)


class Batches(Chainable):
    """The `grain.IterDataset` that `vg.batches` returns. Each `iter()` makes a new `BatchIterator`.

    `len()` is the number of batches, unless they are endless, and `steps_per_epoch` is the number in one epoch. After
    `map`, `random_map`, `map_with_index`, `seed` or `batch`, `len()` and the iterator's `stats()` still work.
    """

    def __init__(
        self,
        loader: Loader,
        sharding: hosts.Shardings | None,
        microbatches: int | None,
        start_step: int,
        workers: int | None,
        threads: int | None,
        bad_records: BadRecords,
        compares_hosts: bool,
        processes: int,
    ) -> None:
        super().__init__()
        self._loader, self._sharding, self._start_step = loader, sharding, start_step
        self._workers, self._threads, self._bad_records = workers, threads, bad_records
        self._microbatches, self._compares_hosts = microbatches, compares_hosts
        self._description = Fingerprint(loader.dataset, loader.batch_size)
        self._sharers = functools.partial(machine.sharers, processes)
        self._sharers()  # From now on, the job's other processes on this machine count this one.
        self._count = max(0, loader.steps - start_step) if loader.length < ENDLESS else None
        if compares_hosts:  # Not at the first batch, which a caller may fetch on only one host or in a thread.
            settings: dict[str, Any] = {"start_step": start_step, "on_error": "replace" if loader.replace else "raise"}
            settings |= {"the number of samples": loader.length, "microbatches": microbatches}
            agreement.compare(self._fingerprint | settings)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in one epoch, rounded up.

        An epoch may end within a batch, so to count the steps of several epochs, pass `epochs=` to `vg.batches` and
        take the `len()`. Raises ValueError if the dataset has no epochs, as with `vg.mix`.
        """
        return self._loader.schedule.steps(_epoch_length(self._loader.dataset))

    @functools.cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return retrying(self._description.complete)

    def __iter__(self) -> BatchIterator:
        """Returns a new iterator at `start_step`. Loading starts with its first `next()` or `start_prefetch()`."""
        return BatchIterator(self)

    def __str__(self) -> str:
        return f"Batches(global_batch_size={self._loader.batch_size})"

    def __repr__(self) -> str:
        loader, steps = self._loader, "Endless" if self._count is None else f"{self._count:,}"
        parts = f" in {self._microbatches} microbatches" if self._microbatches else ""
        form = "NumPy arrays" if self._sharding is None else "sharded arrays"
        place = f"{len(loader.rows):,} rows on this host, from step {self._start_step:,}"
        return f"<{steps} batches of {loader.batch_size:,}{parts} as {form}, {place}, of {loader.dataset!r}>"


def dataset_of(batches: grain.IterDataset[Any]) -> Any:
    """Returns the dataset that some batches are made from, however they were mapped."""
    while not isinstance(batches, Batches | grain.MapDataset) and len(batches.parents) == 1:
        batches = cast(Any, batches.parents[0])
    return batches._loader.dataset if isinstance(batches, Batches) else batches


class _Run:
    """Loads consecutive batches from a given step, and puts them on the devices if there is a sharding."""

    def __init__(self, batches: Batches, step: int) -> None:
        self._loader, self._sharding, self._microbatches = batches._loader, batches._sharding, batches._microbatches
        self._steps, self._process = range(step, self._loader.steps), os.getpid()
        self._places_ahead = batches._threads != 0
        self._is_inline = batches._threads == 0 and not batches._workers
        self._loading = parallel.start(self._loader, self._steps, batches._workers, batches._threads, batches._sharers)
        self._placing: Threads[int, Loaded] | None = None

    def __next__(self) -> Loaded:
        if self._placing is not None:
            return next(self._placing)[0]
        loaded = next(self._loading)
        if self._sharding is not None and self._places_ahead:
            self._placing = Threads(
                lambda step, stop: self._place(next(self._loading)),
                ([step] for step in self._steps[1:]),
                1,
                _BATCHES_ON_DEVICE,
            )
        return self._place(loaded)

    def _place(self, loaded: Loaded) -> Loaded:
        """Splits the batch into microbatches and moves it to the devices, as far as each was asked for."""
        loader, parts = self._loader, self._microbatches
        rows, batch_size = loader.rows_of(loaded.multiple), loader.batch_size * loaded.multiple
        if parts is not None:
            shape = parts, len(rows) // parts
            loaded.batch = jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), loaded.batch)
        if self._sharding is not None:
            loaded.batch = hosts.to_devices(loaded.batch, rows, batch_size, self._sharding, parts)
        return loaded

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, so that the threads and workers belong to its parent."""
        return self._process != os.getpid() and not self._is_inline

    def close(self, timeout: float | None) -> None:
        if self.is_inherited:
            return
        try:
            self._loading.close(timeout)  # This comes first, since it wakes the thread that places batches.
        finally:
            placing, self._placing = self._placing, None  # It refers to this run, and would keep its batches alive.
            if placing is not None:
                placing.close(timeout)


class BatchIterator(grain.DatasetIterator[dict[str, Any]]):
    """The iterator of `vg.batches`: a `grain.DatasetIterator` whose position can be saved and restored.

    >>> import json
    >>> ds = vg.recipes.classification(vg.open(vg.sample_data("photos")), size=32)
    >>> iterator = iter(vg.batches(ds, 8))
    >>> _ = next(iterator)
    >>> saved = json.dumps(iterator.get_state())
    >>> resumed = iter(vg.batches(ds, 8))
    >>> resumed.set_state(json.loads(saved))
    >>> bool((next(resumed)["image"] == next(iterator)["image"]).all())
    True

    Orbax can save and restore it like any other Grain iterator. Its threads and worker processes end when it is
    exhausted, closed or garbage-collected.
    """

    def __init__(self, batches: Batches) -> None:
        super().__init__()
        self._batches, self._step = batches, batches._start_step
        self._progress = Progress(batches._loader.batch_size)
        self._run: _Run | None = None
        self._is_closed = False
        _iterators.add(self)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ValueError(CLOSED)

    def _current_run(self) -> _Run:
        if self._run is None:
            self._run = _Run(self._batches, self._step)
        return self._run

    def __next__(self) -> dict[str, Any]:
        """Returns the next batch. After an error, the next call retries the same step."""
        self._require_open()
        if self._run is not None and self._run.is_inherited:
            raise RuntimeError(
                "This iterator was running when the process forked, and its threads and workers stayed with the "
                f"parent. Make a new one in this process, with start_step={self._step} to continue from here."
            )
        asked_at = time.perf_counter()
        try:
            if self._step >= self._batches._loader.steps:
                raise StopIteration
            loaded = next(self._current_run())
            self._batches._bad_records.add(loaded)
        except BaseException:
            # The next call starts a new run at the same step, so no batch is lost.
            self._stop()
            raise
        self._progress.add(loaded, asked_at)
        self._step += 1
        return loaded.batch

    def stats(self) -> dict[str, float]:
        """Returns loading statistics as plain numbers, for a training log.

        - `batches`: the number of batches that this iterator has returned.
        - `first_batch_seconds`: the wait for the first batch, which the rate and the other waits leave out.
        - `samples_per_second`: the rate, counting the whole global batch.
        - `waiting_seconds`, `waiting_share`: the time spent inside `next`, and its fraction of the elapsed time.
          A fraction near 0 means that loading keeps up with training.
        - `bad_records`, `io_retries`, `worker_restarts`: the faults on this host.
        - `incomplete_rows`: this host's rows in which a set of views has padding or repeats.
        """
        return self._progress.figures() | {"bad_records": len(self._batches._bad_records)}

    def start_prefetch(self) -> None:
        """Starts the threads or workers now, so that the first `next()` waits less. Call it after `set_state()`.

        It does nothing if loading has already started.
        """
        self._require_open()
        if self._step < self._batches._loader.steps:
            self._current_run()

    def get_state(self) -> dict[str, Any]:
        """Returns the position as a JSON-serialisable dict, which is the same on every host.

        It holds `step`, the number of the next batch; `fingerprint`, which describes the data, transforms, order, seed
        and batch size; and the format's `version`. Batches that are prefetched but not yet returned do not count.
        """
        return {"version": states.VERSION, "step": self._step, "fingerprint": dict(self._batches._fingerprint)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Moves to the step in `state`, a result of `get_state()`, without loading the earlier steps.

        The numbers of hosts, workers and threads may differ from those of the run that saved it. In a job with several
        JAX processes, every process must make this call, unless `vg.batches` was given `shard` or a sharding that
        leaves some hosts out.

        Raises:
            ValueError: If the data, transforms, order, seed or batch size have changed. The message says what changed,
                and which `start_step` continues anyway.
        """
        if not isinstance(state, Mapping) or not {"version", "step", "fingerprint"} <= state.keys():
            raise ValueError("This is not the state of a vg.batches iterator. Pass what get_state() gave.")
        if state["version"] > states.VERSION:
            raise ValueError(f"The state has version {state['version']}, which needs a newer viewgrain.")
        step, saved, loader = _checked_integer(0, "step", state["step"]), state["fingerprint"], self._batches._loader
        if self._batches._compares_hosts:
            agreement.compare({"the restored step": step} | {f"the saved {key}": saved[key] for key in saved})
        if state["version"] == 1:
            changes = states.changes_since_version_1(saved, loader.dataset, loader.batch_size)
        else:
            changes = states.differences(saved, self._batches._fingerprint)
        if changes:
            raise states.refusal(state, changes, loader)
        if state["version"] == 1:
            logging.getLogger("viewgrain").warning("Resuming a state of version 1. %s", states.UNCHECKED)
        self._stop()
        self._step = step

    def _stop(self, timeout: float | None = None) -> None:
        """Stops loading and waits for it to end. During an exception the wait is short, in case a step is stuck."""
        run, self._run = self._run, None
        if run is None:
            return
        if isinstance(sys.exception(), KeyboardInterrupt):
            timeout = 0
        elif timeout is None and sys.exception() is not None:
            timeout = _CLOSE_SECONDS
        run.close(timeout)

    def close(self) -> None:
        """Ends the worker processes, and waits for the threads to finish their current rows.

        Afterwards `next()` raises ValueError. Closing twice is harmless.
        """
        self._is_closed = True
        self._stop()

    def __del__(self) -> None:
        # Garbage collection may interrupt code that holds a lock which loading needs. That is likely in a loading
        # thread, so there it does not wait.
        if self._run is not None:
            self._stop(0 if in_a_loading_thread() else _CLOSE_SECONDS)

    def __str__(self) -> str:
        return f"BatchIterator(step={self._step})"

    def __repr__(self) -> str:
        return f"<{self} of {self._batches!r}>"


_iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    for iterator in list(_iterators):
        iterator._is_closed = True
        iterator._stop(0)
    wait_for_all_threads(_EXIT_SECONDS)
