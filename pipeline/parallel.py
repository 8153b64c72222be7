"""Chooses how many threads and worker processes run a loader, and starts them."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import math
import weakref
from typing import Any, NamedTuple

import cloudpickle
import grain

from viewgrain.core import processes
from viewgrain.core.errors import DataError
from viewgrain.core.memory import keep_freed_pages
from viewgrain.pipeline.handover import Handover, Loading
from viewgrain.pipeline.loader import ROWS_AT_ONCE, Loaded, Loader
from viewgrain.pipeline.workers import Workers

_log = logging.getLogger("viewgrain")

# The GIL is held for a fifth of a photo's time, and up to half of other samples'. Two threads can share that.
_THREADS_A_WORKER = 2
_MOST_THREADS = 8
# With so few cores or samples, workers do not repay the seconds that they take to start.
_FEW_CORES, _FEW_SAMPLES = 4, 4096
_INTERPRETER_BYTES = 2**28


class Plan(NamedTuple):
    workers: int
    threads: int
    """In each worker, or in this process if there are none."""


def choose(
    workers: int | None, threads: int | None, *, cores: int, batches_fit: int, workers_fit: int, remote: bool = False
) -> Plan:
    """Fills in what the user left open, given how many batches and workers there is memory for."""
    busy = max(1, min(cores, batches_fit * 2 // 3))  # For every two batches being built, one more waits.
    if workers is None:
        is_few = busy <= _FEW_CORES  # Requests hold the GIL, so with them even two cores need a worker each.
        workers = min(busy if remote and is_few else -(-busy // (threads or _THREADS_A_WORKER)), workers_fit)
        if (is_few and not remote) or workers < 2 or threads == 0:
            workers = 0
    if threads is None:
        threads = min(-(-busy // max(workers, 1)), _MOST_THREADS)
    return Plan(workers, threads)


class Threads:
    """The batches of `steps`, in order, from Grain's threads in this process."""

    def __init__(self, loader: Loader, steps: range, threads: int) -> None:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads and threads + 1)
        keep_freed_pages()
        self._iterator = grain.MapDataset.range(steps.start, steps.stop).map(loader).to_iter_dataset(options).__iter__()
        stack = contextlib.ExitStack()
        stack.enter_context(processes.opencv_on_one_thread())
        stack.callback(self._iterator.close)
        self._end = weakref.finalize(self, stack.close)
        self._iterator.start_prefetch()

    def __next__(self) -> Loaded:
        return next(self._iterator)

    def interrupt(self) -> None:
        pass  # A batch ends by itself.

    def close(self) -> None:
        self._end()


def start(loader: Loader, steps: range, workers: int | None, threads: int | None, sharers: int) -> Loading:
    """Starts loading `steps`. `sharers` is how many of the job's processes use this one's cores and memory."""
    cores, memory = max(1, processes.usable_cores() // sharers), processes.usable_memory() // sharers
    loader.overlaps = threads != 0 and bool(steps) and loader.reads_remotely(steps.start)
    least = 0
    if loader.overlaps and threads is None:  # Enough batches that the rows of others fill the wait for one's slowest.
        least = min(1 + -(-ROWS_AT_ONCE // len(loader.rows)), 2 * _MOST_THREADS)
    wants_workers = loader.overlaps and not loader.keeps_records
    if not (workers or wants_workers) and cores <= _FEW_CORES:  # So few batches are in flight that size is no concern.
        in_threads = functools.partial(Threads, loader, threads=max(cores, 2 * least) if threads is None else threads)
        if (workers, threads) != (None, None) or cores == 1 or loader.keeps_records:
            return in_threads(steps)
        return Handover(steps, cores, in_threads, functools.partial(_a_worker_a_core, loader, cores, memory))
    pickled = b""
    if workers or (workers is None and threads != 0 and len(steps) * len(loader.rows) > _FEW_SAMPLES):
        try:
            pickled = _pickled(loader, math.inf if workers else memory // 16)
        except _Unpicklable as error:
            if workers:
                raise TypeError(f"Workers need a dataset that pickles: {error}. Pass workers=0.") from error
            _log.warning("Loading without workers, and so on few cores, since the dataset does not pickle: %s.", error)
    batch_bytes = loader.batch_bytes()
    plan = choose(
        workers if pickled else 0,
        threads,
        cores=min(cores, len(steps)),
        batches_fit=memory // 4 // batch_bytes,
        workers_fit=_workers_fit(pickled, memory),
        remote=loader.overlaps,
    )
    if not plan.workers:
        return Threads(loader, steps, max(plan.threads, 2 * least))
    return Workers(pickled, steps, min(plan.workers, len(steps)), max(plan.threads, least), batch_bytes)


def _a_worker_a_core(loader: Loader, cores: int, memory: int, steps: range) -> Workers | None:
    try:
        pickled = _pickled(loader, memory // 16)
        return (
            Workers(pickled, steps, cores, 1, loader.batch_bytes()) if _workers_fit(pickled, memory) >= cores else None
        )
    except (_Unpicklable, DataError, OSError):
        return None


def _workers_fit(pickled: bytes, memory: int) -> int:
    return memory // 8 // (_INTERPRETER_BYTES + len(pickled))


class _Unpicklable(Exception):
    pass


def _pickled(loader: Loader, most_bytes: float) -> bytes:
    """It stops at `most_bytes`, so that data held in memory is not doubled just to find that it is too large."""

    class Bounded(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > most_bytes:
                raise ValueError(f"it holds over {most_bytes:,} bytes")
            return super().write(data)

    try:
        cloudpickle.dump(loader, file := Bounded())
    except Exception as error:  # Any `__reduce__` may raise anything.
        raise _Unpicklable(error) from error
    return file.getvalue()
