"""How a user's address is reached: its secrets, its client, and what a failed request means."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.clients import Client, Web
from viewgrain.grain_sources.files.file import changed, missing
from viewgrain.grain_sources.files.gcs import Gcs
from viewgrain.grain_sources.files.http import Refusal
from viewgrain.grain_sources.files.retries import Denied, RequestFailed, Unreachable, retrying
from viewgrain.grain_sources.files.s3 import S3

T = TypeVar("T")

_TIMEOUT_SECONDS = 20.0
KINDS: dict[str, Callable[..., Client]] = {"http": Web, "https": Web, "gs": Gcs, "s3": S3}

_clients: dict[tuple[int, str, str], Client] = {}
_lock = threading.Lock()
_accesses: weakref.WeakSet[Access] = weakref.WeakSet()


def any_remote() -> bool:
    """Whether anything in this process has an address."""
    return bool(_accesses)


class NotFound(DataError):
    pass


class BeyondTheEnd(DataError):
    pass


class Access:
    """All that may be secret about an address."""

    def __init__(
        self, scheme: str, options: Mapping[str, Any], login: str, query: str, learned: dict[str, Any]
    ) -> None:
        self.scheme, self.options, self.login, self.query, self.learned = scheme, options, login, query, learned
        _accesses.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self.scheme, self.options, self.login, self.query, dict(self.learned))

    def _client(self) -> Client:
        """One for each process and set of options."""
        key = os.getpid(), self.scheme, repr(self.options)
        with _lock:
            if key not in _clients:
                try:
                    _clients[key] = KINDS[self.scheme](**{"timeout": _TIMEOUT_SECONDS, **self.options})
                except ImportError as error:
                    needs = f"{self.scheme}:// needs {str(error.name).partition('.')[0]}"
                    raise ImportError(f"{needs}. Install viewgrain's extra `buckets`.") from None
            return _clients[key]

    def attempt(self, where: str, request: Callable[[Client], T]) -> T:
        """Outlasts passing failures. A library's own words are left out, since they may quote a signature."""
        client = self._client()

        def once() -> T:
            try:
                return request(client)
            except (DataError, Unreachable, TypeError):
                raise
            except Refusal as refusal:
                failure = _meaning(where, refusal)
            except Exception as error:  # Three libraries, each with errors of its own.
                if isinstance(error, OSError) and error.errno:  # Our own disk's.
                    raise
                failure = RequestFailed(where, type(error).__name__)
            raise failure

        return retrying(once)


def _meaning(where: str, refusal: Refusal) -> Exception:
    if refusal.is_passing:
        return RequestFailed(where, str(refusal), refusal.wait)
    if refusal.status in (404, 410):
        return NotFound(*missing(where).args)
    if refusal.status == 416:
        return BeyondTheEnd(*changed(where).args)
    if refusal.status in (401, 403):
        return Denied(f"{where}: access is denied ({refusal}). Check the credentials, or pass storage_options.")
    return Unreachable(f"{where}: the reply is of no use ({refusal}). Check the address and storage_options.")
