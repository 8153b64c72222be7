"""Checks that workers load what this process would, and falls back to threads if default workers do not."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from viewgrain.pipeline.loading import repeatability
from viewgrain.pipeline.loading.loader import Loaded, Loader
from viewgrain.pipeline.loading.progress import warn_once
from viewgrain.pipeline.loading.threads import Threads
from viewgrain.pipeline.loading.workers import Workers

_START_UP_SETTING = (
    "Workers import modules afresh, so they miss a setting made at start-up, such as an argparse or absl flag or a "
    "module's global. Pass the value to the step as an argument or attribute."
)

# The datasets whose workers failed, by id, since they need not be hashable. Later iterators default to threads.
_failed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def has_failed(loader: Loader) -> bool:
    return id(loader.dataset) in _failed


def give_up(loader: Loader, reason: str) -> None:
    """Warns that threads replace the workers, and remembers that for later iterators over this dataset."""
    _failed[id(loader.dataset)] = loader.dataset
    warn_once(f"Loading in threads, which may be slower than workers, since {reason}")


class Trial:
    """Yields the batches of `workers`, or of the threads that `fallback` starts. The first `next` decides which.

    `fallback` is None if the user asked for workers. A difference then only causes a warning.
    """

    def __init__(
        self, loader: Loader, step: int, workers: Workers, fallback: Callable[[], Threads[Loaded]] | None
    ) -> None:
        self._loader, self._workers, self._fallback = loader, workers, fallback
        self._loading: Workers | Threads[Loaded] = workers
        self._is_settled = self._is_closed = False
        try:  # The workers are starting meanwhile.
            repeatability.check(loader, step)
            self._samples = repeatability.first_samples(loader, step)
        except BaseException:
            workers.close()
            raise

    def _difference(self) -> str | None:
        ours, self._samples = self._samples, []
        for each in zip(self._loader.leaves, ours, self._workers.first_samples(), strict=True):
            if difference := repeatability.difference(*each):
                return f"{difference}. {_START_UP_SETTING}"
        return None

    def __next__(self) -> Loaded:
        if self._is_settled:
            return next(self._loading)
        self._is_settled = True
        try:
            if (reason := self._difference()) is None:
                return next(self._workers)
            if self._fallback is None:
                warn_once(f"Loading in workers as asked, although {reason} Or pass workers=0.")
                return next(self._workers)
        except Exception as error:
            if self._fallback is None or self._is_closed:
                raise
            reason = f"a worker failed: {type(error).__name__}: {error}"
        self._workers.close()
        self._loading = self._fallback()
        if self._is_closed:  # Another thread closed the workers in the meantime.
            self._loading.close(0)
        loaded = next(self._loading)  # If this raises too, the workers were not at fault.
        give_up(self._loader, reason)
        return loaded

    def close(self, timeout: float | None) -> None:
        self._is_closed = True
        self._workers.close()
        if isinstance(self._loading, Threads):
            self._loading.close(timeout)
