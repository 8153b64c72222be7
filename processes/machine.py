"""The cores and memory that this process may use."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import math
import os
import socket
import tempfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_MOST_SHARERS, _seeking = 256, threading.Lock()


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of cores that this process may use, given its CPU affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the limit of this process's container if that is lower."""
    limits = _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def _limits(root: Path, controller: str, version_2: list[str], version_1: list[str]) -> Iterator[list[int]]:
    """Yields the numbers in these files for the process's cgroup and each ancestor, which is where Slurm sets them."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, files = (controller, version_1) if controllers else ("", version_2)
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # A missing file, "max" or -1 means no limit.
                numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
                if min(numbers) > 0:
                    yield numbers


def sharers(processes: int) -> int:
    """Returns how many of a job's `processes` have asked this so far, on this machine and on these cores.

    Each locks one byte of an empty file. They need not know of each other, and a lock ends with its process.
    """
    if processes < 2 or (file := _claimed(os.getpid(), processes)) is None:
        return 1
    count = 1
    with _seeking:
        for place in range(min(processes, _MOST_SHARERS)):
            try:
                os.lseek(file, place, os.SEEK_SET)
                os.lockf(file, os.F_TEST, 1)
            except OSError:
                count += 1
    return min(count, processes)


@functools.cache
def _claimed(process: int, processes: int) -> int | None:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    name = f"viewgrain-{os.getuid()}-{zlib.crc32(f'{socket.gethostname()} {cores} {processes}'.encode()):08x}.lock"
    with contextlib.suppress(OSError):
        file = os.open(Path(tempfile.gettempdir(), name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        for place in range(min(processes, _MOST_SHARERS)):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
                break
        return file
    return None


def keep_freed_pages() -> None:
    """Makes glibc reuse the memory of freed arrays, so that each batch does not fault in new pages.

    glibc returns large blocks to the system, but raises that threshold once a larger block has been freed.
    """
    np.empty(30 * 2**20, np.uint8)
