"""How a URL is reached: its options, its client, and the error that each failed request becomes."""

from __future__ import annotations

import os
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import clouds, throttle
from viewgrain.grain_sources.files.buckets import Bucket
from viewgrain.grain_sources.files.clients import Address, Failure, Refusal
from viewgrain.grain_sources.files.file import Changed, changed, missing
from viewgrain.grain_sources.files.retries import Denied, RequestFailed, Unreachable, retrying
from viewgrain.grain_sources.files.web import Web

T = TypeVar("T")
Client = Bucket | Web

_TIMEOUT_SECONDS = 20.0
SCHEMES = clouds.OPTIONS | dict.fromkeys(("http", "https"), ("headers", "ca_certs"))
"""The options that each scheme takes, besides `timeout`."""
_ALIASES = {"s3": ("s3a",), "gs": ("gcs",), "az": ("abfs",)}  # Other names in fsspec's configuration.
_THROTTLED = (429, 503)

# By process, since a fork must neither use nor close its parent's connections.
_clients: dict[tuple[int, str, str], Client] = {}
_locks: dict[int, threading.Lock] = {}


class NotFound(DataError):
    """The server replied 404 or 410."""


class Conflict(Unreachable):
    """The server replied 409 or 412: the condition of a write does not hold."""


class BeyondTheEnd(Changed):
    """The server replied 416: the requested range starts past the end of the object."""


def _flat(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def checked(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with their defaults, which fsspec's configuration may set. Raises for one that is unknown."""
    import fsspec.config

    known = ("timeout", *SCHEMES[scheme])
    options = {name: value for name, value in given.items() if value is not None}
    if unknown := [name for name, _ in _flat(options) if name not in known and name.partition(".")[0] not in known]:
        raise TypeError(
            f"{scheme}:// does not take {', '.join(unknown)} in storage_options. Leave it out, and set what it did "
            f"in the environment (such as https_proxy), in the cloud's own settings, or with: {', '.join(known)}."
        )
    tops = {name.partition(".")[0] for name in known}
    sections = (fsspec.config.conf.get(protocol, {}) for protocol in (*_ALIASES.get(scheme, ()), scheme))
    defaults = {name: value for section in sections for name, value in section.items() if name in tops}
    return {"timeout": _TIMEOUT_SECONDS} | defaults | options


class Access:
    """The parts of a URL that may be secret (login, query and storage options), kept apart from its text."""

    def __init__(self, scheme: str, options: dict[str, Any], login: str, query: str) -> None:
        self.scheme, self.options, self.login, self.query = scheme, options, login, query
        self.learned: dict[str, Any] = {}
        self._identity = repr((scheme, options))

    @property
    def server(self) -> tuple[Any, ...]:
        """The options that tell apart buckets of one name."""
        options = self.options | self.options.get("client_kwargs", {})
        return options.get("endpoint_url"), options.get("account_name")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"learned": dict(self.learned)}  # Another thread may add to it.

    def _client(self, host: str, outdated: Client | None = None) -> Client:
        """Returns the client that this process shares for this host and these options, unless it is `outdated`."""
        key = os.getpid(), host, self._identity
        with _locks.setdefault(key[0], threading.Lock()):
            if _clients.get(key, outdated) is outdated:
                is_bucket = self.scheme in clouds.OPTIONS
                try:
                    _clients[key] = (
                        Bucket(self.scheme, host, self.options, self.learned) if is_bucket else Web(self.options)
                    )
                except ImportError as error:
                    needs = f"{self.scheme}:// needs {error.name}"
                    raise ImportError(f"{needs}. Install viewgrain's extra `buckets`.") from None
            return _clients[key]

    def attempt(self, url: str, request: Callable[[Any], T]) -> T:
        """Returns `request(client)`, within the limit on requests in flight, and retrying transient failures."""
        return retrying(lambda: self._once(url, url.split("/", 3)[2], request))

    def _once(self, url: str, host: str, request: Callable[[Any], T]) -> T:
        client, gate, status = self._client(host), throttle.gate(os.getpid(), host), 0
        gate.enter()
        try:
            result = self._signed(client, host, request) if isinstance(client, Bucket) else request(client)
            status = 200
            return result
        except (DataError, Unreachable, TypeError):
            raise
        except Refusal as refusal:
            status, failure = refusal.status, self._error_for(url, refusal, gate)
        except Exception as error:  # The libraries share no base class.
            if isinstance(error, OSError) and error.errno:  # A local error, such as a full disk.
                raise
            cause = self._without_secrets(str(error)) if isinstance(error, Failure) else type(error).__name__
            failure = RequestFailed(url, cause)
        finally:
            gate.leave(served=status == 200, throttled=status in _THROTTLED)
        if isinstance(failure, RequestFailed) and isinstance(client, Bucket) and gate.should_ask_for_a_pause():
            failure.wait = self._asked_pause(client.own_address, url)
        raise failure

    def _asked_pause(self, bucket: str | None, url: str) -> float:
        """Returns the pause that a server of the user's choice names to an unsigned request. obstore hides headers."""
        try:
            if bucket:
                key = urllib.parse.quote("".join(url.split("/", 3)[3:]), errors="surrogateescape")
                Web(self.options).get(Address(f"{bucket}/{key}", {}), (0, 1))
        except Exception as error:  # noqa: BLE001 (Without an answer, the usual waits apply.)
            return error.wait if isinstance(error, Refusal) else 0.0
        return 0.0

    def _signed(self, bucket: Any, host: str, request: Callable[[Any], T], may_renew: bool = True) -> T:
        """Sends a request to a bucket, and once more from a new client if the token or the region was refused."""
        if bucket.is_signed:
            self.learned["is_signed"] = True
        elif "is_signed" in self.learned:
            # Metadata servers fail when many workers ask at once, and a worker must not go on anonymously.
            self._client(host, bucket)
            raise Failure("the credentials that vg.open found are missing in this process")
        try:
            return request(bucket)
        except Refusal as refusal:
            if not (may_renew and bucket.is_outdated(refusal, self.learned)):
                raise
        return self._signed(self._client(host, bucket), host, request, may_renew=False)

    def _error_for(self, where: str, refusal: Refusal, gate: throttle.Gate) -> Exception:
        status, cause = refusal.status, self._without_secrets(str(refusal))
        if status >= 500 or status in (408, 429) or refusal.code in ("RequestTimeout", "ExpiredToken"):
            return RequestFailed(where, cause, refusal.wait, gate if status in _THROTTLED else None)
        if status in (404, 410):
            return NotFound(*missing(where).args)
        if status in (409, 412):
            return Conflict(f"{where}: the object's state does not allow this request ({cause}).")
        if status == 416:
            return BeyondTheEnd(*changed(where).args)
        if status in (401, 403):
            return Denied(f"{where}: access is denied ({cause}). Check the credentials, or pass storage_options.")
        return Unreachable(f"{where}: the server's reply is unusable ({cause}). Check the address and storage_options.")

    def _without_secrets(self, text: str) -> str:
        """Removes what a server may echo: any query, and each long word of the login and the options."""
        given = " ".join([self.login, self.query, *(str(value) for _, value in _flat(self.options))])
        for word in re.findall(r"[^\s&=:;?@]{6,}", f"{given} {urllib.parse.unquote(given)}"):
            text = text.replace(word, "...")
        return re.sub(r"\?\S+", "", text)
