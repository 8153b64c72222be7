"""Sequential reads of a gzip, zlib, bzip2 or xz file.

Python's own readers have no zlib, and silently stop at the zeros that may pad one bzip2 or xz stream from the next.
"""

from __future__ import annotations

import bz2
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.limits import MAX_MEMBER_BYTES

SIGNATURES = _GZIP, _BZIP2, _XZ = b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0"
GZIP_OR_ZLIB, _BLOCK_BYTES = 32 + zlib.MAX_WBITS, 2**16


def _decompressor(head: bytes) -> Any:
    if head.startswith(_XZ):
        return lzma.LZMADecompressor(memlimit=2 * MAX_MEMBER_BYTES)
    return bz2.BZ2Decompressor() if head.startswith(_BZIP2) else zlib.decompressobj(GZIP_OR_ZLIB)


class Decompressing:
    """Decompresses no more than is asked for, so that an error is reported at the damaged record."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._input = read, read(_BLOCK_BYTES)
        self._head, self._member = self._input[: len(_XZ)], _decompressor(self._input)

    def read(self, count: int) -> bytes:
        """Returns `count` bytes, or fewer at the end. Raises `EOFError` if the file is cut, or `Undecodable`."""
        pieces = []
        while count:
            is_drained = False
            if not self._input and (self._member.eof or getattr(self._member, "needs_input", True)):
                self._input = self._read(_BLOCK_BYTES)
                is_drained = not self._input
            if self._member.eof:
                if is_drained:
                    break
                self._input = self._input.lstrip(b"\0")
                if not self._input:
                    continue
                self._member = _decompressor(self._head)
            try:
                pieces.append(self._member.decompress(self._input, count))
            except (zlib.error, lzma.LZMAError, OSError) as error:
                raise Undecodable(f"the compressed stream is corrupt ({error})") from None
            # zlib hands back the input that it has not reached, and the others keep it.
            unreached = getattr(self._member, "unconsumed_tail", b"")
            self._input = self._member.unused_data if self._member.eof else unreached
            count -= len(pieces[-1])
            if is_drained and not (pieces[-1] or self._member.eof):
                raise EOFError("the compressed stream ends early")
        return b"".join(pieces)

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: self.read(16 * _BLOCK_BYTES), b"")


def decompressed(data: bytes, where: str) -> bytes:
    """Returns all that a compressed file holds."""
    try:
        data = Decompressing(io.BytesIO(data).read).read(MAX_MEMBER_BYTES + 1)
    except (EOFError, Undecodable) as error:
        raise DataError(where, f"it cannot be decompressed: {error}", "Copy or download it again.") from None
    if len(data) > MAX_MEMBER_BYTES:
        raise DataError(where, f"it expands to over {MAX_MEMBER_BYTES:,} bytes, the limit for one file", "Divide it.")
    return data
