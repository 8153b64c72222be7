"""Sorted file names, packed into two arrays so that millions of them are cheap."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.index_cache import Index

_LITTER = frozenset(("__MACOSX", "__pycache__", "@eaDir", "lost+found", "Thumbs.db", "desktop.ini"))
PICTURES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_LOWER_CASE = 0x2020202020202020
_DIGITS = re.compile("([0-9]+)")


def is_litter(name: str) -> bool:
    """Returns whether `name` is, or is inside, a hidden file or one left by an operating system or a tool."""
    return name[:1] == "." or "/." in name or not _LITTER.isdisjoint(name.split("/"))


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURES)


def natural_order(name: str) -> list[Any]:
    """Returns a sort key that puts `part2` before `part10`."""
    return [(len(run.lstrip("0")), run.lstrip("0")) if i % 2 else run for i, run in enumerate(_DIGITS.split(name))]


def encode(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def pack_names(names: Sequence[bytes], prefix: str = "name") -> dict[str, Array]:
    """Packs sorted names into the arrays that `Names` reads."""
    ends = np.zeros(len(names) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, names), np.int64, len(names)), out=ends[1:])
    return {f"{prefix}_text": np.frombuffer(b"".join(names), np.uint8), f"{prefix}_ends": ends}


class Names(Sequence[str]):
    """Names in byte order, with `/` between folders. An empty folder is listed as `folder/`."""

    def __init__(self, index: Index, members: range | None = None, skip: int = 0, prefix: str = "name") -> None:
        self._index, self._skip, self._prefix = index, skip, prefix
        self._text, self._ends = index[f"{prefix}_text"].data, index[f"{prefix}_ends"].data
        self.members = range(len(self._ends) - 1) if members is None else members

    def __reduce__(self) -> tuple[Any, ...]:
        return Names, (self._index, self.members, self._skip, self._prefix)

    @property
    def digest(self) -> str:
        return f"{self._index.digest} {self.members} {self._skip}"

    def __len__(self) -> int:
        return len(self.members)

    def raw(self, position: int) -> bytes:
        member = self.members[position]
        return self._text[self._ends[member] + self._skip : self._ends[member + 1]].tobytes()

    def raw_many(self, positions: Array) -> Iterator[memoryview]:
        ends, members = np.asarray(self._ends), self.members.start + positions * self.members.step
        spans = map(slice, (ends[members] + self._skip).tolist(), ends[members + 1].tolist())
        return map(self._text.__getitem__, spans)

    @overload
    def __getitem__(self, position: int) -> str: ...
    @overload
    def __getitem__(self, position: slice) -> Names: ...
    def __getitem__(self, position: int | slice) -> str | Names:
        if isinstance(position, slice):
            return Names(self._index, self.members[position], self._skip)
        member = self.members[position]
        return str(self._text[self._ends[member] + self._skip : self._ends[member + 1]], "utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        text, ends, skip = self._text, self._ends, self._skip
        return (str(text[ends[m] + skip : ends[m + 1]], "utf-8", "surrogateescape") for m in self.members)

    def _first_from(self, name: bytes) -> int:
        return bisect.bisect_left(range(len(self)), name, key=self.raw)

    def find(self, name: str) -> int | None:
        """Returns the position of `name`, or None if it is absent."""
        position = self._first_from(encode(name))
        return position if position < len(self) and self[position] == name else None

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.find(name) is not None

    def starting_with(self, prefix: str) -> range:
        """Returns the positions of the names that start with `prefix`."""
        start = encode(prefix)
        return range(self._first_from(start), self._first_from(start + b"\xff" * 8))

    def ending_with(self, endings: Iterable[str], positions: Array | None = None) -> Array:
        """Returns whether each name, or each at `positions`, has one of the endings.

        Case is ignored, and only the last eight bytes of an ending are compared.
        """
        if positions is not None and not len(positions):  # Detection asks this of each shard, for each layout.
            return np.zeros(0, bool)
        members, ends = self.members, np.asarray(self._ends)
        rows = members.start + members.step * (np.arange(len(self)) if positions is None else positions)
        text = self._text if len(self._text) >= 8 else self._text.tobytes().ljust(8)
        words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
        stops = ends[rows + 1]
        tails = words[np.maximum(stops - 8, 0)]
        for short in np.flatnonzero(stops < 8).tolist():
            tails[short] <<= np.uint64(8 * (8 - stops[short]))
        tails |= np.uint64(_LOWER_CASE)
        by_length: dict[int, list[int]] = {}
        for ending in (encode(ending)[-8:] for ending in endings):
            by_length.setdefault(len(ending), []).append(int.from_bytes(bytes(c | 0x20 for c in ending), "little"))
        found, lengths = np.zeros(len(rows), bool), stops - ends[rows] - self._skip
        for length, wanted in by_length.items():
            found |= np.isin(tails >> np.uint64(64 - 8 * length), np.array(wanted, np.uint64)) & (lengths >= length)
        return found

    def spaced(self, count: int) -> Names:
        """Returns about `count` evenly spaced names. The step is odd, so that alternating kinds of file both appear."""
        return self[:: len(self) // count | 1]

    def under(self, folder: str) -> Names:
        """Returns the names inside `folder`, relative to it."""
        span = self.starting_with(folder + "/")
        return Names(self._index, self.members[span.start : span.stop], self._skip + len(encode(folder)) + 1)

    def sample(self, count: int = 256) -> list[str]:
        """Returns a run of names from the start and another from the middle, for detecting the layout."""
        middle = max(count // 2, len(self) // 2)
        return [*self[: count // 2], *self[middle : middle + count // 2]]

    def children(self) -> Iterator[str]:
        """Yields the top-level entries, as `file` and `folder/`, without scanning the folders' contents."""
        position = 0
        while position < len(self):
            head, slash, _ = self[position].partition("/")
            if head or slash:
                yield head + slash
            position = self.starting_with(head + "/").stop if slash else position + 1
