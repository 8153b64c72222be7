"""Running remote requests, and other slow reads, concurrently."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from viewgrain.grain_sources.files.retries import until

T = TypeVar("T")

# The wait for a turn is bounded, since the waiting thread may hold a lock that the running ones need.
_LONGEST_WAIT_SECONDS = 0.5
_SPELL_SECONDS = 0.03
_THREADS_IF_SLOW, _MOST_ITEMS_A_TASK = 64, 32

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


def overlapped(function: Callable[[Any], T], items: Iterable[Any], threads: int = 16) -> Generator[T, None, None]:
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


def overlapped_if_slow(function: Callable[[int], T], items: Sequence[int]) -> Generator[T, None, None]:
    """Like `map`, but it goes over to threads once most of the time is spent waiting, as for a server or a cold disk.

    On files that are in memory, threads would only queue for the GIL.
    """
    done, waits = 0, False
    while done < len(items) and not waits:
        start, used = time.monotonic(), time.thread_time()
        while done < len(items) and time.monotonic() < start + _SPELL_SECONDS:
            yield function(items[done])
            done += 1
        waits = time.monotonic() - start > 3 * (time.thread_time() - used)
    step = min(max((len(items) - done) // _THREADS_IF_SLOW, 1), _MOST_ITEMS_A_TASK)
    tasks = (items[first : first + step] for first in range(done, len(items), step))
    with contextlib.closing(overlapped(lambda task: list(map(function, task)), tasks, _THREADS_IF_SLOW)) as results:
        yield from itertools.chain.from_iterable(results)
