"""What reading, conversion and batching share about threads and worker processes."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import multiprocessing.spawn
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2

_patch_lock = threading.RLock()
_turn, _TURN_SECONDS = threading.Lock(), 0.003


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, under its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of the machine, or of this process's container."""
    limits = _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def _limits(root: Path, controller: str, version_2: list[str], version_1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each control group that sets them: Slurm sets them on an ancestor."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, files = (controller, version_1) if controllers else ("", version_2)
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # No limit is a missing file, "max" or -1.
                numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
                if min(numbers) > 0:
                    yield numbers


@contextlib.contextmanager
def without_main_module() -> Iterator[None]:
    """Processes spawned inside this block do not run the user's script again.

    Their work travels by cloudpickle, so they do not need it. Otherwise a script with no `__main__`
    guard would work on a laptop and fail on the first machine large enough to get workers by default.
    """
    with _patch_lock:
        prepare = multiprocessing.spawn.get_preparation_data

        def prepare_without_main(name: str) -> dict[str, Any]:
            return {key: value for key, value in prepare(name).items() if not key.startswith("init_main")}

        multiprocessing.spawn.get_preparation_data = prepare_without_main
        try:
            yield
        finally:
            multiprocessing.spawn.get_preparation_data = prepare


@contextlib.contextmanager
def brief_calls() -> Iterator[None]:
    """Threads take turns at runs of brief calls that release the GIL: two at once do little but wake each other.

    A turn that lasts is waiting for the disk, and the next thread then goes ahead.
    """
    has_turn = _turn.acquire(timeout=_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()


def start_worker() -> None:
    """Runs first in a worker, which then leaves Ctrl-C to its parent and ends when the parent does."""
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()

    def follow_parent() -> None:
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
