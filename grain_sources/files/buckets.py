"""A client for a bucket of S3, Google Cloud Storage or Azure, over obstore."""

from __future__ import annotations

import datetime
import functools
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import IO, Any, TypeVar

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import clouds
from viewgrain.grain_sources.files.clients import (
    BLOCK_BYTES,
    Address,
    Entries,
    Facts,
    Failure,
    Refusal,
    Reply,
    inflated,
)

T = TypeVar("T")

_PART_BYTES, _MOST_PARTS = 2**24, 10_000
_STATUS = re.compile(r"status code: (\d+)[^:]*: (.*)", re.DOTALL)
_IMPORTER = os.getpid()


@functools.cache
def _obstore(process: int) -> tuple[Any, Any]:
    """Returns obstore's functions and stores. A fork loads a copy, since the parent's would wait for lost threads."""
    import obstore

    if process == _IMPORTER:
        return obstore, obstore.store
    library = str(sys.modules["obstore._obstore"].__file__)
    with tempfile.TemporaryDirectory() as folder:
        spec: Any = importlib.util.spec_from_file_location("_obstore", shutil.copy(library, folder))
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module, vars(module)["_store"]


class Bucket:
    """Sends a read or a small conditional write once, so that the caller sees throttling and counts the retries.

    A listing or an upload takes many requests, and obstore retries each of them.
    """

    def __init__(self, scheme: str, name: str, options: Mapping[str, Any], learned: dict[str, Any]) -> None:
        self._obstore, self._stores = _obstore(os.getpid())
        self._where, self._name = f"{scheme}://{name}", name
        self._settings: clouds.Settings = getattr(clouds, scheme)(name, options, learned)
        self.is_signed = not self._settings.config.get("skip_signature")
        self.own_address = self._settings.own_address
        self._found_no_credentials = not (self.is_signed or options.get("anon") or options.get("token"))
        self._timeout = datetime.timedelta(seconds=options["timeout"])
        self._patiently: dict[str, Any] = {"read_timeout": self._timeout, "timeout": "1day"}
        # GCS then sends an object that is stored gzipped as it is, with its length. Listings must not ask for that.
        self._accepts_gzip = scheme == "gs"
        self._reading = self._store(0, self._patiently, {"Accept-Encoding": "gzip"} if self._accepts_gzip else {})

    def _store(self, retries: int, timeouts: dict[str, Any], headers: Mapping[str, str] = {}) -> Any:
        settings, backoff = self._settings, {"init_backoff": datetime.timedelta(seconds=0.02)}
        options = settings.client_options | timeouts
        options |= {"allow_http": True, "connect_timeout": self._timeout}
        return getattr(self._stores, settings.store)(
            self._name,
            config=settings.config,
            client_options=options | {"default_headers": {**options.get("default_headers", {}), **headers}},
            retry_config={"max_retries": retries, "backoff": backoff},
            credential_provider=settings.credentials,
        )

    @functools.cached_property
    def _once(self) -> Any:
        return self._store(0, self._patiently) if self._accepts_gzip else self._reading

    @functools.cached_property
    def _listing(self) -> Any:
        return self._store(4, self._patiently)

    @functools.cached_property
    def _uploading(self) -> Any:
        return self._store(4, {"timeout": 30 * self._timeout})  # A read timeout would count the time spent sending.

    def _call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Calls obstore, whose errors give the status and the server's reply only in their text."""
        try:
            if threading.current_thread() is threading.main_thread():
                return _interruptibly(functools.partial(function, *arguments, **options))
            return function(*arguments, **options)
        except Exception as error:
            summary, is_obstores, details = str(error).partition("\n\nDebug source:")
            if not (is_obstores or summary.startswith("Could not parse path")):
                raise
        if status := _STATUS.search(summary):
            raise Refusal(int(status[1]), status[2])
        if "BareRedirect" in details:
            raise Refusal(301)
        if re.search("NotPartial|UnexpectedRange|ContentRange", details):
            raise Refusal(200, "it does not send the byte range asked for")
        if not details or "InvalidPath" in details:
            raise DataError(self._where, summary, "Rename that object.")
        cause = summary.partition("credential provider: ")[2]
        raise Failure(cause or ["no reply", *re.findall(r"\b(?:[A-Z][a-z]+){2,}\b", details)][-1])

    def get(self, address: Address, span: tuple[int, int] | None = None) -> Reply:
        result = self._call(self._obstore.get, self._reading, address.text, options={"range": span} if span else {})
        about, (start, stop) = result.meta, result.range
        is_gzipped = self._accepts_gzip and result.attributes.get("Content-Encoding") == "gzip"
        blocks = self._blocks(result, stop - start)
        return Reply(
            inflated(blocks) if is_gzipped else blocks, start, stop - start, about["size"], _version(about), is_gzipped
        )

    def _blocks(self, result: Any, length: int) -> Iterator[bytes]:
        if length <= 8 * BLOCK_BYTES:
            yield self._call(result.bytes)
        else:
            yield from iter(functools.partial(self._call, next, result.stream(BLOCK_BYTES), None), None)

    def entries(self, folder: Address, whole_tree: bool) -> Entries:
        """Lists a folder, and with `whole_tree` all that is below it."""
        if whole_tree:
            objects, folders = self._call(self._obstore.list(self._listing, folder.text).collect), []
        else:
            listed = self._call(self._obstore.list_with_delimiter, self._listing, folder.text)
            objects, folders = listed["objects"], listed["common_prefixes"]
        start = len(folder.text)
        found: Entries = {f"{name[start:]}/": None for name in folders}
        for about, after in zip(objects, [*objects[1:], {"path": ""}], strict=False):
            # Consoles mark a folder with an empty object called `folder/`, and obstore drops that slash.
            name = about["path"]
            if about["size"] or not (
                len(name) < start
                or f"{name[start:]}/" in found
                or after["path"].startswith(f"{name}/")
                or (whole_tree and self._is_mark(name))
            ):
                found[name[start:]] = Facts(about["size"], _version(about))
            elif len(name) >= start:
                found[f"{name[start:]}/"] = None
        return found

    def _is_mark(self, name: str) -> bool:
        """Returns whether a listed empty object marks an empty folder. One with an extension is taken for a file."""
        try:
            return "." not in name.rpartition("/")[2] and not self._call(self._obstore.head, self._listing, name)
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return True

    def peek(self, folder: Address, after: str, count: int) -> Entries:
        """Lists the first `count` objects below a folder that follow `after`."""
        offset = folder.text + after if after else None
        chunks = self._obstore.list(self._once, folder.text, offset=offset, chunk_size=count)
        objects: list[Any] = self._call(next, chunks, [])
        return {about["path"][len(folder.text) :]: Facts(about["size"], _version(about)) for about in objects}

    def put(self, address: Address, content: IO[bytes], size: int, version: str | None) -> str:
        """Writes an object if it has `version`, where "" means that it is absent. Returns its new version."""
        key, is_small = address.text, size <= BLOCK_BYTES
        # For an hour, GCS would serve a public bucket's old lease or manifest.
        put = functools.partial(self._obstore.put, attributes={"Cache-Control": "no-cache"} if is_small else None)
        if version is None:
            part = max(_PART_BYTES, -(-size // _MOST_PARTS))
            return _version(self._call(put, self._uploading, key, content, chunk_size=part, max_concurrency=4))
        mode: Any = "create"
        if version:  # GCS's condition is a generation, which only the object's headers give.
            if _version(about := self._call(self._obstore.head, self._once, key)) != version:
                raise Refusal(412)
            mode = {name: about[name] for name in ("e_tag", "version") if about[name]}
        return _version(self._call(put, self._once if is_small else self._uploading, key, content.read(), mode=mode))

    def copy(self, address: Address, target: Address) -> None:
        self._call(self._obstore.copy, self._uploading, address.text, target.text)

    def remove(self, address: Address) -> None:
        self._call(self._obstore.delete, self._once, address.text)

    def is_outdated(self, refusal: Refusal, learned: dict[str, Any]) -> bool:
        """Returns whether a new client may fare better, with a new token or with what this adds to `learned`."""
        if refusal.status in (301, 401) or refusal.code in ("ExpiredToken", *clouds.WRONG_REGION):
            self._settings.renew(refusal, learned)
            return True
        return refusal.status == 403 and self._found_no_credentials  # The search may have failed for a moment.


def _version(about: Mapping[str, Any]) -> str:
    return str(about["e_tag"] or "").removeprefix("W/").strip('"')


def _interruptibly(call: Callable[[], T]) -> T:
    """Waits for `call` in another thread, since Ctrl-C does not interrupt obstore."""

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001
            future.set_exception(error)

    future = Future[T]()
    threading.Thread(target=run, name="viewgrain-request", daemon=True).start()
    return future.result()
