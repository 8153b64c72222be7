"""An object's address, and requests for it that are retried and whose replies are checked."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
import random
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import xxhash

from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import clients
from viewgrain.grain_sources.files.clients import Client, Facts, Head, Page, Refusal

T = TypeVar("T")

_BACK_OFF_SECONDS = (0.02, 0.05, 0.2, 0.5, 1.5, 4.0)
_PASSING_STATUSES = (408, 429)
_PASSING_CODES = ("RequestTimeout", "ExpiredToken")
_FOLDERS_AT_ONCE = 16
_DEEPEST = 64
_LONGEST_WAIT_SECONDS = 0.5  # A thread that waits for its turn may hold a lock that those with turns need.


class Unreachable(OSError):
    """The storage did not give a usable reply. That says nothing about the data."""


class Denied(Unreachable):
    pass


class _Missing(DataError):
    pass


@dataclass(eq=False)
class Access:
    """All that may be secret about an address."""

    scheme: str
    options: Mapping[str, Any] = field(repr=False)
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        _accesses.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self.scheme, self.options, self.login, self.query)


_accesses: weakref.WeakSet[Access] = weakref.WeakSet()


def in_use() -> bool:
    """Whether anything in this process has a URL."""
    return bool(_accesses)


class Url(str):
    """As text it is fit for messages: a password and a query are kept aside with the options.

    It remembers the version that it first met, also when pickled, and reads no other.
    """

    access: Access
    known: Facts | None = None
    _as_given = ""  # A signed address must keep its own escapes.

    @property
    def origin(self) -> str:
        return "/".join(self.split("/", 3)[:3])

    @property
    def is_web(self) -> bool:
        return self.access.scheme.startswith("http")

    def at(self, text: str, known: Facts | None = None) -> Url:
        """Another address on the same server."""
        url = Url(text)
        url.access, url.known, url._as_given = self.access, known, self._as_given if text == self else ""
        return url

    def child(self, name: str, known: Facts | None = None) -> Url:
        return self.at(f"{self}/{name}", known)

    def _where(self, ending: str = "") -> str:
        access, rest = self.access, self.partition("://")[2]
        if not self.is_web:
            return rest + ending
        host, slash, path = rest.partition("/")
        path = self._as_given or slash + urllib.parse.quote(path, errors="surrogateescape")
        return f"{access.scheme}://{access.login}{host}{path}{ending}{access.query}"

    def attempt(self, request: Callable[[Client], T]) -> T:
        """Outlasts passing failures. A library's own words are left out, since they may quote a signature."""
        client = clients.client(self.access.scheme, self.access.options)
        for seconds in (*_BACK_OFF_SECONDS, None):
            try:
                return request(client)
            except (DataError, Unreachable, TypeError):
                raise
            except Exception as error:  # noqa: BLE001 (Three client libraries, each with errors of its own.)
                cause = str(error) if isinstance(error, Refusal) else type(getattr(error, "reason", error)).__name__
                status, code = (error.status, error.code) if isinstance(error, Refusal) else (500, "")
                is_passing = status >= 500 or status in _PASSING_STATUSES or code in _PASSING_CODES
                is_denied = isinstance(error, PermissionError) or cause == "NoCredentialsError"
            if status in (404, 410):
                raise _Missing(self, "no such file or folder", "Check the path, or restore the file.")
            if status == 416:
                raise self._changed()
            if status in (401, 403) or is_denied:
                raise Denied(f"{self}: access is denied ({cause}). Check the credentials, or pass storage_options.")
            if not is_passing:
                raise Unreachable(f"{self}: the reply is of no use ({cause}). Check the address and storage_options.")
            if seconds is not None:
                time.sleep(seconds * random.uniform(0.5, 1.5))
        raise Unreachable(f"{self}: {len(_BACK_OFF_SECONDS) + 1} requests failed ({cause}). Check the connection.")

    def _changed(self) -> DataError:
        return DataError(self, "it has changed since it was opened", "Open the dataset again.")

    def look(self) -> Facts | None:
        """The object's size and version, or None if there is none."""
        if self.known is None and self != self.origin:
            seen = opening.facts if (opening := _session.get()) else {}
            key = self._where()
            if key not in seen:
                try:
                    seen[key] = self.attempt(self._look)
                except _Missing:
                    seen[key] = None
            self.known = seen[key]
        return self.known

    def _look(self, client: Client) -> Facts | None:
        heads: list[Head] = []

        def check(head: Head) -> bool:
            heads.append(head)
            return head.length == 1

        try:  # Not HEAD, which a signed address does not allow.
            client.get(self._where(), {"Range": "bytes=0-0"}, check)
        except Refusal as refusal:
            if refusal.status != 416:
                raise
            return Facts(0, "")
        if heads[0].is_page:
            return None
        if heads[0].size is None:
            raise self._without_ranges()
        return Facts(heads[0].size, heads[0].version)

    def _without_ranges(self) -> Unreachable:
        return Unreachable(f"{self}: the server does not send the byte range asked for. Download it, or use another.")

    @property
    def facts(self) -> Facts:
        facts = self.look()
        if facts is None:
            raise DataError(self, "no such file or folder", "Check the path, or restore the file.")
        return facts

    @property
    def stamp(self) -> str:
        """Changes whenever the content may have. A server that names no version matches nothing."""
        options = self.access.options
        server = options.get("endpoint_url"), options.get("client_kwargs", {}).get("endpoint_url")
        version = self.facts.version or self.__dict__.setdefault("_chance", random.SystemRandom().random())
        return xxhash.xxh3_128_hexdigest(ascii((server, self._where(), self.facts.size, version)).encode())

    def read(self, start: int, count: int) -> bytes:
        """Exactly these bytes, which must lie inside the object."""
        return self._fetch(start, count, self.facts.size, self.facts.version.__eq__) if count else b""

    def read_all(self, size: int | None = None, is_version: Callable[[str], bool] = bool) -> bytes:
        """In one request, with what a listing said of it."""
        return self._fetch(0, size, size, is_version)

    def _fetch(self, start: int, count: int | None, size: int | None, is_version: Callable[[str], bool]) -> bytes:
        headers = {} if count is None or count == size else {"Range": f"bytes={start}-{start + count - 1}"}

        def check(head: Head) -> bool:
            is_resized = None not in (size, head.size) and size != head.size
            if is_resized or (head.version and not is_version(head.version)):
                raise self._changed()
            if head.start != start or (headers and (head.size is None or (head.length or 0) > (count or 0))):
                raise self._without_ranges()
            if count is None and (head.size or 0) > MAX_MEMBER_BYTES:
                raise DataError(self, f"it is over the limit of {MAX_MEMBER_BYTES:,} bytes", "Remove it.")
            expected[:] = [head.size if count is None else count]
            return True

        def request(client: Client) -> bytes:
            data = client.get(self._where(), headers, check)
            if expected[0] not in (None, len(data)):
                raise EOFError
            return data

        expected: list[int | None] = []
        _thread.reads = reads() + 1
        _end_turn()
        data = self.attempt(request)
        if turns := getattr(_thread, "turns", None):
            _thread.has_turn = turns.acquire(timeout=_LONGEST_WAIT_SECONDS)
        return data

    def _pages(self, whole_tree: bool) -> Iterator[Page]:
        token = None
        while True:
            page = self.attempt(lambda client, token=token: client.page(self._where("/"), whole_tree, token))  # type: ignore[misc]
            yield page
            if not (token := page.next):
                return

    def is_folder(self) -> bool:
        with contextlib.suppress(_Missing):
            return any(page.files or page.folders for page in self._pages(False))
        return False

    def children(self) -> list[str]:
        """The top level: `file` and `folder/`."""
        with contextlib.suppress(_Missing):
            return [name for page in self._pages(False) for name in (*page.files, *page.folders) if name]
        return []

    def tree(self, skip: Callable[[str], bool]) -> dict[str, Facts | None]:
        """Everything below, with `folder/` for some folders. Pages follow one another, so folders share the work."""
        lists_trees = clients.client(self.access.scheme, self.access.options).lists_trees
        found: dict[str, Facts | None] = {}
        folders = [""]
        for _ in range(_DEEPEST):
            whole = lists_trees and len(folders) >= _FOLDERS_AT_ONCE
            urls = [self.child(folder[:-1]) if folder else self for folder in folders]
            listings = zip(folders, overlapped(lambda url, whole=whole: list(url._pages(whole)), urls), strict=True)  # type: ignore[misc]
            folders = []
            for folder, pages in listings:
                for page in pages:
                    found.update((folder + name, facts) for name, facts in page.files.items())
                    folders += [folder + name for name in page.folders if not skip(name) and name != "/"]
            found.update(dict.fromkeys(folders))
            if not folders:
                return {name: facts for name, facts in found.items() if name and not skip(name)}
        raise DataError(self, f"its folders are nested more than {_DEEPEST} deep", "Remove the link that leads back.")


_thread = threading.local()


def reads() -> int:
    """How many times this thread has waited for an object's bytes."""
    return getattr(_thread, "reads", 0)


def taking_turns(turns: threading.Semaphore, task: Callable[[], T]) -> T:
    """Runs `task`, which after each reply waits for one of `turns` before it goes on.

    Otherwise many threads share the cores, finish together, and then all wait for the network at once.
    """
    _thread.turns = turns
    try:
        return task()
    finally:
        _end_turn()
        _thread.turns = None


def _end_turn() -> None:
    if vars(_thread).pop("has_turn", False):
        _thread.turns.release()


def overlapped(function: Callable[[Any], T], items: Iterable[Any], threads: int = 16) -> Iterator[T]:
    """`map` for work that mostly waits. It runs only a little ahead of its consumer."""
    pool, items = ThreadPoolExecutor(threads, "viewgrain-remote"), iter(items)
    pending: collections.deque[Future[T]] = collections.deque()
    try:
        while True:
            for item in itertools.islice(items, 2 * threads - len(pending)):
                pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(repr=False)
class Session:
    """One call of `vg.open`: its options, and what it has already fetched."""

    options: Mapping[str, Any]
    given: dict[str, Url] = field(default_factory=dict)
    facts: dict[str, Facts | None] = field(default_factory=dict)
    per_thread: threading.local = field(default_factory=threading.local)
    pool: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(32, "viewgrain-remote"))

    def options_for(self, scheme: str) -> Mapping[str, Any]:
        if self.options.keys() <= clients.KINDS.keys():
            return dict(self.options.get(scheme, {}))
        if others := {url.access.scheme for url in self.given.values()} - {scheme}:
            raise ValueError(f"Say whom storage_options are for: {{{min(others)!r}: {{...}}, {scheme!r}: {{...}}}}.")
        return dict(self.options)


_session: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)
current_session = _session.get


@contextlib.contextmanager
def session(options: Mapping[str, Any] | None) -> Iterator[None]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
    token = _session.set(new := Session(options or {}))
    try:
        yield
    finally:
        _session.reset(token)
        new.pool.shutdown(cancel_futures=True)


def parse(text: str) -> Url:
    """An address that a user gave, with the options of the session."""
    session = _session.get() or Session({})
    if isinstance(text, Url):
        url = text.at(text)
    else:
        scheme, _, rest = text.partition("://")
        scheme = {"gcs": "gs", "s3a": "s3"}.get(scheme.lower(), scheme.lower())
        if scheme not in clients.KINDS:
            raise ValueError(f"{scheme}:// is not known. Give a path, or a gs://, s3://, https:// or http:// address.")
        login = query = path = ""
        if scheme.startswith("http"):
            parts = urllib.parse.urlsplit(text)
            user, at, host = parts.netloc.rpartition("@")
            login, query = user + at, parts.query and f"?{parts.query}"
            path = urllib.parse.quote(parts.path.rstrip("/"), safe="%/:@!$&'()*+,;=")
            rest = host + urllib.parse.unquote(path, errors="surrogateescape")
        if not rest.partition("/")[0] or "@" in rest.partition("/")[0]:
            raise ValueError(f"{scheme}:// must be followed by a bucket or a host. Keys go in storage_options.")
        url = Url(f"{scheme}://{rest.rstrip('/')}")
        url.access, url._as_given = Access(scheme, session.options_for(scheme), login, query), path
    session.given.setdefault(url.origin, url)
    return url
