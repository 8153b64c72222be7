"""Runs a loader on Grain's threads and worker processes."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from viewgrain.core import processes
from viewgrain.pipeline.collate import Batch
from viewgrain.pipeline.loader import Loader

# About a tenth of a photo's time holds the GIL, so one process stops gaining at around this many threads.
_THREADS_A_PROCESS = 8
_THREADS_A_WORKER = 4
# A worker's batches in shared memory: being written, in its queue, and in two of Grain's buffers.
_SHARED_BATCHES_A_WORKER = 4
_SHARED_MEMORY = "/dev/shm"


class Plan(NamedTuple):
    workers: int
    threads: int
    """In each worker, or in this process if there are none."""


def choose(
    workers: int | None, threads: int | None, *, cores: int, batches_in_memory: int, batches_shared: int
) -> Plan:
    """Fills in what the user left open, given how many batches fit in memory and in shared memory."""
    if workers is None:
        busy = min(cores, batches_in_memory // 2)
        workers = min(busy // (threads or _THREADS_A_WORKER), batches_shared // _SHARED_BATCHES_A_WORKER)
        if cores <= _THREADS_A_PROCESS or workers < 2 or threads == 0:
            workers = 0
    elif workers * _SHARED_BATCHES_A_WORKER > batches_shared:
        raise ValueError(
            f"{_SHARED_MEMORY} has room for {batches_shared} batches, and {workers} workers need "
            f"{workers * _SHARED_BATCHES_A_WORKER}. Enlarge it (in Docker, --shm-size), or pass fewer workers."
        )
    if threads is None:
        threads = max(1, min(min(cores, batches_in_memory) // max(workers, 1), _THREADS_A_PROCESS))
    return Plan(workers, threads)


def _plan(loader: Loader, workers: int | None, threads: int | None) -> Plan:
    cores = processes.usable_cores()
    if not workers and cores <= _THREADS_A_PROCESS:  # So few batches are in flight that size is no concern.
        return Plan(0, cores if threads is None else threads)
    batch_bytes = max(1, _nbytes(loader.template()) * len(loader.rows))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
    shared = shutil.disk_usage(_SHARED_MEMORY).free if os.path.isdir(_SHARED_MEMORY) else memory
    return choose(
        workers,
        threads,
        cores=cores,
        batches_in_memory=memory // batch_bytes,
        batches_shared=shared // batch_bytes,
    )


def _nbytes(sample: Any) -> int:
    return sum(map(_nbytes, sample.values())) if isinstance(sample, Mapping) else np.asarray(sample).nbytes


def _start_worker(index: int, count: int) -> None:
    processes.start_worker()


def run(loader: Loader, first_step: int, workers: int | None, threads: int | None) -> Generator[Batch, None, None]:
    """The batches from `first_step` on. Resuming starts a new run: Grain's `set_state` can hang with workers."""
    steps = range(first_step, loader.steps)
    if not steps:
        return
    plan = _plan(loader, workers, threads)
    workers = min(plan.workers, len(steps))
    options = grain.ReadOptions(num_threads=plan.threads, prefetch_buffer_size=plan.threads and plan.threads + 1)
    dataset = grain.MapDataset.range(steps.start, steps.stop).map(loader).to_iter_dataset(options)
    if not workers:
        iterator = dataset.__iter__()
        try:
            with processes.opencv_on_one_thread():
                yield from iterator
        finally:
            iterator.close()
        return

    # Small arrays are pickled: a shared segment costs two descriptors for as long as a batch is kept.
    dataset = grain.experimental.WithOptionsIterDataset(dataset, grain.experimental.DatasetOptions(min_shm_size=2**20))
    parallel = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=1)
    iterator = dataset.mp_prefetch(parallel, worker_init_fn=_start_worker).__iter__()
    try:
        with processes.without_main_module():  # Every worker has started once each has given a batch.
            first = list(itertools.islice(iterator, workers))
        for batch in itertools.chain(_draining(first), iterator):
            yield jax.tree.map(_detached, batch)
    finally:
        iterator.close()


def _detached(leaf: Any) -> Any:
    """A plain array on the same memory. Its segment loses its name now, so nothing can leave it behind."""
    if isinstance(leaf, grain.multiprocessing.SharedMemoryArray) and leaf.shm is not None:
        leaf._unlink_on_del = False
        leaf.shm.unlink()
        return np.asarray(leaf)
    return leaf


def _draining(batches: list[Batch]) -> Generator[Batch, None, None]:
    while batches:
        yield batches.pop(0)
