"""Memory that workers write batches into and their parent reads, with no copy between.

It has no name, so the system frees it with the last process that uses it, and the size of /dev/shm is no limit.
"""

from __future__ import annotations

import contextlib
import io
import math
import mmap
import os
import pickle
import tempfile
import weakref
from typing import IO, Any

import numpy as np

from viewgrain.core.arrays import Array, is_bfloat16
from viewgrain.core.memory import ALIGNMENT, SMALL

_SPARE_BYTES = 2**16

_Packed = tuple[bytes, list[tuple[int, int]]]

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Count both before and after, since other threads take and free batches during a fork.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def nameless_file() -> IO[bytes]:
    return open(os.memfd_create("viewgrain"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


class Arena:
    """The parent's side: slots of one batch each. They are reused, since mapping a page costs more than filling it."""

    def __init__(self, slots: int, batch_bytes: int) -> None:
        # Twice the size leaves room for columns that are read and then rearranged. Untouched pages cost nothing.
        self.slot_bytes = _rounded_up(2 * batch_bytes + _SPARE_BYTES, mmap.ALLOCATIONGRANULARITY)
        self.file = nameless_file()
        self.file.truncate(slots * self.slot_bytes)
        self._memory = mmap.mmap(self.file.fileno(), 0)
        self._free, self._taken = list(range(slots)), set[int]()

    def take(self) -> int:
        slot = self._free.pop()
        self._taken.add(slot)
        return slot

    def unpack(self, slot: int, packed: _Packed) -> Any:
        """Returns what a worker packed into `slot`.

        The arrays use the slot's memory, and the slot is freed when the last of them is gone. If no other slot is free,
        they are copied and the slot is freed at once.
        """
        self._taken.remove(slot)
        message, spans = packed
        memory: Array = np.frombuffer(self._memory, np.uint8, self.slot_bytes, slot * self.slot_bytes)
        parts = [memory[start:stop] for start, stop in spans]
        if self._free:
            weakref.finalize(memory, _release, self._free, slot, _forks).atexit = False
        else:
            parts = [part.copy() for part in parts]
            self._free.append(slot)
        return pickle.loads(message, buffers=parts)

    def close(self) -> None:
        """Releases all pages except those of batches still in use."""
        self.file.close()
        with contextlib.suppress(OSError):  # gVisor refuses this. The pages are then freed with the last batch.
            for slot in [*self._free, *self._taken] if hasattr(mmap, "MADV_REMOVE") else ():
                self._memory.madvise(mmap.MADV_REMOVE, slot * self.slot_bytes, self.slot_bytes)
        del self._memory


def _release(free: list[int], slot: int, forks: int) -> None:
    """Frees a slot, unless the process has forked since: the child shares that batch, so it must stay intact."""
    if forks == _forks:
        free.append(slot)


class Slot:
    """The worker's side of one slot. Arrays that do not fit are sent in the message instead.

    So are small arrays, so that keeping a batch's labels does not keep its pictures alive.
    """

    def __init__(self, arena: mmap.mmap, number: int, size: int) -> None:
        self._memory: Array = np.frombuffer(arena, np.uint8, size, number * size)
        self._used = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if not SMALL <= size <= len(self._memory) - start:
            return np.empty(shape, dtype)
        self._used += _rounded_up(size, ALIGNMENT)
        return self._memory[start : start + size].view(dtype).reshape(shape)

    def pack(self, value: Any) -> _Packed:
        spans = []

        def stays_in_message(buffer: pickle.PickleBuffer) -> bool:
            data: Array = np.frombuffer(buffer.raw(), np.uint8)
            if not np.may_share_memory(data, self._memory):
                place = self.empty(data.shape, data.dtype)
                if place.base is None:
                    return True
                place[:], data = data, place
            start = data.ctypes.data - self._memory.ctypes.data
            spans.append((start, start + len(data)))
            return False

        _Pickler(message := io.BytesIO(), 5, buffer_callback=stays_in_message).dump(value)
        return message.getvalue(), spans


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and is_bfloat16(value.dtype):  # NumPy offers no buffer of that type.
            return np.ndarray.view, (value.view(np.uint16), value.dtype)
        return NotImplemented


def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit
