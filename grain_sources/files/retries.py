"""The retry policy for transient failures of any storage, be it a disk or a server."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import os
import random
import time
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeVar

_WAITS = (0.02, 0.05, 0.25, 1.0, 4.0, 10.0)
_LONGEST_WAIT = 300.0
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
    """A request failed and should be retried, after at least `wait` seconds."""

    def __init__(self, where: str, cause: str, wait: float = 0.0) -> None:
        super().__init__(f"{where}: {cause}")
        self.where, self.cause, self.wait = where, cause, wait


def is_storage_failure(error: Exception) -> bool:
    """Returns whether an error that came through a library is the storage's fault, and no sign of damaged data."""
    return isinstance(error, Unreachable) or bool(getattr(error, "errno", None))


def raise_if_io_error(error: object) -> None:
    """Raises an `OSError` if the text of `error` names a transient I/O error. Some libraries give no errno."""
    for number in _TRANSIENT_ERRNOS:
        if f": {os.strerror(number)}" in str(error):
            raise OSError(number, str(error)) from None


_tally: contextvars.ContextVar[list[None]] = contextvars.ContextVar("tally")


@contextlib.contextmanager
def counted() -> Iterator[Sized]:
    """Yields an object whose length is the number of retries made so far in this block."""
    token = _tally.set(tally := list[None]())
    try:
        yield tally
    finally:
        _tally.reset(token)


def retrying(action: Callable[..., T], *arguments: Any) -> T:
    """Returns `action(*arguments)`, retrying a transient `OSError` with backoff.

    A request that runs out of tries raises `Unreachable`, which an enclosing call does not retry.
    """
    for seconds in _WAITS:
        try:
            return action(*arguments)
        except (*PERMANENT_ERRORS, Unreachable):
            raise
        except OSError as error:
            asked = min(error.wait, _LONGEST_WAIT) if isinstance(error, RequestFailed) else 0
        _tally.get([]).append(None)
        time.sleep(asked + seconds * _jitter.uniform(0.5, 1.5))
    try:
        return action(*arguments)
    except RequestFailed as error:
        tries = len(_WAITS) + 1
        raise Unreachable(f"{error.where}: {tries} requests failed ({error.cause}). Check the connection.") from None
    except OSError as error:
        error.add_note(f"viewgrain tried {len(_WAITS) + 1} times.")
        raise
