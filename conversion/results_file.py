"""One file of predictions from all the hosts of a job."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from viewgrain.conversion.held_rows import gathered
from viewgrain.core.errors import DataError, warn

_QUIET_SECONDS = 60
_BYTES_AT_ONCE = 64 << 20  # They pass through the devices, which the model may have nearly filled.


class ResultsFile:
    """Collects this host's entries, joins them with the other hosts', and writes the file.

    Every host must call `joined` and then `write`. `writer` is the public function's name, for messages.
    """

    def __init__(self, path: str | os.PathLike[str], writer: str) -> None:
        self._path, self._writer = Path(path).expanduser(), writer
        self._entries: list[tuple[int, str, Any]] = []
        self._fault: Exception | None = None
        if _hosts() == 1 and not self._path.parent.is_dir():  # Better now than after the evaluation.
            raise FileNotFoundError(f"{os.fspath(path)} cannot be written, since its folder does not exist.")

    def add(self, index: int, sample: str, value: Any) -> None:
        """Adds a JSON value. All the entries of one `sample` are taken from the first host that has any."""
        self._entries.append((index, sample, value))

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Holds an error back until the hosts next meet. If one left early, the others would wait for it forever."""
        try:
            yield
        except (ValueError, DataError, OSError) as error:
            if _hosts() == 1:
                raise
            if self._fault is None:
                self._fault = error
                warn(str(self._path), f"{error} All hosts will stop when their batches end.")

    def joined(self) -> list[Any]:
        """Returns the values: as they were added on a single host, and otherwise those of all, ordered by `index`."""
        if _hosts() == 1:
            return [value for _, _, value in self._entries]
        owners, kept = dict[str, int](), []
        for host, entries in enumerate(self._exchanged(self._entries)):
            kept += [entry for entry in entries if owners.setdefault(entry[1], host) == host]
        return [value for _, _, value in sorted(kept, key=lambda entry: entry[0])]

    def write(self, text: str) -> None:
        """The first host writes the text. Another does only if it has the folder but not the file, on its own disk."""
        path, data = self._path, text.encode()
        if _hosts() == 1:
            _replace(path, data)
            return
        with self.failing_together():
            if is_first := sys.modules["jax"].process_index() == 0:
                _replace(path, data)
        self._exchanged(None)
        with self.failing_together():
            if not is_first and path.parent.is_dir() and not (path.is_file() and path.read_bytes() == data):
                _replace(path, data)
        self._exchanged(None)  # A host that went on might move the file before another has looked for it.

    def _exchanged(self, value: Any) -> list[Any]:
        """Returns each host's JSON value, or raises on all if any has a fault."""
        fault = self._fault and str(self._fault)
        own = np.frombuffer(json.dumps([fault, None if fault else value]).encode(), np.uint8)
        waiting = f"waiting for the other hosts. Each must call vg.{self._writer}."
        (reminder := threading.Timer(_QUIET_SECONDS, warn, (str(self._path), waiting))).start()
        try:
            lengths = gathered(np.array([len(own)], "<i8").view(np.uint8)).view("<i8").ravel().tolist()
        finally:
            reminder.cancel()
        step, texts = min(max(lengths), _BYTES_AT_ONCE // len(lengths)), [bytearray() for _ in lengths]
        for start in range(0, max(lengths), step):
            piece = own[start : start + step]
            for text, each in zip(texts, gathered(np.pad(piece, (0, step - len(piece)))), strict=True):
                text += each.tobytes()
        everyone = [json.loads(text[:length]) for text, length in zip(texts, lengths, strict=True)]
        if self._fault:
            raise self._fault
        for host, (fault, _) in enumerate(everyone):
            if fault:
                raise ValueError(f"On host {host}: {fault}")
        return [each for _, each in everyone]


def _hosts() -> int:
    return int(sys.modules["jax"].process_count()) if "jax" in sys.modules else 1


def _replace(path: Path, data: bytes) -> None:
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
