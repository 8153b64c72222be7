"""Runs a job's shards in this process, in a process pool, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import socket
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait

import cloudpickle

from viewgrain.conversion.shards import Job, Shard
from viewgrain.processes.accelerator import cpu_only
from viewgrain.processes.worker import Failure, Worker, end_workers

_Finished = Generator[tuple[int, Shard], None, None]


def in_this_process(job: Job, shards: Sequence[range]) -> _Finished:
    for number, records in enumerate(shards):
        yield number, job.write(number, records)


def in_a_pool(job: Job, shards: Sequence[range], workers: int) -> _Finished:
    """Uses processes, because ArrayRecord's writer holds the GIL. Each is sent the job once, not once per shard."""
    pickled_job, waiting = cloudpickle.dumps(job), enumerate(shards)
    pool: list[Worker] = []
    busy: dict[Connection, tuple[Worker, int]] = {}

    def give_a_shard(worker: Worker) -> None:
        if shard := next(waiting, None):
            worker.send(shard)
            busy[worker.connection] = worker, shard[0]

    try:
        for _ in range(workers):
            pool.append(Worker(_serve))
        for worker in pool:  # Sending a large job blocks until it is read, so all workers are started first.
            worker.send(pickled_job)
            give_a_shard(worker)
        while busy:
            ready = wait(list(busy))
            worker, number = busy.pop(next(connection for connection in busy if connection in ready))
            try:
                reply = worker.connection.recv()
            except (EOFError, OSError):
                raise OSError("a worker process was killed, perhaps for lack of memory") from None
            if isinstance(reply, Failure):
                reply.raise_again()
            give_a_shard(worker)
            yield number, reply
    finally:
        end_workers(pool)


def _serve(connection: Connection) -> None:
    try:
        job: Job = pickle.loads(connection.recv())
        while True:
            connection.send(job.write(*connection.recv()))
    except BaseException as error:  # noqa: BLE001
        connection.send(Failure(error))


class _PickledJob:
    """A job that stays pickled until a task runs it, since unpickling imports the user's code, which may start JAX."""

    def __init__(self, pickled: bytes, caller: tuple[str, int]) -> None:
        self._pickled, self._caller = pickled, caller

    def __reduce__(self) -> tuple[object, ...]:
        return _PickledJob, (self._pickled, self._caller)

    @functools.cached_property
    def _job(self) -> Job:
        job: Job = pickle.loads(self._pickled)
        return job

    def write(self, number: int, records: range) -> Shard:
        # A cluster of threads runs in the caller's process, whose accelerator is the user's to use.
        with contextlib.nullcontext() if self._caller == _this_process() else cpu_only():
            return self._job.write(number, records)


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def on_dask(job: Job, shards: Sequence[range], scheduler: str) -> _Finished:
    """Dask runs a task again if its worker dies, which is safe because writing a shard is repeatable."""
    try:
        import distributed
    except ImportError:
        raise ImportError("scheduler= needs Dask. Install viewgrain's extra `dask`.") from None

    with distributed.Client(scheduler, set_as_default=False) as client:
        # A task, not scattered data, so that Dask can rerun it when the worker that held it dies.
        shared = client.submit(_PickledJob, cloudpickle.dumps(job), _this_process(), pure=False)
        numbers = {client.submit(_PickledJob.write, shared, *each, pure=False): each[0] for each in enumerate(shards)}
        try:
            for future in distributed.as_completed(numbers, loop=client.loop):
                shard: Shard = future.result()
                if not job.destination.has_arrived(shard.part):
                    raise OSError("the cluster's workers do not share this machine's view of the destination")
                yield numbers[future], shard
        except distributed.KilledWorker:
            raise OSError("one shard killed several workers, perhaps for lack of memory") from None
