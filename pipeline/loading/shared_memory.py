"""Memory that workers write batches into and their parent reads, with no copy between.

It has no name, so the system frees it with the last process that uses it, and the size of /dev/shm is no limit.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import tempfile
import weakref
from typing import IO, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.memory import SMALL
from viewgrain.pipeline.loading.collate import Form, Path
from viewgrain.pipeline.loading.recycling import ALIGNMENT

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Count both before and after, since other threads take and free batches during a fork.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def nameless_file() -> IO[bytes]:
    return open(os.memfd_create("viewgrain"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


class Slot(NamedTuple):
    """The part of the file that holds one batch."""

    start: int
    size: int


def batch_bytes(form: Form, rows: int) -> int:
    return sum(_rounded_up(rows * math.prod(shape) * dtype.itemsize, ALIGNMENT) for _, shape, dtype in form)


def laid_out(memory: Array, form: Form, rows: int) -> dict[Path, Array]:
    """Returns a batch's arrays in a slot's memory. Every process places them alike."""
    arrays, start = dict[Path, Array](), 0
    for path, shape, dtype in form:
        arrays[path] = np.ndarray((rows, *shape), dtype, memory, start)
        start += _rounded_up(arrays[path].nbytes, ALIGNMENT)
    return arrays


class Mapped:
    """A process's view of the file, which is mapped again when it has grown."""

    def __init__(self, file: int) -> None:
        self._file, self.memory = file, mmap.mmap(file, 0)

    def __call__(self, slot: Slot) -> Array:
        if len(memory := self.memory) < slot.start + slot.size:
            memory = self.memory = mmap.mmap(self._file, 0)
        return np.frombuffer(memory, np.uint8, slot.size, slot.start)


class Arena:
    """The parent's side: slots for the largest batch so far. They are reused, since new pages are slow to map."""

    def __init__(self, held: int) -> None:
        """`held` is how many batches the caller may keep before further ones are copied."""
        self.file, self._end, self.slot_bytes = nameless_file(), 0, mmap.ALLOCATIONGRANULARITY
        self.file.truncate(self.slot_bytes)
        self._mapped, self._most_held = Mapped(self.file.fileno()), held
        self._free, self._taken, self._held = list[Slot](), set[Slot](), set[Slot]()

    def make_room(self, size: int) -> None:
        self.slot_bytes = max(self.slot_bytes, _rounded_up(size, mmap.ALLOCATIONGRANULARITY))

    def take(self) -> Slot:
        while self._free:
            if (slot := self._free.pop()).size == self.slot_bytes:
                break
            self._release_pages(slot)
        else:
            slot, self._end = Slot(self._end, self.slot_bytes), self._end + self.slot_bytes
            if self._end > os.fstat(self.file.fileno()).st_size:  # Untouched pages cost nothing.
                self.file.truncate(8 * self._end)
        self._taken.add(slot)
        return slot

    def give_back(self, slot: Slot) -> None:
        self._taken.remove(slot)
        self._free.append(slot)

    def unpack(self, slot: Slot, form: Form, rows: int) -> dict[Path, Array]:
        """Returns what workers wrote into `slot`, which is freed when the last of those arrays is gone.

        Small arrays are copied, so that keeping a batch's labels does not keep its pictures alive.
        """
        self._taken.remove(slot)
        memory, is_lent = self._mapped(slot), len(self._held) < self._most_held
        self._held.add(slot)
        weakref.finalize(memory, _release, self._free, self._held, slot, _forks).atexit = False
        arrays = laid_out(memory, form, rows)
        return {path: array if is_lent and array.nbytes >= SMALL else array.copy() for path, array in arrays.items()}

    def _release_pages(self, slot: Slot) -> None:
        with contextlib.suppress(OSError, AttributeError):  # Only Linux can, and gVisor refuses.
            self._mapped(slot)
            self._mapped.memory.madvise(mmap.MADV_REMOVE, *slot)

    def close(self) -> None:
        """Releases all pages except those of batches still in use."""
        for slot in [*self._free, *self._taken]:
            self._release_pages(slot)
        self.file.close()
        del self._mapped


def _release(free: list[Slot], held: set[Slot], slot: Slot, forks: int) -> None:
    """Frees a slot, unless the process has forked since: the child shares that batch, so it must stay intact."""
    if forks == _forks:
        held.remove(slot)
        free.append(slot)


def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit
