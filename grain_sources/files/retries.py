"""The retry policy for transient failures of any storage, be it a disk or a server."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeVar

from viewgrain.grain_sources.files.throttle import Gate

_WAITS = (0.02, 0.05, 0.25, 1.0, 4.0, 10.0)
_LONGEST_WAIT = 300.0
_THROTTLED_WAITS = 30  # Each is three times the last wait above, which makes a quarter of an hour.
_jitter = random.SystemRandom()  # Drawing from the global generator would disturb the user's random state.
_TRANSIENT_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNABORTED, errno.EHOSTDOWN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
)

T = TypeVar("T")

PERMANENT_ERRORS = FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError


class Unreachable(OSError):
    """The storage gave no usable reply, and retrying will not help for now. The data itself may be fine."""


class Denied(Unreachable):
    """The server replied 401 or 403."""


class RequestFailed(OSError):
    """A request failed and should be retried, after at least `wait` seconds. `gate` is given if it was throttled."""

    def __init__(self, where: str, cause: str, wait: float = 0.0, gate: Gate | None = None) -> None:
        super().__init__(f"{where}: {cause}")
        self.where, self.cause, self.wait, self.gate = where, cause, wait, gate


def is_storage_failure(error: Exception) -> bool:
    """Returns whether an error that came through a library is the storage's fault, and no sign of damaged data."""
    return isinstance(error, Unreachable) or bool(getattr(error, "errno", None))


def raise_if_io_error(error: object) -> None:
    """Raises an `OSError` if the text of `error` names a transient I/O error. Some libraries give no errno."""
    for number in _TRANSIENT_ERRNOS:
        if f": {os.strerror(number)}" in str(error):
            raise OSError(number, str(error)) from None


_tally: contextvars.ContextVar[list[None]] = contextvars.ContextVar("tally")
_stops: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("stops", default=())


@contextlib.contextmanager
def counted() -> Iterator[Sized]:
    """Yields an object whose length is the number of retries made so far in this block."""
    token = _tally.set(tally := list[None]())
    try:
        yield tally
    finally:
        _tally.reset(token)


def count_retry() -> None:
    _tally.get([]).append(None)


def until(stop: threading.Event | None, function: Callable[..., T], *arguments: Any) -> T:
    """Returns `function(*arguments)`, whose retries end once `stop` is set, or that of an enclosing call."""
    token = _stops.set((*_stops.get(), stop) if stop else _stops.get())
    try:
        return function(*arguments)
    finally:
        _stops.reset(token)


def _is_stopped() -> bool:
    return any(stop.is_set() for stop in _stops.get())


def _sleep(seconds: float) -> None:
    """Sleeps a second at a time, if the wait may be called off."""
    while seconds > 1 and _stops.get() and not _is_stopped():
        time.sleep(1)
        seconds -= 1
    if not _is_stopped():
        time.sleep(seconds)


def retrying(action: Callable[..., T], *arguments: Any) -> T:
    """Returns `action(*arguments)`, retrying a transient `OSError` with backoff.

    A throttled request is repeated for as long as its server serves any other, and for minutes after that. A request
    that runs out of tries raises `Unreachable`, which an enclosing call does not retry.
    """
    tries = failures = refusals = served = 0
    while True:
        try:
            return action(*arguments)
        except (*PERMANENT_ERRORS, Unreachable):
            raise
        except OSError as error:
            tries += 1
            request = error if isinstance(error, RequestFailed) else None
            if request and (gate := request.gate):
                refusals, served = 1 + refusals * (gate.served == served), gate.served
            else:
                failures, gate = failures + 1, None
            is_hopeless = failures > len(_WAITS) or refusals > len(_WAITS) + _THROTTLED_WAITS * bool(_WAITS)
            if is_hopeless or _is_stopped():
                if request:
                    cause = f"{tries} requests failed ({request.cause})"
                    raise Unreachable(f"{request.where}: {cause}. Check the connection and the server.") from None
                error.add_note(f"viewgrain tried {tries} times.")
                raise
        waits = (*_WAITS, 3 * _WAITS[-1])
        asked = min(max(request.wait, 0), _LONGEST_WAIT) if request else 0
        if gate and not gate.has_warned and (asked > _WAITS[-1] or tries > len(_WAITS)):
            gate.has_warned = True
            logging.getLogger("viewgrain").warning("%s. The server asks for fewer requests, so they wait.", request)
        count_retry()
        with gate.closed() if gate and asked else contextlib.nullcontext():
            _sleep(asked + waits[min(tries if gate else failures, len(waits)) - 1] * _jitter.uniform(0.5, 1.5))
