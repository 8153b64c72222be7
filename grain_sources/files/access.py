"""How a URL is reached: its credentials, its client, and the error that each failed request becomes."""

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
    """Returns whether this process holds any remote path."""
    return bool(_accesses)


class NotFound(DataError):
    """The server replied 404 or 410."""


class Conflict(Unreachable):
    """The server replied 409 or 412: the condition of a write does not hold."""


class BeyondTheEnd(DataError):
    """The server replied 416: the requested range starts past the end of the object."""


class Access:
    """The parts of a URL that may be secret (login, query and storage options), kept apart from its text."""

    def __init__(
        self, scheme: str, options: Mapping[str, Any], login: str, query: str, learned: dict[str, Any]
    ) -> None:
        self.scheme, self.options, self.login, self.query, self.learned = scheme, options, login, query, learned
        _accesses.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self.scheme, self.options, self.login, self.query, dict(self.learned))

    def _client(self) -> Client:
        """Returns the client that this process shares for this scheme and these options."""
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
        """Returns `request(client)`, retrying transient failures.

        Errors omit the text of a library's exception, since it may quote a signed URL.
        """
        client = self._client()

        def once() -> T:
            try:
                return request(client)
            except (DataError, Unreachable, TypeError):
                raise
            except Refusal as refusal:
                failure = _error_for(where, refusal)
            except Exception as error:  # urllib3, botocore and gcsfs share no base class.
                if isinstance(error, OSError) and error.errno:  # A local error, such as a full disk.
                    raise
                failure = RequestFailed(where, type(error).__name__)
            raise failure

        return retrying(once)


def _error_for(where: str, refusal: Refusal) -> Exception:
    if refusal.is_transient:
        return RequestFailed(where, str(refusal), refusal.wait)
    if refusal.status in (404, 410):
        return NotFound(*missing(where).args)
    if refusal.status in (409, 412):
        return Conflict(f"{where}: another writer was first")
    if refusal.status == 416:
        return BeyondTheEnd(*changed(where).args)
    if refusal.status in (401, 403):
        return Denied(f"{where}: access is denied ({refusal}). Check the credentials, or pass storage_options.")
    return Unreachable(f"{where}: the server's reply is unusable ({refusal}). Check the address and storage_options.")
