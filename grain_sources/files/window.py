"""Positional reads in a file that may be a member of an archive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from viewgrain.grain_sources.files.file import File, truncated


@dataclass(frozen=True)
class Window:
    """The `size` bytes from offset `start` of a file or a bytes object. `where` names them in error messages."""

    holder: File | bytes
    start: int
    size: int
    where: str

    def around(self, offset: int, count: int) -> Callable[[int, int], bytes]:
        """Returns a function like `read` for reads near this range, as `File.around` does."""
        holder, inside = self.holder, 0 <= offset < self.size
        if isinstance(holder, bytes) or not inside:
            return self.read
        read = holder.around(self.start + offset, min(count, self.size - offset))
        return lambda at, length: read(self._checked(at, length), length)

    def read(self, offset: int, count: int) -> bytes:
        at = self._checked(offset, count)
        return self.holder[at : at + count] if isinstance(self.holder, bytes) else self.holder.read(at, count)

    def onwards(self) -> Callable[[int, int], bytes]:
        return self.read

    def _checked(self, offset: int, count: int) -> int:
        if not 0 <= offset <= offset + count <= self.size:
            raise truncated(self.where)
        return self.start + offset
