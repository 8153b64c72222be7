"""The base of ZIP and TAR stores. It turns an archive's entries into a sorted index of the files they extract to."""

from __future__ import annotations

import abc
import array
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, met_in
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File, too_large
from viewgrain.grain_sources.files.names import Names, decode, encode, is_litter, pack_names
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.stores.store import Store

_BROKEN = -1
_ABOVE = re.compile(r"((?:\.\./)+)[^/.][^/]*/")
_MOST_LINK_HOPS = 16
_MOST_NAMES_A_LINK = 64


class Entry(NamedTuple):
    name: str
    numbers: tuple[int, ...] = ()
    """A file's values for the store's `COLUMNS`. Empty for a folder or a link."""
    link: str | None = None
    """A link's target, relative to the archive's root."""


class ArchiveStore(Store):
    COLUMNS: ClassVar[Mapping[str, str]]
    """The name and dtype of each index column: the offset, then the size or sizes, then any others."""

    def __init__(self, file: File, origin: File | None = None) -> None:
        """Indexes `file`. If that is a temporary copy, `origin` is the original, which messages name."""
        self.file, self.origin, self.path = file, origin or file, str(origin or file)
        self._list()

    def _list(self) -> None:
        self._index = index_cache.cached(f"{self.kind} {self.encoding} {self.path}", self.file.stamp, self.indexed)
        self.names = Names(self._index)

    @abc.abstractmethod
    def entries(self) -> Iterator[Entry]: ...

    @abc.abstractmethod
    def extract(self, position: int, *numbers: int) -> bytes: ...

    @abc.abstractmethod
    def start_of(self, position: int, *numbers: int) -> int | None:
        """Returns the offset of a member's bytes in the archive, or None if they are compressed."""

    def window(self, position: int) -> Window | None:
        numbers = [self._index[column].item(position) for column in self.COLUMNS]
        start = None if numbers[0] == _BROKEN else self.start_of(position, *numbers)
        return None if start is None else Window(self.file, start, numbers[1], self.where(self.names[position]))

    def storage_order(self, position: int) -> tuple[int, ...]:
        return (self._index[next(iter(self.COLUMNS))].item(position),)

    def where(self, name: str) -> str:
        return f"{self.path}: {name}"

    def read_at(self, position: int) -> bytes:
        numbers = [self._index[column].item(position) for column in self.COLUMNS]
        if numbers[0] == _BROKEN:
            raise DataError(
                self.where(self.names[position]),
                "it is a link to something outside the archive",
                "Pack the dataset again with links followed (tar -h).",
            )
        if (size := max(numbers[1:3])) > MAX_MEMBER_BYTES:
            raise too_large(self.where(self.names[position]), size)
        try:
            return self.extract(position, *numbers)
        except DataError as error:
            met_in(position, error)
            raise

    def indexed(self) -> dict[str, Array]:
        """Lists the archive, and returns the arrays of its index."""
        width = len(self.COLUMNS)
        table = array.array("q", [_BROKEN, *[0] * (width - 1)])  # Row 0 is for empty folders and broken links.
        rows: dict[bytes, int] = {}
        folders, links, above = set(), dict[str, str](), None
        for entry in self.entries():
            if above is None:  # An archive made from `../data` has that in front of every name.
                above = found[1] if (found := _ABOVE.match(entry.name + "/" * (not entry.numbers))) else ""
            name = self._clean(entry.name.removeprefix(above))
            if entry.numbers:  # As in extraction, a later entry replaces an earlier one of its name.
                rows[encode(name)] = len(table) // width
                table.extend(entry.numbers)
                links.pop(name, None)
            elif entry.link is not None:
                links[name] = posixpath.normpath(entry.link.removeprefix(above).replace("\\", "/"))
            else:
                folders.add(encode(name + "/"))
        self._follow(links, rows)
        names = sorted(name for name in (*rows, *folders) if name.strip(b"/") and not is_litter(decode(name)))
        names = [n for n, after in zip(names, [*names[1:], b""], strict=False) if n in rows or not after.startswith(n)]
        values = np.frombuffer(table, np.int64).reshape(-1, width)[[rows.get(name, 0) for name in names]]
        columns = {column: values[:, i].astype(dtype) for i, (column, dtype) in enumerate(self.COLUMNS.items())}
        return pack_names(names) | columns

    def _clean(self, name: str) -> str:
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if ".." in parts:
            raise DataError(self.where(name), "the name leads outside the archive", "Pack the dataset again.")
        return "/".join(parts)

    def _follow(self, links: dict[str, str], rows: dict[bytes, int]) -> None:
        """Adds each link to `rows`, with the rows of its target file or folder. Links cannot leave the archive."""
        most = len(rows) * _MOST_NAMES_A_LINK + len(links)
        for _ in range(_MOST_LINK_HOPS if links else 0):
            count = len(rows)
            known = Names(index_cache.Index(pack_names(sorted(rows))))
            for name, target in list(links.items()):
                if encode(target) in rows:
                    rows[encode(name)] = rows[encode(target)]
                    del links[name]
                elif not f"{name}/".startswith(f"{target}/"):  # Not a link back up the tree.
                    for inner in known.under(target):
                        rows[encode(f"{name}/{inner}")] = rows[encode(f"{target}/{inner}")]
                if len(rows) > most:
                    raise DataError(self.where(name), "the archive's links multiply without end", "Pack it again.")
            if len(rows) == count:
                for name in links:
                    if not known.starting_with(name + "/"):
                        rows[encode(name)] = 0
                return
        if links:
            raise DataError(self.where(next(iter(links))), "the archive's links form a circle", "Pack it again.")


def link_target(name: str, target: str) -> str:
    """Returns a symbolic link's target relative to the archive's root."""
    return posixpath.join(posixpath.dirname(name.lstrip("/")), target)
