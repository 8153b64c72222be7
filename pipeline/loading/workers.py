"""Worker processes that build batches in shared memory, and are replaced when they die.

Grain's `mp_prefetch` is not used. It hangs for good if a worker is killed while writing to its queue, and
it copies each array into a new named segment, which can outlive a killed job.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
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
from typing import IO, Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files import throttle
from viewgrain.pipeline.loading import collate, shared_memory
from viewgrain.pipeline.loading.loader import Loaded, Loader, Share
from viewgrain.pipeline.loading.shared_memory import Slot
from viewgrain.pipeline.loading.threads import CLOSED
from viewgrain.processes.machine import keep_freed_pages
from viewgrain.processes.worker import Failure, Worker, end_workers

_log = logging.getLogger("viewgrain")
# A worker that dies more often than this is probably crashing on the data or running out of memory.
_MOST_RESTARTS, _WITHIN_STEPS = 3, 1000
# Batches that the caller and the devices may hold before further ones are copied out of shared memory.
_HELD_BATCHES = 8
# A smaller share would cost the parent more time than it is worth.
_LEAST_SHARE_BYTES = 2**20
_NO_SLOT = Slot(0, 0)


class Built(NamedTuple):
    """A worker's reply: the forms that it wrote, the true one last, and its rows if they did not fit their slot."""

    loaded: Loaded
    forms: list[collate.Form]
    rows: dict[collate.Path, Array] | None


def build(loader: Loader, share: Share, memory: Array | None = None) -> Built:
    """Builds a share in `memory`, where a whole batch fits that, and otherwise returns its rows."""

    def fits(form: collate.Form) -> bool:
        return memory is not None and shared_memory.batch_bytes(form, share.rows) <= len(memory)

    def allocate(form: collate.Form, rows: int) -> dict[collate.Path, Array]:
        return (
            shared_memory.laid_out(memory, form, rows)
            if memory is not None and fits(form)
            else collate.allocate(form, rows)
        )

    loaded = loader(share, destination := collate.Destination(share.rows, allocate))
    *_, (form, arrays) = destination.arrays.items()
    rows = None if fits(form) else {path: array[share.start : share.stop].copy() for path, array in arrays.items()}
    return Built(loaded, list(destination.arrays), rows)


class Workers:
    """Once it has begun, yields batches in order. The workers take their shares in turn."""

    def __init__(self, loader: Loader, pickled: bytes, workers: int, threads: int, sharers: int) -> None:
        self._loader, self._threads, self._restarts = loader, workers * max(threads, 1), 0
        self._arena, self._loader_file = shared_memory.Arena(_HELD_BATCHES), shared_memory.nameless_file()
        self._loader_file.write(pickled)
        self._loader_file.flush()
        self._files = self._arena.file.fileno(), self._loader_file.fileno()
        self._settings = max(threads, 1), workers * sharers, *self._files
        self._steps, self._shares, self._batch_bytes, self._room = range(0), 1, 0, 0
        self._numbers = itertools.count()
        self._jobs: dict[int, tuple[Share | None, Slot]] = {}
        self._begun: collections.deque[list[int]] = collections.deque()
        self._replies: dict[int, Any] = {}
        self._deaths: dict[int, list[int]] = collections.defaultdict(list)
        self._lock = threading.RLock()
        self._workers: list[Worker] = []
        self._end = weakref.finalize(self, _end, os.getpid(), self._workers, self._arena, self._loader_file)
        for _ in range(workers):
            self._workers.append(self._new_worker())

    def _new_worker(self) -> Worker:
        return Worker(_serve, *self._settings, files=self._files)

    def _ask(self, share: Share | None, slot: Slot = _NO_SLOT) -> int:
        with self._lock:
            self._require_open()
            self._jobs[job := next(self._numbers)] = share, slot
            self._workers[job % len(self._workers)].send((job, share, slot))
        return job

    def _result(self, job: int, step: int) -> Any:
        number = job % len(self._workers)
        while job not in self._replies:
            try:
                done, reply = self._workers[number].connection.recv()
            except (EOFError, OSError):
                self._restart(number, step)
                self._restarts += 1
            else:
                self._replies[job if done is None else done] = reply
        del self._jobs[job]
        if isinstance(reply := self._replies.pop(job), Failure):
            reply.raise_again()
        return reply

    def tried(self, shares: list[Share]) -> list[Built]:
        """Returns these shares, once every worker has started."""
        jobs = [self._ask(share) for share in (*shares, *[None] * len(self._workers))]
        return [self._result(job, shares[0].step) for job in jobs][: len(shares)]

    def begin(self, steps: range, shares: int, batch_bytes: int, room: int) -> None:
        """Starts on `steps`, with up to `shares` a batch and `room` bytes in flight. 0 is an unknown `batch_bytes`."""
        self._steps, self._shares, self._room = steps, shares, room
        self._note_size(batch_bytes)
        self._work_ahead()

    def _note_size(self, batch_bytes: int) -> None:
        self._batch_bytes = max(self._batch_bytes, batch_bytes)
        self._arena.make_room(batch_bytes)

    def _work_ahead(self) -> None:
        """Keeps every thread busy and two batches waiting. While their size is unknown, there is only one."""
        size, count = self._batch_bytes, self._shares
        count = min(count, len(self._loader.rows), max(1, size // _LEAST_SHARE_BYTES) if size else count)
        ahead = min(-(-self._threads // count) + 2, max(2, self._room // size)) if size else 1
        while self._steps and len(self._begun) < ahead:
            self._begun.append(self._begin(self._steps[0], count))
            self._steps = self._steps[1:]

    def _begin(self, step: int, count: int) -> list[int]:
        with self._lock:
            self._require_open()
            slot = self._arena.take()
            return [self._ask(share, slot) for share in self._loader.shares(step, count)]

    def __next__(self) -> Loaded:
        if not self._begun:
            raise StopIteration
        loaded = self._finish(self._begun.popleft())
        loaded.restarts, self._restarts = self._restarts, 0
        self._work_ahead()
        return loaded

    def _finish(self, jobs: list[int]) -> Loaded:
        share, slot = self._jobs[jobs[0]]
        assert share is not None
        parts: list[Built] = [self._result(job, share.step) for job in jobs]
        form, is_agreed = parts[0].forms[-1], len(parts) == 1 or all(p.forms == parts[0].forms[:1] for p in parts)
        with self._lock:
            self._require_open()
            if is_agreed and parts[0].rows is None:
                arrays = self._arena.unpack(slot, form, share.rows)
            else:
                self._arena.give_back(slot)
        if not is_agreed:  # One share finds out why they disagree, and says so.
            return self._finish(self._begin(share.step, 1))
        if parts[0].rows is not None:
            arrays = {path: np.concatenate([(part.rows or {})[path] for part in parts]) for path, _, _ in form}
        self._note_size(shared_memory.batch_bytes(form, share.rows))
        return self._loader.joined([part.loaded for part in parts], arrays)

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
            for owed, job in self._jobs.items():
                if owed % len(self._workers) == number and owed not in self._replies:
                    worker.send((owed, *job))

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


def _serve(connection: Connection, threads: int, on_this_host: int, arena_file: int, loader_file: int) -> None:
    keep_freed_pages()
    throttle.share_among(on_this_host)
    mapped, sending = shared_memory.Mapped(arena_file), threading.Lock()

    def answer(job: int, share: Share | None, slot: Slot) -> None:
        try:
            reply = pickle.dumps((job, share and build(loader, share, mapped(slot))))
        except BaseException as error:  # noqa: BLE001
            reply = pickle.dumps((job, Failure(error)))
        with sending, contextlib.suppress(OSError):
            connection.send_bytes(reply)

    try:
        with mmap.mmap(loader_file, 0, access=mmap.ACCESS_READ) as pickled:
            loader = pickle.loads(pickled)
    except Exception as error:  # noqa: BLE001
        connection.send((None, Failure(error)))
        return
    gc.freeze()  # Otherwise each full collection would walk all of JAX and the dataset.
    pool = ThreadPoolExecutor(threads)
    while True:
        pool.submit(answer, *connection.recv())
