"""Counts an iterator's batches, waiting time and faults."""

from __future__ import annotations

import logging
import time
from typing import Any

from viewgrain.core.errors import identity
from viewgrain.pipeline.loading.bad_records import too_many
from viewgrain.pipeline.loading.loader import Loaded

_log = logging.getLogger("viewgrain")
_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Logs a message once per process, since a periodic evaluation may rebuild its dataset and iterator each time."""
    if message not in _warned:
        _warned.add(message)
        _log.warning("%s", message)


class BadRecords:
    """Counts each bad record once, and logs each location once. It runs in the main process, for all workers."""

    def __init__(self, limit: int) -> None:
        self._limit, self._seen, self._logged = limit, set[Any](), set[str]()

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, loaded: Loaded) -> None:
        for error in loaded.bad_records:
            self._seen.add(identity(error))
            if error.where not in self._logged:
                self._logged.add(error.where)
                _log.warning("Skipped a bad record (%d so far). %s", len(self._seen), error)
            if len(self._seen) > self._limit:
                raise too_many(error, f"over {self._limit} records", "Repair the dataset, or raise max_bad_records.")


class Progress:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._batches = self._retries = self._restarts = self._samples = self._incomplete = 0
        self._first_wait = self._waited = self._first_at = self._last_at = 0.0

    def add(self, loaded: Loaded, asked_at: float) -> None:
        self._last_at = time.perf_counter()
        if self._batches:
            self._waited += self._last_at - asked_at
            self._samples += self._batch_size * loaded.multiple
        else:
            self._first_wait, self._first_at = self._last_at - asked_at, self._last_at
        self._batches += 1
        self._retries += loaded.retries
        self._restarts += loaded.restarts
        self._incomplete += loaded.incomplete_rows

    def figures(self) -> dict[str, float]:
        elapsed = self._last_at - self._first_at
        return {
            "batches": self._batches,
            "samples_per_second": self._samples / elapsed if elapsed else 0.0,
            "first_batch_seconds": self._first_wait,
            "waiting_seconds": self._waited,
            "waiting_share": self._waited / elapsed if elapsed else 0.0,
            "io_retries": self._retries,
            "worker_restarts": self._restarts,
            "incomplete_rows": self._incomplete,
        }
