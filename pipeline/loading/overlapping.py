"""Runs a loop over rows concurrently, once it turns out that they wait for the network."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import cachetools

from viewgrain.core import rowwise
from viewgrain.grain_sources.files import overlap
from viewgrain.grain_sources.files.retries import Unreachable
from viewgrain.pipeline.loading.threads import Job, Pool
from viewgrain.processes import machine

ROWS_AT_ONCE, _MOST_BUSY_ROWS = 64, 8


@cachetools.cached({}, condition=threading.Condition())  # Several batches may ask at once.
def _row_threads(process: int) -> tuple[Pool, threading.Semaphore]:
    turns = min(machine.usable_cores(), _MOST_BUSY_ROWS) + 1
    return Pool(ROWS_AT_ONCE), threading.Semaphore(turns)


def loop(function: Callable[..., Any], rows: Iterable[tuple[Any, ...]], check: Callable[[], None]) -> list[Any]:
    """Like `rowwise.in_turn`. `check` is called before each row, and may raise. No row is running once this ends."""
    (pool, turns), rows = _row_threads(os.getpid()), iter(rows)
    results, jobs, outages = list[Any](), list[Job[Any]](), list[Unreachable]()

    def run(row: tuple[Any, ...]) -> Any:
        check()
        if outages:  # The rows that were waiting for a thread do not go through all the tries again.
            raise outages[0]
        rowwise.loop.set(rowwise.in_turn)  # The pool's threads must not wait for each other.
        try:
            return overlap.taking_turns(turns, lambda: function(*row))
        except Unreachable as error:
            outages.append(error)
            raise

    def in_turn() -> None:
        for row in rows:
            check()
            results.append(function(*row))

    # Most loops read nothing, and handing their rows to other threads would only cost time.
    try:
        overlap.announcing(lambda: jobs.extend([pool.submit(run, row) for row in rows]), in_turn)
    except Unreachable as error:
        outages.append(error)
        raise
    finally:
        for job in reversed(jobs):  # The last is likely to end last, so this thread is woken few times.
            job.wait()
    return results + [job.result() for job in jobs]
