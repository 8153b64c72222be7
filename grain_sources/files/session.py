"""The state that lasts for one call of `vg.open`."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from viewgrain.grain_sources.files.retries import until

T = TypeVar("T")


class Session:
    """A context in which a dataset is opened.

    Attributes:
        options: The call's `storage_options`.
        repeat: A function that repeats the call, to rebuild an index in another process.
        found: What the call has looked up so far: indexes, listings, and the sizes and versions of files.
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
        self._pool, self._is_over = ThreadPoolExecutor(32, "viewgrain-remote"), threading.Event()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Starts a read in another thread. It is given up when the session ends."""
        return self._pool.submit(until, self._is_over, function, *arguments)

    def __enter__(self) -> Self:
        self._token = _session.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _session.reset(self._token)
        self._is_over.set()
        self._pool.shutdown(cancel_futures=True)


_session: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)
current_session = _session.get


def repeatably(open: Callable[[], T], options: Mapping[str, Any] | None) -> tuple[T, dict[Any, Any]]:
    """Runs `open` in a session that another process can repeat. Returns its result and the session's `found`."""
    with Session(options, functools.partial(repeatably, open, options)) as session:
        return open(), session.found
