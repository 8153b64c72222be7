"""Tells when threads are too slow because they queue for the GIL, so that workers would help."""

from __future__ import annotations

import time

_SPELL_SECONDS, _SPELLS = 0.25, 4
_LEAST_WAITING, _MOST_BUSY = 0.1, 0.82
# Threads that queue for the GIL keep one core busy. With less than that, they are waiting for storage.
_LEAST_CORES = 0.9


class Gauge:
    """Looks for several spells in a row in which the loop waited for batches while some of the `cores` were idle."""

    def __init__(self, cores: int) -> None:
        self._cores, self._slow_spells = cores, 0
        self._begin()

    def _begin(self) -> None:
        self._began, self._cpu, self._waited = time.perf_counter(), time.process_time(), 0.0

    def shows_a_queue(self, asked: float) -> bool:
        """Notes that a batch has come, which was asked for at that time of `perf_counter`."""
        now = time.perf_counter()
        self._waited += now - asked
        if (seconds := now - self._began) >= _SPELL_SECONDS:
            busy = (time.process_time() - self._cpu) / seconds
            is_slow = self._waited > _LEAST_WAITING * seconds and _LEAST_CORES < busy < _MOST_BUSY * self._cores
            self._slow_spells = self._slow_spells + 1 if is_slow else 0
            self._begin()
        return self._slow_spells >= _SPELLS
