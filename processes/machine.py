"""The cores and memory that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np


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


def keep_freed_pages() -> None:
    """Makes glibc reuse the memory of freed arrays, so that each batch does not fault in new pages.

    glibc returns large blocks to the system, but raises that threshold once a larger block has been freed.
    """
    np.empty(30 * 2**20, np.uint8)
