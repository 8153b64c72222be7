"""A client for web servers. obstore's gives neither index pages, nor a redirect's target, nor a reply's headers."""

from __future__ import annotations

import base64
import collections
import contextlib
import email.utils
import functools
import html
import http.client
import re
import ssl
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any

from viewgrain.grain_sources.files.clients import BLOCK_BYTES, Address, Entries, Failure, Refusal, Reply, inflated
from viewgrain.grain_sources.files.retries import Unreachable

_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(["'])(.*?)\1""", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_STATUS_LINE = re.compile(rb"HTTP/1\.(\d) +(\d{3})\s")
_MOST_HOPS, _MOST_HEADERS, _MOST_REDIRECTS_KEPT = 8, 1000, 4096
_IDLE_SECONDS = 4.0  # Servers commonly close an idle connection after five.


class Web:
    """An HTTP(S) client. It reuses a redirect's target until that fails, since Hugging Face rate-limits redirects."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._timeout, self._headers = options["timeout"], dict(options.get("headers", {}))
        self._tls = functools.cache(lambda: ssl.create_default_context(cafile=options.get("ca_certs")))
        self._origins: dict[str, _Origin] = {}
        self._renewing = threading.Lock()

    def get(self, address: Address, span: tuple[int, int] | None = None) -> Reply:
        """Fetches a file, or the bytes from one offset up to another."""
        return self.request(address, {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})

    def request(self, address: Address, headers: dict[str, str]) -> Reply:
        redirects = address.learned  # Maps a URL to its target, or to "" once the target has failed.
        if target := redirects.get(address.text):
            try:
                return self._follow(address, target, headers)
            except Exception as error:
                if isinstance(error, Refusal) and error.status == 429:
                    raise
                if redirects.get(address.text) == target:
                    redirects[address.text] = ""
                if not isinstance(error, Refusal) or error.status >= 500:
                    raise
        if address.text in redirects:
            with self._renewing:  # One thread renews the redirect while the others wait.
                if not redirects.get(address.text):
                    return self._follow(address, address.text, headers)
        return self._follow(address, redirects.get(address.text) or address.text, headers)

    def _follow(self, address: Address, target: str, headers: dict[str, str]) -> Reply:
        scheme, _, place, *_ = address.text.split("/", 3)
        login, _, host = place.rpartition("@")
        home, first = f"{scheme}//{host}", address.text.replace(place, host, 1)
        target = first if target == address.text else target
        private = self._headers | ({"Authorization": _basic_login(login)} if login else {})
        for _ in range(_MOST_HOPS):
            parts = urllib.parse.urlsplit(target)
            name = f"{parts.scheme}://{parts.netloc}"
            origin = self._origins.get(name) or self._origins.setdefault(name, _Origin(name, self._timeout, self._tls))
            # The user's headers may hold secrets, so they are never sent to another host.
            status, given, body = origin.send(
                target[len(name) :] or "/", headers | private if name == home else headers
            )
            if status not in (301, 302, 303, 307, 308) or "location" not in given:
                break
            next(body, None), next(body, None)  # Reading a short body to its end frees the connection.
            location = urllib.parse.quote(given["location"].partition("#")[0], "%/:?@!$&'()*+,;=[]", "latin-1")
            target = urllib.parse.urljoin(target, location)
        reply = _reply(status, given, body)
        if target != first:
            if len(address.learned) > _MOST_REDIRECTS_KEPT:
                address.learned.clear()
            address.learned[address.text] = target
        else:
            address.learned.pop(address.text, None)
        return reply

    def entries(self, folder: Address, whole_tree: bool) -> Entries:
        """Lists a folder from the links on its HTML index page that lead one level down."""
        reply = self.get(folder)
        text = b"".join(reply.blocks).decode(errors="surrogateescape") if reply.is_page else ""
        base, names = urllib.parse.urlsplit(folder.text), set()
        for _, link in _LINK.findall(text):
            target = urllib.parse.urlsplit(urllib.parse.urljoin(folder.text, html.unescape(link)))
            path, top = (urllib.parse.unquote(each.path, errors="surrogateescape") for each in (target, base))
            if target.hostname == base.hostname and path.startswith(top):
                names.add(path.removeprefix(top))
        return {name: None for name in names if name.rstrip("/") and "/" not in name[:-1]}


def _reply(status: int, headers: dict[str, str], body: Iterator[bytes]) -> Reply:
    length = int(headers["content-length"]) if "content-length" in headers else None
    start, size, is_page = 0, length, headers.get("content-type", "").startswith("text/html")
    if status == 206 and (span := _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))):
        start, size = int(span[1]), int(span[2])
    elif status != 200:
        text, _ = next(body, b"").decode(errors="replace"), next(body, None)
        raise Refusal(status, text, _pause(headers))
    elif length is None and not is_page and "chunked" not in headers.get("transfer-encoding", ""):
        raise Refusal(status, "it gives no length, so truncation would not show")
    is_gzipped = headers.get("x-goog-stored-content-encoding") == "gzip"
    body = inflated(body) if is_gzipped and headers.get("content-encoding") == "gzip" else body
    version = headers.get("etag") or headers.get("last-modified", "")
    return Reply(body, start, length, size, version, is_gzipped, is_page, headers)


def _pause(headers: Mapping[str, str]) -> float:
    """Returns the seconds that `Retry-After` asks for, or else until the quotas that `RateLimit` shows spent renew."""
    with contextlib.suppress(ValueError):
        wait = headers.get("retry-after", "")
        return float(wait) if wait.isdigit() else email.utils.parsedate_to_datetime(wait).timestamp() - time.time()
    quotas = (dict(re.findall(r";\s*(\w+)=(\d+)", each)) for each in headers.get("ratelimit", "").split(","))
    return max((float(quota.get("t", 0)) for quota in quotas if quota.get("r") == "0"), default=0.0)


class _Response(http.client.HTTPResponse):
    """Keeps its headers in a dict, by lower-case name. The usual email parser takes a third of a request's CPU time."""

    fields: dict[str, str]

    def begin(self) -> None:
        while True:
            if not (first := _STATUS_LINE.match(self.fp.readline(2**16))):
                raise http.client.RemoteDisconnected("no status line")
            self.status, self.fields = int(first[2]), {}
            while (line := self.fp.readline(2**16)) not in (b"\r\n", b"\n"):
                if not line or len(self.fields) > _MOST_HEADERS:
                    raise http.client.HTTPException
                name, _, value = line.decode("latin-1").partition(":")
                self.fields[name.lower()] = value.strip()
            if self.status >= 200:  # Interim replies, such as early hints, are skipped.
                break
        self.chunked, self.chunk_left = "chunked" in self.fields.get("transfer-encoding", "").lower(), None
        length = self.fields.get("content-length")
        self.length = None if self.chunked or length is None else int(length)
        is_open_ended = self.length is None and not self.chunked
        self.will_close = is_open_ended or first[1] == b"0" or "close" in self.fields.get("connection", "").lower()


class _Origin:
    """The connections to one server, through the environment's proxy. urllib3 would double a request's CPU time."""

    def __init__(self, origin: str, timeout: float, tls: Any) -> None:
        scheme, _, self._host = origin.partition("://")
        proxy = None if urllib.request.proxy_bypass(self._host) else urllib.request.getproxies().get(scheme)
        if proxy and "://" in proxy and not proxy.startswith("http://"):
            raise Unreachable(f"{origin}: its proxy is not a plain HTTP one. Give {scheme}_proxy an http:// address.")
        login, _, place = (proxy or "").removeprefix("http://").rstrip("/").rpartition("@")
        self._proxy = place if re.search(r":\d+$|^$", place) else f"{place}:80"
        self._login = {"Proxy-Authorization": _basic_login(login)} if login else {}
        self._timeout, self._tls = timeout, tls if scheme == "https" else None
        self._idle: collections.deque[tuple[float, http.client.HTTPConnection]] = collections.deque()

    def _connection(self) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while True:
                used, connection = self._idle.pop()
                if time.monotonic() < used + _IDLE_SECONDS:
                    return connection
                connection.close()
        if not self._tls:
            return http.client.HTTPConnection(self._proxy or self._host, timeout=self._timeout)
        connection = http.client.HTTPSConnection(self._proxy or self._host, timeout=self._timeout, context=self._tls())
        if self._proxy:
            connection.set_tunnel(self._host, headers=self._login)
        return connection

    def send(self, path: str, headers: dict[str, str]) -> tuple[int, dict[str, str], Iterator[bytes]]:
        """Sends a GET, and returns the status, the headers by lower-case name, and the body."""
        if self._proxy and not self._tls:
            path, headers = f"http://{self._host}{path}", headers | self._login
        exchange = self._exchange(path, {"User-Agent": "viewgrain"} | headers)
        response = next(exchange)
        return response.status, response.fields, exchange

    def _exchange(self, path: str, headers: dict[str, str]) -> Iterator[Any]:
        """Yields the response, and then its body. The connection is kept only if the body is read to its end."""
        connection = self._connection()
        try:
            connection.request("GET", path, headers=headers)
            connection.response_class = _Response
            with connection.getresponse() as response:
                yield response
                yield from iter(lambda: response.read(BLOCK_BYTES), b"")
                if response.length:
                    raise EOFError
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise Failure(type(error).__name__) from None
            raise
        self._idle.append((time.monotonic(), connection))


def _basic_login(login: str) -> str:
    """Returns the Basic authorization header for `user:password`, percent-encoded as in a URL."""
    return f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
