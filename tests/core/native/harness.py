"""Runs each job several ways, which must agree: each form, in the installed library and in driver.c.

The driver is built with AddressSanitizer and UBSan. KERNEL_DRIVER names another build, and
KERNEL_EMULATOR a command that runs the builds for aarch64 instead.
"""

import atexit
import dataclasses
import fcntl
import functools
import os
import struct
import subprocess
from pathlib import Path

import numpy as np

from viewgrain.core import native

ROOT = Path(__file__).resolve().parents[3]
UNTOUCHED = 0xA5
# The values of `portable` in kernels.h.
FASTEST, PORTABLE, NO_AVX512 = range(3)
FORMS = [PORTABLE, FASTEST, NO_AVX512] if native.FORM == "avx512" else [PORTABLE, FASTEST]


@dataclasses.dataclass
class Output:
    x: native.Axis
    y: native.Axis
    order: tuple = (0, 1, 2)
    """The axes of (rows, columns, channels), from the slowest in memory to the fastest."""
    flipped: tuple = ()
    """The axes whose strides are negative."""
    gaps: tuple = (0, 0, 0)
    """The unused elements after each axis."""
    levels: np.ndarray | None = None

    def allocate(self):
        """Bytes that run from the target's first element to its last, and the target."""
        dtype = np.dtype(np.uint8 if self.levels is None else np.float32)
        shape, strides, stride = (self.y[3], self.x[3], 3), [0, 0, 0], dtype.itemsize
        for axis in reversed(self.order):
            strides[axis], stride = stride, stride * (shape[axis] + self.gaps[axis])
        memory = np.full(np.dot(np.subtract(shape, 1), strides) + dtype.itemsize, UNTOUCHED, np.uint8)
        return memory, np.flip(np.ndarray(shape, dtype, memory, strides=strides), self.flipped)

    def values(self, pixels):
        """What the target holds for these uint8 pixels."""
        return pixels if self.levels is None else self.levels[np.arange(3), pixels]


def crop(left, top, width, height):
    return Output((left, 1, 0, width, False), (top, 1, 0, height, False))


def build(name):
    """The command that runs this program of the Makefile's."""
    if emulator := os.environ.get("KERNEL_EMULATOR"):
        name = name.replace("sanitized", "aarch64")
    with open(ROOT / "Makefile") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each of pytest's workers comes here.
        subprocess.run(["make", "-s", "-j2", f"build/native/{name}"], cwd=ROOT, check=True)
    return [*filter(None, [emulator]), ROOT / "build/native" / name]


class Driver:
    def __init__(self):
        self.command = build(os.environ.get("KERNEL_DRIVER", "sanitized"))
        self.process = None
        atexit.register(self.close)

    def ask(self, request, answer_size):
        if self.process is None:
            # New memory is filled with a pattern, so a result that depends on it differs from the library's.
            environment = os.environ | {"ASAN_OPTIONS": "max_malloc_fill_size=100000000:quarantine_size_mb=16"}
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self.process = subprocess.Popen(self.command, env=environment, **pipes)
        self.process.stdin.write(b"".join(map(_packed, request)))
        self.process.stdin.flush()
        answer = self.process.stdout.read(answer_size)
        assert len(answer) == answer_size, self.close()
        return answer

    def close(self):
        """Ends the process, and returns what it complained of."""
        process, self.process = self.process, None
        return process.communicate()[1].decode() if process else ""


driver = functools.cache(Driver)


def _packed(item):
    return _packed(len(item)) + item if isinstance(item, bytes) else struct.pack("d", item)


def _offset(view, memory):
    return view.ctypes.data - memory.ctypes.data


def _draw(outputs, filter, source, call_library):
    answers = {}
    for portable in FORMS:
        job, request = native.Job(filter, portable=portable), [len(outputs), filter, portable]
        allocated = [output.allocate() for output in outputs]
        for output, (memory, target) in zip(outputs, allocated, strict=True):
            job.add(output.x, output.y, target, output.levels)
            levels = b"" if output.levels is None else output.levels.tobytes()
            request += *output.x, *output.y, memory.tobytes(), levels, _offset(target, memory), *target.strides
        # The driver goes first, since it explains a fault that would only crash this process.
        answers["driver", portable] = driver().ask(request + source, 1 + sum(memory.size for memory, _ in allocated))
        status = call_library(job)
        answers["library", portable] = b"".join([bytes([status]), *(memory for memory, _ in allocated)])
    differing = [way for way, answer in answers.items() if answer != answers["library", PORTABLE]]
    assert not differing, f"these (build, form) differ from the library's portable form: {differing}"

    pictures = [target.copy() for _, target in allocated]
    for memory, target in allocated:
        if status == native.DONE:
            target[...] = np.full(target.itemsize, UNTOUCHED, np.uint8).view(target.dtype)
        assert (memory == UNTOUCHED).all(), "bytes were written that are not the job's to write"
    return status, pictures


def draw_jpeg(data, outputs, filter=native.Filter.BILINEAR, *, factor=1, trusted=False):
    """The status, and each output's values."""
    return _draw(outputs, filter, [True, data, factor, trusted], lambda job: job.draw_jpeg(data, factor, trusted))


def draw_patch(samples, outputs, filter=native.Filter.BILINEAR, *, left=0, top=0, size=None, background=None, gap=0):
    """Each output's values. The rows of `samples` are laid out `gap` bytes apart."""
    height, width, channels = samples.shape
    size, stride = size or (height, width), width * channels + gap
    memory = np.full(height * stride - gap, UNTOUCHED, np.uint8)
    spaced = np.ndarray(samples.shape, np.uint8, memory, strides=(stride, channels, 1))
    spaced[...] = samples
    colour = -1 if background is None else int.from_bytes(bytes(background), "little")
    source = [False, memory.tobytes(), stride, left, top, left + width, top + height, *size[::-1], channels, colour]

    def call_library(job):
        job.draw_patch(spaced, left, top, size, background)
        return native.DONE

    return _draw(outputs, filter, source, call_library)[1]
