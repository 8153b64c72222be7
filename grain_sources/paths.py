"""What detection and the readers ask of a path, answered alike for a local one and a URL."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TypeVar

from viewgrain.grain_sources.files import index_cache, urls
from viewgrain.grain_sources.files.handles import reading
from viewgrain.grain_sources.files.reading import Stream
from viewgrain.grain_sources.files.urls import Url

T = TypeVar("T")

_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")


def is_address(path: Any) -> bool:
    return isinstance(path, str) and _SCHEME.match(path) is not None


def given(path: str | os.PathLike[str]) -> str:
    """A user's path made absolute, or their address as a `Url`."""
    return urls.parse(os.fspath(path)) if is_address(path) else os.path.abspath(os.path.expanduser(path))


def derived(text: str) -> str:
    """A path made from the text of one that is being opened. If that is a `Url`, so is this."""
    session = urls.current_session()
    known = session.given.get(Url(text).origin) if session else None
    return text if known is None else known.at(text)


def join(folder: str, name: str) -> str:
    return folder.child(name) if isinstance(folder, Url) else os.path.join(folder, name)


def is_file(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isfile(path)
    try:
        return path.look() is not None
    except urls.Denied:  # As web servers that list nothing also answer for what is absent.
        if not path.is_web:
            raise
        return False


def is_folder(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isdir(path)
    try:
        return not is_file(path) and path.is_folder()
    except urls.Denied:
        if not path.is_web:
            raise
        return False


def names_in(folder: str) -> list[str]:
    return [name.rstrip("/") for name in folder.children()] if isinstance(folder, Url) else os.listdir(folder)


def size(path: str) -> int:
    if isinstance(path, Url):
        return path.facts.size
    with reading(path):
        return os.path.getsize(path)


def stamp(path: str) -> str:
    """Changes whenever the file's content does."""
    if isinstance(path, Url):
        return path.stamp
    with reading(path):
        return index_cache.file_stamp(os.stat(path))


@contextlib.contextmanager
def stream(path: str, buffered: Callable[[Any], IO[bytes]] = io.BufferedReader) -> Iterator[IO[bytes]]:
    """The file, to read. A failure of the network is raised as it was, whatever a library has made of it."""
    with reading(path):
        raw = Stream(path) if isinstance(path, Url) else io.FileIO(path)
    try:
        with buffered(raw) as file:
            yield file
    finally:
        if isinstance(raw, Stream) and raw.failure:
            raise raw.failure from None


def each(function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """`function` of each path. The waits for URLs overlap."""
    is_remote = len(paths) > 1 and isinstance(paths[0], Url)
    return list(urls.overlapped(function, paths) if is_remote else map(function, paths))
