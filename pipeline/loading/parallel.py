"""Chooses how many threads and worker processes run a loader, and starts them."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from viewgrain.pipeline.loading import pickling, trial
from viewgrain.pipeline.loading.gauge import Gauge
from viewgrain.pipeline.loading.in_threads import InThreads
from viewgrain.pipeline.loading.loader import Loaded, Loader, Share
from viewgrain.pipeline.loading.overlapping import ROWS_AT_ONCE
from viewgrain.pipeline.loading.progress import warn_once
from viewgrain.pipeline.loading.recycling import ALIGNMENT
from viewgrain.pipeline.loading.threads import LoadingThread
from viewgrain.pipeline.loading.workers import Workers
from viewgrain.processes import machine

# Small records and a user's own steps may hold the GIL for half of the time.
_THREADS_PER_WORKER = 2
_MOST_THREADS = 8
# With this few samples, workers do not repay the seconds and the memory that they take. With this few cores they do
# only if the threads turn out to queue for the GIL.
_FEW_CORES, _FEW_SAMPLES = 4, 4096
# A remote share waits for its slowest request, often a repeated one, for longer than it takes to build.
_REMOTE_SHARES = 4
_INTERPRETER_BYTES = 2**28
# The datasets whose workers failed, by id, since they need not be hashable. Later iterators keep to threads.
_failed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Plan(NamedTuple):
    workers: int
    threads: int
    """The threads in each worker, or in this process if there are no workers."""
    shares: int
    """How many of them build one batch together."""


def choose(
    workers: int | None,
    threads: int | None,
    *,
    cores: int,
    workers_fit: int = sys.maxsize,
    samples: int = sys.maxsize,
    remote_rows: int = 0,
    rereads: bool = False,
) -> _Plan:
    """Returns the numbers of workers and threads, choosing those that the user did not give. Threads load first.

    Args:
        workers: What the user asked for, or None.
        threads: What the user asked for, or None.
        cores: The cores that loading may use.
        workers_fit: How many workers there is memory for.
        samples: This host's samples in the whole pass.
        remote_rows: This host's rows of a batch if each is fetched over the network, and otherwise 0.
        rereads: Whether each worker would read all that the others read, so that there should be few.
    """
    if workers is None:
        each = _MOST_THREADS if rereads else _THREADS_PER_WORKER if cores > _FEW_CORES else 1
        workers = min(-(-cores // (threads or each)), workers_fit)
        if workers < 2 or threads == 0 or samples <= _FEW_SAMPLES:
            workers = 0
    if threads is None:
        threads = min(-(-cores // max(workers, 1)), _MOST_THREADS)
        if remote_rows:  # Keep several shares in flight, so that one slow row does not leave the network idle.
            waiting = max(min(1 + -(-ROWS_AT_ONCE // remote_rows), 2 * _MOST_THREADS), _REMOTE_SHARES)
            threads = max(threads, waiting if workers else 2 * waiting)
    if remote_rows:
        return _Plan(workers, threads, -(-remote_rows // ROWS_AT_ONCE))
    # The threads take two batches at a time, since larger shares cost less for each row.
    return _Plan(workers, threads, -(-max(workers, 1) * max(threads, 1) // 2))


def start(
    loader: Loader, steps: range, workers: int | None, threads: int | None, sharers: Callable[[], int]
) -> InThreads | _AskedFor | _Handover:
    """Starts loading `steps`. `sharers()` is how many of the job's processes use this one's cores and memory."""
    loader.overlaps = threads != 0 and loader.reads_remotely(steps.start)
    samples = len(steps) * len(loader.rows)

    def cores() -> int:
        return max(1, min(machine.usable_cores() // sharers(), samples))

    def plan(workers: int | None, workers_fit: int = sys.maxsize) -> _Plan:
        return choose(
            workers,
            threads,
            cores=cores(),
            workers_fit=workers_fit,
            samples=samples,
            remote_rows=len(loader.rows) if loader.overlaps else 0,
            rereads=loader.rereads_in_workers,
        )

    if workers:
        return _AskedFor(loader, steps, plan(workers), sharers())
    in_threads = InThreads(loader, steps, *plan(0)[1:])
    if workers is not None or not plan(None).workers or id(loader.dataset) in _failed:
        return in_threads
    if cores() <= _FEW_CORES and (threads is not None or loader.keeps_records):
        return in_threads
    gauge = Gauge(cores()) if cores() <= _FEW_CORES else None
    return _Handover(loader, steps, in_threads, functools.partial(plan, None), sharers, gauge)


def _room(sharers: int) -> int:
    return machine.usable_memory() // sharers // 4


class _AskedFor:
    """Workers that the user asked for. They build every batch, and a difference only causes a warning."""

    def __init__(self, loader: Loader, steps: range, plan: _Plan, sharers: int) -> None:
        try:
            pickled = pickling.pickled(loader, math.inf)
        except pickling.Unpicklable as error:
            raise TypeError(f"Workers need a dataset that pickles: {error}. Pass workers=0.") from error
        count = min(plan.workers, len(steps) * len(loader.rows))
        self._loader, self._workers = loader, Workers(loader, pickled, count, plan.threads, sharers)
        self._probes = trial.probes(loader, steps.start)
        self._workers.begin(steps, plan.shares, 0, _room(sharers))

    def __next__(self) -> Loaded:
        probes, self._probes, ours = self._probes, [], None
        with contextlib.suppress(Exception):  # It is raised by the workers, if it is the step's fault.
            ours = [trial.row_of(self._loader, share) for share in probes]
        loaded = next(self._workers)
        if ours and (reason := trial.difference(self._loader, probes, ours, trial.rows_in(loaded.batch, probes))):
            warn_once(f"Loading in workers as asked, although {reason} Or pass workers=0.")
        return loaded

    def close(self, timeout: float | None) -> None:
        self._workers.close()


class _Handover:
    """Threads build the first batches. Workers start meanwhile, and take over if they load the same.

    With a `gauge`, they start only once that shows the threads to be too slow.
    """

    def __init__(
        self,
        loader: Loader,
        steps: range,
        threads: InThreads,
        plan: Callable[[int], _Plan],
        sharers: Callable[[], int],
        gauge: Gauge | None,
    ) -> None:
        self._loader, self._step, self._plan, self._sharers = loader, steps.start, plan, sharers
        self._threads, self._are_threads_done, self._is_closed = threads, False, False
        self._gauge = gauge
        self._workers: Workers | None = None
        self._begin: Callable[[range], None] | None = None
        self.starting: threading.Thread | None = None

    def __next__(self) -> Loaded:
        if self._begin is not None:
            begin, self._begin = self._begin, None
            begin(self._threads.give_up_the_rest())
        if not self._are_threads_done:
            try:
                asked = time.perf_counter()
                return self._noted(next(self._threads), asked)
            except StopIteration:
                self._are_threads_done = True
                self._threads.close(None)
        if self._workers is None:
            raise StopIteration
        return next(self._workers)

    def _noted(self, loaded: Loaded, asked: float) -> Loaded:
        step, self._step = self._step, self._step + 1
        if self.starting is None and (self._gauge is None or self._gauge.shows_a_queue(asked)):
            probes = trial.probes(self._loader, step)
            size = sum(array.nbytes + ALIGNMENT for array in jax.tree.leaves(loaded.batch))
            arguments = probes, trial.rows_in(loaded.batch, probes), size
            self.starting = LoadingThread(target=self._start, args=arguments, name="viewgrain", daemon=True)
            self.starting.start()
        return loaded

    def _start(self, probes: list[Share], ours: list[trial.Row], batch_bytes: int) -> None:
        loader, sharers = self._loader, self._sharers()
        memory = machine.usable_memory() // sharers
        try:
            pickled = pickling.pickled(loader, memory // 16)
            plan = self._plan(memory // 8 // (_INTERPRETER_BYTES + len(pickled)))
            if not plan.workers or self._is_closed:
                return
            workers = self._workers = Workers(loader, pickled, plan.workers, plan.threads, sharers)
            if self._is_closed:
                workers.close()
            reason = trial.difference(loader, probes, ours, [built.rows or {} for built in workers.tried(probes)])
        except pickling.Unpicklable as error:
            reason = f"the dataset does not pickle: {error}."
        except Exception as error:  # noqa: BLE001 (Threads go on, and raise whatever is the dataset's own fault.)
            reason = (
                f"a worker {'failed' if self._workers else 'could not be started'}: {type(error).__name__}: {error}"
            )
        if reason is None:
            self._begin = lambda steps: workers.begin(steps, plan.shares, batch_bytes, _room(sharers))
        elif not self._is_closed:
            if self._workers:
                self._workers.close()
            _failed[id(loader.dataset)] = loader.dataset
            warn_once(f"Loading in threads, which may be slower than workers, since {reason}")

    def close(self, timeout: float | None) -> None:
        self._is_closed = True
        if self._workers:
            self._workers.close()
        self._threads.close(timeout)
        if self.starting and self.starting is not threading.current_thread():
            self.starting.join(timeout)
