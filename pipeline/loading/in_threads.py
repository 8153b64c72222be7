"""Builds batches in this process. Its threads share each batch's rows."""

from __future__ import annotations

import itertools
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

    All the threads share the first batch, since it is being waited for. The second has one share more, which puts them
    out of step: in step, they would all want the GIL at the same time.
    """

    def __init__(self, loader: Loader, steps: range, threads: int, shares: int) -> None:
        keep_freed_pages()
        self._loader, self._steps = loader, _Steps(steps)
        first = () if loader.overlaps or threads < 2 else (threads, threads + 1)
        jobs = _jobs(loader, self._steps, itertools.chain(first, itertools.repeat(shares)))
        ahead = threads + min(shares, len(loader.rows))
        self._threads = Threads(lambda job, stop: (job, loader(*job, stop)), jobs, threads, ahead)

    def __next__(self) -> Loaded:
        (share, destination), loaded = next(self._threads)
        parts = [loaded]
        while share.stop < share.rows:
            (share, _), loaded = next(self._threads)
            parts.append(loaded)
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


def _jobs(loader: Loader, steps: _Steps, counts: Iterator[int]) -> Iterator[_Job]:
    allocate = Recycler().allocate
    while steps.left:
        shares, steps.left = loader.shares(steps.left[0], next(counts)), steps.left[1:]
        destination = collate.Destination(shares[0].rows, allocate)
        yield from ((share, destination) for share in shares)


def _whole(loader: Loader, step: int, stop: threading.Event | None = None) -> Loaded:
    (share,) = loader.shares(step, 1)
    loaded = loader(share, destination := collate.Destination(share.rows, collate.allocate), stop)
    return loader.joined([loaded], next(reversed(destination.arrays.values())))
