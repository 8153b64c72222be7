"""The state that lasts for one call of `vg.open`."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Session:
    """A context in which a dataset is opened.

    Attributes:
        options: The call's `storage_options`.
        repeat: A function that repeats the call, to rebuild an index in another process.
        found: What the call has looked up so far: indexes, and the sizes and versions of files.
        is_trial: Whether a reading is only being tried, so that its indexes must not replace those of the real one.
    """

    is_trial = False

    def __init__(self, options: Mapping[str, Any] | None, repeat: Callable[[], Any] | None = None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
        self.options, self.repeat = options or {}, repeat
        self.schemes: set[str] = set()
        self.found: dict[Any, Any] = {}
        self.per_thread = threading.local()
        self.pool = ThreadPoolExecutor(32, "viewgrain-remote")

    def __enter__(self) -> Self:
        self._token = _session.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _session.reset(self._token)
        self.pool.shutdown(cancel_futures=True)


_session: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)
current_session = _session.get


def repeatably(open: Callable[[], T], options: Mapping[str, Any] | None) -> tuple[T, dict[Any, Any]]:
    """Runs `open` in a session that another process can repeat. Returns its result and the session's `found`."""
    with Session(options, functools.partial(repeatably, open, options)) as session:
        return open(), session.found
