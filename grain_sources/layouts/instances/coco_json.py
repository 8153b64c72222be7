"""Reads the lists of a JSON file one item at a time, since COCO's and LVIS's are too large to hold as objects."""

from __future__ import annotations

import codecs
import collections
import json
import re
from collections.abc import Iterator
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.stores.store import Store

_FIRST_BYTES, _PIECE_BYTES, _LONGEST_ITEM = 2**16, 2**22, 2**25
_SPACE = re.compile(r"[ \t\r\n]*")
_AFTER_A_VALUE = re.compile(r"[ \t\r\n]*([,:\]}])[ \t\r\n]*")
_decode = json.JSONDecoder().raw_decode


def lists_in(store: Store, file: str, errors: str = "strict") -> Iterator[tuple[str, Iterator[Any]]]:
    """Yields the key and the items of each list in a file's top-level object. It reads only as far as it is asked."""
    text = _Text(_pieces(store, file, errors), store.where(file))
    if not text.skips("{"):
        raise text.error("it is no object")
    mark = "}" if text.skips("}") else ","
    while mark == ",":
        key, _ = text.value(":")
        if text.skips("["):
            yield str(key), (items := text.items())
            collections.deque(items, 0)
            mark = "," if text.skips(",") else "}" * text.skips("}")
        else:
            _, mark = text.value(",}")
    if not mark or text.next_character():
        raise text.error("it is cut short, or goes on after its end")


def _pieces(store: Store, file: str, errors: str) -> Iterator[str]:
    if not store.encoding:
        decoder = None
        try:
            for data in _bytes(store, store.position(file)):
                decoder = decoder or codecs.getincrementaldecoder(json.detect_encoding(data))(errors)
                yield decoder.decode(data)
            return
        except UnicodeError as error:
            remedy = "Pass encoding= with the name of its code page, such as 'cp1252', or save it as UTF-8."
            raise DataError(store.where(file), f"it is not Unicode text ({error.args[-1]})", remedy) from None
    yield store.text(file)


def _bytes(store: Store, position: int) -> Iterator[bytes]:
    if head := store.head(position, _FIRST_BYTES):
        yield head
    window = store.window(position)
    whole = store.read_at(position) if window is None else b""  # A compressed member can only be read from its start.
    size = len(whole) if window is None else window.size
    for at in range(len(head), size, _PIECE_BYTES):
        yield whole[at : at + _PIECE_BYTES] if window is None else window.read(at, min(_PIECE_BYTES, size - at))


class _Text:
    def __init__(self, pieces: Iterator[str], where: str) -> None:
        self._pieces, self._where = pieces, where
        self._text, self._at, self._passed = "", 0, 0

    def error(self, cause: str) -> DataError:
        cause = f"it is not valid JSON from character {self._passed + self._at:,} on ({cause})"
        return DataError(self._where, cause, "Correct it, or copy it again.")

    def _grows(self) -> bool:
        if len(self._text) - self._at > _LONGEST_ITEM or not (piece := next(filter(None, self._pieces), "")):
            return False
        self._text, self._at, self._passed = self._text[self._at :] + piece, 0, self._passed + self._at
        return True

    def next_character(self) -> str:
        """Moves to the next character that is no white space, and returns it, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grows():
                return self._text[self._at : self._at + 1]

    def skips(self, character: str) -> bool:
        is_next = self.next_character() == character
        self._at += is_next
        return is_next

    def value(self, marks: str) -> tuple[Any, str]:
        """Returns the next value, and which of `marks` follows it. Until one does, the value may be incomplete."""
        while True:
            try:
                value, end = _decode(self._text, self._at)
                if (mark := _AFTER_A_VALUE.match(self._text, end)) and mark[1] in marks:
                    self._at = mark.end()
                    return value, mark[1]
                cause = f"one of {marks} must follow"
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", str(error))
            if self._text[self._at : self._at + 1] in (" ", "\t", "\r", "\n"):
                self.next_character()
            elif not self._grows():
                raise self.error(cause)

    def items(self) -> Iterator[Any]:
        mark = "]" if self.skips("]") else ","
        while mark == ",":
            item, mark = self.value(",]")
            yield item
