"""The interface of a storage client, and the client for plain web servers."""

from __future__ import annotations

import html
import re
import ssl
import threading
import urllib.parse
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from viewgrain.grain_sources.files.http import Http, Refusal, Reply, basic_login

_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(["'])(.*?)\1""", re.IGNORECASE)
_MOST_HOPS, _MOST_REDIRECTS_KEPT = 8, 4096


class Address(NamedTuple):
    text: str
    """The full URL for a web server, or `bucket/key` for a bucket."""
    learned: dict[str, Any]
    """Redirect targets and the use of credentials, from earlier requests for this dataset. Workers inherit it."""


class Facts(NamedTuple):
    """An object's size and version. If `is_gzipped`, GCS stores it gzipped, and `size` is that of the content."""

    size: int
    version: str
    is_gzipped: bool = False


class Page(NamedTuple):
    """One page of a listing, with names relative to the listed prefix. A folder's name ends in `/`."""

    files: dict[str, Facts | None]
    folders: list[str]
    next: str | None = None


class Client:
    """Sends requests to one kind of server, without retries. Only bucket clients implement the writing methods."""

    def get(self, address: Address, headers: dict[str, str]) -> Reply:
        raise NotImplementedError

    def page(self, prefix: Address, whole_tree: bool, token: str | None) -> Page:
        raise NotImplementedError

    def put(self, address: Address, content: IO[bytes], size: int, version: str | None) -> str:
        """Writes an object if it has `version`, where "" means that it is absent. Returns its new version."""
        raise NotImplementedError

    def copy(self, address: Address, target: Address, size: int) -> None:
        raise NotImplementedError

    def remove(self, address: Address) -> None:
        raise NotImplementedError


class CredentialsNotFound(Exception):
    """Credentials that were found when the dataset was opened are missing in this process.

    The request is retried, since metadata servers fail when many workers ask at once.
    """


def require_credentials(address: Address, has_them: bool) -> None:
    """Records that the dataset is read with credentials, or raises if it was and this client has none."""
    if has_them:
        address.learned["credentials"] = True
    elif "credentials" in address.learned:
        raise CredentialsNotFound


class Web(Client):
    """An HTTP(S) client. It reuses a redirect's target until that fails, since Hugging Face rate-limits redirects."""

    def __init__(self, timeout: float, headers: Mapping[str, str] | None = None, ca_certs: str | None = None) -> None:
        self._http = Http(timeout, lambda: ssl.create_default_context(cafile=ca_certs))
        self._headers, self._renewing = dict(headers or {}), threading.Lock()

    def get(self, address: Address, headers: dict[str, str]) -> Reply:
        redirects = address.learned  # Maps a URL to its target, or to "" once the target has failed.
        if target := redirects.get(address.text):
            try:
                return self._follow(address, target, headers)
            except Exception as error:
                if redirects.get(address.text) == target:
                    redirects[address.text] = ""
                if not isinstance(error, Refusal) or error.is_transient:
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
        private = self._headers | ({"Authorization": basic_login(login)} if login else {})
        for _ in range(_MOST_HOPS):
            # The user's headers may hold secrets, so they are never sent to another host.
            response = self._http.send(
                "GET", target, headers | private if f"{target}/".startswith(f"{home}/") else headers
            )
            if not (location := response.get_redirect_location()):
                break
            response.drain_conn()
            target = urllib.parse.urljoin(target, location)
        reply = Reply(response.status, response.headers, response)
        if target != first:
            if len(address.learned) > _MOST_REDIRECTS_KEPT:
                address.learned.clear()
            address.learned[address.text] = target
        else:
            address.learned.pop(address.text, None)
        return reply

    def page(self, prefix: Address, whole_tree: bool, token: str | None) -> Page:
        """Lists a folder from the links on its HTML index page that lead one level down."""
        with self.get(prefix, {}) as reply:
            text = reply.read().decode(errors="surrogateescape") if reply.is_page else ""
        folder, names = urllib.parse.urlsplit(prefix.text), set()
        for _, link in _LINK.findall(text):
            target = urllib.parse.urlsplit(urllib.parse.urljoin(prefix.text, html.unescape(link)))
            path, top = (urllib.parse.unquote(each.path, errors="surrogateescape") for each in (target, folder))
            if target.hostname == folder.hostname and path.startswith(top):
                names.add(path.removeprefix(top))
        names = {name for name in names if name.rstrip("/") and "/" not in name[:-1]}
        return Page({name: None for name in names if name[-1] != "/"}, [name for name in names if name[-1] == "/"])
