"""Converts shards in this process, in a process pool, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, TypeVar

import cloudpickle
import xxhash

from viewgrain.conversion import tfds
from viewgrain.conversion.destination import Destination
from viewgrain.conversion.recode import Recode
from viewgrain.conversion.shards import Receipt, write_shard
from viewgrain.core.arrays import Size
from viewgrain.core.errors import DataError
from viewgrain.core.inference import typed_again
from viewgrain.core.view import View
from viewgrain.grain_sources.files import throttle
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.records import encoding, manifest, tfds_encoding
from viewgrain.grain_sources.sizes import size_of
from viewgrain.grain_sources.source import Source
from viewgrain.processes.accelerator import cpu_only
from viewgrain.processes.worker import Failure, Worker, end_workers

_T = TypeVar("_T")


class Task(NamedTuple):
    number: int
    records: range
    earlier: Receipt | None
    """What an earlier run left of this shard."""


@dataclass(frozen=True)
class Job:
    source: Source
    destination: Destination
    format: str
    recode: Recode
    storage: File | None
    """One of the source's files, if it has any. It decides whether reads are overlapped."""

    def _map(self, function: Callable[[int], _T], records: range) -> Iterator[_T]:
        return self.storage.overlapped(function, records) if self.storage else map(function, records)

    def write(self, task: Task) -> Receipt | None:
        """Stages a shard, and returns its receipt. Returns None if the earlier one is intact and has the same input."""
        (number, records, earlier), receipt = task, Receipt()
        settings = xxhash.xxh3_64_intdigest(f"{manifest.VERSION} {self.format} {self.recode}".encode())

        def read(index: int) -> tuple[View, str, bytes, int]:
            record = encoding.pack(view := self.source[index], name := self.source.name(index))
            return view, name, record, xxhash.xxh3_64_intdigest(record, settings ^ index)

        def recoded(index: int) -> tuple[View, str, bytes, int, View]:
            return *(loaded := read(index)), self.recode.apply(loaded[0])

        def packed() -> Iterator[tuple[View, bytes]]:
            for index, (view, name, record, digest, stored) in zip(records, self._map(recoded, records), strict=True):
                receipt.input += digest
                receipt.sizes.extend(_size_when_read(stored))
                if self.format == "tfds":
                    record, features = tfds_encoding.pack(stored, name)
                    tfds.merge(receipt.tfds_schema, features, f"record {index} ({name})")
                elif stored is not view:
                    record = encoding.pack(stored, name)
                yield stored, record

        is_complete = earlier and earlier.part.records == len(records) == len(earlier.sizes) // 2
        is_intact = earlier and is_complete and self.destination.has(earlier.part)
        if earlier and is_intact and earlier.input == sum(digest for *_, digest in self._map(read, records)):
            return None
        return write_shard(self.destination, self.format, number, packed(), receipt)


def _size_when_read(stored: View) -> Size:
    """Reading types plain masks and boxes, which switches off the picture's EXIF orientation."""
    with contextlib.suppress(DataError):
        return size_of(typed_again(View.of(dict(stored.fields)), ""))
    return 0, 0


_Finished = Generator[tuple[int, Receipt | None], None, None]


def in_a_pool(job: Job, tasks: Sequence[Task], workers: int) -> _Finished:
    """Uses processes, because ArrayRecord's writer holds the GIL. Each is sent the job once, not once per shard."""
    pickled_job, waiting = cloudpickle.dumps(job), iter(tasks)
    pool: list[Worker] = []
    busy: dict[Connection, tuple[Worker, int]] = {}

    def give_a_shard(worker: Worker) -> None:
        if task := next(waiting, None):
            worker.send(task)
            busy[worker.connection] = worker, task.number

    try:
        for _ in range(workers):
            pool.append(Worker(_serve, workers))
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


def _serve(connection: Connection, workers: int) -> None:
    throttle.share_among(workers)
    try:
        job: Job = pickle.loads(connection.recv())
        while True:
            connection.send(job.write(connection.recv()))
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

    def write(self, task: Task) -> Receipt | None:
        # A cluster of threads runs in the caller's process, whose accelerator is the user's to use.
        with contextlib.nullcontext() if self._caller == _this_process() else cpu_only():
            return self._job.write(task)


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def on_dask(job: Job, tasks: Sequence[Task], scheduler: str) -> _Finished:
    """Dask runs a task again if its worker dies, which is safe because writing a shard is repeatable."""
    try:
        import distributed
    except ImportError:
        raise ImportError("scheduler= needs Dask. Install viewgrain's extra `dask`.") from None

    with distributed.Client(scheduler, set_as_default=False) as client:
        # A task, not scattered data, so that Dask can rerun it when the worker that held it dies.
        shared = client.submit(_PickledJob, cloudpickle.dumps(job), _this_process(), pure=False)
        # Through `partial`, since Dask would take the task apart, to look for futures in it.
        numbers = {
            client.submit(functools.partial(_PickledJob.write, task=task), shared, pure=False): task.number
            for task in tasks
        }
        try:
            for future in distributed.as_completed(numbers, loop=client.loop):
                yield numbers[future], future.result()
        except distributed.KilledWorker:
            raise OSError("one shard killed several workers, perhaps for lack of memory") from None
