"""Running remote requests concurrently."""

from __future__ import annotations

import collections
import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from viewgrain.grain_sources.files.retries import until

T = TypeVar("T")

# The wait for a turn is bounded, since the waiting thread may hold a lock that the running ones need.
_LONGEST_WAIT_SECONDS = 0.5

_thread = threading.local()


def reads() -> int:
    """Returns how many remote reads this thread has made."""
    return getattr(_thread, "reads", 0)


def taking_turns(turns: threading.Semaphore, task: Callable[[], T]) -> T:
    """Runs `task` so that, after each remote read, it acquires `turns` and holds it until its next read or its end.

    This limits how many threads compute at once. Otherwise they would all share the cores, finish together, and then
    all wait for the network together.
    """
    _thread.turns = turns
    try:
        return task()
    finally:
        _end_turn()
        _thread.turns = None


def announcing(before_a_read: Callable[[], object], task: Callable[[], T]) -> T:
    """Runs `task`, and calls `before_a_read` before each remote read that it makes in this thread."""
    earlier = getattr(_thread, "listeners", ())
    _thread.listeners = *earlier, before_a_read
    try:
        return task()
    finally:
        _thread.listeners = earlier


def waiting_for(request: Callable[[], T]) -> T:
    """Runs a remote read, and gives up this thread's turn while it waits."""
    _thread.reads = reads() + 1
    for listener in getattr(_thread, "listeners", ()):
        listener()
    _end_turn()
    reply = request()
    if turns := getattr(_thread, "turns", None):
        _thread.has_turn = turns.acquire(timeout=_LONGEST_WAIT_SECONDS)
    return reply


def _end_turn() -> None:
    if vars(_thread).pop("has_turn", False):
        _thread.turns.release()


def overlapped(function: Callable[[Any], T], items: Iterable[Any], threads: int = 16) -> Iterator[T]:
    """Maps an I/O-bound function over `items` in threads. Results come in order, and it runs only a little ahead."""
    pool, items, is_over = ThreadPoolExecutor(threads, "viewgrain-remote"), iter(items), threading.Event()
    pending: collections.deque[Future[T]] = collections.deque()
    try:
        while True:
            for item in itertools.islice(items, 2 * threads - len(pending)):
                pending.append(pool.submit(contextvars.copy_context().run, until, is_over, function, item))
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        is_over.set()  # Otherwise an error or Ctrl-C would wait for as long as the server throttles.
        pool.shutdown(cancel_futures=True)
