"""Chooses how many threads and worker processes run a loader, and starts them."""

from __future__ import annotations

import functools
import math
import sys
from typing import NamedTuple

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.pipeline.loading import pickling, repeatability, trial
from viewgrain.pipeline.loading.loader import ROWS_AT_ONCE, Loaded, Loader
from viewgrain.pipeline.loading.threads import Threads
from viewgrain.pipeline.loading.workers import Workers
from viewgrain.processes import machine
from viewgrain.processes.machine import keep_freed_pages

# The GIL is held for up to half of a sample's time, so one interpreter keeps two threads busy.
_THREADS_PER_WORKER = 2
_MOST_THREADS = 8
# With this few cores or samples, workers do not repay the seconds that they take to start.
_FEW_CORES, _FEW_SAMPLES = 4, 4096
# A remote batch waits for its slowest request, often a repeated one, for longer than it takes to build.
_REMOTE_BATCHES = 4
_INTERPRETER_BYTES = 2**28


class _Plan(NamedTuple):
    workers: int
    threads: int
    """The threads in each worker, or in this process if there are no workers."""


def choose(
    workers: int | None,
    threads: int | None,
    *,
    cores: int,
    batches_fit: int = sys.maxsize,
    workers_fit: int = sys.maxsize,
    samples: int = sys.maxsize,
    remote_rows: int = 0,
    holds_the_gil: bool = False,
    keeps_records: bool = False,
    rereads: bool = False,
) -> _Plan:
    """Returns the numbers of workers and threads, choosing those that the user did not give.

    Args:
        workers: What the user asked for, or None.
        threads: What the user asked for, or None.
        cores: The cores that loading may use.
        batches_fit: How many batches there is memory for.
        workers_fit: How many workers there is memory for.
        samples: This host's samples in the whole pass.
        remote_rows: This host's rows of a batch if each is fetched over the network, and otherwise 0.
        holds_the_gil: Whether the steps and source spend much of their time in Python.
        keeps_records: Whether the source has a cache, which each worker would have to fill again.
        rereads: Whether each worker would read all that the others read, so that there should be few.
    """
    busy = max(1, min(cores, batches_fit * 2 // 3))  # For every two batches being built, one more waits.
    if workers is None:
        if busy > _FEW_CORES:
            workers = -(-busy // (threads or (_MOST_THREADS if rereads else _THREADS_PER_WORKER)))
        else:  # Network requests hold the GIL too.
            queues_for_the_gil = remote_rows or (holds_the_gil and threads is None)
            workers = busy if queues_for_the_gil and not (keeps_records or rereads) else 0
        workers = min(workers, workers_fit)
        if workers < 2 or threads == 0 or samples <= _FEW_SAMPLES:
            workers = 0
    if threads is None:
        threads = min(-(-busy // max(workers, 1)), _MOST_THREADS)
        if remote_rows:  # Keep several batches in flight, so that one slow row does not leave the network idle.
            batches = min(1 + -(-ROWS_AT_ONCE // remote_rows), 2 * _MOST_THREADS)
            batches = max(batches, min(_REMOTE_BATCHES, batches_fit // max(workers, 2) - 1))
            threads = max(threads, batches if workers else 2 * batches)
    return _Plan(workers, threads)


def start(
    loader: Loader, steps: range, workers: int | None, threads: int | None, sharers: int
) -> Threads[Loaded] | trial.Trial:
    """Starts loading `steps`. `sharers` is how many of the job's processes use this one's cores and memory."""
    cores = max(1, min(machine.usable_cores() // sharers, len(steps)))
    memory = machine.usable_memory() // sharers
    loader.overlaps = threads != 0 and loader.reads_remotely(steps.start)
    loader.fetches_pictures = loader.overlaps and loader.has_only_pictures()
    plan = functools.partial(
        choose,
        threads=threads,
        cores=cores,
        samples=len(steps) * len(loader.rows),
        remote_rows=len(loader.rows) if loader.overlaps else 0,
        holds_the_gil=(workers, threads) == (None, None) and not loader.overlaps and loader.holds_the_gil(steps.start),
        keeps_records=loader.keeps_records,
        rereads=loader.rereads_in_workers,
    )

    def in_threads() -> Threads[Loaded]:
        count = plan(0).threads
        if count:  # With threads=0, the steps run only for the batch's own rows.
            repeatability.check(loader, steps.start)
        keep_freed_pages()
        return Threads(lambda step, stop: loader(step, np.empty, stop), steps, count, count + 1)

    if workers is None and trial.has_failed(loader):
        workers = 0
    # A few threads with local reads have so few batches in flight that their size need not be measured.
    if plan(workers).workers or loader.overlaps or (threads is None and cores > _FEW_CORES):
        try:
            batch_bytes = loader.batch_bytes()
        except Exception as error:
            if workers and not isinstance(error, DataError):
                raise
            return in_threads()  # The error is raised by the step that needs that record, if any does.
        plan = functools.partial(plan, batches_fit=memory // 4 // batch_bytes)
    if plan(workers).workers:
        try:
            pickled = pickling.pickled(loader, math.inf if workers else memory // 16)
            chosen = plan(workers, workers_fit=memory // 8 // (_INTERPRETER_BYTES + len(pickled)))
            if chosen.workers:
                started = Workers(pickled, steps, min(chosen.workers, len(steps)), chosen.threads, batch_bytes, sharers)
                return trial.Trial(loader, steps.start, started, None if workers else in_threads)
        except pickling.Unpicklable as error:
            if workers:
                raise TypeError(f"Workers need a dataset that pickles: {error}. Pass workers=0.") from error
            trial.give_up(loader, f"the dataset does not pickle: {error}.")
        except OSError as error:
            if workers:
                raise
            trial.give_up(loader, f"they could not be started: {error}.")
    return in_threads()
