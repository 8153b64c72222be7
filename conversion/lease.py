"""Who is writing a dataset. Each host holds a lease: a file that it rewrites every few seconds.

A host has stopped if another sees its lease stay the same for long enough, so no two machines' clocks are compared.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from viewgrain.conversion.destination import Destination, Host, lock_or_raise, unchanged, unfinished
from viewgrain.core.errors import DataError, warn
from viewgrain.core.text import parse_json
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.retries import retrying

_RENEWAL_SECONDS, _EXPIRY_SECONDS, _RELEASE_SECONDS = 5.0, 30.0, 10.0
_MOST_BYTES = 2**12


class _Holder(NamedTuple):
    token: str = ""
    machine: str = "an unknown machine"
    process: int = 0
    hosts: int = 1
    renewals: int = 0
    notice: str = ""
    """What it tells the hosts that wait for it."""

    def __str__(self) -> str:
        return f"process {self.process} on {self.machine}"


def _parsed(data: bytes) -> _Holder:
    try:
        return _Holder(*parse_json(data, "a lease"))
    except (DataError, TypeError):  # Nobody renews it, so it expires.
        return _Holder()


def _name(number: int) -> str:
    return unfinished(Host(number).own("lease"))


def _look(destination: Destination, number: int, tries: int = 50) -> tuple[_Holder | None, File]:
    """Returns who has a host's lease, and its file, which remembers the version that was read."""
    file = destination.target.child(_name(number))
    try:
        return _parsed(retrying(file.head, _MOST_BYTES)) if file.is_file() else None, file
    except DataError:  # It was renewed or released between two requests.
        if not tries:
            raise
        return _look(destination, number, tries - 1)


def _successor(destination: Destination, number: int, holder: _Holder) -> _Holder | None:
    """Watches a lease until it is written again, and returns by whom. Returns None if it is released or expires."""
    warn(destination.target, f"{holder} was writing here. Waiting up to {_EXPIRY_SECONDS:g} s to see if it still is.")
    deadline = time.monotonic() + _EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_RENEWAL_SECONDS / 5)
        if (now := _look(destination, number)[0]) != holder:
            return now
    return None


class Lease:
    """This host's right to write to a destination."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._host, self._is_over = destination, destination.host, threading.Event()
        self._own = _Holder(uuid.uuid4().hex, socket.gethostname(), os.getpid(), self._host.total)
        self.notice, self._renewed = "", 0.0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds the lease during the block. Raises if a live process has it."""
        renewing = threading.Thread(target=self._renew, name="viewgrain-lease", daemon=True)
        with self._locked() as dead:
            try:
                self._acquire(dead)
                renewing.start()
                yield
            finally:
                self._is_over.set()
                # In a thread, so that Ctrl-C does not wait for a bucket that is out of reach. The lease then expires.
                releasing = threading.Thread(target=self._release, args=[renewing], daemon=True)
                releasing.start()
                releasing.join(_RELEASE_SECONDS)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[str | None]:
        """Locks the local work folder. Yields the token of the last process here to lock it, which must be dead."""
        work, target = self._destination.work, self._destination.target
        folders = [work, *([] if work.parent.exists() or not target.is_local else [work.parent])]
        work.mkdir(parents=True, exist_ok=True)
        with (path := work / self._host.own("lock")).open("a+b", buffering=0) as lock:
            last = _parsed(os.pread(lock.fileno(), _MOST_BYTES, 0))
            is_locked = lock_or_raise(lock, target, f"another conversion is writing here ({last})")
            try:
                lock.truncate(0)
                lock.write(json.dumps(self._own).encode())
                # Some shared disks lock within one machine only.
                yield last.token if is_locked and last.machine == self._own.machine else None
            finally:
                path.unlink(missing_ok=True)
                for folder in [] if self._host.number else folders:
                    with contextlib.suppress(OSError):  # It is not empty.
                        folder.rmdir()

    def _acquire(self, dead: str | None) -> None:
        destination, (number, total) = self._destination, self._host
        first = _look(destination, 0)[0] if number else None
        if first and first.hosts != total and (first := _successor(destination, 0, first)) and first.hosts != total:
            raise self._refusal(first)
        while True:
            holder, file = _look(destination, number)
            if holder and holder.token != dead and (alive := _successor(destination, number, holder)):
                raise self._refusal(alive)
            with contextlib.suppress(FileExistsError):
                return self._write(file)

    def _refusal(self, holder: _Holder) -> DataError:
        cause = f"another conversion is writing here ({holder})"
        return DataError(self._destination.target, cause, "Wait for it to end.")

    def _write(self, file: File) -> None:
        self._own = self._own._replace(renewals=self._own.renewals + 1, notice=self.notice)
        began = time.monotonic()
        self._destination.write(_name(self._host.number), json.dumps(self._own).encode(), **unchanged(file))
        self._renewed = began

    def own_file(self) -> File | None:
        """Returns the lease's file, unless the lease is lost. A write that seemed to fail may have changed it."""
        holder, file = _look(self._destination, self._host.number)
        return file if holder and holder.token == self._own.token else None

    def check(self, *, roughly: bool = False) -> None:
        """Raises if the lease is lost. `roughly` trusts a recent renewal, though a suspended machine's clock stands."""
        if not ((roughly and time.monotonic() < self._renewed + 2 * _RENEWAL_SECONDS) or self.own_file()):
            cause = "another conversion took over, since this one gave no sign of life for too long"
            raise DataError(self._destination.target, cause, "Let that one finish.")

    def _renew(self) -> None:
        while not self._is_over.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, DataError):  # The next try may succeed.
                if file := self.own_file():
                    self._write(file)

    def _release(self, renewing: threading.Thread) -> None:
        if renewing.is_alive():
            renewing.join()
        with contextlib.suppress(OSError, DataError):
            if self.own_file():
                self._destination.remove([_name(self._host.number)])


def wait_for(destination: Destination, awaited: Callable[[], Collection[int]], lease: Lease | None = None) -> None:
    """Polls until `awaited` names no host, and logs those that have stopped. `lease` passes that on to other hosts."""
    began, said, seen = time.monotonic(), "", dict[int, tuple[_Holder | None, float]]()
    while numbers := sorted(awaited()):
        holders = destination.target.overlapped(lambda number: _look(destination, number)[0], numbers)
        notices, now = [], time.monotonic()
        for number, holder in zip(numbers, holders, strict=True):
            if number not in seen or seen[number][0] != holder:
                seen[number] = holder, now
            if now - seen[number][1] > _EXPIRY_SECONDS:
                notices.append(f"host {number} " + (f"({holder}) has stopped" if holder else "has failed or not begun"))
            elif holder and holder.notice:
                notices.append(holder.notice)
        notice = ", ".join(notices[:8]) + (f", and {len(notices) - 8} more" if notices[8:] else "")
        if notice and notice != said:
            warn(destination.target, f"waiting, but {notice}. To replace a host, pass its shard=(index, count).")
        said = notice
        if lease:
            lease.notice = notice
        time.sleep(min(0.05 + (now - began) / 10, _RENEWAL_SECONDS))
