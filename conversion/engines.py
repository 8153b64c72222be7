"""Where shards are written: in this process, in a pool of them, or on a Dask cluster."""

from __future__ import annotations

import multiprocessing
import pickle
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

import cloudpickle

from viewgrain.conversion.shards import Job, Shard
from viewgrain.core import processes

Finished = Generator[tuple[int, Shard], None, None]

_job: Job | None = None


def in_this_process(job: Job, shards: Sequence[range]) -> Finished:
    for number, records in enumerate(shards):
        yield number, job.write(number, records)


def in_a_pool(job: Job, shards: Sequence[range], workers: int) -> Finished:
    """Processes, because ArrayRecord's writer holds the GIL. Each gets the job once, not once a shard."""
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker, (cloudpickle.dumps(job),)) as pool:
        with processes.without_main_module():
            numbers = {pool.submit(_write, *shard): shard[0] for shard in enumerate(shards)}
        started = set(multiprocessing.active_children()) - others
        try:
            for future in as_completed(numbers):
                yield numbers[future], future.result()
        except BaseException as error:
            for process in started:  # Otherwise leaving this block waits for every shard in progress.
                process.kill()
            if isinstance(error, BrokenProcessPool):
                raise OSError("a worker process was killed, perhaps for lack of memory") from None
            raise


def on_dask(job: Job, shards: Sequence[range], scheduler: str) -> Finished:
    """Dask runs a task again if its worker dies, which is safe because writing a shard is repeatable."""
    try:
        import distributed
    except ImportError:
        raise ImportError("scheduler= needs Dask. Install viewgrain's extra `dask`.") from None

    with distributed.Client(scheduler, set_as_default=False) as client:
        # A task, not scattered data, so that it can be made again when the worker that held it dies.
        shared = client.submit(pickle.loads, cloudpickle.dumps(job), pure=False)
        numbers = {client.submit(Job.write, shared, *shard, pure=False): shard[0] for shard in enumerate(shards)}
        try:
            for future in distributed.as_completed(numbers, loop=client.loop):
                shard: Shard = future.result()
                if job.bucket is None and not (job.folder / shard.part.file).exists():
                    raise OSError("the cluster's workers do not share this machine's view of the destination")
                yield numbers[future], shard
        except distributed.KilledWorker:
            raise OSError("one shard killed several workers, perhaps for lack of memory") from None


def _start_worker(pickled_job: bytes) -> None:
    global _job
    processes.start_worker()
    _job = pickle.loads(pickled_job)


def _write(number: int, records: range) -> Shard:
    assert _job is not None
    return _job.write(number, records)
