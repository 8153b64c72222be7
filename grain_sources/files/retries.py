"""The one policy for storage that fails in passing, be it a disk or a server."""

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
_jitter = random.SystemRandom()  # The global generator is the user's.
_PASSING_ERRORS = (
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNABORTED, errno.EHOSTDOWN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
)

T = TypeVar("T")

LASTING = FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError


class Unreachable(OSError):
    """The storage gave no usable reply, and further tries are of no use for now. That says nothing about the data."""


class Denied(Unreachable):
    pass


class RequestFailed(OSError):
    """A request that is worth another try, after `wait` seconds at the soonest."""

    def __init__(self, where: str, cause: str, wait: float = 0.0) -> None:
        super().__init__(f"{where}: {cause}")
        self.where, self.cause, self.wait = where, cause, wait


def raise_if_io_error(error: object) -> None:
    """For a library that reports a failed system call only in words."""
    for number in _PASSING_ERRORS:
        if f": {os.strerror(number)}" in str(error):
            raise OSError(number, str(error)) from None


_tally: contextvars.ContextVar[list[None]] = contextvars.ContextVar("tally")


@contextlib.contextmanager
def counted() -> Iterator[Sized]:
    """Its length is the number of retries in this block."""
    token = _tally.set(tally := list[None]())
    try:
        yield tally
    finally:
        _tally.reset(token)


def retrying(action: Callable[..., T], *arguments: Any) -> T:
    """Outlasts a passing `OSError`, or raises it. Nested calls do not multiply the tries of a request."""
    for seconds in _WAITS:
        try:
            return action(*arguments)
        except (*LASTING, Unreachable):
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
