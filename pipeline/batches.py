"""A dataset as this host's part of a resumable sequence of global batches."""

from __future__ import annotations

import atexit
import functools
import math
import operator
import os
import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any, Literal

import grain
import jax

from viewgrain.core.limits import ENDLESS
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.pipeline import agreement, hosts
from viewgrain.pipeline.chaining import Chainable
from viewgrain.pipeline.fingerprint import fingerprint
from viewgrain.pipeline.loading import parallel, rereading
from viewgrain.pipeline.loading.collate import Batch
from viewgrain.pipeline.loading.loader import Loaded, Loader
from viewgrain.pipeline.loading.progress import BadRecords, Progress
from viewgrain.pipeline.loading.threads import Threads, in_a_loading_thread, wait_for_all_threads
from viewgrain.pipeline.order import graph
from viewgrain.pipeline.order.orders import Order

_STATE_VERSION = 1
_BATCHES_ON_DEVICE = 2
# How long to wait for a step that may be stuck, where nobody asked to wait.
_PATIENCE_SECONDS, _EXIT_SECONDS = 5.0, 2.0


def batches(
    ds: grain.MapDataset[Any],
    global_batch_size: int,
    *,
    sharding: hosts.Shardings | None = None,
    shard: tuple[int, int] | None = None,
    start_step: int = 0,
    threads: int | None = None,
    workers: int | None = None,
    on_error: Literal["raise", "replace"] = "raise",
    max_bad_records: int = 1000,
    epochs: float | None = None,
    microbatches: int | None = None,
) -> Batches:
    """Batches `ds` so that row r at step n is element `n * global_batch_size + r`, on any topology.

    Only this host's rows are loaded. A batch is a dict of arrays with fixed shapes, of 32 bits at most.
    Its `valid` is false on the rows that pad the last batch of a finite dataset. The iterator's
    `get_state()` is plain JSON, and `set_state()` takes it on any number of hosts, workers and threads.
    Its `stats()` gives the rate, the time spent waiting, and the faults. `len()` gives the steps
    that are to come, unless they are endless, and `steps_per_epoch` those of one epoch.

    In a job of several JAX processes, this call and `set_state()` compare the hosts' streams, so every
    process must make them, unless `shard` is given or the sharding leaves some hosts out.

    Args:
        ds: A recipe's result, a `vg.stream`, or any `grain.MapDataset`. An element that is not a dict
            becomes the field `data`.
        global_batch_size: The rows of all hosts together. A `PerBatch` step may give a batch a multiple of it.
        sharding: Gives global `jax.Array`s, prefetched to the devices. An array with fewer axes than the
            sharding names takes its leading ones. A dict gives a sharding for each key; the keys that it
            leaves out have their rows split as its first entry's.
        shard: Without `sharding`, batches are NumPy arrays: the contiguous block (index, count) of the
            rows. The default is this JAX process's.
        start_step: The first step. Starting late costs nothing.
        threads: Loading threads in each process; 0 loads in the caller's. The default suits the machine.
        workers: Worker processes; 0 for none. The default suits the machine.
        on_error: "raise" stops at a bad record. "replace" logs it and takes another, chosen by the seed
            and position alone; in a finite dataset its row is marked invalid instead.
        max_bad_records: With "replace", this host raises once it has met more different bad records.
        epochs: Ends a training stream after so many. The rest of the last batch is marked invalid.
        microbatches: Gives each array this leading axis, for accumulation or `scan`: the global batch cut into so
            many equal parts. The axis after it is the one that is sharded.
    """
    if not isinstance(ds, grain.MapDataset):
        raise TypeError(
            f"Expected a grain.MapDataset, not a {type(ds).__name__}. Pass a source through a recipe or vg.stream."
        )
    batch_size = _at_least(1, "global_batch_size", global_batch_size)
    if sharding is not None and shard is not None:
        raise ValueError("Give sharding or shard, not both: the sharding decides this host's rows.")
    if on_error not in ("raise", "replace"):
        raise ValueError(f"on_error must be 'raise' or 'replace'; got {on_error!r}.")
    parts = None if microbatches is None else _at_least(1, "microbatches", microbatches)
    if sharding is None:
        rows = hosts.rows_of_block(batch_size, shard, parts or 1)
        together = shard is None and jax.process_count() > 1
    else:
        rows = hosts.rows_of_shardings(batch_size, sharding, parts or 1)
        together = jax.process_count() > 1 and hosts.span_all_hosts(sharding)
    loader = Loader(ds, batch_size, rows, replace=on_error == "replace", length=_length(ds, epochs))
    rereading.check(ds, rows)
    return Batches(
        loader,
        sharding,
        parts,
        _at_least(0, "start_step", start_step),
        None if workers is None else _at_least(0, "workers", workers),
        None if threads is None else _at_least(0, "threads", threads),
        BadRecords(_at_least(0, "max_bad_records", max_bad_records)),
        together,
    )


def _length(ds: grain.MapDataset[Any], epochs: float | None) -> int:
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


def _at_least(least: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return operator.index(value)


class Batches(Chainable):
    def __init__(
        self,
        loader: Loader,
        sharding: hosts.Shardings | None,
        microbatches: int | None,
        start_step: int,
        workers: int | None,
        threads: int | None,
        bad_records: BadRecords,
        together: bool,
    ) -> None:
        super().__init__()
        self._loader, self._sharding, self._start_step = loader, sharding, start_step
        self._workers, self._threads, self._bad_records, self._together = workers, threads, bad_records, together
        self._microbatches, self._sharers = microbatches, 1
        self._count = max(0, loader.steps - start_step) if loader.length < ENDLESS else None
        if together:  # Here and not at the first batch, which a caller may fetch on one host or in a thread.
            settings: dict[str, Any] = {"start_step": start_step, "on_error": "replace" if loader.replace else "raise"}
            settings |= {"the number of samples": loader.length, "microbatches": microbatches}
            self._sharers = agreement.compare(self._fingerprint | settings)

    @property
    def steps_per_epoch(self) -> int:
        """Rounded up. An epoch may end within a batch, so for several take the `len()` of batches with `epochs=`."""
        return self._loader.schedule.steps(_epoch_length(self._loader.dataset), self._loader.batch_size)

    @functools.cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return retrying(fingerprint, self._loader.dataset, self._loader.batch_size)

    def __iter__(self) -> BatchIterator:
        return BatchIterator(self)

    def __str__(self) -> str:
        return f"Batches(global_batch_size={self._loader.batch_size})"

    def __repr__(self) -> str:
        loader, steps = self._loader, "Endless" if self._count is None else f"{self._count:,}"
        parts = f" in {self._microbatches} microbatches" if self._microbatches else ""
        form = "NumPy arrays" if self._sharding is None else "sharded arrays"
        place = f"{len(loader.rows):,} rows on this host, from step {self._start_step:,}"
        return f"<{steps} batches of {loader.batch_size:,}{parts} as {form}, {place}, of {loader.dataset!r}>"


class _Run:
    """The batches from one step on, on the devices if there is a sharding."""

    def __init__(self, batches: Batches, step: int) -> None:
        self._loader, self._sharding, self._microbatches = batches._loader, batches._sharding, batches._microbatches
        self._steps, self._process = range(step, self._loader.steps), os.getpid()
        self._places_ahead = batches._threads != 0
        self._is_inline = batches._threads == 0 and not batches._workers
        self._loading = parallel.start(self._loader, self._steps, batches._workers, batches._threads, batches._sharers)
        self._placing: Threads[Loaded] | None = None

    def __next__(self) -> Loaded:
        if self._placing is not None:
            return next(self._placing)
        loaded = next(self._loading)
        if self._sharding is not None and self._places_ahead:
            self._placing = Threads(
                lambda step, stop: self._placed(next(self._loading)), self._steps[1:], 1, _BATCHES_ON_DEVICE
            )
        return self._placed(loaded)

    def _placed(self, loaded: Loaded) -> Loaded:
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
        """Whether this process is a fork, and the threads and workers are its parent's."""
        return self._process != os.getpid() and not self._is_inline

    def close(self, patience: float | None) -> None:
        if self.is_inherited:
            return
        try:
            self._loading.close(patience)  # This comes first, since it wakes the thread that places batches.
        finally:
            placing, self._placing = self._placing, None  # It refers to this run, and would keep its batches alive.
            if placing is not None:
                placing.close(patience)


class BatchIterator(grain.DatasetIterator[Batch]):
    def __init__(self, batches: Batches) -> None:
        super().__init__()
        self._batches, self._step = batches, batches._start_step
        self._progress = Progress(batches._loader.batch_size)
        self._run: _Run | None = None
        _iterators.add(self)

    def _running(self) -> _Run:
        if self._run is None:
            self._run = _Run(self._batches, self._step)
        return self._run

    def __next__(self) -> Batch:
        self._assert_not_closed()
        if self._run is not None and self._run.is_inherited:
            raise RuntimeError(
                "This iterator was running when the process forked, and its threads and workers stayed with the "
                f"parent. Make a new one in this process; start_step={self._step} goes on from here."
            )
        asked_at = time.perf_counter()
        try:
            if self._step >= self._batches._loader.steps:
                raise StopIteration
            loaded = next(self._running())
            self._batches._bad_records.add(loaded)
        except BaseException:
            # A new run starts at the same step, so nothing is lost.
            self._stop()
            raise
        self._progress.add(loaded, asked_at)
        self._step += 1
        return loaded.batch

    def stats(self) -> dict[str, float]:
        """Figures for a training log, as plain numbers. The rate and the waiting leave out the first batch.

        `waiting_share` is the part of the time spent inside `next`: near 0, the input keeps up.
        `samples_per_second` counts the global batch. `bad_records`, `io_retries`, `worker_restarts`
        and `incomplete_rows`, in which a set of views has padding, are this host's.
        """
        return self._progress.figures() | {"bad_records": len(self._batches._bad_records)}

    def start_prefetch(self) -> None:
        self._assert_not_closed()
        if self._step < self._batches._loader.steps:
            self._running()

    def get_state(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "step": self._step, "fingerprint": dict(self._batches._fingerprint)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"version", "step", "fingerprint"} <= state.keys():
            raise ValueError("This is not the state of a vg.batches iterator. Pass what get_state() gave.")
        if state["version"] > _STATE_VERSION:
            raise ValueError(f"The state has version {state['version']}, which needs a newer viewgrain.")
        step, saved, present = _at_least(0, "step", state["step"]), state["fingerprint"], self._batches._fingerprint
        if self._batches._together:
            agreement.compare({"the restored step": step} | {f"the saved {key}": saved[key] for key in saved})
        changes = [f"{key} was {saved.get(key)} and is {now}" for key, now in present.items() if saved.get(key) != now]
        if changes:
            order = getattr(self._batches._loader.leaves[0], "order", None)
            sizes = present["batch_size"], saved.get("batch_size", present["batch_size"])
            size, old_size = map(order.advance, sizes) if isinstance(order, Order) else sizes
            seen = step * old_size
            skipped = f" It skips {-seen % size} samples, to replay none." if seen % size else ""
            raise ValueError(
                f"The state is of another stream: {'; '.join(changes)}. "
                f"To go on regardless, pass start_step={-(-seen // size)} to vg.batches.{skipped}"
            )
        self._stop()
        self._step = step

    def _stop(self, patience: float | None = None) -> None:
        """Ends the run and waits for its work, but not so long that a stuck step could hold up an exception."""
        run, self._run = self._run, None
        if run is None:
            return
        if isinstance(sys.exception(), KeyboardInterrupt):
            patience = 0
        elif patience is None and sys.exception() is not None:
            patience = _PATIENCE_SECONDS
        run.close(patience)

    def close(self) -> None:
        self._closed = True
        self._stop()

    def __del__(self) -> None:
        # The collector may interrupt code that holds a lock which the work needs. In a loading thread that is likely.
        if self._run is not None:
            self._stop(0 if in_a_loading_thread() else _PATIENCE_SECONDS)

    def __str__(self) -> str:
        return f"BatchIterator(step={self._step})"

    def __repr__(self) -> str:
        return f"<{self} of {self._batches!r}>"


_iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    for iterator in list(_iterators):
        iterator._closed = True
        iterator._stop(0)
    wait_for_all_threads(_EXIT_SECONDS)
