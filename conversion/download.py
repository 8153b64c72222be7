"""`viewgrain download`: the only code that fetches a dataset, and only when asked."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
from tqdm import tqdm

from viewgrain.conversion.destination import flush, lock_or_raise
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import urls
from viewgrain.grain_sources.files.access import NotFound
from viewgrain.grain_sources.files.clients import Refusal, Reply
from viewgrain.grain_sources.files.retries import Unreachable
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.files.web import Web
from viewgrain.grain_sources.layouts.objects.schemas import CATER, CATER_SHARDS, SCHEMAS

_BUCKET = "https://storage.googleapis.com/multi-object-datasets"
_BLOCK_BYTES = 2**20


def files_of(name: str, variants: Sequence[str] = ()) -> list[str]:
    """Returns the file names of these variants. The default is the first variant, or both of CATER's splits."""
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
    folder, mirror = Path(destination).expanduser(), urls.parse(base_url)
    folder.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files, 1):
        title = f"{file} ({number} of {len(files)})" if files[1:] else file
        with tqdm(desc=title, unit="B", unit_scale=True, leave=number == len(files), disable=not progress) as bar:
            _Transfer(mirror.child(f"{name}/{file}"), folder / file, bar).run()
    return [folder / file for file in files]


class _Transfer:
    def __init__(self, url: Url, target: Path, bar: Any) -> None:
        self._url, self._target, self._bar = url, target, bar
        # The .etag file holds the ETag of the bytes in the .part file, so that two versions are never spliced.
        self._partial, self._version = (target.with_name(f".{target.name}.{end}") for end in ("part", "etag"))
        self._size: int | None = None
        self._crc: str | None = None
        self._furthest = 0

    def run(self) -> None:
        try:
            self._fetch()
        except Unreachable as error:
            cause = str(error).removeprefix(f"{self._url}: ")
            raise DataError(self._url, cause, "Run the command again: it resumes.") from None
        except NotFound:
            raise DataError(self._url, "the server says 404, no such file", "Check --base-url.") from None

    def _fetch(self) -> None:
        if self._target.exists():
            self._url.attempt(lambda client: self._request(client, {"Range": "bytes=0-0"}))
            if self._is_whole(self._target):
                return
        with self._partial.open("ab") as output:
            lock_or_raise(output, self._target, "another download is writing it")
            try:
                while not self._url.attempt(lambda client: self._advance(client, output)):
                    pass
                if not self._is_whole(self._partial):
                    output.truncate(0)
                    raise DataError(self._url, "what arrived fails the server's checksum", "Run the command again.")
                flush(self._partial)
                self._partial.replace(self._target)
            finally:
                if not self._partial.exists() or not self._partial.stat().st_size:
                    self._partial.unlink(missing_ok=True)
                    self._version.unlink(missing_ok=True)

    def _advance(self, client: Web, output: BinaryIO) -> bool:
        """Makes one request, and returns whether the file is complete. A failure after new bytes costs no retry."""
        before = self._furthest
        try:
            self._append(client, output)
        except Exception:
            if self._furthest == before:
                raise
            return False
        return True

    def _request(self, client: Web, headers: dict[str, str]) -> Reply:
        """Makes a request, and records the whole file's size and checksum from the reply's headers."""
        reply = client.request(self._url.address(), headers)
        crc = re.search(r"crc32c=([^,\s]+)", reply.headers.get("x-goog-hash", ""))
        self._size, self._crc = (None, None) if reply.is_gzipped else (reply.size, crc and crc[1])
        return reply

    def _append(self, client: Web, output: BinaryIO) -> None:
        # The last byte is asked for again, so that the range is valid even if nothing is missing.
        start = max(0, self._partial.stat().st_size - 1)
        headers = {"Range": f"bytes={start}-"} if start else {}
        with contextlib.suppress(FileNotFoundError):
            if start and (version := self._version.read_text()):
                headers["If-Range"] = version
        try:
            reply = self._request(client, headers)
        except Refusal as refusal:
            if refusal.status != 416:
                raise
            reply = self._request(client, {})  # The file is now shorter than the part that is here.
        if (position := reply.start) > start:
            raise Refusal(206, "it sends another range")
        output.truncate(position)
        self._version.write_text(reply.headers.get("etag", ""))
        self._bar.total = self._size
        self._bar.n = self._bar.last_print_n = position
        for block in reply.blocks:
            position += output.write(block)
            output.flush()
            self._furthest = max(self._furthest, position)
            self._bar.update(len(block))
        if self._size is not None and position < self._size:
            raise EOFError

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
