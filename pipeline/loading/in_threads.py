"""Builds batches in this process. Its threads share each batch's rows."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from viewgrain.pipeline.loading import collate
from viewgrain.pipeline.loading.loader import Loaded, Loader, Share
from viewgrain.pipeline.loading.recycling import Recycler
from viewgrain.pipeline.loading.threads import Threads
from viewgrain.processes.machine import keep_freed_pages

_Job = tuple[Share, collate.Destination]


class InThreads:
    """Yields the batches of `steps` in order, each built in `shares` parts. With no threads, `next` builds them.

    All the threads share the first batch, since it is being waited for.
    """

    def __init__(self, loader: Loader, steps: range, threads: int, shares: int) -> None:
        keep_freed_pages()
        self._loader, self._steps = loader, _Steps(steps)
        jobs = _jobs(loader, self._steps, shares if loader.overlaps else max(threads, shares), shares)
        ahead = -(-threads // min(shares, len(loader.rows))) + 1
        self._threads = Threads(lambda job, stop: (job, loader(*job, stop)), jobs, threads, ahead)

    def __next__(self) -> Loaded:
        ((share, destination), *_), parts = zip(*next(self._threads), strict=True)
        if len(destination.arrays) > 1 and len(parts) > 1:  # One share finds out why they disagree, and says so.
            return _whole(self._loader, share.step, self._threads.stop)
        return self._loader.joined(parts, next(reversed(destination.arrays.values())))

    def give_up_the_rest(self) -> range:
        """Returns the steps that have not been begun. It now ends before them."""
        rest, self._steps.left = self._steps.left, range(0)
        return rest

    def close(self, timeout: float | None) -> None:
        self._threads.close(timeout)


class _Steps:
    def __init__(self, left: range) -> None:
        self.left = left


def _jobs(loader: Loader, steps: _Steps, count: int, later_count: int) -> Iterator[list[_Job]]:
    allocate = Recycler().allocate
    while steps.left:
        shares, steps.left, count = loader.shares(steps.left[0], count), steps.left[1:], later_count
        destination = collate.Destination(shares[0].rows, allocate)
        yield [(share, destination) for share in shares]


def _whole(loader: Loader, step: int, stop: threading.Event | None = None) -> Loaded:
    (share,) = loader.shares(step, 1)
    loaded = loader(share, destination := collate.Destination(share.rows, collate.allocate), stop)
    return loader.joined([loaded], next(reversed(destination.arrays.values())))
