"""Compiles core/native/*.c into one shared library. Run as a script, it rebuilds an editable install's library."""

import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

NATIVE = Path(__file__).resolve().parent / "core" / "native"
LIBRARY = "libkernels.so"  # ctypes loads it by this name on every system.

# Zig would otherwise use every instruction of the machine that builds.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-g0"]


def command(compiler, sources, output):
    # Apple's compiler can target another processor than this Python's.
    architecture = ["-arch", platform.machine()] if sys.platform == "darwin" and compiler != ZIG else []
    defaults = [
        "-std=c11",
        "-O3",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fvisibility=hidden",
        "-fPIC",
        "-shared",
        *architecture,
    ]
    chosen = shlex.split(os.environ.get("CFLAGS", "")) + shlex.split(os.environ.get("LDFLAGS", ""))
    # Last, so that CFLAGS cannot undo it: fused multiplies would round the filters' weights differently on each host.
    return [*compiler, *defaults, *chosen, "-ffp-contract=off", *map(str, sources), "-o", str(output), "-lm"]


def works(compiler):
    """Being on the PATH is not enough: macOS has a stub, and small containers lack the C library's headers."""
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.c")
        probe.write_text("#include <math.h>\ndouble probe(double x) { return sin(x); }\n")
        try:
            build = [*compiler, "-std=c11", "-fPIC", "-shared", probe, "-o", probe.with_suffix(".so"), "-lm"]
            return subprocess.run(build, capture_output=True).returncode == 0
        except OSError:
            return False


def system_compiler():
    """The command in CC, or else the first usual one that works, or else None."""
    named = shlex.split(os.environ.get("CC", ""))
    return named or next(([name] for name in ("cc", "gcc", "clang") if works([name])), None)


def fail(problem):
    raise SystemExit(
        f"viewgrain could not compile its pixel kernels: {problem}\n"
        "Install gcc or clang (`apt install build-essential`, or `xcode-select --install` on macOS) or "
        "`pip install ziglang`, check CC and CFLAGS if you set them, and install again."
    )


def compile_library(folder):
    compiler = system_compiler() or ZIG
    if compiler == ZIG and not importlib.util.find_spec("ziglang"):
        fail("no working C compiler was found.")
    folder.mkdir(parents=True, exist_ok=True)
    # Running processes have the old file mapped, so it is replaced and never written to.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".compiling-") as scratch:
        built, started = Path(scratch, LIBRARY), os.stat(scratch).st_mtime_ns
        try:
            status = subprocess.run(command(compiler, sorted(NATIVE.glob("*.c")), built)).returncode
        except OSError as error:
            fail(f"`{shlex.join(compiler)}` did not start ({error.strerror}).")
        if status:
            fail(f"`{shlex.join(compiler)}` failed, as shown above.")
        os.utime(built, ns=(started, started))  # So that make notices a source saved during the compile.
        built.replace(folder / LIBRARY)


if __name__ == "__main__":
    compile_library(NATIVE)
