"""Worker processes that build batches in shared memory, and are replaced when they die.

Grain's `mp_prefetch` is not used. It hangs for good if a worker is killed while writing to its queue, and
it copies each array into a new named segment, which can outlive a killed job.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import logging
import mmap
import os
import pickle
import signal
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import IO, Any

from viewgrain.grain_sources.files import throttle
from viewgrain.pipeline.loading import repeatability, shared_memory
from viewgrain.pipeline.loading.loader import Loaded
from viewgrain.pipeline.loading.threads import CLOSED
from viewgrain.processes.machine import keep_freed_pages
from viewgrain.processes.worker import Failure, Worker, end_workers

_log = logging.getLogger("viewgrain")

# A worker that dies more often than this is probably crashing on the data or running out of memory.
_MOST_RESTARTS, _WITHIN_STEPS = 3, 1000
# Batches that the caller and the devices may hold before further ones are copied out of shared memory.
_HELD_BATCHES = 8
# Sent in place of a step number, this asks a worker for its first samples.
_SAMPLES = -1


class Workers:
    """Yields the batches of `steps` in order. Step s is loaded by worker `s % workers`."""

    def __init__(
        self, pickled_loader: bytes, steps: range, workers: int, threads: int, batch_bytes: int, sharers: int
    ) -> None:
        threads = max(threads, 1)
        self._steps, self._ahead, self._restarts = steps, workers * (threads + 1), 0
        self._arena = shared_memory.Arena(self._ahead + _HELD_BATCHES, batch_bytes)
        self._loader_file = shared_memory.nameless_file()
        self._loader_file.write(pickled_loader)
        self._loader_file.flush()
        self._files = self._arena.file.fileno(), self._loader_file.fileno()
        self._settings = steps.start, threads, workers * sharers, self._arena.slot_bytes, *self._files
        self._slots: dict[int, int] = {}
        self._replies: dict[int, Any] = {}
        self._deaths: dict[int, list[int]] = collections.defaultdict(list)
        self._lock = threading.RLock()
        self._workers: list[Worker] = []
        self._end = weakref.finalize(self, _end, os.getpid(), self._workers, self._arena, self._loader_file)
        for _ in range(workers):
            self._workers.append(self._new_worker())
        for job in (_SAMPLES, *steps[: self._ahead]):
            self._ask(job)

    def _new_worker(self) -> Worker:
        return Worker(_serve, *self._settings, files=self._files)

    def _ask(self, job: int) -> None:
        self._slots[job] = self._arena.take()
        self._workers[job % len(self._workers)].send((job, self._slots[job]))

    def _result(self, job: int) -> Any:
        number = job % len(self._workers)
        while job not in self._replies:
            try:
                done, reply = self._workers[number].connection.recv()
            except (EOFError, OSError):
                self._restart(number, self._steps[0])
                self._restarts += 1
            else:
                self._replies[job if done is None else done] = reply
        reply = self._replies.pop(job)
        if isinstance(reply, Failure):
            reply.raise_again()
        with self._lock:
            self._require_open()
            return self._arena.unpack(self._slots.pop(job), reply)

    def first_samples(self) -> list[repeatability.FirstSample]:
        """Returns `repeatability.first_samples` from a worker. It must be called once, before the first batch."""
        samples: list[repeatability.FirstSample] = self._result(_SAMPLES)
        return samples

    def __next__(self) -> Loaded:
        if not self._steps:
            raise StopIteration
        loaded: Loaded = self._result(self._steps[0])
        loaded.restarts, self._restarts, self._steps = self._restarts, 0, self._steps[1:]
        if len(self._steps) >= self._ahead:
            with self._lock:
                self._require_open()
                self._ask(self._steps[self._ahead - 1])
        return loaded

    def _restart(self, number: int, step: int) -> None:
        with self._lock:
            self._require_open()
            dead = self._workers[number]
            dead.connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                dead.process.wait(5)  # It may still be on its way out, with a status worth reporting.
            dead.process.kill()
            status = dead.process.wait()
            fate = (
                f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited ({status})"
            )
            deaths = self._deaths[number] = [*(s for s in self._deaths[number] if s > step - _WITHIN_STEPS), step]
            if len(deaths) > _MOST_RESTARTS:
                raise RuntimeError(
                    f"A worker {fate} before it gave step {step}, and has been restarted {_MOST_RESTARTS} times. If "
                    "memory ran out, pass fewer workers to vg.batches. To debug a crash, pass workers=0, threads=0."
                )
            _log.warning("A worker %s. Another takes over at step %d.", fate, step)
            worker = self._workers[number] = self._new_worker()
            for owed, slot in self._slots.items():
                if owed % len(self._workers) == number and owed not in self._replies:
                    worker.send((owed, slot))

    def _require_open(self) -> None:
        if not self._end.alive:
            raise ValueError(CLOSED)

    def close(self) -> None:
        """Ends the workers. Another thread may be waiting for a batch, and is woken."""
        with self._lock:
            self._end()


def _end(parent: int, workers: list[Worker], arena: shared_memory.Arena, loader_file: IO[bytes]) -> None:
    if os.getpid() != parent:  # A fork of the parent is exiting.
        return
    end_workers(workers)
    arena.close()
    loader_file.close()


def _serve(
    connection: Connection,
    first_step: int,
    threads: int,
    on_this_host: int,
    slot_bytes: int,
    arena_file: int,
    loader_file: int,
) -> None:
    keep_freed_pages()
    throttle.share_among(on_this_host)
    arena, sending = mmap.mmap(arena_file, 0), threading.Lock()

    def build(job: int, number: int) -> None:
        slot = shared_memory.Slot(arena, number, slot_bytes)
        try:
            result = repeatability.first_samples(loader, first_step) if job == _SAMPLES else loader(job, slot.empty)
            reply: Any = slot.pack(result)
        except BaseException as error:  # noqa: BLE001
            reply = Failure(error)
        with sending, contextlib.suppress(OSError):
            connection.send((job, reply))

    try:
        with mmap.mmap(loader_file, 0, access=mmap.ACCESS_READ) as pickled:
            loader = pickle.loads(pickled)
    except Exception as error:  # noqa: BLE001
        connection.send((None, Failure(error)))
        return
    gc.freeze()  # Otherwise each full collection would walk all of JAX and the dataset.
    pool = ThreadPoolExecutor(threads)
    while True:
        pool.submit(build, *connection.recv())
