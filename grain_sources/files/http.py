"""The HTTP layer under every client. A request runs in the caller's thread, with no retries and no redirects."""

from __future__ import annotations

import base64
import contextlib
import functools
import re
import ssl
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

_CONNECTIONS, _BLOCK_BYTES = 128, 2**20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_TRANSIENT_STATUSES, _TRANSIENT_CODES = (408, 429), ("RequestTimeout", "ExpiredToken")


class Refusal(Exception):
    """A reply with an error status."""

    def __init__(self, status: int, code: str = "", headers: Mapping[str, str] | None = None) -> None:
        super().__init__(f"HTTP {status} {code}".strip())
        self.status, self.wait = status, 0.0
        self.is_transient = status >= 500 or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
        if headers and (wait := headers.get("retry-after")):
            import urllib3

            with contextlib.suppress(urllib3.exceptions.InvalidHeader):
                self.wait = urllib3.Retry().parse_retry_after(wait)


class Reply:
    """A successful reply whose body is not yet read. The body holds the object's bytes from offset `start`.

    Attributes:
        size: The size of the whole object, if the reply gives it.
        version: A string that changes with the content. It is empty if the server gives none.
        is_page: Whether the body is an HTML page from a web server.
        is_gzipped: Whether GCS stores the object gzipped, in which case it serves no byte ranges of the content.
    """

    def __init__(self, status: int, headers: Mapping[str, str], body: Any, version_header: str = "") -> None:
        self.headers, self._body = headers, body
        self.length = int(headers["content-length"]) if "content-length" in headers else None
        self.start, self.size = 0, self.length
        self.is_page = not version_header and headers.get("content-type", "").startswith("text/html")
        self.is_gzipped = headers.get("x-goog-stored-content-encoding") == "gzip" or (
            version_header == "x-goog-generation" and headers.get("content-encoding") == "gzip"
        )
        self.version = headers.get("etag") or headers.get("last-modified", "")
        if version_header:
            self.version = headers.get(version_header, "").strip('"')
        if status == 206 and (span := _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))):
            self.start, self.size = int(span[1]), int(span[2])
        elif status != 200:
            raise refused(status, headers, body)
        elif self.length is None and not self.is_page and "chunked" not in headers.get("transfer-encoding", ""):
            body.close()
            raise Refusal(status, "with no length, so truncation would not show")

    def read(self) -> bytes:
        return bytes(self._body.read())

    def blocks(self) -> Iterator[bytes]:
        """Yields the body as it arrives, decompressed if `is_gzipped`."""
        return (
            self._body.stream(_BLOCK_BYTES, True)
            if self.is_gzipped
            else iter(lambda: self._body.read1(_BLOCK_BYTES), b"")
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._body.close()  # A connection whose reply was read to its end is already back in the pool.


def refused(status: int, headers: Mapping[str, str], body: Any) -> Refusal:
    with contextlib.closing(body):
        body.read(_BLOCK_BYTES)
    return Refusal(status, "", headers)


class Http:
    """Connection pools by host. `tls` builds the SSL context. `proxies`, by scheme, default to the environment's."""

    def __init__(
        self, timeout: float, tls: Callable[[], ssl.SSLContext], proxies: Mapping[str, str] | None = None
    ) -> None:
        self._timeout, self._tls, self._proxies = timeout, functools.cache(tls), proxies
        self._pools: dict[tuple[str, str], Any] = {}

    def _pool(self, scheme: str, host: str) -> Any:
        import urllib3

        settings: dict[str, Any] = {"maxsize": _CONNECTIONS, "timeout": self._timeout}
        if scheme == "https":
            settings |= {"ssl_context": self._tls(), "cert_reqs": self._tls().verify_mode}
        proxies = self._proxies or ({} if urllib.request.proxy_bypass(host) else urllib.request.getproxies())
        if not (proxy := proxies.get(scheme)):
            return urllib3.PoolManager(**settings)
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = {"Proxy-Authorization": basic_login(address.auth)} if address.auth else {}
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=login, **settings)

    def send(self, method: str, address: str, headers: Mapping[str, Any], body: Any = None) -> Any:
        """Sends one request, and returns urllib3's response whatever its status."""
        scheme, _, host, *_ = address.split("/", 3)
        key = scheme[:-1], host
        pool = self._pools.get(key) or self._pools.setdefault(key, self._pool(*key))
        return pool.urlopen(
            method,
            address,
            headers={"Accept-Encoding": "identity", **headers},
            body=body,
            chunked="Transfer-Encoding" in headers,
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
        )


def basic_login(login: str) -> str:
    """Returns the Basic authorization header for `user:password`, percent-encoded as in a URL."""
    return f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
