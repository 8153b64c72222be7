"""A worker process, and its exceptions."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import cloudpickle
import cv2

from viewgrain.processes.accelerator import CPU_ONLY

_MAIN = "import sys; sys.path[:] = sys.argv[3:]; from viewgrain.processes.worker import run_worker; run_worker()"
# The workers use all cores already, and on import each of these libraries would start one more thread per core.
_ONE_THREAD_EACH = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")},
    "VECLIB_MAXIMUM_THREADS": "1",
    "TOKIO_WORKER_THREADS": "1",  # This is obstore's.
}
_PARENT_CHECK_SECONDS = 0.2


class Worker:
    """A new interpreter that runs `serve(connection, *arguments)`. It exits when its parent does, even after a kill.

    Unlike a `multiprocessing` process, it does not run the user's script again, and it has its own environment,
    in which JAX uses only the CPU.
    """

    def __init__(
        self,
        serve: Callable[..., None],
        *arguments: Any,
        files: Sequence[int] = (),
    ) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-uc", _MAIN, str(os.getpid()), str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno(), *files],
                stdin=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the parent alone.
                env={**os.environ, **_ONE_THREAD_EACH, **CPU_ONLY},
            )
        self.send((sys.argv, serve, arguments))

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # A dead worker is noticed when its reply is awaited.
            self.connection.send(message)


def end_workers(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.process.kill()  # A worker has nothing to clean up.
    for worker in workers:
        worker.process.wait()


def run_worker() -> NoReturn:
    """Runs in the worker: receives the function to serve, calls it, and exits."""
    parent, socket = map(int, sys.argv[1:3])

    def follow_parent() -> None:
        while os.getppid() == parent:  # EOF on the connection is not enough: a fork of the parent keeps it open.
            time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(0)
    os.set_inheritable(socket, False)
    connection = Connection(socket)
    with contextlib.suppress(EOFError, ConnectionError):
        sys.argv[:], serve, arguments = connection.recv()  # A module may parse the arguments when it is imported.
        serve(connection, *arguments)
    os._exit(0)


class Failure:
    """A worker's exception, with its traceback as text."""

    def __init__(self, error: BaseException) -> None:
        self._summary = "".join(traceback.format_exception_only(error)).strip()
        self._traceback = "".join(traceback.format_exception(error))
        self._pickled = b""
        with contextlib.suppress(Exception):
            self._pickled = cloudpickle.dumps(error)

    def raise_again(self) -> NoReturn:
        error = RuntimeError(self._summary)
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            error = pickle.loads(self._pickled)
        raise error from RuntimeError(f"In a worker:\n{self._traceback}")
