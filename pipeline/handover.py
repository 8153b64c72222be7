"""Threads at first, and worker processes once it is clear that the GIL keeps the caller waiting."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Protocol

from viewgrain.pipeline.loader import Loaded

_log = logging.getLogger("viewgrain")

# Workers take 2 or 3 seconds to start, and are about 1.4 times as fast as threads that queue for the GIL.
_PATIENCE_SECONDS, _WORTHWHILE_SECONDS = 4.0, 20.0
# Such threads keep about one core busy or more, but not all. Below that they wait for storage, as workers would.
_LEAST_BUSY_CORES, _MOST_BUSY_SHARE = 0.9, 0.9


class Loading(Protocol):
    def __next__(self) -> Loaded: ...

    def interrupt(self) -> None:
        """Makes a `__next__` in another thread end soon."""

    def close(self) -> None: ...


class Handover:
    """`threads` and `workers` start loading the steps that they are given. The second may decline."""

    def __init__(
        self, steps: range, cores: int, threads: Callable[[range], Loading], workers: Callable[[range], Loading | None]
    ) -> None:
        self._steps, self._cores, self._threads, self._workers = steps, cores, threads, workers
        self._loading = threads(steps)
        self._is_settled = False
        self._waited, self._worked, self._batches = 0.0, 0.0, 0

    def __next__(self) -> Loaded:
        if not self._is_settled and self._waited >= _PATIENCE_SECONDS:
            is_held_back = _LEAST_BUSY_CORES <= self._worked / self._waited < _MOST_BUSY_SHARE * self._cores
            self._is_settled = is_held_back and self._waited / self._batches * len(self._steps) > _WORTHWHILE_SECONDS
            self._waited, self._worked, self._batches = 0.0, 0.0, 0
            if self._is_settled and (loaded := self._first_from_workers()):
                return loaded
        asked_at, cpu = time.perf_counter(), time.process_time()
        loaded = next(self._loading)
        self._waited += time.perf_counter() - asked_at
        self._worked += time.process_time() - cpu
        self._batches += 1
        self._steps = self._steps[1:]
        return loaded

    def _first_from_workers(self) -> Loaded | None:
        """What worked in threads must not fail for a change that nobody asked for."""
        if (workers := self._workers(self._steps)) is None:
            return None
        threads, self._loading = self._loading, workers
        try:
            loaded = next(workers)
        except Exception as error:  # noqa: BLE001 (The threads raise it again if the step itself is at fault.)
            _log.info("Going on in threads, since a worker failed: %s", error)
            self._loading = threads
            workers.close()
            return None
        finally:
            if self._loading is workers:
                threads.close()
        return loaded

    def interrupt(self) -> None:
        self._loading.interrupt()

    def close(self) -> None:
        self._loading.close()
