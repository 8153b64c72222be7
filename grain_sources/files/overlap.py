"""Waiting for several requests at once."""

from __future__ import annotations

import collections
import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 0.5  # A thread that waits for its turn may hold a lock that those with turns need.

_thread = threading.local()


def reads() -> int:
    """How many times this thread has waited for an object's bytes."""
    return getattr(_thread, "reads", 0)


def taking_turns(turns: threading.Semaphore, task: Callable[[], T]) -> T:
    """Runs `task`, which after each reply waits for one of `turns` before it goes on.

    Otherwise many threads share the cores, finish together, and then all wait for the network at once.
    """
    _thread.turns = turns
    try:
        return task()
    finally:
        _end_turn()
        _thread.turns = None


def waiting_for(request: Callable[[], T]) -> T:
    _thread.reads = reads() + 1
    _end_turn()
    reply = request()
    if turns := getattr(_thread, "turns", None):
        _thread.has_turn = turns.acquire(timeout=_LONGEST_WAIT_SECONDS)
    return reply


def _end_turn() -> None:
    if vars(_thread).pop("has_turn", False):
        _thread.turns.release()


def overlapped(function: Callable[[Any], T], items: Iterable[Any], threads: int = 16) -> Iterator[T]:
    """`map` for work that mostly waits. It runs only a little ahead of its consumer."""
    pool, items = ThreadPoolExecutor(threads, "viewgrain-remote"), iter(items)
    pending: collections.deque[Future[T]] = collections.deque()
    try:
        while True:
            for item in itertools.islice(items, 2 * threads - len(pending)):
                pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
