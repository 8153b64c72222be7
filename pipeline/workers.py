"""Worker processes that build batches in shared memory, and are replaced when they die.

Grain's `mp_prefetch` is not used. It hangs for good if a worker is killed while writing to its queue, and
it copies each array into a new named segment, which can outlive a killed job.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import cloudpickle

from viewgrain.core import memory, processes
from viewgrain.pipeline import shared_memory
from viewgrain.pipeline.loader import Loaded
from viewgrain.pipeline.threads import CLOSED

_log = logging.getLogger("viewgrain")

# A worker that dies more often than this is not the victim of an accident.
_MOST_RESTARTS, _WITHIN_STEPS = 3, 1000
# Batches that the caller and the devices may hold before further ones are copied out of shared memory.
_HELD_BATCHES = 8
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from viewgrain.pipeline.workers import serve; serve(sys.argv[1])"


class _Worker:
    def __init__(self, settings: list[int], files: list[int]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            files = [theirs.fileno(), *files]
            self.process = subprocess.Popen(
                [sys.executable, "-uc", _MAIN, ",".join(map(str, [os.getpid(), *settings, *files])), *sys.path],
                pass_fds=files,
                stdin=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the parent alone.
                env=os.environ | {"JAX_PLATFORMS": "cpu"},  # The accelerators are too.
            )

    def ask(self, step: int, slot: int) -> None:
        with contextlib.suppress(OSError):  # If it has died, that shows when its batch is due.
            self.connection.send((step, slot))


class Workers:
    """The batches of `steps`, in order. Step s is the job of worker s modulo their number."""

    def __init__(self, pickled_loader: bytes, steps: range, workers: int, threads: int, batch_bytes: int) -> None:
        threads = max(threads, 1)
        self._steps, self._ahead = steps, workers * (threads + 1)
        self._arena = shared_memory.Arena(self._ahead + _HELD_BATCHES, batch_bytes)
        self._loader = shared_memory.nameless_file()
        self._loader.write(pickled_loader)
        self._loader.flush()
        self._command = [threads, self._arena.slot_bytes], [self._arena.file.fileno(), self._loader.fileno()]
        self._slots: dict[int, int] = {}
        self._replies: dict[int, Any] = {}
        self._deaths: dict[int, list[int]] = collections.defaultdict(list)
        self._lock = threading.RLock()
        self._workers: list[_Worker] = []
        self._end = weakref.finalize(self, _end, os.getpid(), self._workers, self._arena, self._loader)
        for _ in range(workers):
            self._workers.append(_Worker(*self._command))
        for step in steps[: self._ahead]:
            self._ask(step)

    def _ask(self, step: int) -> None:
        self._slots[step] = self._arena.take()
        self._workers[step % len(self._workers)].ask(step, self._slots[step])

    def __next__(self) -> Loaded:
        if not self._steps:
            raise StopIteration
        step, restarts = self._steps[0], 0
        number = step % len(self._workers)
        while step not in self._replies:
            try:
                done, reply = self._workers[number].connection.recv()
            except (EOFError, OSError):
                self._restart(number, step)
                restarts += 1
            else:
                self._replies[step if done is None else done] = reply
        reply = self._replies.pop(step)
        if isinstance(reply, _Failure):
            reply.raise_again()
        with self._lock:
            self._require_open()
            loaded: Loaded = self._arena.unpack(self._slots.pop(step), reply)
            loaded.restarts, self._steps = restarts, self._steps[1:]
            if len(self._steps) >= self._ahead:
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
            worker = self._workers[number] = _Worker(*self._command)
            for owed, slot in self._slots.items():
                if owed % len(self._workers) == number and owed not in self._replies:
                    worker.ask(owed, slot)

    def _require_open(self) -> None:
        if not self._end.alive:
            raise ValueError(CLOSED)

    def close(self) -> None:
        """Safe while another thread waits for a batch, and wakes it."""
        with self._lock:
            self._end()


def _end(parent: int, workers: list[_Worker], arena: shared_memory.Arena, loader: Any) -> None:
    if os.getpid() != parent:  # A fork of the parent is exiting.
        return
    for worker in workers:
        worker.process.kill()  # It holds nothing that needs tidying.
    for worker in workers:
        worker.process.wait()
    arena.close()
    loader.close()


class _Failure:
    """A worker's exception, with its traceback as text."""

    def __init__(self, error: BaseException) -> None:
        self._summary = "".join(traceback.format_exception_only(error)).strip()
        self._traceback = "".join(traceback.format_exception(error))
        self._pickled = b""
        with contextlib.suppress(Exception):
            self._pickled = cloudpickle.dumps(error)

    def raise_again(self) -> NoReturn:
        error = RuntimeError(self._summary)
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            error = pickle.loads(self._pickled)
        raise error from RuntimeError(f"In a worker:\n{self._traceback}")


def serve(settings: str) -> NoReturn:
    """A worker's whole life. It ends with its parent, however that ends."""
    parent, threads, slot_bytes, socket, arena_file, loader_file = map(int, settings.split(","))
    processes.start_worker()
    memory.keep_freed_pages()
    os.set_inheritable(socket, False)
    connection, sending = Connection(socket), threading.Lock()
    arena = mmap.mmap(arena_file, 0)

    def build(step: int, number: int) -> None:
        slot = shared_memory.Slot(arena, number, slot_bytes)
        try:
            reply: Any = slot.pack(loader(step, slot.empty))
        except BaseException as error:  # noqa: BLE001
            reply = _Failure(error)
        with sending, contextlib.suppress(OSError):
            connection.send((step, reply))

    with contextlib.suppress(EOFError, OSError):
        try:
            with mmap.mmap(loader_file, 0, access=mmap.ACCESS_READ) as pickled:
                loader = pickle.loads(pickled)
        except Exception as error:  # noqa: BLE001
            connection.send((None, _Failure(error)))
            os._exit(1)
        pool = ThreadPoolExecutor(threads)
        while os.getppid() == parent:  # A fork of the parent could keep the connection open.
            if connection.poll(1):
                pool.submit(build, *connection.recv())
    os._exit(0)
