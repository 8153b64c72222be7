"""One request to a web server, S3 or GCS.

fsspec's s3fs and gcsfs find the credentials and endpoints, and write. Reads are plain requests in the caller's
thread: fsspec's own hide the reply's range and version, wait seconds before a second try, and all pass through
one event loop, which starves for the GIL while pictures are decoded.
"""

from __future__ import annotations

import asyncio
import base64
import html
import json
import os
import re
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_TIMEOUT_SECONDS = 20.0
_CONNECTIONS = 128
_SIGNER_SECONDS = 60  # botocore renews credentials minutes before they expire.
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(["'])(.*?)\1""", re.IGNORECASE)


class Refusal(Exception):
    """A reply with an error status."""

    def __init__(self, status: int, code: str = "") -> None:
        super().__init__(f"HTTP {status} {code}".strip())
        self.status, self.code = status, code


class Facts(NamedTuple):
    size: int
    version: str
    """Changes with the content. Empty if the server does not say."""


class Head(NamedTuple):
    """What a reply says of itself. Its body is the object from `start` on."""

    start: int
    size: int | None
    version: str
    length: int | None
    is_page: bool = False


class Page(NamedTuple):
    """Part of a listing, by names below the folder. A folder's name ends in `/`."""

    files: dict[str, Facts | None]
    folders: list[str]
    next: str | None = None


Check = Callable[[Head], bool]
"""Sees a reply before its body is fetched, and says whether that is wanted."""


def _head(status: int, headers: Mapping[str, str], version: str, is_page: bool = False) -> Head:
    length = int(headers["content-length"]) if "content-length" in headers else None
    if status == 200:
        if length is None and not is_page and "chunked" not in headers.get("transfer-encoding", ""):
            raise Refusal(status, "with no length, so a cut would not show")
        return Head(0, length, version, length, is_page)
    if status != 206 or not (span := _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))):
        raise Refusal(status)
    return Head(int(span[1]), int(span[2]), version, length, is_page)


class Client:
    """`where` is a whole address for a web server, and `bucket/key` for the others."""

    lists_trees = True
    fs: Any

    def get(self, where: str, headers: dict[str, str], check: Check) -> bytes:
        raise NotImplementedError

    def page(self, where: str, whole_tree: bool, token: str | None) -> Page:
        raise NotImplementedError


class _Web(Client):
    lists_trees = False

    def __init__(self, timeout: float, headers: Mapping[str, str] | None = None, ca_certs: str | None = None) -> None:
        import urllib3

        self._headers = {"Accept-Encoding": "identity", **(headers or {})}
        # Our caller tries again. The user's headers may hold keys, which are not for another host.
        private = ["Authorization", "Cookie", "X-Amz-Security-Token", *(headers or ())]
        retries = urllib3.Retry(
            None, connect=False, read=False, other=0, redirect=8, remove_headers_on_redirect=private
        )
        self._retries = retries.new(respect_retry_after_header=False)
        self._settings: dict[str, Any] = {"maxsize": _CONNECTIONS, "timeout": timeout, "ca_certs": ca_certs}
        self._pools: dict[tuple[str, str], Any] = {}

    def _pool(self, scheme: str, host: str) -> Any:
        import urllib3

        if (scheme, host) not in self._pools:
            proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
            pool = urllib3.ProxyManager(proxy, **self._settings) if proxy else urllib3.PoolManager(**self._settings)
            self._pools.setdefault((scheme, host), pool)
        return self._pools[scheme, host]

    def get(self, where: str, headers: dict[str, str], check: Check, version_header: str = "") -> bytes:
        """A bucket has a `version_header`, and no pages."""
        scheme, _, place, *rest = where.split("/", 3)
        login, _, host = place.rpartition("@")
        if login:
            headers = headers | {
                "Authorization": f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
            }
        reply = self._pool(scheme[:-1], host).urlopen(
            "GET",
            "/".join([scheme, "", host, *rest]),
            headers=self._headers | headers,
            retries=self._retries,
            preload_content=False,
            decode_content=False,
        )
        try:
            said = reply.headers
            if reply.status >= 400:
                reply.drain_conn()
                raise Refusal(reply.status)
            if version_header:
                head = _head(reply.status, said, said.get(version_header, "").strip('"'))
            else:
                version = said.get("etag") or said.get("last-modified", "")
                head = _head(reply.status, said, version, said.get("content-type", "").startswith("text/html"))
            return bytes(reply.read(decode_content=False)) if check(head) else b""
        finally:  # A connection whose reply was read to its end is already back in the pool.
            reply.close()
            reply.release_conn()

    def page(self, where: str, whole_tree: bool, token: str | None) -> Page:
        """The links of an index page that lead one level down."""
        text = self.get(where, {}, lambda head: head.is_page).decode(errors="surrogateescape")
        folder, names = urllib.parse.urlsplit(where), set()
        for _, link in _LINK.findall(text):
            target = urllib.parse.urlsplit(urllib.parse.urljoin(where, html.unescape(link)))
            path, top = (urllib.parse.unquote(each.path, errors="surrogateescape") for each in (target, folder))
            if target.hostname == folder.hostname and path.startswith(top):
                names.add(path.removeprefix(top))
        names = {name for name in names if name.rstrip("/") and "/" not in name[:-1]}
        return Page({name: None for name in names if name[-1] != "/"}, [name for name in names if name[-1] == "/"])


class _Gcs(Client):
    def __init__(self, timeout: float, **options: Any) -> None:
        from gcsfs.core import GCSFileSystem

        self.fs = GCSFileSystem(skip_instance_cache=True, use_listings_cache=False, **options)
        self._web = _Web(timeout)

    def _get(self, path: str, query: dict[str, Any], headers: dict[str, str], check: Check) -> bytes:
        self.fs.credentials.apply(headers := dict(headers))
        if payer := self.fs.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else self.fs.project
        given = urllib.parse.urlencode({k: v for k, v in query.items() if v}, quote_via=urllib.parse.quote)
        return self._web.get(f"{self.fs.base}b/{path}?{given}", headers, check, "x-goog-generation")

    def get(self, where: str, headers: dict[str, str], check: Check) -> bytes:
        bucket, _, key = where.partition("/")
        return self._get(f"{bucket}/o/{urllib.parse.quote(key, safe='')}", {"alt": "media"}, headers, check)

    def page(self, where: str, whole_tree: bool, token: str | None) -> Page:
        bucket, _, prefix = where.partition("/")
        query = {"prefix": prefix, "delimiter": None if whole_tree else "/", "pageToken": token}
        query["fields"] = "items(name,size,generation),prefixes,nextPageToken"
        reply = json.loads(self._get(f"{bucket}/o", query, {}, lambda _: True))
        return Page(
            {o["name"][len(prefix) :]: Facts(int(o["size"]), o["generation"]) for o in reply.get("items", ())},
            [folder[len(prefix) :] for folder in reply.get("prefixes", ())],
            reply.get("nextPageToken"),
        )


class _Signer(NamedTuple):
    start: str
    """Of the addresses in a bucket."""
    auth: Any
    ends: float


class _S3(Client):
    def __init__(self, timeout: float, **options: Any) -> None:
        from s3fs import S3FileSystem

        settings: dict[str, Any] = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "max_pool_connections": _CONNECTIONS,
        }
        settings |= {"retries": {"total_max_attempts": 1}, **options.pop("config_kwargs", {})}
        self.fs = S3FileSystem(config_kwargs=settings, skip_instance_cache=True, use_listings_cache=False, **options)
        self._s3 = self._run(self.fs.set_session())
        self._web = _Web(timeout)
        self._signers: dict[str, _Signer] = {}
        self._has_own_route = bool(settings.get("proxies") or self.fs.client_kwargs.get("verify") is not None)
        self._needing_botocore: set[str] = set()

    def _run(self, request: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(request, self.fs.loop).result()

    async def _signer(self, bucket: str) -> _Signer:
        from botocore.auth import S3SigV4Auth

        example = await self._s3.generate_presigned_url("get_object", Params={"Bucket": bucket, "Key": "_"})
        auth, credentials = None, self._s3._get_credentials()
        if credentials is not None:
            auth = S3SigV4Auth(await credentials.get_frozen_credentials(), "s3", self._s3.meta.region_name)
        return _Signer(example.partition("?")[0].removesuffix("_"), auth, time.monotonic() + _SIGNER_SECONDS)

    def _get_plainly(self, bucket: str, key: str, headers: dict[str, str], check: Check) -> bytes:
        from botocore.awsrequest import AWSRequest

        signer = self._signers.get(bucket)
        if signer is None or signer.ends < time.monotonic():
            signer = self._signers[bucket] = self._run(self._signer(bucket))
        request = AWSRequest("GET", signer.start + urllib.parse.quote(key), headers)
        if signer.auth:
            signer.auth.add_auth(request)
        return self._web.get(request.url, dict(request.headers), check, "etag")

    def get(self, where: str, headers: dict[str, str], check: Check) -> bytes:
        """botocore's client spends as long on a request as a photo takes to decode. So it only signs, unless the
        bucket turns out to need more: another region, a payer, or a certificate.
        """
        from urllib3.exceptions import MaxRetryError, SSLError

        bucket, _, key = where.partition("/")
        if not (self._has_own_route or bucket in self._needing_botocore):
            try:
                return self._get_plainly(bucket, key, headers, check)
            except (Refusal, MaxRetryError, SSLError) as error:
                cause = getattr(error, "reason", error)
                if not (isinstance(cause, SSLError) or (isinstance(cause, Refusal) and cause.status <= 403)):
                    raise
        data = self._get_by_botocore(bucket, key, headers, check)
        self._needing_botocore.add(bucket)
        return data

    async def _call(self, method: Any, **arguments: Any) -> Any:
        from botocore.exceptions import ClientError

        try:
            return await method(**arguments, **self.fs.req_kw)
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            code = str(error.response.get("Error", {}).get("Code"))
            raise Refusal(status, code if code.isalpha() else "") from None

    def _get_by_botocore(self, bucket: str, key: str, headers: dict[str, str], check: Check) -> bytes:
        async def request() -> bytes:
            reply = await self._call(self._s3.get_object, Bucket=bucket, Key=key, **headers)
            async with reply["Body"]:
                status, said = (reply["ResponseMetadata"][name] for name in ("HTTPStatusCode", "HTTPHeaders"))
                wanted = check(_head(status, said, said.get("etag", "").strip('"')))
                return bytes(await reply["Body"].read()) if wanted else b""

        return self._run(request())

    def page(self, where: str, whole_tree: bool, token: str | None) -> Page:
        bucket, _, prefix = where.partition("/")
        query = ({} if whole_tree else {"Delimiter": "/"}) | ({"ContinuationToken": token} if token else {})
        reply = self._run(self._call(self._s3.list_objects_v2, Bucket=bucket, Prefix=prefix, **query))
        return Page(
            {o["Key"][len(prefix) :]: Facts(o["Size"], o["ETag"].strip('"')) for o in reply.get("Contents", ())},
            [folder["Prefix"][len(prefix) :] for folder in reply.get("CommonPrefixes", ())],
            reply["NextContinuationToken"] if reply["IsTruncated"] else None,
        )


KINDS: dict[str, Callable[..., Client]] = {"http": _Web, "https": _Web, "gs": _Gcs, "s3": _S3}

_clients: dict[tuple[int, str, str], Client] = {}
_lock = threading.Lock()


def client(scheme: str, options: Mapping[str, Any]) -> Client:
    """One for each process and set of options."""
    key = os.getpid(), scheme, repr(options)
    with _lock:
        if key not in _clients:
            try:
                _clients[key] = KINDS[scheme](**{"timeout": _TIMEOUT_SECONDS, **options})
            except ImportError as error:
                raise ImportError(f"{scheme}:// needs {error.name}. Install viewgrain's extra `buckets`.") from None
        return _clients[key]
