"""Keeps workers off the accelerator. A TPU serves one process, and JAX takes most of a GPU's memory at first use."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

_VARIABLE = "JAX_PLATFORMS"
CPU_ONLY = {_VARIABLE: "cpu"}
"""The environment of a worker that we start."""

_lock = threading.Lock()
_earlier: list[tuple[str | None, str | None]] = []


@contextlib.contextmanager
def cpu_only() -> Iterator[None]:
    """Gives `CPU_ONLY` to a worker that somebody else started, until the last of its threads leaves this block."""
    with _lock:
        variable, jax = os.environ.get(_VARIABLE), sys.modules.get("jax")
        # Only the first thread sees the worker's own settings, and the last one restores them.
        _earlier.append((variable, variable if _earlier or jax is None else jax.config.jax_platforms))
        if len(_earlier) == 1:
            _choose("cpu", "cpu")
    try:
        yield
    finally:
        with _lock:
            settings = _earlier.pop()
            if not _earlier:
                _choose(*settings)


def _choose(variable: str | None, option: str | None) -> None:
    if variable is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = variable
    if jax := sys.modules.get("jax"):  # It reads the variable only when it is imported.
        jax.config.update("jax_platforms", option)
