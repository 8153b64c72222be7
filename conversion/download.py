"""`viewgrain download`: the only code that fetches a dataset, and only when asked."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import http.client
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import google_crc32c
from tqdm import tqdm

from viewgrain.conversion.shards import flush
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.objects.schemas import CATER, CATER_SHARDS, SCHEMAS

_T = TypeVar("_T")

_BUCKET = "https://storage.googleapis.com/multi-object-datasets"
_TIMEOUT_SECONDS, _BLOCK_BYTES = 30, 2**20
# The waits after failures in a row that brought no new byte.
_WAITS = (0.25, 0.5, 1, 2, 4, 8)
_PASSING = urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError


def files_of(name: str, variants: Sequence[str] = ()) -> list[str]:
    """The files of these variants: by default the usual one, or both of CATER's splits."""
    schemas = {schema.variant: schema for schema in SCHEMAS if schema.dataset == name}
    if not schemas:
        raise ValueError(f"NAME must be one of {sorted({schema.dataset for schema in SCHEMAS})}; got {name!r}.")
    if unknown := set(variants) - schemas.keys():
        raise ValueError(f"{name} has no variant {min(unknown)!r}. It has {list(filter(None, schemas)) or 'none'}.")
    chosen = dict.fromkeys(variants or list(schemas)[: None if name == CATER else 1])
    endings = [f"-{shard:05d}-of-{CATER_SHARDS:05d}" for shard in range(CATER_SHARDS)] if name == CATER else [""]
    return [f"{schemas[variant].stem}.tfrecords{ending}" for variant in chosen for ending in endings]


def download(name: str, destination: str, variants: Sequence[str], base_url: str | None, progress: bool) -> list[Path]:
    """Fetches a dataset's files into `destination`. Each gets its name only once it is whole."""
    files, base_url = files_of(name, variants), _BUCKET if base_url is None else base_url.rstrip("/")
    if not base_url.startswith(("https://", "http://")):
        raise ValueError(f"The base URL must start with https:// or http://; got {base_url!r}.")
    folder = Path(destination).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files, 1):
        title = f"{file} ({number} of {len(files)})" if files[1:] else file
        with tqdm(desc=title, unit="B", unit_scale=True, leave=number == len(files), disable=not progress) as bar:
            _Transfer(f"{base_url}/{name}/{file}", folder / file, bar).run()
    return [folder / file for file in files]


class _Transfer:
    def __init__(self, url: str, target: Path, bar: Any) -> None:
        self._url, self._target, self._bar = url, target, bar
        # The second holds the ETag of the bytes in the first, so that two versions are never spliced.
        self._partial, self._version = (target.with_name(f".{target.name}.{end}") for end in ("part", "etag"))
        self._size: int | None = None
        self._crc: str | None = None
        self._furthest = 0

    def run(self) -> None:
        if self._target.exists():
            self._retrying(lambda: self._request({"Range": "bytes=0-0"}).close())
            if self._is_whole(self._target):
                return
        with self._partial.open("ab") as output:
            try:
                fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(self._target, "another download is writing it", "Wait for that to end.") from None
            except OSError:  # Some network file systems have no locks.
                pass
            try:
                self._retrying(lambda: self._append(output))
                if not self._is_whole(self._partial):
                    output.truncate(0)
                    raise DataError(self._url, "what arrived fails the server's checksum", "Run the command again.")
                flush(self._partial)
                self._partial.replace(self._target)
            finally:
                if not self._partial.exists() or not self._partial.stat().st_size:
                    self._partial.unlink(missing_ok=True)
                    self._version.unlink(missing_ok=True)

    def _retrying(self, attempt: Callable[[], _T]) -> _T:
        failures = 0
        while True:
            before = self._furthest
            try:
                return attempt()
            except _PASSING as error:
                if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429):
                    raise DataError(self._url, f"the server says {error}", "Check --base-url.") from None
                failures = 0 if self._furthest > before else failures + 1
                if failures > len(_WAITS):
                    cause = f"{failures} tries in a row failed ({getattr(error, 'reason', error)})"
                    raise DataError(self._url, cause, "Run the command again: it resumes.") from None
                time.sleep(_WAITS[failures - 1] if failures else 0)

    def _request(self, headers: dict[str, str]) -> Any:
        """The response, after noting what it says of the whole file."""
        response = urllib.request.urlopen(urllib.request.Request(self._url, headers=headers), timeout=_TIMEOUT_SECONDS)
        total = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
        self._size = response.length if response.status != 206 else int(total[1]) if total else None
        crc = re.search(r"crc32c=([^,\s]+)", ",".join(response.headers.get_all("x-goog-hash", ())))
        self._crc = crc and crc[1]
        if self._size is None and not response.chunked:
            response.close()
            raise DataError(self._url, "the server gives no size, so a cut could not be told", "Use another mirror.")
        return response

    def _append(self, output: BinaryIO) -> None:
        # The last byte is asked for again, so that the range is valid even if nothing is missing.
        start = max(0, self._partial.stat().st_size - 1)
        headers = {"Range": f"bytes={start}-"} if start else {}
        with contextlib.suppress(FileNotFoundError):
            if start and (version := self._version.read_text()):
                headers["If-Range"] = version
        try:
            response = self._request(headers)
        except urllib.error.HTTPError as error:
            if error.code != 416:
                raise
            response = self._request({})  # The file is now shorter than the part that is here.
        with response:
            given = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            position = int(given[1]) if response.status == 206 and given else 0
            if position > start:
                raise http.client.HTTPException("the server sent another range")
            output.truncate(position)
            self._version.write_text(response.headers.get("ETag", ""))
            self._bar.total = self._size
            self._bar.n = self._bar.last_print_n = position
            while block := response.read1(_BLOCK_BYTES):
                position += output.write(block)
                output.flush()
                self._furthest = max(self._furthest, position)
                self._bar.update(len(block))
        if self._size is not None and position < self._size:
            raise ConnectionError(f"the connection closed at byte {position:,} of {self._size:,}")

    def _is_whole(self, path: Path) -> bool:
        if self._size not in (None, path.stat().st_size):
            return False
        if self._crc is None:
            return True
        crc = 0
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                crc = google_crc32c.extend(crc, block)
        return base64.b64encode(crc.to_bytes(4)).decode() == self._crc
