"""An object as a file: read by position, or as a stream for libraries that want one."""

from __future__ import annotations

import collections
import io
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files import urls
from viewgrain.grain_sources.files.urls import Url

_LEAST_BYTES, _MOST_BYTES = 2**16, 2**23
_NEAR_BYTES = 2**20  # Fetching so much takes about as long as asking again.
_BLOCKS = 4


class _Blocks:
    """The last few replies. They grow while reads move on through a file, as they do when an index is built."""

    def __init__(self) -> None:
        self._blocks: collections.deque[tuple[Url, int, bytes]] = collections.deque(maxlen=_BLOCKS)

    def read(self, url: Url, offset: int, count: int) -> bytes:
        wanted = _LEAST_BYTES
        for other, start, data in self._blocks:
            if other == url and other.access is url.access and other.known == url.known and start <= offset:
                if offset + count <= start + len(data):
                    return data[offset - start : offset - start + count]
                if offset <= start + len(data) + _NEAR_BYTES:
                    wanted = max(wanted, min(4 * len(data), _MOST_BYTES))
        data = url.read(offset, min(max(count, wanted), url.facts.size - offset))
        self._blocks.append((url, offset, data))
        return data[:count]


def read(url: Url, offset: int, count: int) -> bytes:
    """While a dataset is being opened it reads ahead. Afterwards it fetches only what is asked for."""
    session = urls.current_session()
    if session is None:
        return url.read(offset, count)
    blocks: _Blocks = vars(session.per_thread).setdefault("blocks", _Blocks())
    return blocks.read(url, offset, count)


class Stream(io.RawIOBase):
    """Keeps its last `failure`, since `zipfile` and others take any error for damage."""

    def __init__(self, url: Url) -> None:
        self._url, self._size, self._position, self._blocks = url, url.facts.size, 0, _Blocks()
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("The position is before the start.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        count = max(0, min(len(target), self._size - self._position))
        try:
            fetch = read if urls.current_session() else self._blocks.read
            target[:count] = fetch(self._url, self._position, count) if count else b""
        except (OSError, DataError) as error:
            self.failure = error
            raise
        self._position += count
        return count
