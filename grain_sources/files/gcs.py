"""A client for Google Cloud Storage's JSON API. gcsfs only finds the credentials and the endpoint."""

from __future__ import annotations

import functools
import itertools
import json
import ssl
import threading
import urllib.parse
import uuid
from typing import IO, Any

from viewgrain.grain_sources.files.clients import Address, Client, Facts, Page, require_credentials
from viewgrain.grain_sources.files.http import Http, Reply, refused

_BLOCK_BYTES = 2**20


def _object(address: Address) -> str:
    bucket, _, key = address.text.partition("/")
    return f"b/{bucket}/o/{urllib.parse.quote(key, safe='')}"


class Gcs(Client):
    def __init__(self, timeout: float, **options: Any) -> None:
        from gcsfs.core import GCSFileSystem

        self._connect = functools.partial(GCSFileSystem, **options | {"skip_instance_cache": True})
        self._fs, self._http = self._connect(), Http(timeout, ssl.create_default_context)
        self._lock = threading.Lock()

    def _send(
        self, method: str, address: Address, path: str, query: dict[str, Any], headers: dict[str, str], body: Any = None
    ) -> Any:
        with self._lock:
            if self._fs.credentials.method == "anon" and "credentials" in address.learned:
                self._fs = self._connect()
        require_credentials(address, self._fs.credentials.method != "anon")
        self._fs.credentials.apply(headers := dict(headers))
        if payer := self._fs.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else self._fs.project
        given = urllib.parse.urlencode({k: v for k, v in query.items() if v}, quote_via=urllib.parse.quote)
        base = self._fs.base if body is None else self._fs.base.removesuffix("storage/v1/") + "upload/storage/v1/"
        response = self._http.send(method, f"{base}{path}?{given}", headers, body)
        if response.status >= 300:
            raise refused(response.status, response.headers, response)
        return response

    def get(self, address: Address, headers: dict[str, str]) -> Reply:
        response = self._send("GET", address, _object(address), {"alt": "media"}, headers)
        return Reply(response.status, response.headers, response, "x-goog-generation")

    def page(self, prefix: Address, whole_tree: bool, token: str | None) -> Page:
        bucket, _, start = prefix.text.partition("/")
        query = {"prefix": start, "delimiter": None if whole_tree else "/", "pageToken": token}
        query["fields"] = "items(name,size,generation),prefixes,nextPageToken"
        reply = self._send("GET", prefix, f"b/{bucket}/o", query, {}).json()
        return Page(
            {o["name"][len(start) :]: Facts(int(o["size"]), o["generation"]) for o in reply.get("items", ())},
            [folder[len(start) :] for folder in reply.get("prefixes", ())],
            reply.get("nextPageToken"),
        )

    def put(self, address: Address, content: IO[bytes], size: int, version: str | None) -> str:
        (bucket, _, key), boundary = address.text.partition("/"), uuid.uuid4().hex
        before = (
            f"--{boundary}\nContent-Type: application/json; charset=UTF-8\n\n{json.dumps({'name': key})}\n"
            f"--{boundary}\nContent-Type: application/octet-stream\n\n"
        ).encode()
        after = f"\n--{boundary}--".encode()
        headers = {
            "Content-Type": f'multipart/related; boundary="{boundary}"',
            "Content-Length": str(len(before) + size + len(after)),
        }
        body = itertools.chain([before], iter(lambda: content.read(_BLOCK_BYTES), b""), [after])
        query = {"uploadType": "multipart", "ifGenerationMatch": None if version is None else version or "0"}
        return str(self._send("POST", address, f"b/{bucket}/o", query, headers, body).json()["generation"])

    def copy(self, address: Address, target: Address, size: int) -> None:
        path, reply = f"{_object(address)}/rewriteTo/{_object(target)}", dict[str, Any]()
        while not reply.get("done"):
            reply = self._send("POST", address, path, {"rewriteToken": reply.get("rewriteToken")}, {}).json()

    def remove(self, address: Address) -> None:
        self._send("DELETE", address, _object(address), {}, {}).read()
