"""The limit on requests in flight, which falls while a server asks for fewer."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator

HOST_REQUESTS = 512
"""How many requests a host has in flight to one server. At 50 ms each, that is twice what S3 serves from one prefix."""
_PROCESS_REQUESTS = 128
_GAIN = 0.1  # A refusal costs one place, so the limit holds steady when a tenth of the requests are refused.

_ASKING_SECONDS = 5.0
_sharers = 1


def share_among(processes: int) -> None:
    """Gives this process its part of the host's limit. A worker calls it before its first request."""
    global _sharers
    _sharers = processes


class Gate:
    """Admits this process's requests to one server. `served` counts those that succeeded."""

    has_warned = False

    def __init__(self, most: int) -> None:
        self.served, self._most, self._limit = 0, most, float(most)
        self._flying = self._pauses = self._refusals = 0
        self._asked = -math.inf
        self._change = threading.Condition(threading.Lock())

    def enter(self) -> None:
        with self._change:
            while self._pauses or self._flying + 1 > self._limit:
                self._change.wait()
            self._flying += 1

    def leave(self, *, served: bool, throttled: bool) -> None:
        with self._change:
            self._flying -= 1
            self.served += served
            self._refusals = self._refusals + 1 if throttled else 0
            self._limit = min(max(self._limit + _GAIN * served - throttled, 1), self._most)
            self._change.notify(2)  # One for this place, and one for a place that the limit gained.

    def should_ask_for_a_pause(self) -> bool:
        """Returns whether the server has refused twice in a row, and was not asked lately how long to wait."""
        with self._change:
            if is_due := self._refusals > 1 and time.monotonic() > self._asked + _ASKING_SECONDS:
                self._asked = time.monotonic()
            return is_due

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Holds back every request for the length of the block."""
        with self._change:
            self._pauses += 1
        try:
            yield
        finally:
            with self._change:
                self._pauses -= 1
                self._change.notify_all()


@functools.cache
def gate(process: int, server: str) -> Gate:
    return Gate(max(1, min(HOST_REQUESTS // _sharers, _PROCESS_REQUESTS)))
