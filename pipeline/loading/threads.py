"""Threads that work ahead on steps, and return the results in order.

Grain's prefetchers are not used. Closing them leaves their work running, and a stuck step blocks the program's exit.
"""

from __future__ import annotations

import collections
import contextvars
import threading
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

_Step = TypeVar("_Step")
_Result = TypeVar("_Result")

CLOSED = "The iterator is closed."
# Threads begin their work at least this share of the even interval apart.
_GAP, _LONGEST_GAP_SECONDS = 0.3, 0.02
# A wait with no limit misses a Ctrl-C that comes just before it, or that reaches another thread.
_WAKING_SECONDS = 0.2


class LoadingThread(threading.Thread):
    """One of our threads. The subclass distinguishes it from the user's threads."""


class Threads(Generic[_Step, _Result]):
    """Takes each step as a list of parts, and yields the list of `work(part, stop)`. With no threads, `next` works.

    `work` should end soon once the event `stop` is set. After an error, only `close` may be called.
    """

    def __init__(
        self, work: Callable[[_Step, threading.Event], _Result], steps: Iterable[list[_Step]], threads: int, ahead: int
    ) -> None:
        self._work, self._steps, self.stop = work, iter(steps), threading.Event()
        # A SimpleQueue is written in C, and is safe to use in a finalizer, which may interrupt any code.
        self._jobs: SimpleQueue[tuple[_Step, SimpleQueue[Any]] | None] = SimpleQueue()
        self._replies: collections.deque[list[SimpleQueue[Any]]] = collections.deque()
        self._threads: list[LoadingThread] = []
        self._last_start = 0.0
        try:
            for _ in range(threads):
                thread = LoadingThread(target=self._serve, name="viewgrain", daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.close(0)
            raise
        for _ in range(ahead if threads else 0):
            self._ask()

    def _ask(self) -> None:
        if (parts := next(self._steps, None)) is not None:
            self._replies.append(replies := [SimpleQueue[Any]() for _ in parts])
            for job in zip(parts, replies, strict=True):
                self._jobs.put(job)

    def _serve(self) -> None:
        seconds = 0.0
        while (job := self._jobs.get()) and not self.stop.is_set():
            began = self._keep_apart(seconds)
            try:
                job[1].put((self._work(job[0], self.stop), None))
            except BaseException as error:  # noqa: BLE001 (It is raised when its step is due.)
                job[1].put((None, error))
                return
            seconds = time.perf_counter() - began
            del job  # An idle thread must not keep a batch alive.

    def _keep_apart(self, usual_seconds: float) -> float:
        """Waits if another thread has only just begun. Threads in step would all want the GIL at the same time."""
        now, gap = time.perf_counter(), min(_GAP * usual_seconds / max(len(self._threads), 1), _LONGEST_GAP_SECONDS)
        self._last_start = start = max(now, self._last_start + gap)
        if start > now:
            self.stop.wait(start - now)
        return start

    def __next__(self) -> list[_Result]:
        if not self._threads:
            return [self._work(part, self.stop) for part in next(self._steps)]
        self._ask()
        if self.stop.is_set():
            raise ValueError(CLOSED)
        if not self._replies:
            raise StopIteration
        results = []
        for reply in self._replies[0]:
            result, error = _awaited(reply)
            if error is not None:
                raise error
            results.append(result)
        self._replies.popleft()
        return results

    def close(self, timeout: float | None) -> None:
        """Wakes a thread that is in `next`, and waits up to `timeout` seconds for the work to end. None is no limit."""
        self.stop.set()
        for reply in [reply for replies in list(self._replies) for reply in replies]:
            reply.put((None, ValueError(CLOSED)))
        for _ in range(len(self._threads) + 1):  # One more may have been starting.
            self._jobs.put(None)
        _join(self._threads, timeout)


def _awaited(reply: SimpleQueue[Any]) -> Any:
    while True:
        try:
            return reply.get(timeout=_WAKING_SECONDS)
        except Empty:
            pass


class _PoolThread(threading.Thread):
    pass


class Job(Generic[_Result]):
    """A task in a `Pool`, run in its caller's context. A `Future` costs several times as much to make and to end."""

    _outcome: Any

    def __init__(self, task: Callable[..., _Result], *arguments: Any) -> None:
        self._call, self._context, self._running = (task, *arguments), contextvars.copy_context(), threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._outcome = self._context.run(*self._call), None
        except BaseException as error:  # noqa: BLE001 (It is raised when its row is due.)
            self._outcome = None, error
        self._running.release()

    def wait(self) -> None:
        while not self._running.acquire(timeout=_WAKING_SECONDS):
            pass
        self._running.release()

    def result(self) -> _Result:
        self.wait()
        result: _Result
        result, error = self._outcome
        if error is not None:
            raise error
        return result


class Pool:
    """A thread pool that lasts as long as the process. Unlike `ThreadPoolExecutor`, it never delays the exit."""

    def __init__(self, threads: int) -> None:
        self._jobs: SimpleQueue[Job[Any]] = SimpleQueue()
        for _ in range(threads):
            _PoolThread(target=self._serve, name="viewgrain-row", daemon=True).start()

    def submit(self, task: Callable[..., _Result], *arguments: Any) -> Job[_Result]:
        self._jobs.put(job := Job(task, *arguments))
        return job

    def _serve(self) -> None:
        while True:
            self._jobs.get().run()


def wait_for_all_threads(timeout: float) -> None:
    """Waits for the threads of closed iterators. One that is in C++ code when the interpreter ends can abort it."""
    _join(
        [thread for thread in threading.enumerate() if isinstance(thread, LoadingThread) and thread.is_alive()], timeout
    )


def in_a_loading_thread() -> bool:
    return isinstance(threading.current_thread(), LoadingThread | _PoolThread)


def _join(threads: Iterable[threading.Thread], timeout: float | None) -> None:
    began = time.monotonic()
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(None if timeout is None else max(0, began + timeout - time.monotonic()))
